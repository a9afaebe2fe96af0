package simulation

import (
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/msgflux-go/msgflux/store"
)

// mutation wraps a store in one that breaks a rule.
type mutation func(store.Store) store.Store

// mutant makes every lease pass through Claim, by hiding the fast path.
type mutant struct{ store.Store }

func (m mutant) Capabilities() store.Capabilities {
	caps := m.Store.Capabilities()
	caps.Leaser = nil
	return caps
}

// unfenced applies an outcome whoever sends it, by giving it the current token.
type unfenced struct {
	mutant
	mu     sync.Mutex
	tokens map[store.DeliveryRef]int64
}

func removeFence(inner store.Store) store.Store {
	return &unfenced{mutant: mutant{inner}, tokens: map[store.DeliveryRef]int64{}}
}

func (s *unfenced) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	res, err := s.Store.Claim(ctx, req)
	for _, d := range res.Deliveries {
		s.tokens[store.DeliveryRef{Seq: d.Lease.Seq, Consumer: d.Lease.Consumer}] = req.Token
	}
	return res, err
}

func (s *unfenced) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	req.Outcomes = slices.Clone(req.Outcomes)
	for i := range req.Outcomes {
		l := &req.Outcomes[i].Lease
		l.Token = s.tokens[store.DeliveryRef{Seq: l.Seq, Consumer: l.Consumer}]
	}
	_, err := s.Store.Settle(ctx, req)
	return store.FencedResult{}, err
}

// earlyAck completes the plain consumer's deliveries as it hands them out, and
// goes on to say that their leases are current.
type earlyAck struct{ mutant }

func ackEarly(inner store.Store) store.Store { return earlyAck{mutant{inner}} }

func (s earlyAck) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	res, err := s.Store.Claim(ctx, req)
	var acks store.SettleRequest
	for _, d := range res.Deliveries {
		if d.Lease.Consumer == plain {
			acks.Outcomes = append(acks.Outcomes, store.Outcome{Lease: d.Lease, Action: store.Complete})
		}
	}
	if err == nil {
		_, err = s.Settle(ctx, acks)
	}
	return res, err
}

func (s earlyAck) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	_, err := s.Store.Renew(ctx, req)
	return store.FencedResult{}, err
}

// misshared breaks a rule of shares or holds, by altering what the store is asked.
type misshared struct {
	mutant
	store.Sharing
	store.Holds
	limit   func(*store.Limit)
	change  func(*store.HoldChange)
	outcome func(*store.Outcome)
	// freeRetries makes Spend take nothing, and blind makes Check find nothing.
	freeRetries, blind bool
}

func (s misshared) wrap(inner store.Store) store.Store {
	s.mutant, s.Sharing, s.Holds = mutant{inner}, inner.Capabilities().Sharing, inner.Capabilities().Holds
	return s
}

func (s misshared) Capabilities() store.Capabilities {
	caps := s.mutant.Capabilities()
	caps.Sharing, caps.Holds = s, s
	return caps
}

func (s misshared) SetShares(ctx context.Context, shares map[string]store.Share) error {
	altered := map[string]store.Share{}
	for name, share := range shares {
		if s.limit != nil {
			s.limit(&share.Consumer)
			s.limit(&share.Tenant)
		}
		altered[name] = share
	}
	return s.Sharing.SetShares(ctx, altered)
}

func (s misshared) Spend(ctx context.Context, req store.SpendRequest) (store.SpendResult, error) {
	if s.freeRetries {
		return store.SpendResult{}, nil
	}
	return s.Sharing.Spend(ctx, req)
}

func (s misshared) Change(ctx context.Context, changes []store.HoldChange) error {
	return s.Holds.Change(ctx, alter(changes, s.change))
}

func (s misshared) Check(ctx context.Context, req store.CheckRequest) (store.CheckResult, error) {
	if s.blind {
		return store.CheckResult{}, nil
	}
	return s.Holds.Check(ctx, req)
}

func (s misshared) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	req.Outcomes = alter(req.Outcomes, s.outcome)
	return s.Store.Settle(ctx, req)
}

// alter returns a copy of all, with change applied to each unless it is nil.
func alter[T any](all []T, change func(*T)) []T {
	all = slices.Clone(all)
	for i := 0; change != nil && i < len(all); i++ {
		change(&all[i])
	}
	return all
}

func onePlaceMore(l *store.Limit)    { l.Concurrency += min(l.Concurrency, 1) }
func halfAsFastAgain(l *store.Limit) { l.PerSecond *= 1.5 }

func halveHold(c *store.HoldChange)   { c.For /= 2 }
func endlessHold(c *store.HoldChange) { c.For *= 100_000 }

func chargeFailure(o *store.Outcome) {
	if o.Error == errDown.Error() {
		o.Counts.Failures += redeliveries / 2
	}
}

func chargeAttempt(o *store.Outcome) {
	if o.Error == errDown.Error() {
		o.Counts.Attempts++
	}
}

// misfeatured breaks a rule of batches, expiry, debounce, broadcasts or operators' actions.
type misfeatured struct {
	mutant
	caps     store.Capabilities
	delivery func(*store.Delivery)
	outcome  func(*store.Outcome)
	read     func(*store.ReadResult)
	// swallows names a consumer whose deliveries are completed in place of being handed out.
	swallows string
	// idle names the method of the Operator that reports success and does nothing.
	idle string
	// impatient makes SetDebounces store nothing.
	impatient bool
}

func (s misfeatured) wrap(inner store.Store) store.Store {
	s.mutant, s.caps = mutant{inner}, inner.Capabilities()
	return s
}

func (s misfeatured) Capabilities() store.Capabilities {
	caps := s.mutant.Capabilities()
	caps.Broadcasts, caps.Debouncer, caps.Operator = s, s, s
	return caps
}

func (s misfeatured) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	res, err := s.Store.Claim(ctx, req)
	res.Deliveries = slices.DeleteFunc(alter(res.Deliveries, s.delivery), func(d store.Delivery) bool {
		if d.Lease.Consumer == s.swallows {
			must(s.Store.Settle(context.Background(), store.SettleRequest{Outcomes: []store.Outcome{{Lease: d.Lease, Action: store.Complete}}}))
		}
		return d.Lease.Consumer == s.swallows
	})
	return res, err
}

func (s misfeatured) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	req.Outcomes = alter(req.Outcomes, s.outcome)
	return s.Store.Settle(ctx, req)
}

func (s misfeatured) SetDebounces(ctx context.Context, debounces map[string]store.Debounce) error {
	if s.impatient {
		return nil
	}
	return s.caps.Debouncer.SetDebounces(ctx, debounces)
}

func (s misfeatured) Read(ctx context.Context, req store.ReadRequest) (store.ReadResult, error) {
	res, err := s.caps.Broadcasts.Read(ctx, req)
	if s.read != nil && len(res.Broadcasts) > 0 {
		s.read(&res)
	}
	return res, err
}

func (s misfeatured) Cancel(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	if s.idle == "Cancel" {
		return store.ActResult{Marked: []string{tasks}}, nil
	}
	return s.caps.Operator.Cancel(ctx, req)
}

func (s misfeatured) RunNow(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	if s.idle == "RunNow" {
		return store.ActResult{Changed: []string{tasks}}, nil
	}
	return s.caps.Operator.RunNow(ctx, req)
}

func (s misfeatured) Erase(ctx context.Context, req store.EraseRequest) (store.EraseResult, error) {
	if s.idle == "Erase" {
		return store.EraseResult{Erased: 1}, nil
	}
	return s.caps.Operator.Erase(ctx, req)
}

func (s misfeatured) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	if s.idle == "Backfill" {
		return store.BackfillResult{}, nil
	}
	return s.caps.Operator.Backfill(ctx, req)
}

func buryRow(o *store.Outcome) {
	if o.Lease.Consumer == rows && o.Action == store.Complete {
		o.Action, o.Error = store.Bury, errBadRow.Error()
	}
}

func chargeRow(d *store.Delivery) {
	if d.Lease.Consumer == rows {
		d.Counts.Attempts++
	}
}

func chargeUnreadable(o *store.Outcome) {
	if strings.Contains(o.Error, "WithCodec") {
		o.Counts.Failures += redeliveries + 1
	}
}

func neverExpire(d *store.Delivery) { d.ExpiresIn = 0 }

func skipBroadcast(r *store.ReadResult)   { r.Broadcasts = r.Broadcasts[1:] }
func repeatBroadcast(r *store.ReadResult) { r.Broadcasts = append(r.Broadcasts, r.Broadcasts[0]) }
func claimGap(r *store.ReadResult)        { r.Gap = true }
