package sqlitestore

import (
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// selectRunning lists the leases that count against a limit, the first to end first.
const selectRunning = `
	SELECT due, tenant FROM msgflux_queues INDEXED BY msgflux_queues_leased
	WHERE epoch = ?1 AND state = ` + leased + ` AND joins = 0 AND due > ?2 ORDER BY due`

// gated is what one claim knows of a consumer that has a share or is held as a whole.
type gated struct {
	share
	want store.Want
	hold hold

	// These are read only if the share needs them.
	routes    []int64 // the wanted ones
	running   int
	runningOf map[string]int // by tenant
	firstEnd  int64          // of a running lease, or zero
}

func loadGated(s *session, consumer int64, want store.Want) *gated {
	g := &gated{share: loadShare(s, consumer), want: want, hold: loadHold(s, scope{consumer: consumer})}
	if g.Fair {
		for _, messageType := range want.Types {
			route := s.integer(`SELECT id FROM msgflux_routes WHERE type = ? AND consumer = ?`, messageType, consumer)
			if route != 0 && !slices.Contains(g.routes, route) {
				g.routes = append(g.routes, route)
			}
		}
	}
	if g.Fair || g.Consumer.Concurrency > 0 {
		g.runningOf = map[string]int{}
		for row := range s.rows(selectRunning, g.epoch, s.now) {
			g.firstEnd = earlier(g.firstEnd, row.ColumnInt64(0))
			g.running++
			g.runningOf[row.ColumnText(1)]++
		}
	}
	return g
}

// room is how many batches the consumer's own limit and hold let through.
func (g *gated) room(s *session) int {
	room := min(roomUnder(g.Consumer.Concurrency, g.running), g.bucket.Available(g.Consumer, timeAt(s.now)))
	switch {
	case max(g.hold.until, g.hold.probeEnd) > s.now:
		return 0
	case g.hold.exists():
		return min(room, 1)
	}
	return room
}

func roomUnder(concurrency, running int) int {
	if concurrency == 0 {
		return math.MaxInt32
	}
	return max(concurrency-running, 0)
}

// hasWork reports whether claim would change anything. It only reads.
func (g *gated) hasWork(s *session) bool {
	switch {
	case g.Fair && g.hasChores(s, g.routes):
		return true
	case g.room(s) == 0 || len(longestDue(s, g.want, 1)) == 0:
		return false
	case !g.Fair:
		return true
	}
	if wake := g.nextWake(s, g.routes); wake != 0 && wake <= s.now {
		return true
	}
	r := g.takeTurns(s, 1)
	return len(r.picks) > 0 || len(r.idle) > 0
}

// claim leases what the share and the holds let through, and reports whether another
// claim may find more at once.
func (g *gated) claim(s *session, req store.ClaimRequest, res *store.ClaimResult) (more bool) {
	more = g.Fair && !g.doChores(s, g.routes)
	limit := min(g.want.Limit, max(maxClaim/g.batchSize(), 1))
	n := min(limit+1, g.room(s))
	if n == 0 {
		return more
	}
	sv := newSieve(s, g.consumer, g.want)
	sv.dueOf = g.dueOf
	r := sv.sift(s, res, func() round { return g.choose(s, n) })
	leased := lease(s, req, g.want, firstBatches(r.picks, limit), res)
	if g.Fair {
		g.recordTurns(s, r, leased)
	}
	if len(leased) > 0 {
		g.charge(s, r.picks, leased, s.after(req.Duration))
	}
	return more || r.unfinished || len(leased) < len(r.picks)
}

// choose picks up to n batches, in the order to run them.
func (g *gated) choose(s *session, n int) round {
	if g.Fair {
		names, more := g.overslept(s, g.routes, n+choreBatch)
		for _, name := range names {
			g.reconsider(s, name)
		}
		r := g.takeTurns(s, n)
		r.unfinished = r.unfinished || more
		return r
	}
	if !g.hold.exists() {
		return round{picks: inBatches(longestDue(s, g.want, n*g.batchSize()), g.batchSize(), n)}
	}
	if due := longestDue(s, g.want, store.ProbeSearch); len(due) > 0 {
		return round{picks: []candidate{chooseProbe(due)}}
	}
	return round{}
}

// chooseProbe takes the first delivery that has not failed, or else the first.
func chooseProbe(due []candidate) candidate {
	return due[max(0, slices.IndexFunc(due, func(c candidate) bool { return c.state != stateFailed }))]
}

// charge counts new leases against the consumer's limit and hold. They are the first of picks.
func (g *gated) charge(s *session, picks []candidate, leased []store.Delivery, end int64) {
	batches := len(leased)
	for i, d := range leased {
		if d.Joins {
			batches--
			s.exec(joinBatch, g.epoch, d.Message.Tenant, picks[i].route, end, d.Lease.Seq)
		}
	}
	g.running += batches
	g.firstEnd = earlier(g.firstEnd, end)
	if g.Fair || g.Consumer.PerSecond > 0 {
		g.bucket.Take(g.Consumer, timeAt(s.now), batches)
		g.saveUse(s)
	}
	if g.hold.exists() {
		leased[0].ProbesConsumer, g.hold.probeEnd = true, end
		recordProbe(s, scope{consumer: g.consumer}, leased[0].Lease)
	}
}

// untilOpen gives [store.Gate.Next] once nothing more can be claimed for now.
func (g *gated) untilOpen(s *session) time.Duration {
	if len(longestDue(s, g.want, 1)) == 0 {
		return 0
	}
	// Whatever is due has been kept back. The consumer's own obstacles must all be gone.
	opens := max(g.hold.until, g.hold.probeEnd)
	if roomUnder(g.Consumer.Concurrency, g.running) == 0 {
		opens = max(opens, g.firstEnd)
	}
	if next := max(s.until(opens), g.bucket.UntilToken(g.Consumer, timeAt(s.now))); next > 0 {
		return next
	}
	// Each tenant then sleeps, or waits for one of its leases to end.
	return max(s.until(earlier(g.nextWake(s, g.routes), g.firstEnd)), time.Microsecond)
}
