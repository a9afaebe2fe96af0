package sqlitestore

import (
	"context"
	"math"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	selectStatus = `
		SELECT ` + messageColumns + `, max(m.seq, 0), s.due, s.cancelled_at IS NOT NULL
		FROM msgflux_messages m`
	withSchedule = ` LEFT JOIN msgflux_schedules s` + byScheduleID + `ON s.id = m.id `
	byKey        = ` INDEXED BY msgflux_messages_key`

	findByID       = selectStatus + byMessageID + withSchedule + `WHERE m.id = ?1 AND (?3 = 0 OR m.seq > 0 AND m.seq < ?3) LIMIT ?2`
	findUnpromoted = selectStatus + byKey + withSchedule + `WHERE m.key = ?1 AND m.seq < 0 AND ?3 = 0 ORDER BY m.seq LIMIT ?2`
	findByKey      = selectStatus + byKey + withSchedule + `
		WHERE m.key = ?1 AND m.seq > 0 AND m.seq < iif(?3, ?3, 1 << 62) ORDER BY m.seq DESC LIMIT ?2`

	// stateName spells the state of the delivery d at the time ?2. It is NULL if there is no d.
	stateName = `CASE d.state
		WHEN ` + pending + ` THEN '` + string(store.Pending) + `'
		WHEN ` + failed + ` THEN '` + string(store.Failed) + `'
		WHEN ` + leased + ` THEN iif(d.due > ?2, '` + string(store.Processing) + `', '` + string(store.Pending) + `')
		WHEN ` + deadFirst + ` THEN '` + string(store.DeadLettered) + `'
		WHEN ` + dead + ` THEN '` + string(store.DeadLettered) + `'
		WHEN ` + blocked + ` THEN '` + string(store.Blocked) + `'
		END`

	// A consumer of the message with no row in either table completed it at the
	// first try.
	selectDeliveryStatus = `
		SELECT c.id, c.name, coalesce(` + stateName + `, f.state, '` + string(store.Completed) + `'),
			coalesce(d.attempts, f.attempts, 1), d.due
		FROM json_each((SELECT consumers FROM msgflux_messages WHERE seq = ?1)) got
		CROSS JOIN msgflux_consumers c ON c.id = got.value
		LEFT JOIN msgflux_deliveries d` + byDelivery + `ON d.seq = ?1 AND d.consumer = c.id
		LEFT JOIN msgflux_finished f ON f.seq = ?1 AND f.consumer = c.id
		ORDER BY c.name`

	// Schedules are listed one due time after another, so that a list of one type
	// leaps over the times at which only other types are due.
	selectSchedulesAt = `
		SELECT s.id, s.type, m.key
		FROM msgflux_schedules s INDEXED BY msgflux_schedules_due CROSS JOIN msgflux_messages m` + byMessageID + `ON m.id = s.id
		WHERE s.due = ?1 AND s.id > ?2 AND ?3 IN ('', s.type)
		ORDER BY s.id
		LIMIT ?4`

	nextDueOfType = `SELECT due FROM msgflux_schedules INDEXED BY msgflux_schedules_type WHERE due > ?1 AND type = ?2 ORDER BY due LIMIT 1`
)

func (a admin) Find(ctx context.Context, req store.FindRequest) ([]store.MessageStatus, error) {
	queries, value := []string{findUnpromoted, findByKey}, req.Key
	if req.ID != "" {
		queries, value = []string{findByID}, req.ID
	}
	var found []store.MessageStatus
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		for _, query := range queries {
			for row := range s.rows(query, value, req.Limit-len(found), req.Before) {
				m := store.MessageStatus{Message: scanMessage(s, row), Seq: row.ColumnInt64(9), Cancelled: row.ColumnBool(11)}
				if m.Seq > 0 {
					m.Deliveries = deliveryStatuses(s, m.Seq)
				} else if !m.Cancelled {
					m.ScheduledFor = timeAt(row.ColumnInt64(10))
				}
				found = append(found, m)
			}
		}
	})
	return answer("find", found, err)
}

func deliveryStatuses(s *session, seq int64) []store.DeliveryStatus {
	return collect(s.rows(selectDeliveryStatus, seq, s.now), func(row *sqlite3.Stmt) store.DeliveryStatus {
		d := store.DeliveryStatus{Consumer: row.ColumnText(1), State: store.State(row.ColumnText(2)), Attempts: row.ColumnInt(3)}
		if d.State == store.Failed {
			d.Due = timeAt(row.ColumnInt64(4))
		}
		d.Errors = collect(s.rows(`SELECT at, error FROM msgflux_errors`+byErrorSource+thisDelivery+` ORDER BY id`, seq, row.ColumnInt64(0)), scanFailure)
		return d
	})
}

func scanFailure(row *sqlite3.Stmt) store.Failure {
	return store.Failure{At: scanTime(row, 0), Error: row.ColumnText(1)}
}

func (a admin) Schedules(ctx context.Context, req store.SchedulesRequest) ([]store.Schedule, error) {
	at, afterID := int64(math.MinInt64), req.AfterID
	if afterID != "" {
		at = req.AfterAt.UnixMicro()
	}
	var page []store.Schedule
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		for found := true; found && len(page) < req.Limit; afterID = "" {
			for row := range s.rows(selectSchedulesAt, at, afterID, req.Type, req.Limit-len(page)) {
				page = append(page, store.Schedule{ID: row.ColumnText(0), Type: row.ColumnText(1), Key: row.ColumnText(2), At: timeAt(at)})
			}
			at, found = nextDueTime(s, at, req.Type)
		}
	})
	return answer("schedules", page, err)
}

// nextDueTime finds the first time after the given one at which a schedule of a
// type is due. An empty type stands for any.
func nextDueTime(s *session, after int64, messageType string) (int64, bool) {
	query, args := nextDue, []any{after}
	if messageType != "" {
		query, args = nextDueOfType, append(args, messageType)
	}
	for row := range s.rows(query, args...) {
		return row.ColumnInt64(0), true
	}
	return 0, false
}
