package memstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Purge implements [store.Store]. It looks at finished messages only, so it
// needs no cursor.
func (s *Store) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	var res store.PurgeResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	maps.DeleteFunc(s.announcements, func(_ string, a announcement) bool { return !a.current(now) })
	maps.DeleteFunc(s.declarations, func(_ string, d declaration) bool { return !d.current(now) })
	s.log.purge(now)
	for _, c := range s.consumers {
		if c.gated() {
			c.liftForgotten(now)
			c.forgetIdleTenants(now)
		}
	}

	var kept []*message
	cutoff := now.Add(-req.OlderThan)
	for e := s.finished.firstBy(cutoff); e != nil; e = s.finished.firstBy(cutoff) {
		if res.Removed >= req.Limit {
			res.More = true
			break
		}
		e.remove()
		if m := e.value; now.Sub(m.at) < s.retention(m) {
			kept = append(kept, m)
		} else {
			delete(s.messages, m.ID)
			res.Removed++
		}
	}
	for _, m := range kept {
		s.retire(m)
	}
	return res, nil
}

// retention is the longest time for which one of m's consumers wants it kept.
func (s *Store) retention(m *message) time.Duration {
	var longest time.Duration
	for _, d := range m.deliveries {
		longest = max(longest, d.consumer.retention)
	}
	if m.kind == cancelled {
		for _, c := range slices.Concat(s.routes[m.Type], s.broadcastRoutes[m.Type]) {
			longest = max(longest, c.retention)
		}
	}
	return longest
}

// retire hands a finished message over to Purge.
func (s *Store) retire(m *message) {
	m.entry = s.finished.push(m, m.at, m.seq)
}
