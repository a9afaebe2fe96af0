package memstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// claim is one call of [Store.Claim], with the answer that it is building.
type claim struct {
	store      *Store
	token      int64
	now, until time.Time
	res        store.ClaimResult
}

// Claim implements [store.Store].
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	if err := s.lock(ctx); err != nil {
		return store.ClaimResult{}, err
	}
	defer s.mu.Unlock()
	now := time.Now()
	until := now.Add(max(req.Duration, 1)) // or this claim would find its own leases lapsed

	cl := claim{store: s, token: req.Token, now: now, until: until}
	for _, want := range req.Wants {
		c := s.consumers[want.Consumer]
		if c == nil || c.paused {
			continue
		}
		more := cl.take(c, want)
		if more {
			cl.res.More = append(cl.res.More, c.name)
		}
		if c.gated() || c.debounced() {
			gate := store.Gate{Consumer: c.name, Share: c.shareInForce()}
			if !more {
				gate.Next = c.untilNext(want.Types, now)
			}
			cl.res.Gates = append(cl.res.Gates, gate)
		}
	}
	return cl.res, nil
}

// take leases c's deliveries a batch at a time. Without [store.Want.Batch], each is a batch
// of its own. It reports whether a limit of the want left any behind.
func (cl *claim) take(c *consumer, want store.Want) (more bool) {
	for batches, size := 0, 0; ; {
		d := c.next(want.Types, cl.now)
		if d == nil {
			return false
		}
		if batches >= want.Limit || size >= want.MaxBytes || cl.res.Expired[c.name] >= maxExpired {
			return true
		}
		if !cl.vet(d) {
			continue
		}
		first := cl.give(d, false)
		batches++
		size += len(d.message.Payload)
		if want.Batch > 1 && !first.ProbesConsumer && !first.ProbesTenant {
			size += cl.fill(d.dueQueue(), want.Batch-1, want.MaxBytes-size)
		}
	}
}

// fill adds up to room deliveries to the batch that has just been begun, from the queue of
// its first. It returns the size of their payloads.
func (cl *claim) fill(q *queue[*delivery], room, maxBytes int) (size int) {
	for e := q.firstBy(cl.now); e != nil && room > 0 && size < maxBytes; e = q.firstBy(cl.now) {
		if d := e.value; cl.vet(d) {
			cl.give(d, true)
			room--
			size += len(d.message.Payload)
		}
	}
	return size
}

// vet reports whether d, which is due, can be leased. If not, it has ended d or put it back
// in its line.
func (cl *claim) vet(d *delivery) bool {
	if d.state == store.Processing {
		d.counts.Lapses++
	}
	switch {
	case d.consumer.marked[d]:
		cl.store.finish(d, store.Cancelled, cl.now)
	case d.leasedEarly(): // it has lapsed, and may not be the next of its key
		cl.store.settle(d, store.Outcome{Action: store.Release, Counts: d.counts}, cl.now)
	case d.expiresIn(cl.now) < 0:
		cl.store.finish(d, store.Expired, cl.now)
		if cl.res.Expired == nil {
			cl.res.Expired = map[string]int{}
		}
		cl.res.Expired[d.consumer.name]++
	default:
		return true
	}
	return false
}

// give leases d and adds it to the answer. The first of a batch is charged to the consumer's
// share, and becomes the probe of the holds that cover it.
func (cl *claim) give(d *delivery, joins bool) *store.Delivery {
	c := d.consumer
	cl.res.Deliveries = append(cl.res.Deliveries, store.Delivery{
		Lease:     store.Lease{Consumer: c.name, Seq: d.message.seq, Token: cl.token},
		Message:   d.message.Message,
		Counts:    d.counts,
		Joins:     joins,
		ExpiresIn: d.expiresIn(cl.now),
		Waited:    cl.now.Sub(d.due),
	})
	given := &cl.res.Deliveries[len(cl.res.Deliveries)-1]
	d.joins = joins
	d.lease(cl.token, cl.until)
	if joins {
		return given
	}
	if h := c.ownHold(); h != nil {
		h.probe, given.ProbesConsumer = given.Lease, true
	}
	if c.share != nil {
		c.share.takeTurn(d.message.Tenant, cl.now)
		if h := c.tenantHold(d.message.Tenant); h != nil {
			h.probe, given.ProbesTenant = given.Lease, true
		}
	}
	return given
}

// gated reports whether c has a share or is held as a whole.
func (c *consumer) gated() bool { return c.share != nil || c.ownHold() != nil }

// next returns the delivery that a claim takes next, or nil if it may take none.
func (c *consumer) next(types []string, now time.Time) *delivery {
	due, probing := c.due, c.ownHold() != nil
	if probing && c.untilProbe(c.ownHold(), now) > 0 {
		return nil
	}
	if sh := c.share; sh != nil {
		c.catchUp(now)
		if sh.full(sh.Consumer) || sh.bucket.Available(sh.Consumer, now) == 0 {
			return nil
		}
		if sh.Fair {
			t := sh.whoseTurn(types)
			if t == nil {
				return nil
			}
			due, probing = t.due, probing || c.tenantHold(t.name) != nil
		}
	}
	if probing {
		return chooseProbe(due, types, now)
	}
	if e := due.firstBy(now, types); e != nil {
		return e.value
	}
	return nil
}

// untilNext returns [store.Gate.Next], once a claim has taken all that it may.
func (c *consumer) untilNext(types []string, now time.Time) time.Duration {
	if !c.fair() && c.due.firstBy(now, types) == nil {
		if !c.debounced() {
			return 0
		}
		// A retry or a lapse may come before the next quiet key, but too early is allowed.
		return c.due.untilFirst(now, types)
	}
	wait, sh := c.untilProbe(c.ownHold(), now), c.share
	if sh == nil {
		return wait
	}
	if wait = max(wait, sh.bucket.UntilToken(sh.Consumer, now)); wait > 0 {
		return wait
	}
	// What is left waits for a place to come free, or for its tenant's token, hold or due time.
	if e := sh.leases.first(); e != nil {
		wait = e.at.Sub(now)
	}
	if e := sh.reviews.first(); e != nil && (wait == 0 || e.at.Sub(now) < wait) {
		wait = e.at.Sub(now)
	}
	return wait
}
