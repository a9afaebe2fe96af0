package sqlitestore

import (
	"context"
	"slices"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// backfillBatch bounds the messages that one call looks at, and so the time for which it holds the lock.
const backfillBatch = 2000

const (
	// SQLite counts a whole table by its pages, without visiting the rows.
	countRetained = `SELECT (SELECT count(*) FROM msgflux_messages) - (SELECT count(*) FROM msgflux_schedules)`

	// With an upper bound too, stale statistics would more often make SQLite start at the first row.
	selectRetained = `SELECT seq, type, key, published_at, stored_at, consumers FROM msgflux_messages WHERE seq > ?1 ORDER BY seq LIMIT ?2`

	selectNewerRetained = `SELECT 1 FROM msgflux_messages` + byKey + ` WHERE key = ?1 AND seq > ?2 AND type = ?3`

	joinAudience = `
		UPDATE OR FAIL msgflux_messages SET consumers = json_insert(consumers, '$[#]', ?2)
		WHERE seq = ?1 AND NOT EXISTS (SELECT 1 FROM json_each(consumers) WHERE value = ?2)`

	insertExemption = `INSERT OR IGNORE INTO msgflux_exemptions (seq, consumer) SELECT seq, ?2` + withTTL + ` AND seq = ?1`
)

// retained is a message as a backfill finds it.
type retained struct {
	seq, publishedAt, storedAt  int64
	messageType, key, consumers string
}

func scanRetained(row *sqlite3.Stmt) retained {
	return retained{
		seq: row.ColumnInt64(0), messageType: row.ColumnText(1), key: row.ColumnText(2),
		publishedAt: row.ColumnInt64(3), storedAt: row.ColumnInt64(4), consumers: row.ColumnText(5),
	}
}

// Backfill counts the messages before it takes the lock.
func (o operator) Backfill(ctx context.Context, req store.BackfillRequest) (store.BackfillResult, error) {
	res := store.BackfillResult{Cursor: req.Cursor}
	if req.Cursor == (store.BackfillCursor{}) {
		err := o.db.read(ctx, o.db.reports, func(s *session) {
			res.Cursor.Last, res.Left = s.integer(selectLastSeq), s.integer(countRetained)
		})
		if err != nil {
			return store.BackfillResult{}, named("backfill", err)
		}
	}
	limit := min(max(req.Limit, 0), backfillBatch)
	since, until := bounds(req.Since, req.Until)
	err := o.db.write(ctx, synced, func(s *session) {
		batch := collect(s.rows(selectRetained, max(res.Cursor.After, 0), limit+1), scanRetained)
		batch = slices.DeleteFunc(batch, func(m retained) bool { return m.seq > res.Cursor.Last })
		router := newRouter(s)
		for _, m := range firstOf(batch, limit) {
			res.Cursor.After = m.seq
			res.Looked++
			if m.publishedAt < since || m.publishedAt >= until || req.Type != "" && req.Type != m.messageType {
				continue
			}
			routes := router.fanOut(m.messageType).routes
			if i := slices.IndexFunc(routes, func(r route) bool { return r.name == req.Consumer }); i >= 0 && m.giveAgain(router, routes[i]) {
				res.Queued++
			}
		}
		router.finish()
		res.More, res.Left = len(batch) > limit, max(res.Left-int64(res.Looked), 0)
	})
	return answer("backfill", res, err)
}

// giveAgain makes a fresh delivery of the message, unless the consumer has no use for one.
func (m retained) giveAgain(r *router, to route) bool {
	s := r.s
	if s.exists(selectDelivery, m.seq, to.consumer) ||
		to.order == store.LatestOnly && m.key != "" && s.exists(selectNewerRetained, m.key, m.seq, m.messageType) {
		return false
	}
	s.exec(`DELETE FROM msgflux_purgeable WHERE consumers = ? AND stored_at = ? AND seq = ?`, m.consumers, m.storedAt, m.seq)
	if s.exec(joinAudience, m.seq, to.consumer) == 0 { // it has had the message before
		s.exec(`DELETE FROM msgflux_finished`+thisDelivery, m.seq, to.consumer)
		s.exec(`DELETE FROM msgflux_errors`+byErrorSource+thisDelivery, m.seq, to.consumer)
		s.exec(deleteMark, m.seq, to.consumer)
	}
	s.exec(insertExemption, m.seq, to.consumer)
	to.debounce = store.Debounce{} // the message is not new
	r.deliver(to, m.seq, m.key)
	return true
}
