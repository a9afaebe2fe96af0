package memstore

import (
	"context"
	"maps"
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

	cutoff := now.Add(-req.OlderThan)
	for e := s.finished.firstBy(cutoff); e != nil; e = s.finished.firstBy(cutoff) {
		if res.Removed >= req.Limit {
			res.More = true
			break
		}
		e.remove()
		delete(s.messages, e.value.ID)
		res.Removed++
	}
	return res, nil
}

// retire hands a finished message over to Purge.
func (s *Store) retire(m *message) {
	m.entry = s.finished.push(m, m.at, m.seq)
}
