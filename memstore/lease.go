package memstore

import (
	"context"
	"fmt"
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

	for _, want := range req.Wants {
		c := s.consumers[want.Consumer]
		if c == nil || c.paused {
			continue
		}
		taken, more := s.takeDue(c, want, now)
		for _, d := range taken {
			if d.state == store.Processing {
				d.counts.Lapses++
			}
			d.lease(req.Token, now.Add(req.Duration))
			res.Deliveries = append(res.Deliveries, store.Delivery{
				Lease:   store.Lease{Consumer: c.name, Seq: d.message.seq, Token: req.Token},
				Message: d.message.Message,
				Counts:  d.counts,
			})
		}
		if more {
			res.More = append(res.More, c.name)
		}
	}
	return res, nil
}

// takeDue removes what want asks for from the due queues, and reports whether a
// limit left any behind.
func (s *Store) takeDue(c *consumer, want store.Want, now time.Time) (taken []*delivery, more bool) {
	for size := 0; ; {
		e := c.due.firstBy(now, want.Types)
		if e == nil || len(taken) >= want.Limit || size >= want.MaxBytes {
			return taken, e != nil
		}
		if d := e.value; d.leasedEarly() { // it has lapsed, and may not be the next of its key
			d.counts.Lapses++
			s.settle(d, store.Outcome{Action: store.Release, Counts: d.counts}, now)
			continue
		}
		e.remove()
		taken = append(taken, e.value)
		size += len(e.value.message.Payload)
	}
}

// Renew implements [store.Store].
func (s *Store) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	var res store.FencedResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	until := time.Now().Add(req.Duration)

	for _, lease := range req.Leases {
		if d := s.held(lease); d != nil {
			d.lease(lease.Token, until)
		} else {
			res.Stale = append(res.Stale, lease)
		}
	}
	return res, nil
}

// Settle implements [store.Store].
func (s *Store) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	var res store.FencedResult
	for _, o := range req.Outcomes {
		if o.Action < store.Complete || o.Action > store.Keep {
			return res, fmt.Errorf("memstore: unknown action %d: %w", o.Action, store.ErrRejected)
		}
	}
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	for _, o := range req.Outcomes {
		if d := s.held(o.Lease); d != nil {
			s.settle(d, o, now)
		} else {
			res.Stale = append(res.Stale, o.Lease)
		}
	}
	return res, nil
}

func (s *Store) settle(d *delivery, o store.Outcome, now time.Time) {
	d.counts = o.Counts
	switch o.Action {
	case store.Keep:
		return
	case store.Complete:
		s.finish(d, store.Completed, now)
		return
	case store.Fail:
		d.recordError(o.Error, now)
		d.await(store.Failed, now.Add(o.Delay))
	case store.Bury:
		d.recordError(o.Error, now)
		d.bury(now)
	case store.Release:
		d.await(store.Pending, d.message.at)
	}
	s.supersedeIfOld(d, now) // its lease protected it until now
	d.fallIn(now)
}

// held is the fence: it returns the delivery if the lease is current, or else nil.
func (s *Store) held(lease store.Lease) *delivery {
	if d := s.unfinished(lease.Consumer, lease.Seq); d != nil && d.state == store.Processing && d.token == lease.Token {
		return d
	}
	return nil
}

// unfinished returns the delivery, or nil if it is finished or unknown.
func (s *Store) unfinished(consumer string, seq int64) *delivery {
	if c := s.consumers[consumer]; c != nil {
		return c.open[seq]
	}
	return nil
}
