package sqlitestore

import (
	"context"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// purgeScan bounds the receipts that one call removes and the messages that
// findPurgeable looks at, and so the time for which it holds the lock.
const purgeScan = 10_000

// tenantPurgeBatch bounds the rows of each kind that one call removes for tenants.
const tenantPurgeBatch = 2000

const (
	// An audience is a value of msgflux_messages.consumers. This leaps from one to
	// the next, and gives the longest retention among its consumers.
	nextAudience = `
		SELECT p.consumers, (
			SELECT max(t.retention) FROM json_each(p.consumers) c CROSS JOIN msgflux_retentions t ON t.consumer = c.value)
		FROM msgflux_purgeable p WHERE p.consumers > ?1 ORDER BY p.consumers LIMIT 1`

	deleteMessage = `DELETE FROM msgflux_messages WHERE seq = ?`

	selectPurgeable = `SELECT seq FROM msgflux_purgeable WHERE consumers = ?1 AND stored_at <= ?2 ORDER BY stored_at LIMIT ?3`

	// nextCancelledType is nextAudience for cancelled schedules, whose consumers are
	// those subscribed to their type.
	nextCancelledType = `
		SELECT s.type, (
			SELECT max(t.retention) FROM msgflux_routes r CROSS JOIN msgflux_retentions t ON t.consumer = r.consumer
			WHERE r.type = s.type AND r.subscribed)
		FROM msgflux_schedules s INDEXED BY msgflux_schedules_cancelled_type
		WHERE s.cancelled_at IS NOT NULL AND s.type > ?1 ORDER BY s.type LIMIT 1`

	selectCancelled = `
		SELECT id FROM msgflux_schedules INDEXED BY msgflux_schedules_cancelled_type
		WHERE type = ?1 AND cancelled_at <= ?2 LIMIT ?3`

	selectBackfillEnd = `SELECT seq FROM msgflux_messages WHERE seq BETWEEN 1 AND ?1 ORDER BY seq DESC LIMIT 1 OFFSET ?2`

	backfillRange = `
		INSERT OR IGNORE INTO msgflux_purgeable (consumers, stored_at, seq)
		SELECT consumers, stored_at, seq FROM msgflux_messages m
		WHERE seq > ?1 AND seq <= ?2 AND (SELECT min(d.consumer) FROM msgflux_deliveries d WHERE d.seq = m.seq) IS NULL`

	deleteReceipts = `
		DELETE FROM msgflux_receipts
		WHERE at < coalesce((SELECT at + 1 FROM msgflux_receipts WHERE at < ?1 ORDER BY at LIMIT 1 OFFSET ?2 - 1), ?1)`

	selectForgotten = `SELECT epoch, tenant FROM msgflux_tenants INDEXED BY msgflux_tenants_kept WHERE keep_until <= ?1 LIMIT ?2`
	selectDeadHolds = `SELECT consumer, epoch, tenant FROM msgflux_holds INDEXED BY msgflux_holds_until WHERE until <= ?1 LIMIT ?2`

	selectPastHolds  = `SELECT consumer, epoch, tenant` + holdsOfEpoch + ` LIMIT ?3`
	selectPastQueues = `SELECT epoch, tenant, route, due, seq, state FROM msgflux_queues` + byQueue + `WHERE epoch = ?1 LIMIT ?2`
	deleteQueued     = `DELETE FROM msgflux_queues` + thisTenant + ` AND route = ?3 AND due = ?4 AND seq = ?5 AND state = ?6`
)

// Purge implements [store.Store]. The file does not shrink; SQLite uses the freed
// pages again.
func (s *Store) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	var res store.PurgeResult
	known := causes{}
	if err := s.db.read(ctx, s.db.readers, known.prepare); err != nil {
		return res, named("purge", err)
	}
	err := s.db.write(ctx, unsynced, func(s *session) {
		for _, chore := range []func(*session) (more bool){findPurgeable, known.catchUp, purgeMarks, purgeBroadcasts} {
			res.More = chore(s) || res.More
		}
		res.Removed = purgeMessages(s, req)
		req.Limit -= res.Removed
		cancelled := purgeCancelled(s, req)
		res.Removed += cancelled
		receipts := s.exec(deleteReceipts, s.after(-store.ReceiptLife), purgeScan)
		res.More = purgeTenants(s) || res.More || res.Removed > 0 && cancelled == req.Limit || receipts >= purgeScan
		s.exec(`DELETE FROM msgflux_announcements WHERE until <= ?`, s.now)
		s.exec(`DELETE FROM msgflux_declarations WHERE until <= ?`, s.now)
	})
	return answer("purge", res, err)
}

// findPurgeable adds to msgflux_purgeable a batch of the messages that finished before
// that table was made, and reports whether any may be left.
func findPurgeable(s *session) bool {
	from := s.integer(`SELECT seq FROM msgflux_backfill`)
	if from <= 0 {
		return false
	}
	to := s.integer(selectBackfillEnd, from, purgeScan)
	s.exec(backfillRange, to, from)
	s.exec(`UPDATE msgflux_backfill SET seq = ?`, to)
	return to > 0
}

func purgeMessages(s *session, req store.PurgeRequest) int {
	seqs := unwanted(s, req, nextAudience, selectPurgeable, scanInteger)
	for _, seq := range seqs {
		s.exec(deleteMessage, seq)
		forgetOutcomes(s, seq)
	}
	return len(seqs)
}

// forgetOutcomes removes the errors of a message, and how its deliveries ended.
func forgetOutcomes(s *session, seq int64) {
	s.exec(`DELETE FROM msgflux_finished WHERE seq = ?`, seq)
	s.exec(`DELETE FROM msgflux_errors`+byErrorSource+`WHERE seq = ?`, seq)
}

func purgeCancelled(s *session, req store.PurgeRequest) int {
	ids := unwanted(s, req, nextCancelledType, selectCancelled, scanText)
	for _, id := range ids {
		s.exec(deleteSchedule, id)
		s.exec(deleteMessageByID, id)
	}
	return len(ids)
}

// purgeTenants removes a batch of the tenants and holds whose time is over, and of what
// past epochs have left. It reports whether more may remain.
func purgeTenants(s *session) (more bool) {
	// remove deletes the rows whose keys a query lists, and reports whether they were a full batch.
	remove := func(deleteOne, selectKeys string, args ...any) bool {
		keys := collect(s.rows(selectKeys, append(args, tenantPurgeBatch)...), func(row *sqlite3.Stmt) []any {
			key := make([]any, row.ColumnCount())
			for i := range key {
				key[i] = columnValue(row, i)
			}
			return key
		})
		for _, key := range keys {
			s.exec(deleteOne, key...)
		}
		return len(keys) == tenantPurgeBatch
	}
	more = remove(`DELETE FROM msgflux_tenants`+thisTenant, selectForgotten, s.now)
	more = remove(deleteHold, selectDeadHolds, s.after(-store.HoldLife)) || more

	past := collect(s.rows(`SELECT consumer, epoch FROM msgflux_past_epochs LIMIT 2`), func(row *sqlite3.Stmt) scope {
		return scope{consumer: row.ColumnInt64(0), epoch: row.ColumnInt64(1)}
	})
	if len(past) == 0 {
		return more
	}
	if remove(deleteQueued, selectPastQueues, past[0].epoch) || remove(deleteHold, selectPastHolds, past[0].consumer, past[0].epoch) {
		return true
	}
	s.exec(`DELETE FROM msgflux_past_epochs WHERE epoch = ?`, past[0].epoch)
	return more || len(past) > 1
}

// unwanted lists up to req.Limit things that nobody asks to keep. They lie in groups
// that each have one retention, so nothing that has to stay is read. nextGroup
// selects the group after a given one with its retention, and members selects from
// a group what is old enough.
func unwanted[T any](s *session, req store.PurgeRequest, nextGroup, members string, scan func(*sqlite3.Stmt) T) []T {
	var all []T
	for group, found := "", true; found && len(all) < req.Limit; {
		found = false
		for row := range s.rows(nextGroup, group) {
			group, found = row.ColumnText(0), true
			cutoff := s.now - max(req.OlderThan.Microseconds(), row.ColumnInt64(1))
			all = append(all, collect(s.rows(members, group, cutoff, req.Limit-len(all)), scan)...)
		}
	}
	return all
}
