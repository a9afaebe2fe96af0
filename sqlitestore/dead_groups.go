package sqlitestore

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// deadSample is the part of the matches that a search reads once it has counted [store.ExactUpTo].
const deadSample sample = 32

const (
	matchingCauses = ` FROM msgflux_causes INDEXED BY msgflux_causes_size WHERE route = ?1`

	selectLargestCauses = `SELECT id, deaths` + matchingCauses + ` ORDER BY deaths DESC, cause LIMIT ?2`
	selectOneCause      = `SELECT id, deaths FROM msgflux_causes WHERE route = ?1 AND cause = ?2`

	ofCause = ` FROM msgflux_deaths INDEXED BY msgflux_deaths_time WHERE cause = ?1`

	selectLifespan = `SELECT (SELECT min(at)` + ofCause + `), (SELECT max(at)` + ofCause + `), (SELECT seq` + ofCause + ` ORDER BY at DESC)`
)

// groupKey names a group by the id of its cause, or by the error of dead letters that have none.
type groupKey struct {
	route, cause int64
	text         string
}

// deadGroup is a [store.DeadGroup] while it is being counted.
type deadGroup struct {
	groupKey
	on                 knownRoute
	count, first, last int64
	example            int64 // the Seq of one that has a cause
}

// census counts dead letters into groups.
type census struct {
	groups  map[groupKey]*deadGroup
	read    int  // the number that were counted one by one
	sampled bool // some were left out
}

// part is how much of what follows must be read.
func (c *census) part() sample {
	if c.read > store.ExactUpTo {
		return deadSample
	}
	return everything
}

func (c *census) add(g deadGroup) {
	known := c.groups[g.groupKey]
	if known == nil {
		c.groups[g.groupKey] = new(g)
		return
	}
	known.count, known.first, known.last = known.count+g.count, min(known.first, g.first), max(known.last, g.last)
}

// addOne counts a dead letter that stands for part of them. It reports false if the rest are
// to be sampled more thinly.
func (c *census) addOne(r knownRoute, key groupKey, seq, at int64, part sample) bool {
	c.add(deadGroup{groupKey: key, on: r, count: int64(part), first: at, last: at, example: seq})
	c.read++
	c.sampled = c.sampled || c.part() != everything
	return c.part() == part
}

// readDeaths counts a route's matches that have a cause.
func (c *census) readDeaths(s *session, q deadSearch, r knownRoute) {
	for first, done := q.first, false; !done; {
		part := c.part()
		done = true
		for row := range q.deaths(s, r.id, first, q.last, part) {
			seq := row.ColumnInt64(0)
			if !c.addOne(r, groupKey{route: r.id, cause: row.ColumnInt64(2)}, seq, row.ColumnInt64(1), part) {
				first, done = seq+1, false
				break
			}
		}
	}
}

// readUncaused counts the matches that have no cause.
func (c *census) readUncaused(s *session, q deadSearch) {
	for after, done := int64(0), false; !done; {
		part := c.part()
		done = true
		for r, e := range q.uncaused(s, after, part) {
			if !c.addOne(r, groupKey{route: r.id, text: e.Error}, 0, e.At.UnixMicro(), part) {
				after, done = e.id, false
				break
			}
		}
	}
}

// readTotals takes a route's largest groups from the counts in msgflux_causes.
func (c *census) readTotals(s *session, q deadSearch, r knownRoute, limit int) {
	query, arg := selectLargestCauses, any(limit)
	if q.Cause != "" {
		query, arg = selectOneCause, q.Cause
	}
	for row := range s.rows(query, r.id, arg) {
		g := deadGroup{groupKey: groupKey{route: r.id, cause: row.ColumnInt64(0)}, on: r, count: row.ColumnInt64(1)}
		for span := range s.rows(selectLifespan, g.cause) {
			g.first, g.last, g.example = span.ColumnInt64(0), span.ColumnInt64(1), span.ColumnInt64(2)
		}
		c.add(g)
	}
}

// hasTotals reports whether the counts in msgflux_causes answer the search.
func (q deadSearch) hasTotals() bool { return q.ID == "" && !q.testsRows() }

func (a admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	var groups []store.DeadGroup
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		q, c := newDeadSearch(s, req.Filter), census{groups: map[groupKey]*deadGroup{}}
		for _, r := range q.routes {
			if q.hasTotals() {
				c.readTotals(s, q, r, max(req.Limit, 0))
			} else {
				c.readDeaths(s, q, r)
			}
		}
		c.readUncaused(s, q)
		groups = c.largest(s, req.Limit)
	})
	return answer("dead groups", groups, err)
}

// largest describes the n largest groups.
func (c *census) largest(s *session, n int) (groups []store.DeadGroup) {
	for _, g := range slices.Collect(maps.Values(c.groups)) {
		if g.cause != 0 { // it joins any dead letters without a cause whose error is this very text
			delete(c.groups, g.groupKey)
			g.groupKey = groupKey{route: g.route, text: s.text(`SELECT cause FROM msgflux_causes WHERE id = ?`, g.cause)}
			c.add(*g)
		}
	}
	for _, g := range firstOf(slices.SortedFunc(maps.Values(c.groups), bySize), n) {
		example := g.text
		if g.example != 0 {
			example = s.text(`SELECT error FROM msgflux_deaths WHERE route = ? AND seq = ?`, g.route, g.example)
		}
		groups = append(groups, store.DeadGroup{
			Consumer: g.on.name, Type: g.on.messageType, Error: example, Cause: g.text,
			Count: g.count, Estimated: c.sampled, First: timeAt(g.first), Last: timeAt(g.last),
		})
	}
	return groups
}

func bySize(a, b *deadGroup) int {
	if a.count != b.count {
		return cmp.Compare(b.count, a.count)
	}
	return cmp.Or(cmp.Compare(a.on.name, b.on.name), cmp.Compare(a.on.messageType, b.on.messageType), cmp.Compare(a.text, b.text))
}

func (i inspector) CountDead(ctx context.Context, filter store.DeadFilter) (store.Count, error) {
	var count store.Count
	err := i.db.read(ctx, i.db.reports, func(s *session) {
		q, c := newDeadSearch(s, filter), census{groups: map[groupKey]*deadGroup{}}
		for _, r := range q.routes {
			switch {
			case !q.hasTotals():
				c.readDeaths(s, q, r)
			case q.Cause != "":
				c.readTotals(s, q, r, 1)
			default:
				count.N += s.integer(`SELECT sum(deaths)`+matchingCauses, r.id)
			}
		}
		c.readUncaused(s, q)
		for _, g := range c.groups {
			count.N += g.count
		}
		count.Estimated = c.sampled
	})
	return answer("count dead", count, err)
}
