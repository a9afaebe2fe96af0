package sqlitestore

import (
	"context"
	"math"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// matchingDead takes the six parameters of filterArgs. An id narrows the range
	// of the index; the other parts of a filter are tested row by row.
	matchingDead = `
		FROM msgflux_deliveries d INDEXED BY msgflux_deliveries_dead
		CROSS JOIN msgflux_errors e ON e.id = d.last_error
		WHERE d.` + isDead + `
			AND d.seq <= iif(?1 = '', 9223372036854775807, (SELECT seq FROM msgflux_messages WHERE id = ?1))
			AND d.route IN (
				SELECT r.id FROM msgflux_routes r JOIN msgflux_consumers c ON c.id = r.consumer
				WHERE ?2 IN ('', c.name) AND ?3 IN ('', r.type))
			AND (?4 = '' OR instr(e.error, ?4)) AND e.at >= ?5 AND e.at < ?6`
	firstMatch = `iif(?1 = '', 0, (SELECT seq FROM msgflux_messages WHERE id = ?1))`

	selectDeadLetters = `
		SELECT page.at, page.error, page.seq, c.name, m.id, m.type, m.key, page.attempts
		FROM (
			SELECT d.seq, d.consumer, d.attempts, e.at, e.error` + matchingDead + `
				AND d.seq >= max(?7, ` + firstMatch + `) AND (d.seq > ?7 OR d.consumer > ?8)
			ORDER BY d.seq, d.consumer
			LIMIT ?9) page
		CROSS JOIN msgflux_messages m ON m.seq = page.seq
		CROSS JOIN msgflux_consumers c ON c.id = page.consumer
		ORDER BY page.seq, page.consumer`

	selectDeadGroups = `
		SELECT c.name, r.type, g.error, g.size, g.first, g.last
		FROM (
			SELECT d.route, e.error, count(*) AS size, min(e.at) AS first, max(e.at) AS last` + matchingDead + `
				AND d.seq >= ` + firstMatch + `
			GROUP BY d.route, e.error) g
		CROSS JOIN msgflux_routes r ON r.id = g.route
		CROSS JOIN msgflux_consumers c ON c.id = r.consumer
		ORDER BY g.size DESC, c.name, r.type, g.error
		LIMIT ?7`

	// A replayed member of a line waits there until advanceLine finds it first.
	replayDead = `
		UPDATE msgflux_deliveries
		SET failures = 0, lapses = 0,
			state = iif(?4 OR state = ` + deadFirst + `, ` + pending + `, ` + blocked + `),
			due = iif(?4 OR state = ` + deadFirst + `, ?3, NULL)` + thisDelivery
)

func filterArgs(f store.DeadFilter, more ...any) []any {
	since, until := int64(math.MinInt64), int64(math.MaxInt64)
	// Rounding up keeps both bounds exact against times in whole microseconds.
	if !f.Since.IsZero() {
		since = f.Since.Add(999).UnixMicro()
	}
	if !f.Until.IsZero() {
		until = f.Until.Add(999).UnixMicro()
	}
	return append([]any{f.ID, f.Consumer, f.Type, f.ErrorContains, since, until}, more...)
}

func (a admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	var page []store.DeadLetter
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		args := filterArgs(req.Filter, req.After.Seq, consumerIDs{}.of(s, req.After.Consumer), req.Limit)
		page = collect(s.rows(selectDeadLetters, args...), func(row *sqlite3.Stmt) store.DeadLetter {
			return store.DeadLetter{
				Failure: scanFailure(row),
				Ref:     store.DeliveryRef{Seq: row.ColumnInt64(2), Consumer: row.ColumnText(3)},
				ID:      row.ColumnText(4), Type: row.ColumnText(5), Key: row.ColumnText(6),
				Attempts: row.ColumnInt(7),
			}
		})
	})
	return answer("dead letters", page, err)
}

func (a admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	var groups []store.DeadGroup
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		groups = collect(s.rows(selectDeadGroups, filterArgs(req.Filter, req.Limit)...), func(row *sqlite3.Stmt) store.DeadGroup {
			return store.DeadGroup{
				Consumer: row.ColumnText(0), Type: row.ColumnText(1), Error: row.ColumnText(2),
				Count: row.ColumnInt64(3), First: timeAt(row.ColumnInt64(4)), Last: timeAt(row.ColumnInt64(5)),
			}
		})
	})
	return answer("dead groups", groups, err)
}

func (a admin) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.changeDead(ctx, "replay", refs, func(s *session, d delivery) {
		s.exec(replayDead, d.seq, d.consumer, s.now, d.key == "")
	})
}

func (a admin) Discard(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.changeDead(ctx, "discard", refs, func(s *session, d delivery) { d.remove(s, store.Discarded) })
}

// changeDead moves the lines on only when all refs are done, so that their order
// does not decide which of one key comes first.
func (a admin) changeDead(ctx context.Context, call string, refs []store.DeliveryRef, change func(*session, delivery)) (int, error) {
	var changed []delivery
	err := a.db.write(ctx, synced, func(s *session) {
		ids := consumerIDs{}
		for _, ref := range refs {
			if d, ok := findDelivery(s, selectDeliveries+thisDelivery+` AND `+isDead, ref.Seq, ids.of(s, ref.Consumer)); ok {
				change(s, d)
				changed = append(changed, d)
			}
		}
		for _, d := range changed {
			d.advanceLine(s, s.now)
		}
	})
	return answer(call, len(changed), err)
}
