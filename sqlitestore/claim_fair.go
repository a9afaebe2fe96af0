package sqlitestore

import (
	"slices"

	"github.com/msgflux-go/msgflux/internal/turns"
	"github.com/msgflux-go/msgflux/store"
)

// Neither has a LIMIT: the index gives the order, and the reader stops.
const (
	selectAwake = `
		SELECT tenant, turn FROM msgflux_turns INDEXED BY msgflux_turns_next
		WHERE epoch = ?1 AND route = ?2 AND wake IS NULL ORDER BY turn`

	selectTenantsDue = `
		SELECT due, seq, state, route FROM msgflux_queues` + byQueue + thisTenant + ` AND route = ?3 AND due <= ?4 ORDER BY due, seq`
)

// contender is a tenant that one claim may serve.
type contender struct {
	tenant
	standing turns.Standing
	room     int         // how many batches its limit and its hold let through
	probing  bool        // it has a hold whose time is up
	due      []candidate // its next batches, as far as they have been read
	taken    int         // batches
}

// round is one claim's choice of deliveries.
type round struct {
	picks []candidate
	// idle has the tenants that are awake and should sleep.
	idle []tenant
	// unfinished says that the search stopped early, for all the idle tenants or expired messages.
	unfinished bool
}

// takeTurns chooses up to n batches, and changes nothing.
func (g *gated) takeTurns(s *session, n int) round {
	var r round
	var queue turns.Queue[*contender]
	contenders := g.contenders(s, n, &r)
	for _, c := range contenders {
		queue.Add(c, c.standing)
	}
	for first, turn := queue.First(), 0; first != nil && turn < n; first = queue.First() {
		first.Remove()
		c := first.Tenant
		batch := g.nextBatch(s, c, n/len(contenders)+1)
		if len(batch) == 0 {
			continue
		}
		for _, pick := range batch {
			pick.tenant = c
			r.picks = append(r.picks, pick)
		}
		turn++
		if c.taken++; c.taken < c.room {
			queue.Add(c, turns.Standing{Running: c.standing.Running + c.taken, LastTurn: g.lastTurn + int64(turn)})
		}
	}
	return r
}

// nextBatch returns what a tenant gets at its next turn. It reads the tenant's fair part of
// the claim at first, and twice as much each time after.
func (g *gated) nextBatch(s *session, c *contender, fairPart int) []candidate {
	if c.probing || g.hold.exists() {
		if due := g.dueOf(s, c.name, store.ProbeSearch); len(due) > 0 {
			return []candidate{chooseProbe(firstOf(due, store.ProbeSearch))}
		}
		return nil
	}
	if len(c.due) == 0 {
		n, size := min(c.room, max(2*c.taken, fairPart)), g.batchSize()
		all := inBatches(g.dueOf(s, c.name, n*size), size, n)
		c.due = all[len(firstBatches(all, c.taken)):]
	}
	batch := firstBatches(c.due, 1)
	c.due = c.due[len(batch):]
	return batch
}

// contenders finds the tenants among which n batches are shared. On each route it
// stops at the nth that has nothing running, since those go before all that follow. The
// ones that it passes on the way hold a lease each, so there are no more of them than leases.
func (g *gated) contenders(s *session, n int, r *round) []*contender {
	var all []*contender
	seen := map[string]*contender{} // nil for a tenant that cannot be served
	for _, route := range g.routes {
		free := 0
		for row := range s.rows(selectAwake, g.epoch, route) {
			name := row.ColumnText(0)
			c, known := seen[name]
			if !known {
				if c = g.consider(s, name, row.ColumnInt64(1), r); c != nil {
					all = append(all, c)
				}
				seen[name] = c
			}
			if c != nil && c.standing.Running == 0 {
				free++
			}
			if r.unfinished = r.unfinished || len(r.idle) >= choreBatch; free == n || len(r.idle) >= choreBatch {
				break
			}
		}
	}
	return all
}

// consider returns nil for a tenant that can be given nothing now.
func (g *gated) consider(s *session, name string, lastTurn int64, r *round) *contender {
	running := g.runningOf[name]
	room := roomUnder(g.Tenant.Concurrency, running)
	if room == 0 {
		return nil
	}
	c := &contender{tenant: g.loadTenant(s, name), standing: turns.Standing{Running: running, LastTurn: lastTurn}}
	c.room = min(room, c.bucket.Available(g.Tenant, timeAt(s.now)))
	h := loadHold(s, g.scopeOf(name))
	if len(g.dueOf(s, name, 1)) == 0 || c.room == 0 || h.until > s.now {
		r.idle = append(r.idle, c.tenant)
		return nil
	}
	if h.probeEnd > s.now {
		return nil
	}
	if c.probing = h.exists(); c.probing {
		c.room = 1
	}
	return c
}

// dueOf merges a tenant's first n due deliveries on each of the wanted routes.
func (g *gated) dueOf(s *session, name string, n int) []candidate {
	var all []candidate
	for _, route := range g.routes {
		enough := len(all) + n
		for row := range s.rows(selectTenantsDue, g.epoch, name, route, s.now) {
			if all = append(all, scanCandidate(row, g.consumer)); len(all) >= enough {
				break
			}
		}
	}
	slices.SortFunc(all, byDueTime)
	return all
}

// recordTurns charges the tenants for the deliveries that were leased, which are the
// first of the round's picks, and puts the idle ones to sleep.
func (g *gated) recordTurns(s *session, r round, leased []store.Delivery) {
	var served []*contender
	for i, pick := range r.picks[:len(leased)] {
		if pick.joins {
			continue
		}
		c := pick.tenant
		served = append(served, c)
		g.lastTurn++
		c.lastTurn = g.lastTurn
		c.bucket.Take(g.Tenant, timeAt(s.now), 1)
		if leased[i].ProbesTenant = c.probing; c.probing {
			recordProbe(s, g.scopeOf(c.name), leased[i].Lease)
		}
	}
	firstTurn := g.lastTurn - int64(len(served)) + 1
	for i, c := range served {
		if c.lastTurn == firstTurn+int64(i) { // once for each tenant
			g.saveTenant(s, c.tenant)
		}
	}
	for _, t := range r.idle {
		g.saveTenant(s, t)
	}
}
