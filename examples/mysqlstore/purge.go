package mysqlstore

import (
	"context"
	"fmt"

	"github.com/msgflux-go/msgflux/store"
)

// readPage takes no lock. A locking read would see messages that committed after the
// snapshot of its subquery, and take them for finished.
const (
	readPage = `
		SELECT id, seq, scheduled, cancelled, state_at <= ` + now + ` - ?,
			(SELECT 1 FROM msgflux_deliveries d WHERE d.seq = m.seq LIMIT 1) IS NULL
		FROM msgflux_messages m FORCE INDEX (by_seq)
		WHERE seq > ? ORDER BY seq LIMIT ?`
	findOldReceipts = `SELECT id FROM msgflux_receipts WHERE made_at < ` + now + ` - ? LIMIT ?`
)

// The last condition of each of these names a column outside the index. Without one the
// server may scan the whole index in spite of FORCE INDEX, and lock rows that are not in the list.
const (
	lockFinished   = `SELECT id FROM msgflux_messages FORCE INDEX (PRIMARY) WHERE id IN (%s) AND seq <= ? FOR UPDATE SKIP LOCKED`
	removeMessages = `DELETE m FROM msgflux_messages m FORCE INDEX (PRIMARY) WHERE id IN (%s) AND seq > 0`
	removeReceipts = `DELETE r FROM msgflux_receipts r FORCE INDEX (PRIMARY) WHERE id IN (%s) AND made_at > 0`
)

// Purge implements [store.Store]. A call looks at no more than Limit messages, however many
// have to stay. The cursor is the last Seq that it looked at.
func (s *Store) Purge(ctx context.Context, req store.PurgeRequest) (res store.PurgeResult, err error) {
	type row struct {
		id                                   string
		seq                                  int64
		scheduled, cancelled, old, delivered bool
	}
	err = transact(ctx, s.writes, func(q *session) {
		page := query(q, func(r *row) []any { return []any{&r.id, &r.seq, &r.scheduled, &r.cancelled, &r.old, &r.delivered} },
			readPage, req.OlderThan.Microseconds(), req.Cursor, req.Limit)
		res.Cursor, res.More = req.Cursor, len(page) == req.Limit
		var finished []string
		for _, r := range page {
			res.Cursor = r.seq
			if r.old && r.delivered && !r.scheduled {
				finished = append(finished, r.id)
			} else if !r.old && !r.scheduled && !r.cancelled {
				res.More = false // all later messages are too young as well
			}
		}
		lists(finished, "?", itself, func(list string, ids []any) {
			// An id that has been used again since has a higher Seq.
			res.Removed += remove(q, removeMessages, query(q, value[string], fmt.Sprintf(lockFinished, list), append(ids, res.Cursor)...))
		})
		receipts := query(q, value[string], findOldReceipts, store.ReceiptLife.Microseconds(), req.Limit)
		res.More = remove(q, removeReceipts, receipts) == req.Limit || res.More
	})
	return res, err
}

// remove runs a DELETE for the ids, and returns the number of rows that went.
func remove(q *session, statement string, ids []string) (removed int) {
	lists(ids, "?", itself, func(list string, args []any) { removed += int(q.exec(fmt.Sprintf(statement, list), args...)) })
	return removed
}
