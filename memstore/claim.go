package memstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Claim implements [store.Store].
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	var res store.ClaimResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()
	until := now.Add(max(req.Duration, 1)) // or this claim would find its own leases lapsed

	for _, want := range req.Wants {
		c := s.consumers[want.Consumer]
		if c == nil || c.paused {
			continue
		}
		d := c.next(want.Types, now)
		for taken, size := 0, 0; d != nil && taken < want.Limit && size < want.MaxBytes; d = c.next(want.Types, now) {
			if d.state == store.Processing {
				d.counts.Lapses++
			}
			if d.leasedEarly() { // it has lapsed, and may not be the next of its key
				s.settle(d, store.Outcome{Action: store.Release, Counts: d.counts}, now)
				continue
			}
			res.Deliveries = append(res.Deliveries, c.give(d, req.Token, until, now))
			taken++
			size += len(d.message.Payload)
		}
		more := d != nil
		if more {
			res.More = append(res.More, c.name)
		}
		if c.gated() {
			gate := store.Gate{Consumer: c.name, Share: c.shareInForce()}
			if !more {
				gate.Next = c.untilNext(want.Types, now)
			}
			res.Gates = append(res.Gates, gate)
		}
	}
	return res, nil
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

// give leases d, charges it to c's share, and makes it the probe of the holds that cover it.
func (c *consumer) give(d *delivery, token int64, until, now time.Time) store.Delivery {
	d.lease(token, until)
	given := store.Delivery{
		Lease:   store.Lease{Consumer: c.name, Seq: d.message.seq, Token: token},
		Message: d.message.Message,
		Counts:  d.counts,
	}
	if h := c.ownHold(); h != nil {
		h.probe, given.ProbesConsumer = given.Lease, true
	}
	if c.share != nil {
		c.share.takeTurn(d.message.Tenant, now)
		if h := c.tenantHold(d.message.Tenant); h != nil {
			h.probe, given.ProbesTenant = given.Lease, true
		}
	}
	return given
}

// untilNext returns [store.Gate.Next], once a claim has taken all that it may.
func (c *consumer) untilNext(types []string, now time.Time) time.Duration {
	if !c.fair() && c.due.firstBy(now, types) == nil {
		return 0
	}
	wait, sh := c.untilProbe(c.ownHold(), now), c.share
	if sh == nil {
		return wait
	}
	if wait = max(wait, sh.bucket.UntilToken(sh.Consumer, now)); wait > 0 {
		return wait
	}
	// What is left waits for a place to come free, or for its tenant's token or hold.
	if e := sh.leases.first(); e != nil {
		wait = e.at.Sub(now)
	}
	if e := sh.reviews.first(); e != nil && (wait == 0 || e.at.Sub(now) < wait) {
		wait = e.at.Sub(now)
	}
	return wait
}
