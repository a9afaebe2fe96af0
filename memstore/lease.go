package memstore

import (
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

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
		if o.Action < store.Complete || o.Action > store.Expire {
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
	if d.consumer.marked[d] && o.Action != store.Keep && o.Action != store.Complete {
		s.finish(d, store.Cancelled, now)
		return
	}
	switch o.Action {
	case store.Keep:
		return
	case store.Complete:
		s.finish(d, store.Completed, now)
		return
	case store.Expire:
		if o.Error != "" {
			d.recordError(o.Error, now)
		}
		s.finish(d, store.Expired, now)
		return
	case store.Fail:
		d.recordError(o.Error, now)
		d.await(store.Failed, now.Add(o.Delay))
	case store.Bury:
		d.recordError(o.Error, now)
		d.bury(now)
	case store.Release:
		d.await(store.Pending, d.made)
	}
	s.supersedeIfOld(d, now) // its lease protected it until now
	d.fallIn(now)
}

// held is the fence: it returns the delivery if the lease is current, or else nil.
func (s *Store) held(lease store.Lease) *delivery {
	if d := s.unfinished(lease.Consumer, lease.Seq); d.leasedBy(lease.Token) {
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
