package memstore

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Backfill scans all messages in each call. An index by Seq would spare it that, but every
// insert would pay for it.
func (s operator) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	res := store.BackfillResult{Cursor: req.Cursor}
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	if req.Cursor == (store.BackfillCursor{}) {
		res.Cursor.Last = s.lastSeq
	}
	found := newPage(req.Limit, func(a, b *message) int { return cmp.Compare(a.seq, b.seq) })
	for _, m := range s.messages {
		if m.kind == inserted && m.seq > res.Cursor.After && m.seq <= res.Cursor.Last {
			found.add(m)
			res.Left++
		}
	}
	batch := found.sorted()
	if len(batch) > 0 {
		res.Cursor.After = batch[len(batch)-1].seq
	}
	res.Looked = len(batch)
	res.Left -= int64(len(batch))
	res.More = res.Left > 0

	c := s.consumers[req.Consumer]
	batch = slices.DeleteFunc(batch, func(m *message) bool {
		return !asksFor(req, m) || !s.routes.has(c, m.Type) || c.open[m.seq] != nil
	})
	if len(batch) > 0 && c.order == store.LatestOnly {
		batch = s.onlyNewest(batch)
	}
	for _, m := range batch {
		s.giveAgain(m, c, now)
	}
	res.Queued = len(batch)
	return res, nil
}

func asksFor(req store.BackfillRequest, m *message) bool {
	return selects(req.Type, m.Type) && within(m.PublishedAt, req.Since, req.Until)
}

// onlyNewest removes each message whose key has a newer retained one of its type.
func (s operator) onlyNewest(messages []*message) []*message {
	type keyOfType struct{ key, typ string }
	newest := map[keyOfType]int64{}
	for _, m := range messages {
		newest[keyOfType{m.Key, m.Type}] = m.seq
	}
	for _, m := range s.messages {
		key := keyOfType{m.Key, m.Type}
		if seq, wanted := newest[key]; wanted && m.kind == inserted && m.seq > seq {
			newest[key] = m.seq
		}
	}
	return slices.DeleteFunc(messages, func(m *message) bool {
		return m.Key != "" && m.seq < newest[keyOfType{m.Key, m.Type}]
	})
}

// giveAgain makes a fresh delivery of m for c, in the place of any that c has finished.
func (s operator) giveAgain(m *message, c *consumer, now time.Time) {
	d := &delivery{message: m, consumer: c, revived: true}
	m.deliveries = append(slices.DeleteFunc(m.deliveries, func(old *delivery) bool { return old.consumer == c }), d)
	m.unfinished++
	m.entry.remove() // out of Purge's reach
	s.admit(d, now)
}
