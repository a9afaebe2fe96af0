package msgfluxtest

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/store"
)

// spy is the store that the bus is given. It passes calls on to the memstore and
// records what they and the bus tell it.
type spy struct {
	store.Store
	caps    store.Capabilities // the memstore's
	bus     probe.Bus
	repeats repeats
	arrived chan struct{} // poked when messages grows

	// mu is held across the calls that move stored work from one state to another,
	// so that its holder finds each piece of work in one of them.
	mu        sync.Mutex
	activity  int // grows with every step of any message
	messages  int // published or promoted
	leased    map[store.Lease]store.Message
	failed    map[store.DeliveryRef]string // the message ids of those that wait for a redelivery
	held      map[string]heldBack          // by consumer, from its last claim
	published []store.Message
	dropped   []drop
	dead      []death
}

// heldBack records a claim which found that holds or a debounce keep back all of a consumer's work.
// That stays true until a message moves or their time is up.
type heldBack struct {
	activity int
	until    time.Time
}

type drop struct {
	msg              store.Message
	consumer, reason string
	err              error
}

type death struct {
	msg      store.Message
	outcome  store.Outcome
	expected bool
}

var _ probe.Observer = (*spy)(nil)

func newSpy(st store.Store) *spy {
	return &spy{
		Store: st, caps: st.Capabilities(), arrived: make(chan struct{}, 1),
		leased: map[store.Lease]store.Message{}, failed: map[store.DeliveryRef]string{}, held: map[string]heldBack{},
	}
}

func refOf(l store.Lease) store.DeliveryRef {
	return store.DeliveryRef{Seq: l.Seq, Consumer: l.Consumer}
}

func (s *spy) Capabilities() store.Capabilities {
	caps := s.caps
	caps.Leaser = s
	caps.Scheduler = spyScheduler{s.caps.Scheduler, s}
	caps.Transactions = repeatingTransactions{s.caps.Transactions, &s.repeats}
	caps.BatchCompleter = repeatingBatches{s.caps.BatchCompleter, &s.repeats}
	return caps
}

func (s *spy) Attach(bus probe.Bus) { s.bus = bus }

func (s *spy) Published(msg store.Message) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.published = append(s.published, msg)
	s.count(1)
}

func (s *spy) Dropped(consumer string, msg store.Message, reason string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.dropped = append(s.dropped, drop{msg, consumer, reason, err})
	s.activity++
}

// count notes n new messages. s.mu is held.
func (s *spy) count(n int) {
	s.messages += n
	s.activity += n
	select {
	case s.arrived <- struct{}{}:
	default:
	}
}

func (s *spy) counters() (activity, messages int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.activity, s.messages
}

func (s *spy) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	res, err := s.Store.Claim(ctx, req)
	for _, d := range res.Deliveries {
		s.leased[d.Lease] = d.Message
		delete(s.failed, refOf(d.Lease))
		s.activity++
	}
	for _, n := range res.Expired {
		s.activity += n
	}
	for _, g := range res.Gates {
		delete(s.held, g.Consumer)
		if until := time.Now().Add(g.Next); g.Next > 0 && len(res.Deliveries) == 0 && s.endsHold(ctx, g, until) {
			s.held[g.Consumer] = heldBack{s.activity, until}
		}
	}
	return res, err
}

// endsHold reports whether what a claim's gate waits for is the end of a hold, and not a token.
func (s *spy) endsHold(ctx context.Context, g store.Gate, at time.Time) bool {
	if g.Share.Consumer.PerSecond+g.Share.Tenant.PerSecond == 0 {
		return true
	}
	// The memstore fails only if ctx has ended, and then the claim has failed too.
	holds, _ := s.caps.Holds.Tenants(ctx, store.HeldTenantsRequest{Consumer: g.Consumer, Limit: math.MaxInt})
	consumers, _ := s.caps.Admin.Consumers(ctx)
	for _, c := range consumers {
		if c.Name == g.Consumer && c.Hold != nil {
			holds = append(holds, *c.Hold)
		}
	}
	return slices.ContainsFunc(holds, func(h store.Hold) bool { return h.Until.Sub(at).Abs() < time.Millisecond })
}

func (s *spy) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	res, err := s.caps.Leaser.InsertLeased(ctx, req)
	for _, offer := range res.Leased {
		for _, i := range offer.Messages {
			s.leased[store.Lease{Consumer: offer.Consumer, Seq: res.Placements[i].Seq, Token: req.Token}] = req.Messages[i]
			s.activity++
		}
	}
	return res, err
}

// Renew finds stale the leases that DeliverTwice has refused to complete, as it would after a real
// takeover. A batch then goes back whole, and is not tried again in parts.
func (s *spy) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	res, err := s.Store.Renew(ctx, req)
	res.Stale = append(res.Stale, s.repeats.refusedOf(req.Leases)...)
	return res, err
}

func (s *spy) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	outcomes, repeated := s.repeats.rewrite(req.Outcomes)
	res, err := s.Store.Settle(ctx, store.SettleRequest{Outcomes: outcomes})
	if err != nil {
		return res, err
	}
	s.activity++
	for _, o := range outcomes {
		switch msg := s.leased[o.Lease]; {
		case o.Action == store.Keep:
			continue
		case slices.Contains(res.Stale, o.Lease):
		case o.Action == store.Fail:
			s.failed[refOf(o.Lease)] = msg.ID
		case o.Action == store.Bury:
			s.dead = append(s.dead, death{msg: msg, outcome: o})
		}
		delete(s.leased, o.Lease)
	}
	if len(repeated) == 0 {
		return res, nil
	}
	// To the bus these look taken over, so it reports no failure for them.
	res.Stale = append(res.Stale, repeated...)
	return res, s.caps.Wakeups.Notify(context.WithoutCancel(ctx), nil)
}

type spyScheduler struct {
	store.Scheduler
	spy *spy
}

func (s spyScheduler) Promote(ctx context.Context, req store.PromoteRequest) (store.PromoteResult, error) {
	s.spy.mu.Lock()
	defer s.spy.mu.Unlock()
	res, err := s.Scheduler.Promote(ctx, req)
	s.spy.count(res.Promoted)
	return res, err
}
