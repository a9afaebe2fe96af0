package msgflux

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// lease is this process's hold on a durable job.
type lease struct {
	store.Lease
	counts store.Counts // as claimed
	job    *job
	inTx   atomic.Bool // the handler has called CompleteInTx
	stale  atomic.Bool // a renewal found it no longer current

	grant *grant
	index int // in grant.leases
}

// expired reports whether the lease may have lapsed. The store started its time
// after this process asked for it, so the answer errs on the safe side.
func (l *lease) expired(now time.Time) bool { return !now.Before(*l.grant.expires.Load()) }

// leaseLost reports whether another process may have the durable job by now.
func (j *job) leaseLost() bool {
	return j.lease.expired(time.Now()) || errors.Is(j.ctx.interruption(), ErrLeaseLost)
}

// grant is the leases that one request took for one consumer. They are renewed,
// and expire, together.
type grant struct {
	leases  []*lease // nil where one has ended
	open    int
	expires atomic.Pointer[time.Time]
	timer   *time.Timer
}

// leaseKeeper renews the leases that this process holds, and cancels the jobs of
// those that it loses.
type leaseKeeper struct {
	store    store.Store
	duration time.Duration
	outage   *outage

	mu      sync.Mutex
	grants  map[*grant]struct{}
	renewed time.Time // when a renewal last succeeded
}

func (k *leaseKeeper) lastRenewal() time.Time {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.renewed
}

// hold starts to keep the leases of jobs that were asked for at the given time.
func (k *leaseKeeper) hold(jobs []*job, sent time.Time) {
	if len(jobs) == 0 {
		return
	}
	g := &grant{leases: make([]*lease, len(jobs)), open: len(jobs)}
	for i, j := range jobs {
		g.leases[i], j.lease.grant, j.lease.index = j.lease, g, i
	}
	expires := sent.Add(k.duration)
	g.expires.Store(&expires)

	k.mu.Lock()
	defer k.mu.Unlock()
	k.grants[g] = struct{}{}
	g.timer = time.AfterFunc(time.Until(expires), func() { k.expire(g) })
}

// forget stops renewing a lease.
func (k *leaseKeeper) forget(l *lease) {
	k.mu.Lock()
	defer k.mu.Unlock()
	g := l.grant
	if g.leases[l.index] == nil {
		return
	}
	g.leases[l.index] = nil
	if g.open--; g.open == 0 {
		g.timer.Stop()
		delete(k.grants, g)
	}
}

// expire cancels a grant's jobs. Their renewal goes on: if nobody has taken them
// over yet, it keeps others away until the handlers have returned.
func (k *leaseKeeper) expire(g *grant) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, l := range g.leases {
		if l != nil {
			l.job.ctx.cancel(ErrLeaseLost)
		}
	}
}

// run renews each lease when a third of it has passed, which leaves time for a
// renewal to stall and for another to succeed.
func (k *leaseKeeper) run(ctx context.Context) {
	defer k.stopTimers()
	timeout := min(max(k.duration/3, 500*time.Millisecond), storeTimeout)
	for wait := k.duration / 6; sleep(ctx, wait); {
		began := time.Now()
		grants, leases := k.due(began)
		var retryIn time.Duration
		if len(leases) > 0 {
			retryIn = k.outage.note(ctx, within(ctx, timeout, func(ctx context.Context) error {
				return k.renew(ctx, grants, leases)
			}))
		} else {
			k.outage.idle()
		}
		if wait = k.duration/6 - time.Since(began); retryIn > 0 {
			wait = min(wait, retryIn)
		}
	}
}

func (k *leaseKeeper) due(now time.Time) (grants []*grant, leases []*lease) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for g := range k.grants {
		if g.expires.Load().Sub(now) <= k.duration*2/3 {
			grants, leases = append(grants, g), append(leases, g.leases...)
		}
	}
	return grants, slices.DeleteFunc(leases, func(l *lease) bool { return l == nil })
}

func (k *leaseKeeper) renew(ctx context.Context, grants []*grant, leases []*lease) error {
	req := store.RenewRequest{Leases: make([]store.Lease, len(leases)), Duration: k.duration}
	for i, l := range leases {
		req.Leases[i] = l.Lease
	}
	expires := time.Now().Add(k.duration)
	res, err := k.store.Renew(ctx, req)
	if err != nil {
		return err
	}

	stale := setOf(res.Stale)
	for _, l := range leases {
		if !stale[l.Lease] {
			continue
		}
		k.forget(l)
		l.stale.Store(true)
		// A handler that has committed its own completion has lost nothing.
		if !l.inTx.Load() {
			l.job.ctx.cancel(ErrLeaseLost)
		}
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.renewed = time.Now()
	for _, g := range grants {
		if g.expires.Store(&expires); g.open > 0 {
			g.timer.Reset(time.Until(expires))
		}
	}
	return nil
}

func (k *leaseKeeper) stopTimers() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for g := range k.grants {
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
