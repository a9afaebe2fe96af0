package sqlitestore

import (
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	addTally = `
		INSERT INTO msgflux_history (consumer, step, start, completed, failed, dead, expired, dispatches, waited, ran)
		VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)
		ON CONFLICT DO UPDATE SET completed = completed + ?4, failed = failed + ?5, dead = dead + ?6, expired = expired + ?7,
			dispatches = dispatches + ?8, waited = waited + ?9, ran = ran + ?10`

	// A blocked delivery is in a line, so no dead letter outside one has to be read.
	countBacklogs = `
		SELECT l.consumer,
			sum((SELECT count(*) FROM msgflux_deliveries INDEXED BY msgflux_deliveries_due WHERE route = l.id AND due IS NOT NULL)) + (
				SELECT count(*) FROM msgflux_deliveries INDEXED BY msgflux_deliveries_line
				WHERE consumer = l.consumer AND key IS NOT NULL AND state = ` + blocked + `)
		FROM ` + listedRoutes + ` l GROUP BY l.consumer`

	noteBacklog = `
		INSERT INTO msgflux_history (consumer, step, start, backlog, counted_at) VALUES (?1, ?2, ?3, ?4, ?5)
		ON CONFLICT DO UPDATE SET backlog = ?4, counted_at = ?5`

	byPoint = ` INDEXED BY sqlite_autoindex_msgflux_history_1 `

	deleteOldPoints = `DELETE FROM msgflux_history` + byPoint + `WHERE consumer IN (SELECT id FROM msgflux_consumers) AND step = ?1 AND start < ?2`

	selectPoints = `
		SELECT start, completed, failed, dead, expired, dispatches, waited, ran, backlog, counted_at
		FROM msgflux_history` + byPoint + `WHERE consumer = ?1 AND step = ?2 AND start BETWEEN ?3 AND ?4 ORDER BY start`
)

// keptFor says how long the points of each step are kept.
var keptFor = map[time.Duration]time.Duration{time.Minute: store.MinuteHistory, time.Hour: store.HourHistory}

func startOf(step time.Duration, at int64) int64 { return at - at%step.Microseconds() }

type history struct{ db *database }

// Record counts the backlog on a snapshot, between two short writes.
func (h history) Record(ctx context.Context, req store.RecordRequest) error {
	var first bool
	err := h.db.write(ctx, unsynced, func(s *session) {
		for name, t := range req.Tallies {
			consumer := addConsumer(s, name)
			for step := range keptFor {
				s.exec(addTally, consumer, step.Microseconds(), startOf(step, s.after(-req.Ago)),
					t.Completed, t.Failed, t.Dead, t.Expired, t.Dispatches, float64(t.Waited), float64(t.Ran))
			}
		}
		minute := startOf(time.Minute, s.now)
		if first = watermark(s, backlogMark) != minute; first {
			setWatermark(s, backlogMark, minute)
			for step, life := range keptFor {
				s.exec(deleteOldPoints, step.Microseconds(), startOf(step, s.after(-life)))
			}
		}
	})
	if err == nil && first {
		err = h.noteBacklogs(ctx)
	}
	return named("record history", err)
}

func (h history) noteBacklogs(ctx context.Context) error {
	var at int64
	backlogs := map[int64]int64{}
	err := h.db.read(ctx, h.db.reports, func(s *session) {
		at = s.now
		for row := range s.rows(countBacklogs) {
			backlogs[row.ColumnInt64(0)] = row.ColumnInt64(1)
		}
	})
	if err != nil {
		return err
	}
	return h.db.write(ctx, unsynced, func(s *session) {
		for consumer, backlog := range backlogs {
			for step := range keptFor {
				s.exec(noteBacklog, consumer, step.Microseconds(), startOf(step, at), backlog, at)
			}
		}
	})
}

func (h history) Read(ctx context.Context, req store.HistoryRequest) (store.HistoryResult, error) {
	life, ok := keptFor[req.Step]
	if !ok {
		return store.HistoryResult{}, named("read history", fmt.Errorf("%w: the step is %v, and must be a minute or an hour", store.ErrRejected, req.Step))
	}
	var res store.HistoryResult
	err := h.db.read(ctx, h.db.reports, func(s *session) {
		res.Now = timeAt(s.now)
		step, last := req.Step.Microseconds(), startOf(req.Step, s.now)
		first := last - step*min(int64(req.Steps)-1, int64(life/req.Step))
		for consumer := range s.rows(`SELECT id, name FROM msgflux_consumers WHERE ?1 IN ('', name) ORDER BY name`, req.Consumer) {
			name := consumer.ColumnText(1)
			for row := range s.rows(selectPoints, consumer.ColumnInt64(0), step, first, last) {
				res.Points = append(res.Points, store.Point{
					Consumer: name, Start: scanTime(row, 0), Backlog: row.ColumnInt64(8), CountedAt: scanTime(row, 9),
					Tally: store.Tally{
						Completed: row.ColumnInt64(1), Failed: row.ColumnInt64(2), Dead: row.ColumnInt64(3), Expired: row.ColumnInt64(4),
						Dispatches: row.ColumnInt64(5), Waited: store.Seconds(row.ColumnFloat(6)), Ran: store.Seconds(row.ColumnFloat(7)),
					},
				})
			}
		}
	})
	return answer("read history", res, err)
}
