package sqlitestore

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	selectMatchingRoutes = `
		SELECT r.id, (SELECT name FROM msgflux_consumers WHERE id = r.consumer) AS name, r.type
		FROM msgflux_routes r
		WHERE ?1 IN ('', name) AND ?2 IN ('', r.type)`

	// matchingDead takes the six parameters of deadRange.args. The route and the
	// Seqs narrow the range of the index; the error and its time are tested row by row.
	// Without the plus, SQLite reads the index past the last of the Seqs.
	matchingDead = `
		FROM msgflux_deliveries d INDEXED BY msgflux_deliveries_dead_route
		CROSS JOIN msgflux_errors e` + byErrorSource + `ON e.seq = +d.seq AND e.consumer = d.consumer AND e.id = d.last_error
		WHERE d.` + isDead + ` AND d.route = ?1 AND d.seq BETWEEN ?2 AND ?3
			AND (?4 = '' OR instr(e.error, ?4)) AND e.at >= ?5 AND e.at < ?6`

	selectDeadLetters = `SELECT e.at, e.error, d.seq, d.attempts` + matchingDead + ` ORDER BY d.seq LIMIT ?7`

	selectDeadGroups = `
		SELECT e.error, count(*), min(e.at), max(e.at)` + matchingDead + `
		GROUP BY e.error
		ORDER BY count(*) DESC, e.error
		LIMIT ?7`

	replayDead = `UPDATE msgflux_deliveries SET failures = 0, lapses = 0, state = ?3, due = nullif(?4, 0)` + thisDelivery
)

// deadRange is where one route's dead letters that match a filter can lie.
type deadRange struct {
	route             int64
	name, messageType string
	first, last       int64 // Seqs
}

func deadRanges(s *session, f store.DeadFilter) []deadRange {
	first, last := int64(1), int64(math.MaxInt64)
	if f.ID != "" {
		first = s.integer(`SELECT seq FROM msgflux_messages WHERE id = ?`, f.ID)
		last = first
	}
	return collect(s.rows(selectMatchingRoutes, f.Consumer, f.Type), func(row *sqlite3.Stmt) deadRange {
		return deadRange{row.ColumnInt64(0), row.ColumnText(1), row.ColumnText(2), first, last}
	})
}

func (r deadRange) args(f store.DeadFilter, limit int) []any {
	since, until := int64(math.MinInt64), int64(math.MaxInt64)
	// Rounding up keeps both bounds exact against times in whole microseconds.
	if !f.Since.IsZero() {
		since = f.Since.Add(999).UnixMicro()
	}
	if !f.Until.IsZero() {
		until = f.Until.Add(999).UnixMicro()
	}
	return []any{r.route, r.first, r.last, f.ErrorContains, since, until, limit}
}

// DeadLetters merges a page from each route. Those of one message go by consumer name.
func (a admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	var page []store.DeadLetter
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		for _, r := range deadRanges(s, req.Filter) {
			r.first = max(r.first, req.After.Seq)
			if r.first == req.After.Seq && r.name <= req.After.Consumer {
				r.first++
			}
			if n := len(page); n > 0 && n == req.Limit {
				r.last = min(r.last, page[n-1].Ref.Seq) // later ones would fall off the page
			}
			for row := range s.rows(selectDeadLetters, r.args(req.Filter, req.Limit)...) {
				ref := store.DeliveryRef{Seq: row.ColumnInt64(2), Consumer: r.name}
				page = append(page, store.DeadLetter{Ref: ref, Type: r.messageType, Attempts: row.ColumnInt(3), Failure: scanFailure(row)})
			}
			slices.SortFunc(page, func(a, b store.DeadLetter) int {
				return cmp.Or(cmp.Compare(a.Ref.Seq, b.Ref.Seq), cmp.Compare(a.Ref.Consumer, b.Ref.Consumer))
			})
			page = firstOf(page, req.Limit)
		}
		for i := range page {
			for row := range s.rows(`SELECT id, key FROM msgflux_messages WHERE seq = ?`, page[i].Ref.Seq) {
				page[i].ID, page[i].Key = row.ColumnText(0), row.ColumnText(1)
			}
		}
	})
	return answer("dead letters", page, err)
}

func (a admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	var groups []store.DeadGroup
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		for _, r := range deadRanges(s, req.Filter) {
			for row := range s.rows(selectDeadGroups, r.args(req.Filter, req.Limit)...) {
				groups = append(groups, store.DeadGroup{
					Consumer: r.name, Type: r.messageType, Error: row.ColumnText(0),
					Count: row.ColumnInt64(1), First: timeAt(row.ColumnInt64(2)), Last: timeAt(row.ColumnInt64(3)),
				})
			}
		}
	})
	slices.SortFunc(groups, func(a, b store.DeadGroup) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Consumer, b.Consumer), cmp.Compare(a.Type, b.Type), cmp.Compare(a.Error, b.Error))
	})
	return answer("dead groups", firstOf(groups, req.Limit), err)
}

func firstOf[T any](items []T, limit int) []T { return items[:min(len(items), max(limit, 0))] }

func (a admin) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.changeDead(ctx, "replay", refs, replay)
}

func replay(s *session, d delivery) delivery {
	order := orderOf(s, d.consumer)
	d = d.adoptKey(s, order)
	if d.key == "" || d.state == stateDeadFirst && !d.isLatecomer() {
		s.exec(replayDead, d.seq, d.consumer, statePending, s.now)
		return d
	}
	// It waits in its line until advanceLine finds it first.
	s.exec(replayDead, d.seq, d.consumer, stateBlocked, 0)
	if d.isLatecomer() {
		d.order = order
		s.exec(setLine, d.seq, d.consumer, d.key, int(order))
		if order == store.LatestOnly {
			supersede(s, d.route, d.key, d.seq)
		}
		if d.outdated(s) {
			d.remove(s, store.Superseded)
		}
	}
	return d
}

func (a admin) Discard(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.changeDead(ctx, "discard", refs, func(s *session, d delivery) delivery {
		d.remove(s, store.Discarded)
		return d
	})
}

// changeDead moves the lines on only when all refs are done, so that their order
// does not decide which of one key comes first.
func (a admin) changeDead(ctx context.Context, call string, refs []store.DeliveryRef, change func(*session, delivery) delivery) (int, error) {
	var changed []delivery
	err := a.db.write(ctx, synced, func(s *session) {
		ids := consumerIDs{}
		for _, ref := range refs {
			if d, ok := findDelivery(s, selectDelivery+` AND `+isDead, ref.Seq, ids.of(s, ref.Consumer)); ok {
				changed = append(changed, change(s, d))
			}
		}
		for _, d := range changed {
			d.advanceLine(s, s.now)
		}
	})
	return answer(call, len(changed), err)
}
