package memstore

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// operator has Cancel and RunNow in this file, and the rest in erase.go and backfill.go.
type operator struct{ *Store }

func (s operator) Cancel(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	var res store.ActResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	for _, d := range s.actedOn(req) {
		switch {
		case d.state == store.DeadLettered:
		case s.cancel(d, now):
			res.Changed = append(res.Changed, d.consumer.name)
		default:
			res.Marked = append(res.Marked, d.consumer.name)
		}
	}
	return res, nil
}

// cancel ends d and reports true. If d is running, it only marks d for [Store.settle] to end.
func (s *Store) cancel(d *delivery, now time.Time) (ended bool) {
	if d.shownState(now) == store.Processing {
		d.consumer.marked[d] = true
		return false
	}
	s.finish(d, store.Cancelled, now)
	return true
}

func (s operator) RunNow(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	var res store.ActResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	if m := s.messages[req.ID]; m != nil && m.kind == scheduled && req.Consumer == "" {
		at := earlier(m.at, now.Truncate(time.Microsecond))
		hastened, _ := s.draftSchedule(store.ScheduleRequest{Message: m.Message, At: at}, nil)
		hastened.seq = m.seq // it keeps its place among those that are due at the same time
		s.put(hastened, now)
		res.Schedule = true
	}
	for _, d := range s.actedOn(req) {
		if d.state != store.Failed {
			continue
		}
		d.due = earlier(d.due, now)
		if l := d.line(); l == nil || l.first == d { // or else it still waits for its key
			d.await(store.Failed, d.due)
		}
		res.Changed = append(res.Changed, d.consumer.name)
	}
	return res, nil
}

// actedOn lists the unfinished deliveries that req names, by consumer.
func (s operator) actedOn(req store.ActRequest) []*delivery {
	m := s.messages[req.ID]
	if m == nil {
		return nil
	}
	all := slices.SortedFunc(slices.Values(m.deliveries), compareDeliveries)
	return slices.DeleteFunc(all, func(d *delivery) bool { return d.finished() || !selects(req.Consumer, d.consumer.name) })
}
