package memstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

func (s operator) Erase(ctx context.Context, req store.EraseRequest) (store.EraseResult, error) {
	var res store.EraseResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	matching := s.withIDOrKey(req.ID, req.Key)
	for _, m := range s.log.messages {
		purged := !m.erased && s.messages[m.ID] != m // the log may keep a broadcast for longer
		if purged && (m.ID == req.ID || req.Key != "" && m.Key == req.Key) {
			matching = append(matching, m)
		}
	}
	found := newPage(req.Limit, newestFirst)
	for _, m := range matching {
		found.add(m)
	}
	batch := found.sorted()

	s.eraseHoldErrors(batch)
	for _, m := range batch {
		s.erase(m, now)
	}
	res.Erased, res.Left = len(batch), int64(len(matching)-len(batch))
	return res, nil
}

// erase frees m's id and empties m. Its running deliveries and the broadcast log may go on
// pointing to it, and nothing else does.
func (s *Store) erase(m *message, now time.Time) {
	m.erased = true
	m.entry.remove()
	if s.messages[m.ID] == m {
		delete(s.messages, m.ID)
	}
	for _, d := range m.deliveries {
		d.errors = nil
		if !d.finished() && !s.cancel(d, now) {
			d.stopBeingNewest()
		}
	}
	if m.unfinished == 0 {
		m.Message = store.Message{}
	} else { // a running delivery needs these to keep its places
		m.Message = store.Message{Type: m.Type, Key: m.Key, Tenant: m.Tenant}
	}
}

// eraseHoldErrors replaces each hold's error that came from one of the messages.
func (s *Store) eraseHoldErrors(messages []*message) {
	seqs, texts := map[int64]bool{}, map[string]bool{}
	for _, m := range messages {
		seqs[m.seq] = true
		for _, d := range m.deliveries {
			for _, f := range d.errors {
				texts[f.Error] = true
			}
		}
	}
	for _, c := range s.consumers {
		for _, h := range c.holds {
			if texts[h.Error] || seqs[h.errorSeq] {
				h.Error = store.ErasedError
			}
		}
	}
}

// erased reports whether d, which may be nil, is running for a message that has been erased.
func (d *delivery) erased() bool { return d != nil && d.message.erased }
