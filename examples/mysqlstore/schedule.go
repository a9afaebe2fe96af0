package mysqlstore

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Schedule implements [store.Scheduler].
func (s *Store) Schedule(ctx context.Context, req store.ScheduleRequest) (p store.Placement, err error) {
	err = transact(ctx, s.writes, func(q *session) { p = schedule(q, req) })
	return p, err
}

func schedule(q *session, req store.ScheduleRequest) store.Placement {
	m, due := req.Message, sql.NullInt64{Int64: req.At.UnixMicro(), Valid: true}
	p := place(q, []store.Message{m}, due)[m.ID]
	replaces := p.Status == store.Duplicate && p.Seq == 0 && p.HolderType == m.Type
	if p.HolderCancelled {
		replaces = p.HolderType != m.Type || p.HolderNonce != m.Nonce
	}
	if replaces {
		remove(q, removeMessages, []string{m.ID})
		p = place(q, []store.Message{m}, due)[m.ID]
	}
	return p
}

// Cancel implements [store.Scheduler].
func (s *Store) Cancel(ctx context.Context, id string) (cancelled bool, err error) {
	err = transact(ctx, s.writes, func(q *session) { cancelled = q.exec(cancelSchedule, id) == 1 })
	return cancelled, err
}

const cancelSchedule = `
	UPDATE msgflux_messages FORCE INDEX (PRIMARY) SET scheduled = FALSE, cancelled = TRUE, state_at = ` + now + `
	WHERE id = ? AND scheduled`

// findNext reports at most a day, since the year 9999 is too far off for a time.Duration.
const findNext = `
	SELECT LEAST(state_at - ` + now + `, 86400000000) FROM msgflux_messages FORCE INDEX (by_state)
	WHERE scheduled = TRUE AND state_at > ` + now + `
	ORDER BY state_at LIMIT 1`

var dueSchedules = queue{
	find: `
		SELECT id, state_at, seq FROM msgflux_messages FORCE INDEX (by_state)
		WHERE scheduled = TRUE AND type IN (%s) AND state_at <= ` + now + `
			AND (state_at > ? OR state_at = ? AND seq > ?)
		ORDER BY state_at, seq LIMIT ?`,
	lock: `
		SELECT ` + messageColumns + `, id FROM msgflux_messages FORCE INDEX (PRIMARY)
		WHERE scheduled = TRUE AND type IN (%s) AND state_at <= ` + now + ` AND id IN (%s)
		FOR UPDATE SKIP LOCKED`,
}

// Promote implements [store.Scheduler].
func (s *Store) Promote(ctx context.Context, req store.PromoteRequest) (res store.PromoteResult, err error) {
	r, err := s.routes(ctx)
	if err != nil {
		return res, err
	}
	err = transact(ctx, s.writes, func(q *session) {
		// This comes first, so that a schedule which falls due between the two queries is in one of them.
		for _, wait := range query(q, value[time.Duration], findNext) {
			res.Next = wait * time.Microsecond
		}
		ripe := lockDue[string](q, dueSchedules, messageFields, slices.Collect(maps.Keys(r)), req.Limit)
		// Inserting them afresh gives them new Seqs, in this order.
		lists(ripe, "?", messageID, func(list string, ids []any) { q.exec(fmt.Sprintf(removeMessages, list), ids...) })
		res.Promoted, res.Waiting = len(ripe), insert(q, r, ripe).Waiting
	})
	return res, err
}
