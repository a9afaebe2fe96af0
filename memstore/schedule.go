package memstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type scheduler struct{ *Store }

func (s scheduler) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	if err := s.lock(ctx); err != nil {
		return store.Placement{}, err
	}
	defer s.mu.Unlock()

	m, placement := s.draftSchedule(req, s.messages[req.Message.ID])
	s.put(m, time.Now())
	return placement, nil
}

// draftSchedule builds a waiting schedule. It returns nil for a duplicate.
func (s *Store) draftSchedule(req store.ScheduleRequest, holder *message) (*message, store.Placement) {
	free := holder == nil || holder.kind == cancelled && !holder.madeBy(req) || holder.kind == scheduled && holder.Type == req.Message.Type
	if !free {
		return nil, holder.duplicate()
	}
	m := &message{Message: req.Message, kind: scheduled, seq: s.nextSeq(), at: req.At}
	m.DueAt = req.At
	return m, store.Placement{Status: store.Stored}
}

// madeBy reports whether req is a repeat of the call that scheduled m.
func (m *message) madeBy(req store.ScheduleRequest) bool {
	return m.Nonce == req.Message.Nonce && m.Type == req.Message.Type
}

func (s scheduler) Cancel(ctx context.Context, id string) (bool, error) {
	if err := s.lock(ctx); err != nil {
		return false, err
	}
	defer s.mu.Unlock()

	m := draftCancel(s.messages[id])
	s.put(m, time.Now())
	return m != nil, nil
}

// draftCancel builds what takes the place of a waiting schedule. It returns nil
// if holder is not one.
func draftCancel(holder *message) *message {
	if holder == nil || holder.kind != scheduled {
		return nil
	}
	return &message{Message: holder.Message, kind: cancelled, seq: holder.seq}
}

func (s scheduler) Promote(ctx context.Context, req store.PromoteRequest) (store.PromoteResult, error) {
	var res store.PromoteResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	// Sorting the due ones by type keeps those without a subscription out of the way.
	for e := s.future.firstBy(now); e != nil; e = s.future.firstBy(now) {
		e.remove()
		m := e.value
		m.entry = s.ripe.of(m.Type).push(m, m.at, m.seq)
	}
	if e := s.future.first(); e != nil {
		res.Next = e.at.Sub(now)
	}

	routed := slices.AppendSeq(slices.Collect(maps.Keys(s.routes)), maps.Keys(s.broadcastRoutes))
	var promoted []*message
	for e := s.ripe.firstBy(now, routed); e != nil && len(promoted) < req.Limit; e = s.ripe.firstBy(now, routed) {
		m, _ := s.draftInsert(e.value.Message, nil)
		s.put(m, now) // which takes the schedule out of its queue
		promoted = append(promoted, m)
	}
	res.Promoted, res.Waiting = len(promoted), s.waiting(promoted...)
	return res, nil
}
