package sqlitestore

import (
	"cmp"
	"context"
	"iter"
	"math"
	"slices"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	selectMatchingRoutes = `
		SELECT r.id, r.consumer, (SELECT name FROM msgflux_consumers WHERE id = r.consumer) AS name, r.type
		FROM msgflux_routes r
		WHERE ?1 IN ('', name) AND ?2 IN ('', r.type)`

	selectDeadSeqs = `
		SELECT seq FROM msgflux_deliveries INDEXED BY msgflux_deliveries_dead_route
		WHERE ` + isDead + ` AND route = ?1 AND seq BETWEEN ?2 AND ?3 ORDER BY seq LIMIT ?4`

	// These list the Seq, the time and the cause of the rows of msgflux_deaths that match, and
	// take the parameters of deadSearch.deaths. A condition that is unused has NULL or zero.
	deathColumns = `SELECT seq, at, cause FROM msgflux_deaths`
	diedInRange  = ` AND seq BETWEEN ?2 AND ?3 AND (?4 = 0 OR ` + seqHash + ` < ?4) AND at >= ?5 AND at < ?6`
	deathsOfText = deathColumns + ` INDEXED BY sqlite_autoindex_msgflux_deaths_1
		WHERE route = ?1` + diedInRange + ` AND (?7 = 0 OR cause = ?7) AND (?8 IS NULL OR instr(CAST(error AS BLOB), ?8)) ORDER BY seq`
	deathsOfCause = deathColumns + ` INDEXED BY msgflux_deaths_cause WHERE cause = ?1` + diedInRange + ` ORDER BY seq`

	// selectUncaused takes the parameters of deadSearch.uncaused.
	selectUncaused = `
		SELECT e.at, e.error, e.seq, ` + uncausedRoute + `, e.id FROM msgflux_errors e
		WHERE e.id > ?1 AND +seq BETWEEN ?2 AND ?3 AND (?4 = 0 OR ` + seqHash + ` < ?4) AND at >= ?5 AND at < ?6
			AND (?7 = '' OR error = ?7) AND instr(error, ?8)
		ORDER BY e.id`
)

// knownRoute is a row of msgflux_routes, whether it is subscribed or not.
type knownRoute struct {
	id, consumer      int64
	name, messageType string
}

// matchingRoutes takes a consumer and a type, either of which is empty for all.
func matchingRoutes(s *session, consumer, messageType string) []knownRoute {
	return collect(s.rows(selectMatchingRoutes, consumer, messageType), func(row *sqlite3.Stmt) knownRoute {
		return knownRoute{row.ColumnInt64(0), row.ColumnInt64(1), row.ColumnText(2), row.ColumnText(3)}
	})
}

func byID(routes []knownRoute) map[int64]knownRoute {
	all := map[int64]knownRoute{}
	for _, r := range routes {
		all[r.id] = r
	}
	return all
}

// firstAfter is the lowest Seq that a consumer's part of a page may have. The deliveries of
// one message go by consumer name.
func firstAfter(ref store.DeliveryRef, consumer string) int64 {
	if consumer <= ref.Consumer {
		return ref.Seq + 1
	}
	return ref.Seq
}

// listed is a delivery on a page.
type listed struct {
	seq int64
	knownRoute
}

// cutPage sorts the deliveries, and keeps the first.
func cutPage(page []listed, limit int) []listed {
	slices.SortFunc(page, func(a, b listed) int { return cmp.Or(cmp.Compare(a.seq, b.seq), cmp.Compare(a.name, b.name)) })
	return firstOf(page, limit)
}

// lastWanted is the highest Seq that can still get onto a page.
func lastWanted(page []listed, limit int) int64 {
	if len(page) == 0 || len(page) < limit {
		return math.MaxInt64
	}
	return page[len(page)-1].seq
}

// bounds turns two times, of which zero is no bound, into a range. Rounding up keeps both ends
// exact against times in whole microseconds.
func bounds(from, to time.Time) (since, until int64) {
	since, until = math.MinInt64, math.MaxInt64
	if !from.IsZero() {
		since = from.Add(999).UnixMicro()
	}
	if !to.IsZero() {
		until = to.Add(999).UnixMicro()
	}
	return since, until
}

// deadSearch finds the dead letters that match a filter.
type deadSearch struct {
	store.DeadFilter
	routes       []knownRoute
	first, last  int64 // Seqs
	since, until int64
}

func newDeadSearch(s *session, f store.DeadFilter) deadSearch {
	q := deadSearch{DeadFilter: f, routes: matchingRoutes(s, f.Consumer, f.Type), first: 1, last: math.MaxInt64}
	q.since, q.until = bounds(f.Since, f.Until)
	if f.ID != "" {
		q.first = s.integer(selectSeq, f.ID)
		q.last = q.first
	}
	return q
}

// testsRows reports whether the filter asks about the text or the time of a death.
func (q deadSearch) testsRows() bool {
	return q.ErrorContains != "" || !q.Since.IsZero() || !q.Until.IsZero()
}

// deaths lists a route's matches that have a cause, between two Seqs.
func (q deadSearch) deaths(s *session, route, first, last int64, part sample) iter.Seq[*sqlite3.Stmt] {
	var cause int64
	if q.Cause != "" {
		if cause = s.integer(`SELECT id FROM msgflux_causes WHERE route = ? AND cause = ?`, route, q.Cause); cause == 0 {
			return func(func(*sqlite3.Stmt) bool) {}
		}
	}
	var text any
	if q.ErrorContains != "" {
		text = []byte(q.ErrorContains)
	} else if cause != 0 {
		return s.rows(deathsOfCause, cause, first, last, part.limit(), q.since, q.until)
	}
	return s.rows(deathsOfText, route, first, last, part.limit(), q.since, q.until, cause, text)
}

// uncaused lists the matches that have no cause, by the id of their last error. It starts
// after the given id, or at the watermark.
func (q deadSearch) uncaused(s *session, after int64, part sample) iter.Seq2[knownRoute, unexamined] {
	return func(yield func(knownRoute, unexamined) bool) {
		from, behind := examinedUpTo(s)
		if !behind {
			return
		}
		routes := byID(q.routes)
		for row := range s.rows(selectUncaused, max(from, after), q.first, q.last, part.limit(), q.since, q.until, q.Cause, q.ErrorContains) {
			if r, ok := routes[row.ColumnInt64(3)]; ok && !yield(r, scanUnexamined(row)) {
				return
			}
		}
	}
}

// DeadLetters merges a page from each route.
func (a admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	var letters []store.DeadLetter
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		for _, l := range newDeadSearch(s, req.Filter).page(s, req.After, max(req.Limit, 0)) {
			d := l.describe(s)
			letters = append(letters, store.DeadLetter{Ref: d.Ref, ID: d.ID, Type: d.Type, Key: d.Key, Attempts: d.Attempts, Failure: d.Failure})
		}
	})
	return answer("dead letters", letters, err)
}

func (q deadSearch) page(s *session, after store.DeliveryRef, limit int) (page []listed) {
	// Without a question about the error, the deliveries themselves give the answer.
	byError := q.Cause != "" || q.testsRows()
	for _, r := range q.routes {
		first, last := max(q.first, firstAfter(after, r.name)), min(q.last, lastWanted(page, limit))
		var rows iter.Seq[*sqlite3.Stmt]
		if byError {
			rows = q.deaths(s, r.id, first, last, everything)
		} else {
			rows = s.rows(selectDeadSeqs, r.id, first, last, limit)
		}
		enough := len(page) + limit
		for row := range rows {
			if page = append(page, listed{row.ColumnInt64(0), r}); len(page) >= enough {
				break
			}
		}
		page = cutPage(page, limit)
	}
	if byError {
		page = q.addUncaused(s, page, after, limit)
	}
	return page
}

// addUncaused merges the matches that have no cause into a page. They come in no order of Seq,
// so each time that it has read a page's worth, it goes on with a narrower search.
func (q deadSearch) addUncaused(s *session, page []listed, after store.DeliveryRef, limit int) []listed {
	q.first = max(q.first, after.Seq)
	for from, done := int64(0), false; !done; page = cutPage(page, limit) {
		q.last, done = min(q.last, lastWanted(page, limit)), true
		for r, e := range q.uncaused(s, from, everything) {
			if e.seq >= firstAfter(after, r.name) {
				page = append(page, listed{e.seq, r})
			}
			if len(page) > 2*limit {
				from, done = e.id, false
				break
			}
		}
	}
	return page
}
