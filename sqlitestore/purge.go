package sqlitestore

import (
	"context"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// purgeScan bounds the rows that one call looks at, and so the time for which it
// holds the lock.
const purgeScan = 10_000

const (
	selectOldest = `
		SELECT seq, stored_at, EXISTS (SELECT 1 FROM msgflux_deliveries d WHERE d.seq = m.seq)
		FROM msgflux_messages m
		WHERE seq > max(?, 0)
		ORDER BY seq`

	deleteCancelled = `
		DELETE FROM msgflux_schedules
		WHERE id IN (SELECT id FROM msgflux_schedules WHERE cancelled_at <= ? LIMIT ?)
		RETURNING id`

	deleteReceipts = `
		DELETE FROM msgflux_receipts
		WHERE (at, issuer, number) IN (SELECT at, issuer, number FROM msgflux_receipts WHERE at < ? LIMIT ?)`
)

// Purge implements [store.Store]. The file does not shrink; SQLite uses the freed
// pages again.
func (s *Store) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	var res store.PurgeResult
	err := s.db.write(ctx, unsynced, func(s *session) {
		res = purgeMessages(s, req)
		if !res.More {
			res.Removed += purgeCancelled(s, s.after(-req.OlderThan), req.Limit-res.Removed)
			res.More = res.Removed > 0 && res.Removed == req.Limit
		}
		if s.exec(deleteReceipts, s.after(-store.ReceiptLife), purgeScan) == purgeScan {
			res.More = true
		}
		s.exec(`DELETE FROM msgflux_announcements WHERE until <= ?`, s.now)
	})
	return answer("purge", res, err)
}

// purgeMessages walks by Seq, which is the order of storing, and so needs no
// index on time.
func purgeMessages(s *session, req store.PurgeRequest) store.PurgeResult {
	res := store.PurgeResult{Cursor: req.Cursor}
	var finished []int64
	cutoff, seen := s.after(-req.OlderThan), 0
	for row := range s.rows(selectOldest, req.Cursor) {
		storedAt := row.ColumnInt64(1)
		// A row from the future, left by a clock that was set back, says nothing
		// about those after it.
		if storedAt > cutoff && storedAt <= s.now {
			break
		}
		if res.More = len(finished) >= req.Limit || seen == purgeScan; res.More {
			break
		}
		seen++
		res.Cursor = row.ColumnInt64(0)
		if storedAt <= cutoff && !row.ColumnBool(2) {
			finished = append(finished, res.Cursor)
		}
	}
	for _, seq := range finished {
		s.exec(`DELETE FROM msgflux_messages WHERE seq = ?`, seq)
		s.exec(`DELETE FROM msgflux_finished WHERE seq = ?`, seq)
		s.exec(`DELETE FROM msgflux_errors WHERE seq = ?`, seq)
	}
	res.Removed = len(finished)
	return res
}

func purgeCancelled(s *session, cutoff int64, limit int) int {
	ids := collect(s.rows(deleteCancelled, cutoff, limit), func(row *sqlite3.Stmt) string { return row.ColumnText(0) })
	for _, id := range ids {
		s.exec(`DELETE FROM msgflux_messages WHERE id = ?`, id)
	}
	return len(ids)
}
