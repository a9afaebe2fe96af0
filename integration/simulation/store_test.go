package simulation

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// linkedStore sends every call that a bus makes, to the store or to one of its
// capabilities, over a link.
type linkedStore struct {
	store.Admin // a bus calls only Announce

	link  *link
	inner store.Store
	caps  store.Capabilities
	plan  slotPlan
}

func newLinkedStore(inner store.Store, l *link, plan slotPlan) *linkedStore {
	return &linkedStore{Admin: inner.Capabilities().Admin, link: l, inner: inner, caps: inner.Capabilities(), plan: plan}
}

func (s *linkedStore) Capabilities() store.Capabilities {
	caps := store.Capabilities{Scheduler: s, Leaser: s, Wakeups: s, Transactions: s, Keys: s, Periodic: s, Admin: s, Fleet: s, Sharing: s, Holds: s}
	if s.link.node.world.features != nil {
		caps.Expiry, caps.Debouncer, caps.Broadcasts, caps.History = s.caps.Expiry, s, s, linkedHistory{s.caps.History, s.link}
		if !s.plan.noLeaser { // such a slot has no fast path at all
			caps.BatchCompleter = s
		}
	}
	if s.plan.noLeaser || s.caps.Leaser == nil {
		caps.Leaser = nil
	}
	if s.plan.noWakeups {
		caps.Wakeups = nil
	}
	return caps
}

func (s *linkedStore) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	res, err := send(ctx, s.link, "Subscribe", s.inner.Subscribe, req)
	if err == nil && len(res.All) > 0 {
		s.link.node.informed.Store(true)
	}
	return res, err
}

func (s *linkedStore) Declare(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
	return send(ctx, s.link, "Declare", s.caps.Fleet.Declare, req)
}

func (s *linkedStore) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	return send(ctx, s.link, "Insert", s.inner.Insert, req)
}

func (s *linkedStore) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	return send(ctx, s.link, "Insert", s.caps.Leaser.InsertLeased, req)
}

func (s *linkedStore) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	res, err := send(ctx, s.link, "Claim", s.inner.Claim, req)
	w := s.link.node.world
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, d := range res.Deliveries {
		if d.ProbesConsumer || d.ProbesTenant {
			w.probes[idOf(d.Message)] = w.now()
		}
	}
	return res, err
}

func (s *linkedStore) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	return send(ctx, s.link, "Renew", s.inner.Renew, req)
}

func (s *linkedStore) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	return send(ctx, s.link, "Settle", s.inner.Settle, req)
}

func (s *linkedStore) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	return send(ctx, s.link, "Purge", s.inner.Purge, req)
}

func (s *linkedStore) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	return send(ctx, s.link, "Schedule", s.caps.Scheduler.Schedule, req)
}

func (s *linkedStore) Cancel(ctx context.Context, id string) (bool, error) {
	return send(ctx, s.link, "Cancel", s.caps.Scheduler.Cancel, id)
}

func (s *linkedStore) Promote(ctx context.Context, req store.PromoteRequest) (store.PromoteResult, error) {
	return send(ctx, s.link, "Promote", s.caps.Scheduler.Promote, req)
}

func (s *linkedStore) Notify(ctx context.Context, consumers []string) error {
	return tell(ctx, s.link, "Notify", s.caps.Wakeups.Notify, consumers)
}

func (s *linkedStore) Listen(ctx context.Context, wake func([]string)) error {
	// Only connecting can be harmed; a lost wake-up is a harmed Notify.
	if _, err := call(ctx, s.link, "Listen", func(context.Context) (bool, error) { return true, nil }); err != nil {
		return err
	}
	return s.caps.Wakeups.Listen(ctx, wake)
}

func (s *linkedStore) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	return tell(ctx, s.link, "SetOrders", s.caps.Keys.SetOrders, orders)
}

func (s *linkedStore) Define(ctx context.Context, req store.DefineRequest) (store.PeriodicState, error) {
	return send(ctx, s.link, "Define", s.caps.Periodic.Define, req)
}

func (s *linkedStore) Fire(ctx context.Context, req store.FireRequest) (store.FireResult, error) {
	return send(ctx, s.link, "Fire", s.caps.Periodic.Fire, req)
}

func (s *linkedStore) Announce(ctx context.Context, req store.AnnounceRequest) error {
	return tell(ctx, s.link, "Announce", s.caps.Admin.Announce, req)
}

func (s *linkedStore) SetShares(ctx context.Context, shares map[string]store.Share) error {
	return tell(ctx, s.link, "SetShares", s.caps.Sharing.SetShares, shares)
}

func (s *linkedStore) Spend(ctx context.Context, req store.SpendRequest) (store.SpendResult, error) {
	return send(ctx, s.link, "Spend", s.caps.Sharing.Spend, req)
}

// Change tells the world of the holds that reach the store, whatever becomes of the reply.
func (s *linkedStore) Change(ctx context.Context, changes []store.HoldChange) error {
	w := s.link.node.world
	return tell(ctx, s.link, "Change", func(ctx context.Context, changes []store.HoldChange) error {
		err := s.caps.Holds.Change(ctx, changes)
		for _, c := range changes {
			if err == nil && c.Action != store.RenewHold {
				w.note(&w.holds, c.Scope, c.Action == store.RaiseHold)
			}
		}
		return err
	}, changes)
}

func (s *linkedStore) Check(ctx context.Context, req store.CheckRequest) (store.CheckResult, error) {
	return send(ctx, s.link, "Check", s.caps.Holds.Check, req)
}

func (s *linkedStore) Tenants(ctx context.Context, req store.HeldTenantsRequest) ([]store.Hold, error) {
	return send(ctx, s.link, "Tenants", s.caps.Holds.Tenants, req)
}

func (s *linkedStore) SetDebounces(ctx context.Context, debounces map[string]store.Debounce) error {
	return tell(ctx, s.link, "SetDebounces", s.caps.Debouncer.SetDebounces, debounces)
}

// Read sometimes finds that the log has lost what it had, as after a restore.
func (s *linkedStore) Read(ctx context.Context, req store.ReadRequest) (store.ReadResult, error) {
	res, err := send(ctx, s.link, "Read", s.caps.Broadcasts.Read, req)
	if w := s.link.node.world; len(res.Broadcasts) > 0 && w.journal.reads.Add(1) == w.features.lostRead {
		w.injected("%s finds a gap in the log", s.link.node.name)
		res.Broadcasts, res.Gap = nil, true
	}
	return res, err
}

func (s *linkedStore) CompleteAll(ctx context.Context, tx store.Tx, reqs []store.CompleteRequest) (bool, error) {
	return call(ctx, s.link, "CompleteAll", func(ctx context.Context) (bool, error) { return s.caps.BatchCompleter.CompleteAll(ctx, tx, reqs) })
}

type linkedHistory struct {
	store.History
	link *link
}

func (h linkedHistory) Record(ctx context.Context, req store.RecordRequest) error {
	return tell(ctx, h.link, "Record", h.History.Record, req)
}

func (s *linkedStore) Fates(ctx context.Context, receipts []store.Receipt) ([]store.Fate, error) {
	return send(ctx, s.link, "Fates", s.caps.Transactions.Fates, receipts)
}

func (s *linkedStore) Bind(tx store.Tx) (store.TxWriter, error) {
	inner, err := s.caps.Transactions.Bind(tx)
	return linkedWriter{s.link, inner}, err
}

type linkedWriter struct {
	link  *link
	inner store.TxWriter
}

func (w linkedWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	type reply struct {
		result  store.InsertResult
		receipt store.Receipt
	}
	r, err := call(ctx, w.link, "Tx.Insert", func(ctx context.Context) (r reply, err error) {
		r.result, r.receipt, err = w.inner.Insert(ctx, req)
		return r, err
	})
	return r.result, r.receipt, err
}

func (w linkedWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	return send(ctx, w.link, "Tx.Complete", w.inner.Complete, req)
}

func (w linkedWriter) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	return send(ctx, w.link, "Schedule", w.inner.Schedule, req)
}

func (w linkedWriter) Cancel(ctx context.Context, id string) (bool, error) {
	return send(ctx, w.link, "Cancel", w.inner.Cancel, id)
}
