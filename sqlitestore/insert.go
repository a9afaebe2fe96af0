package sqlitestore

import (
	"context"
	"slices"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// A rollback takes the counter back. Starting from the clock keeps the
	// numbers that it had given out from being used again.
	reserveSeqs = `
		INSERT INTO msgflux_sequence (id, last) VALUES (1, ?1 + ?2)
		ON CONFLICT DO UPDATE SET last = max(last, ?1) + ?2
		RETURNING last - ?2 + 1`

	insertMessage = `
		INSERT OR FAIL INTO msgflux_messages
			(seq, stored_at, consumers, id, type, key, nonce, published_at, encoding, headers, payload)
		VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
		ON CONFLICT (id) DO NOTHING`

	insertAttributes = `INSERT INTO msgflux_attributes (seq, tenant, due_at, ttl) VALUES (?, ?, ?, nullif(?, 0))`

	// contentColumns is what scanContent reads, and messageColumns what scanMessage reads.
	contentColumns = `m.id, m.type, m.key, m.nonce, m.published_at, m.encoding, m.headers, m.payload`
	messageColumns = contentColumns + `, (SELECT seq FROM msgflux_attributes WHERE seq = m.seq)`
)

// Insert implements [store.Store].
func (s *Store) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	res, err := leaser{s.db}.InsertLeased(ctx, store.LeasedInsertRequest{InsertRequest: req})
	return res.InsertResult, err
}

type leaser struct{ db *database }

func (l leaser) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	var res store.LeasedInsertResult
	err := l.db.write(ctx, synced, func(s *session) { res = insertOffered(s, req, nil) })
	return answer("insert", res, err)
}

// insert takes the due time of an occurrence, and nil for other messages.
func insert(s *session, due *time.Time, messages ...store.Message) store.InsertResult {
	return insertOffered(s, store.LeasedInsertRequest{InsertRequest: store.InsertRequest{Messages: messages}}, due).InsertResult
}

func insertOffered(s *session, req store.LeasedInsertRequest, due *time.Time) store.LeasedInsertResult {
	var res store.LeasedInsertResult
	res.Placements = make([]store.Placement, len(req.Messages))
	offered, taken := map[string][]int{}, map[string][]int{}
	for _, offer := range req.Offers {
		offered[offer.Consumer] = offer.Messages
	}
	router := newRouter(s)
	first := s.integer(reserveSeqs, s.now, len(req.Messages))
	for i, m := range req.Messages {
		seq, to := first+int64(i), router.fanOut(m.Type)
		if len(to.routes)+len(to.readers) == 0 {
			res.Placements[i] = store.Placement{Status: store.Unrouted}
			continue
		}
		if !putMessage(s, seq, to.consumers, m, due) {
			res.Placements[i] = duplicate(s, m.ID)
			if res.Placements[i].HolderNonce != m.Nonce {
				res.Placements[i].Holder = loadMessage(s, m.ID)
			}
			continue
		}
		res.Placements[i] = store.Placement{Status: store.Stored, Seq: seq}
		router.broadcast(to, seq)
		for _, r := range to.routes {
			if _, ok := slices.BinarySearch(offered[r.name], i); ok && !r.declines && !r.linesUp(m.Key) {
				router.lease(r, seq, req.Token, req.Duration)
				taken[r.name] = append(taken[r.name], i)
			} else {
				router.deliver(r, seq, m.Key)
			}
		}
	}
	res.Waiting = router.finish()
	for _, offer := range req.Offers {
		if indexes := taken[offer.Consumer]; indexes != nil {
			res.Leased = append(res.Leased, store.Offer{Consumer: offer.Consumer, Messages: indexes})
		}
	}
	return res
}

// putMessage reports false if the id is taken. due is nil but for a schedule or an occurrence.
func putMessage(s *session, seq int64, consumers string, m store.Message, due *time.Time) bool {
	stored := s.exec(insertMessage, seq, s.now, consumers, m.ID, m.Type, optional(m.Key), m.Nonce,
		m.PublishedAt.UnixMicro(), int(m.Encoding), m.Headers, m.Payload) == 1
	var dueAt any
	if due != nil {
		dueAt = due.UnixMicro()
	} else if m.TTL != 0 {
		dueAt = s.now
	}
	if stored && (m.Tenant != "" || dueAt != nil) {
		s.exec(insertAttributes, seq, optional(m.Tenant), dueAt, m.TTL.Microseconds())
	}
	return stored
}

func scanMessage(s *session, row *sqlite3.Stmt) store.Message {
	m := scanContent(row)
	if seq := row.ColumnInt64(8); seq != 0 {
		m = withAttributes(s, m, `SELECT tenant, due_at, ttl FROM msgflux_attributes WHERE seq = ?`, seq)
	}
	return m
}

// withAttributes adds the tenant, the due time and the TTL that a query selects.
func withAttributes(s *session, m store.Message, query string, seq int64) store.Message {
	for row := range s.rows(query, seq) {
		m.Tenant, m.DueAt, m.TTL = row.ColumnText(0), scanTime(row, 1), scanDuration(row, 2)
	}
	return m
}

func scanContent(row *sqlite3.Stmt) store.Message {
	return store.Message{
		ID:          row.ColumnText(0),
		Type:        row.ColumnText(1),
		Key:         row.ColumnText(2),
		Nonce:       row.ColumnInt64(3),
		PublishedAt: timeAt(row.ColumnInt64(4)),
		Encoding:    uint8(row.ColumnInt(5)),
		Headers:     row.ColumnBlob(6, nil),
		Payload:     row.ColumnBlob(7, nil),
	}
}

func loadMessage(s *session, id string) *store.Message {
	for row := range s.rows(`SELECT `+messageColumns+` FROM msgflux_messages m WHERE m.id = ?`, id) {
		return new(scanMessage(s, row))
	}
	return nil
}

// duplicate describes the holder of an id.
func duplicate(s *session, id string) store.Placement {
	p := store.Placement{Status: store.Duplicate}
	for row := range s.rows(`
		SELECT max(seq, 0), type, nonce, EXISTS (SELECT 1 FROM msgflux_schedules WHERE id = ?1 AND cancelled_at IS NOT NULL)
		FROM msgflux_messages WHERE id = ?1`, id) {
		p.Seq, p.HolderType, p.HolderNonce, p.HolderCancelled = row.ColumnInt64(0), row.ColumnText(1), row.ColumnInt64(2), row.ColumnBool(3)
	}
	return p
}
