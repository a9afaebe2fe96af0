package memstore

import (
	"cmp"
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type periodic struct{ *Store }

// mark is how far a periodic message has been published.
type mark struct {
	owner string // the message type that the name belongs to
	spec  string
	at    time.Time
	fired time.Time // the Due of the latest occurrence, or zero
}

func (s periodic) Define(ctx context.Context, req store.DefineRequest) (store.PeriodicState, error) {
	if err := s.lock(ctx); err != nil {
		return store.PeriodicState{}, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	m, defined := s.marks[req.Name]
	m.owner = cmp.Or(m.owner, req.Type)
	if selects(req.Type, m.owner) && (!defined || m.spec != req.Spec) {
		m.spec = req.Spec
		if now.After(m.at) {
			m.at = now
		}
	}
	s.marks[req.Name] = m
	return store.PeriodicState{Mark: m.at, Now: now, Type: m.owner}, nil
}

func (s periodic) Fire(ctx context.Context, req store.FireRequest) (store.FireResult, error) {
	var res store.FireResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	m, defined := s.marks[req.Name]
	if defined && req.Due.After(m.at) && !req.Due.After(now) {
		m.at, m.fired = req.Due, req.Due
		s.marks[req.Name] = m
		req.Message.DueAt = req.Due
		msg, _ := s.draftInsert(req.Message, s.messages[req.Message.ID])
		s.put(msg, now)
		res.Fired, res.Waiting = true, s.waiting(msg)
	}
	res.PeriodicState = store.PeriodicState{Mark: m.at, Now: now}
	return res, nil
}
