package memstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/turns"
	"github.com/msgflux-go/msgflux/store"
)

type sharing struct{ *Store }

// share is a consumer's [store.Share], with what it takes to keep to it.
type share struct {
	store.Share
	usage                                   // of the whole consumer
	leases  queue[*delivery]                // the running deliveries, by when their leases run out
	leaseOf map[*delivery]*entry[*delivery] // the entry of each in leases

	// The rest is used only while the share is Fair. See [tenant].
	tenants map[string]*tenant
	ready   map[string]*turns.Queue[*tenant] // for each type, those that may be given one now
	touched []*tenant                        // those that have changed since their last review
	reviews queue[*tenant]                   // by when time alone calls for another review
	idle    queue[*tenant]                   // by when Purge may forget them
	clock   int64                            // numbers the turns, and the tenants' arrivals
}

// usage is how much of a [store.Limit] is used up.
type usage struct {
	running int
	bucket  turns.Bucket
}

func (u *usage) full(l store.Limit) bool { return l.Concurrency > 0 && u.running >= l.Concurrency }

func (c *consumer) fair() bool { return c.share != nil && c.share.Fair }

func (c *consumer) shareInForce() store.Share {
	if c.share == nil {
		return store.Share{}
	}
	return c.share.Share
}

func (s sharing) SetShares(ctx context.Context, shares map[string]store.Share) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()

	for name, to := range shares {
		if c := s.consumer(name); c.shareInForce() != to {
			c.setShare(to)
		}
	}
	return nil
}

// setShare takes every delivery out of the due queues and puts it back under the
// new share. That sorts the backlog by tenant, and counts what is running.
func (c *consumer) setShare(to store.Share) {
	var backlog []*entry[*delivery]
	for _, q := range c.dueQueues() {
		backlog = append(backlog, q.entries...)
	}
	slices.SortFunc(backlog, (*entry[*delivery]).compare)
	for _, e := range backlog {
		e.value.dequeue()
	}

	next := &share{
		Share:   to,
		leaseOf: map[*delivery]*entry[*delivery]{},
		tenants: map[string]*tenant{},
		ready:   map[string]*turns.Queue[*tenant]{},
	}
	if c.share != nil {
		next.inherit(c.share)
	}
	if c.share = next; to == (store.Share{}) {
		c.share = nil
	}
	if !to.Fair {
		maps.DeleteFunc(c.holds, func(scope store.Scope, _ *hold) bool { return scope.OfTenant })
	}

	for _, e := range backlog {
		e.value.await(e.value.state, e.value.due)
	}
}

// inherit takes over the buckets and turns of the share before, so that a change of
// limits gives nobody a new burst.
func (sh *share) inherit(old *share) {
	sh.bucket, sh.clock = old.bucket, old.clock
	if !sh.Fair {
		return
	}
	for name, was := range old.tenants {
		t := sh.touch(name)
		t.bucket, t.lastTurn = was.bucket, was.lastTurn
	}
}

func (s sharing) Spend(ctx context.Context, req store.SpendRequest) (store.SpendResult, error) {
	if err := s.lock(ctx); err != nil {
		return store.SpendResult{}, err
	}
	defer s.mu.Unlock()

	c := s.consumers[req.Consumer]
	if c == nil || c.share == nil {
		return store.SpendResult{}, nil
	}
	sh, tenant := c.share, new(turns.Bucket)
	if sh.Tenant.PerSecond > 0 {
		tenant = &sh.touch(req.Tenant).bucket
	}
	return turns.Spend(sh.Share, &sh.bucket, tenant, time.Now()), nil
}

// takeTurn charges a claimed delivery to the buckets, and records its tenant's turn.
func (sh *share) takeTurn(tenant string, now time.Time) {
	sh.bucket.Take(sh.Consumer, now, 1)
	if sh.Fair {
		t := sh.touch(tenant)
		t.bucket.Take(sh.Tenant, now, 1)
		sh.clock++
		t.lastTurn = sh.clock
	}
}

// startRunning counts d against the limits on concurrency, until its lease runs out.
func (sh *share) startRunning(d *delivery) {
	sh.leaseOf[d] = sh.leases.push(d, d.due, d.message.seq)
	sh.count(d, +1)
}

// stopRunning gives d's place back, if it has one.
func (sh *share) stopRunning(d *delivery) {
	if e := sh.leaseOf[d]; e != nil {
		e.remove()
		delete(sh.leaseOf, d)
		sh.count(d, -1)
	}
}

func (sh *share) count(d *delivery, change int) {
	sh.running += change
	if sh.Fair {
		sh.touch(d.message.Tenant).running += change
	}
}

// catchUp brings c's share up to date. It looks only at the leases that have run out,
// and at the tenants for which something has changed.
func (c *consumer) catchUp(now time.Time) {
	sh := c.share
	for e := sh.leases.firstBy(now); e != nil; e = sh.leases.firstBy(now) {
		sh.stopRunning(e.value)
	}
	for _, t := range sh.touched {
		c.review(t, now)
	}
	sh.touched = nil
	for e := sh.reviews.firstBy(now); e != nil; e = sh.reviews.firstBy(now) {
		c.review(e.value, now)
	}
}
