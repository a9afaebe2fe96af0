package sqlitestore

import (
	"context"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	deleteReplaceable = `
		DELETE FROM msgflux_schedules WHERE id = ?1 AND CASE
			WHEN cancelled_at IS NULL THEN type = ?2
			ELSE type <> ?2 OR (SELECT nonce FROM msgflux_messages WHERE id = ?1) <> ?3 END`

	deleteSchedule    = `DELETE FROM msgflux_schedules WHERE id = ?`
	deleteMessageByID = `DELETE FROM msgflux_messages WHERE id = ?`

	cancelSchedule = `UPDATE msgflux_schedules SET due = NULL, cancelled_at = ?2 WHERE id = ?1 AND due IS NOT NULL`

	// Going type by type keeps a backlog that nobody subscribes to out of the way.
	selectDueSchedules = `
		SELECT m.id, m.type, m.key, s.due
		FROM (SELECT type FROM msgflux_routes WHERE subscribed UNION SELECT type FROM msgflux_broadcast_routes) r
		CROSS JOIN msgflux_schedules s` + byScheduleID + `ON s.id IN (
			SELECT id FROM msgflux_schedules INDEXED BY msgflux_schedules_type
			WHERE type = r.type AND due <= ?1 ORDER BY due, seq LIMIT ?2)
		CROSS JOIN msgflux_messages m` + byMessageID + `ON m.id = s.id
		ORDER BY s.due, s.seq
		LIMIT ?2`

	nextDue = `SELECT due FROM msgflux_schedules INDEXED BY msgflux_schedules_due WHERE due > ?1 ORDER BY due LIMIT 1`

	setDueAt = `INSERT INTO msgflux_attributes (seq, due_at) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET due_at = ?2 WHERE due_at IS NOT ?2`

	promoteMessage = `UPDATE msgflux_messages SET seq = ?2, stored_at = ?3, consumers = ?4 WHERE id = ?1`
)

// committer is where a durable write goes: into a transaction of the store's, or
// into one of the application's.
type committer interface {
	commit(ctx context.Context, work func(*session)) error
}

type scheduleWriter struct{ to committer }

func (w scheduleWriter) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	m, res := req.Message, store.Placement{Status: store.Stored}
	err := w.to.commit(ctx, func(s *session) {
		if s.exec(deleteReplaceable, m.ID, m.Type, m.Nonce) == 1 {
			s.exec(deleteMessageByID, m.ID)
		}
		seq := s.integer(reserveSeqs, s.now, 1)
		if !putMessage(s, -seq, "[]", m, &req.At) {
			res = duplicate(s, m.ID)
			return
		}
		s.exec(`INSERT INTO msgflux_schedules (id, type, seq, due) VALUES (?, ?, ?, ?)`, m.ID, m.Type, seq, req.At.UnixMicro())
	})
	return answer("schedule", res, err)
}

func (w scheduleWriter) Cancel(ctx context.Context, id string) (bool, error) {
	var stopped bool
	err := w.to.commit(ctx, func(s *session) { stopped = s.exec(cancelSchedule, id, s.now) == 1 })
	return answer("cancel", stopped, err)
}

type scheduler struct {
	scheduleWriter
	db *database
}

// Promote takes no lock when nothing is due.
func (p scheduler) Promote(ctx context.Context, req store.PromoteRequest) (store.PromoteResult, error) {
	var res store.PromoteResult
	var found bool
	err := p.db.read(ctx, p.db.readers, func(s *session) {
		found, res.Next = s.exists(selectDueSchedules, s.now, 1), untilNextSchedule(s)
	})
	if err == nil && found {
		err = p.db.write(ctx, synced, func(s *session) { res = promote(s, req.Limit) })
	}
	return answer("promote", res, err)
}

func promote(s *session, limit int) store.PromoteResult {
	due := collect(s.rows(selectDueSchedules, s.now, limit), func(row *sqlite3.Stmt) store.Schedule {
		return store.Schedule{ID: row.ColumnText(0), Type: row.ColumnText(1), Key: row.ColumnText(2), At: scanTime(row, 3)}
	})
	router := newRouter(s)
	first := s.integer(reserveSeqs, s.now, len(due))
	for i, m := range due {
		seq, to := first+int64(i), router.fanOut(m.Type)
		s.exec(deleteSchedule, m.ID)
		s.exec(promoteMessage, m.ID, seq, s.now, to.consumers)
		s.exec(setDueAt, seq, m.At.UnixMicro()) // an older release stores none with a schedule
		router.broadcast(to, seq)
		for _, r := range to.routes {
			router.deliver(r, seq, m.Key)
		}
	}
	return store.PromoteResult{Promoted: len(due), Waiting: router.finish(), Next: untilNextSchedule(s)}
}

func untilNextSchedule(s *session) time.Duration { return s.until(s.integer(nextDue, s.now)) }
