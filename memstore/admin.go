package memstore

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// admin has its writes in this file, and its reads in inspect.go and deadletters.go.
type admin struct{ *Store }

// announcement is what one process last said that it serves.
type announcement struct {
	serves []store.Subscription
	until  time.Time
}

func (a announcement) current(now time.Time) bool { return now.Before(a.until) }

func (s admin) Announce(ctx context.Context, req store.AnnounceRequest) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()

	s.announcements[req.Process] = announcement{serves: req.Serves, until: time.Now().Add(req.Duration)}
	return nil
}

func (s admin) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return s.changeDead(ctx, refs, func(d *delivery, now time.Time) {
		d.counts.Failures, d.counts.Lapses = 0, 0
		d.revived, d.made = true, now
		delete(d.consumer.dead, d)
		d.enter(now)
	})
}

func (s admin) Discard(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return s.changeDead(ctx, refs, func(d *delivery, now time.Time) {
		s.finish(d, store.Discarded, now)
	})
}

// changeDead applies change to those of refs that are dead letters, and counts them.
func (s admin) changeDead(ctx context.Context, refs []store.DeliveryRef, change func(*delivery, time.Time)) (int, error) {
	if err := s.lock(ctx); err != nil {
		return 0, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	changed := 0
	// In Seq order, or a later letter could become first in an empty line.
	for _, ref := range slices.SortedFunc(slices.Values(refs), compareRefs) {
		if d := s.unfinished(ref.Consumer, ref.Seq); d != nil && d.state == store.DeadLettered {
			change(d, now)
			changed++
		}
	}
	return changed, nil
}

func (s admin) SetPaused(ctx context.Context, consumer string, paused bool) (bool, error) {
	if err := s.lock(ctx); err != nil {
		return false, err
	}
	defer s.mu.Unlock()

	c := s.consumers[consumer]
	if len(s.routes.typesOf(c)) == 0 {
		return false, nil
	}
	c.paused = paused
	return true, nil
}

// Unsubscribe does all its work in one batch.
func (s admin) Unsubscribe(ctx context.Context, req store.UnsubscribeRequest) (store.UnsubscribeResult, error) {
	var res store.UnsubscribeResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	c := s.consumers[req.Consumer]
	if c == nil {
		return res, nil
	}
	res.Ended = s.routes.remove(c, req.Type) + s.broadcastRoutes.remove(c, req.Type)
	for _, d := range c.open {
		if selects(req.Type, d.message.Type) {
			s.finish(d, store.Discarded, now)
			res.Discarded++
		}
	}
	if len(s.routes.typesOf(c)) == 0 {
		c.paused = false
		for scope := range c.holds {
			c.lift(scope)
		}
	}
	return res, nil
}

// selects reports whether an optional filter lets a value through.
func selects[T ~string](filter, value T) bool { return filter == "" || filter == value }

// within reports whether t is from since on and before until. A zero time is no bound.
func within(t, since, until time.Time) bool {
	return (since.IsZero() || !t.Before(since)) && (until.IsZero() || t.Before(until))
}
