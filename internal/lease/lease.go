// Package lease is the table of the deliveries that this process has claimed.
//
// A lease is renewed from [Table.Hold] until its outcome has been written or given
// up, and its [Holder] is then told so, exactly once. A holder hears that its lease is
// lost no later than the store would let another process take it over. Outcomes are
// written in batches, in the order in which they were given, except that one which
// the store refuses holds back no other.
//
// The table's locks are never held during a call to the store. Of the callbacks, only
// [Holder.Lose] runs under one.
package lease

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

// NewToken returns a positive number that will not recur. Chance serves better than
// a sequence, which a failover can set back.
func NewToken() int64 { return rand.Int64N(math.MaxInt64) + 1 }

// Holder is the work that a lease is held for.
type Holder interface {
	// Lose stops the work, since another process may take it over. It must not block.
	Lose()
	// RunSuspect lets a suspect run, and reports false if it cannot. See [Table.QueueSuspect].
	RunSuspect() bool
	// Settled ends the lease. applied is false if the outcome changed nothing.
	Settled(outcome store.Outcome, applied bool)
}

// Lease is this process's hold on one delivery.
type Lease struct {
	store.Lease
	Counts store.Counts // as claimed
	Holder Holder
	// InTx is set once the holder's own transaction may have completed the delivery.
	InTx atomic.Bool

	lost    atomic.Bool // the holder has been told
	stale   atomic.Bool // a renewal found it not current
	suspect bool
	grant   *grant
	index   int // in grant.leases
}

// Lost reports whether another process may have the delivery. The store started the
// lease's time after this process asked for it, so the answer errs on the safe side.
func (l *Lease) Lost(now time.Time) bool { return l.lost.Load() || l.expired(now) }

func (l *Lease) expired(now time.Time) bool { return !now.Before(*l.grant.expires.Load()) }

func (l *Lease) lose() {
	l.lost.Store(true)
	l.Holder.Lose()
}

// grant is the leases that one request took for one consumer. They are renewed,
// and expire, together.
type grant struct {
	leases  []*Lease // nil where one has ended
	open    int
	expires atomic.Pointer[time.Time]
	timer   *time.Timer
}

// Config is what a [Table] needs.
type Config struct {
	Store    store.Store
	Holds    store.Holds   // needed only for outcomes that change holds
	Duration time.Duration // of a lease
	// Ping returns nil if the store is there.
	Ping func(context.Context) error
	// Wake is told of consumers for which an outcome may have made work claimable.
	Wake              func(consumers []string)
	Renewing, Writing *loop.Outage
	// Leased, if not nil, is poked when the table stops being empty.
	Leased loop.Signal
}

// Table is safe for concurrent use. RunRenewals and RunWriter must both be running.
type Table struct {
	cfg    Config
	writer writer
	trials trials

	mu      sync.Mutex
	grants  map[*grant]struct{}
	renewed time.Time // when a renewal last succeeded
}

// NewTable returns an empty table.
func NewTable(cfg Config) *Table {
	return &Table{cfg: cfg, grants: map[*grant]struct{}{}, writer: writer{arrived: loop.NewSignal(), emptied: loop.NewSignal()}}
}

// Hold adds leases that were asked for at the given time. It keeps the slice.
func (t *Table) Hold(leases []*Lease, sent time.Time) {
	if len(leases) == 0 {
		return
	}
	g := &grant{leases: leases, open: len(leases)}
	for i, l := range leases {
		l.grant, l.index = g, i
	}
	expires := sent.Add(t.cfg.Duration)
	g.expires.Store(&expires)

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.grants[g] = struct{}{}; len(t.grants) == 1 {
		t.cfg.Leased.Poke()
	}
	g.timer = time.AfterFunc(time.Until(expires), func() { t.expire(g) })
}

// Holders returns those of the leases that are being renewed.
func (t *Table) Holders() (holders []Holder) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for g := range t.grants {
		for _, l := range g.leases {
			if l != nil {
				holders = append(holders, l.Holder)
			}
		}
	}
	return holders
}

// forget stops renewing a lease.
func (t *Table) forget(l *Lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	g := l.grant
	if g.leases[l.index] == nil {
		return
	}
	g.leases[l.index] = nil
	if g.open--; g.open == 0 {
		g.timer.Stop()
		delete(t.grants, g)
	}
}

// expire tells a grant's holders to stop. Renewal goes on: if nobody has taken the
// leases over yet, it keeps others away until the handlers have returned.
func (t *Table) expire(g *grant) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, l := range g.leases {
		if l != nil {
			l.lose()
		}
	}
}

// RunRenewals renews each lease when a third of it has passed, which leaves time for
// one renewal to stall and for another to succeed. It returns when ctx ends.
func (t *Table) RunRenewals(ctx context.Context) {
	defer t.stopTimers()
	timeout := min(max(t.cfg.Duration/3, 500*time.Millisecond), loop.StoreTimeout)
	for wait := t.cfg.Duration / 6; loop.Sleep(ctx, wait); {
		began := time.Now()
		var retryIn time.Duration
		if grants, leases := t.due(began); len(leases) == 0 {
			t.cfg.Renewing.Idle()
		} else {
			retryIn = t.cfg.Renewing.Note(ctx, loop.Within(ctx, timeout, func(ctx context.Context) error { return t.renew(ctx, grants, leases) }))
		}
		if wait = t.cfg.Duration/6 - time.Since(began); retryIn > 0 {
			wait = min(wait, retryIn)
		}
	}
}

func (t *Table) due(now time.Time) (grants []*grant, leases []*Lease) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for g := range t.grants {
		if g.expires.Load().Sub(now) <= t.cfg.Duration*2/3 {
			grants, leases = append(grants, g), append(leases, g.leases...)
		}
	}
	return grants, slices.DeleteFunc(leases, func(l *Lease) bool { return l == nil })
}

func (t *Table) renew(ctx context.Context, grants []*grant, leases []*Lease) error {
	req := store.RenewRequest{Leases: make([]store.Lease, len(leases)), Duration: t.cfg.Duration}
	for i, l := range leases {
		req.Leases[i] = l.Lease
	}
	expires := time.Now().Add(t.cfg.Duration)
	res, err := t.cfg.Store.Renew(ctx, req)
	if err != nil {
		return err
	}

	stale := setOf(res.Stale)
	for _, l := range leases {
		if !stale[l.Lease] {
			continue
		}
		t.forget(l)
		l.stale.Store(true)
		// A handler that has committed its own completion has lost nothing.
		if !l.InTx.Load() {
			l.lose()
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.renewed = time.Now()
	for _, g := range grants {
		if g.expires.Store(&expires); g.open > 0 {
			g.timer.Reset(time.Until(expires))
		}
	}
	return nil
}

func (t *Table) stopTimers() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for g := range t.grants {
		g.timer.Stop()
	}
}

func setOf(leases []store.Lease) map[store.Lease]bool {
	set := make(map[store.Lease]bool, len(leases))
	for _, l := range leases {
		set[l] = true
	}
	return set
}
