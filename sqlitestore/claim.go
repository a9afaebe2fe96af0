package sqlitestore

import (
	"cmp"
	"context"
	"slices"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// maxClaim bounds one consumer's part of a claim, and so the time for which it
// holds the lock.
const maxClaim = 10_000

const (
	// isGated tells whether the consumer c has a share, or is held as a whole.
	isGated = `(EXISTS (SELECT 1 FROM msgflux_shares WHERE consumer = c.id)
		OR EXISTS (SELECT 1 FROM msgflux_holds WHERE consumer = c.id AND epoch = 0 AND tenant = ''))`

	selectClaimant = `
		SELECT c.id, c.ordering <> 0, EXISTS (SELECT 1` + lineUpsOf + `c.id), NOT c.paused AND ` + isGated + `,
			NOT c.paused AND ` + isDebounced + `
		FROM msgflux_consumers c WHERE c.name = ?`

	// There is no LIMIT: the index gives the order, and the reader stops. With a join in
	// place of the subqueries, stale statistics make SQLite sort the whole backlog.
	selectDue = `
		SELECT due, seq, state, route, consumer FROM msgflux_deliveries INDEXED BY msgflux_deliveries_due
		WHERE due <= ?3 AND route = (
			SELECT id FROM msgflux_routes
			WHERE type = ?2 AND consumer = (SELECT id FROM msgflux_consumers WHERE name = ?1 AND NOT paused))
		ORDER BY due, seq`

	claimedRun = ` WHERE d.seq BETWEEN ?1 AND ?2 AND d.consumer = ?3`
	newLapses  = `d.lapses + (d.state = ` + leased + `)`

	selectRun = `
		SELECT d.seq, d.attempts, d.failures, ` + newLapses + `
		FROM msgflux_deliveries d` + byDelivery + claimedRun + `
		ORDER BY d.seq`

	selectMessage = `SELECT ` + messageColumns + ` FROM msgflux_messages m WHERE m.seq = ?`

	leaseRun = `
		UPDATE OR FAIL msgflux_deliveries AS d
		SET lapses = ` + newLapses + `, state = ` + leased + `, token = ?4, due = ?5` + claimedRun
)

// Claim implements [store.Store]. When it can give nothing, it takes no lock.
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	var res store.ClaimResult
	var found, needsSync bool
	err := s.db.read(ctx, s.db.readers, func(s *session) {
		for _, want := range req.Wants {
			c := loadClaimant(s, want)
			work := c.hasWork(s, want)
			if !work {
				c.addGate(s, want, false, &res)
			}
			// The sync also covers the completion that let a line move on. Under a limit,
			// claims are small and frequent, so only those with lines to keep pay for one.
			found, needsSync = found || work, needsSync || c.ordered || work && c.gated == nil
			if found && needsSync {
				return
			}
		}
	})
	if err == nil && found {
		d := unsynced
		if needsSync {
			d = synced
		}
		res = store.ClaimResult{}
		err = s.db.write(ctx, d, func(s *session) {
			for _, want := range req.Wants {
				loadClaimant(s, want).claim(s, req, want, &res)
			}
		})
	}
	return answer("claim", res, err)
}

// claimant is a consumer as a claim finds it.
type claimant struct {
	id                int64
	ordered, liningUp bool
	debounced         bool   // and not paused
	gated             *gated // nil if it is paused, or has neither a share nor a hold
}

func loadClaimant(s *session, want store.Want) (c claimant) {
	for row := range s.rows(selectClaimant, want.Consumer) {
		c = claimant{id: row.ColumnInt64(0), ordered: row.ColumnBool(1), liningUp: row.ColumnBool(2), debounced: row.ColumnBool(4)}
		if row.ColumnBool(3) {
			c.gated = loadGated(s, c.id, want)
		}
	}
	return c
}

// hasWork reports whether claim would change anything. It only reads.
func (c claimant) hasWork(s *session, want store.Want) bool {
	switch {
	case c.liningUp:
		return true
	case c.gated != nil:
		return c.gated.hasWork(s)
	}
	return len(longestDue(s, want, 1)) > 0
}

func (c claimant) claim(s *session, req store.ClaimRequest, want store.Want, res *store.ClaimResult) {
	var more bool
	switch {
	case c.liningUp && !lineUpBacklog(s, c.id):
		more = true
	case c.gated != nil:
		more = c.gated.claim(s, req, res)
	default:
		more = c.claimLongestDue(s, req, want, res)
	}
	if more {
		res.More = append(res.More, want.Consumer)
	}
	c.addGate(s, want, more, res)
}

// addGate reports on a consumer that has a share, a hold or a debounce.
func (c claimant) addGate(s *session, want store.Want, more bool, res *store.ClaimResult) {
	if c.gated == nil && !c.debounced {
		return
	}
	gate := store.Gate{Consumer: want.Consumer}
	if c.gated != nil {
		gate.Share = c.gated.Share
	}
	if c.gated != nil && !more {
		gate.Next = c.gated.untilOpen(s)
	}
	if c.debounced && !more {
		gate.Next = earlier(gate.Next, untilNextDue(s, c.id, want.Types))
	}
	res.Gates = append(res.Gates, gate)
}

// claimLongestDue is the claim of a consumer that has no share and no hold.
func (c claimant) claimLongestDue(s *session, req store.ClaimRequest, want store.Want, res *store.ClaimResult) (more bool) {
	limit := min(want.Limit, maxClaim)
	r := newSieve(s, c.id, want).sift(s, res, func() round { return round{picks: firstOf(longestDue(s, want, limit+1), limit+1)} })
	return len(lease(s, req, want, firstOf(r.picks, limit), res)) < len(r.picks) || r.unfinished
}

// lease takes the candidates in their order, as far as want.MaxBytes allows. It adds
// them to the result, and returns that part of it.
func lease(s *session, req store.ClaimRequest, want store.Want, picks []candidate, res *store.ClaimResult) []store.Delivery {
	before, bytes := len(res.Deliveries), 0
	for run := range runs(picks, consecutive) {
		first, last, consumer := run[0].seq, run[0].seq, run[0].consumer
		for row := range s.rows(selectRun, first, run[len(run)-1].seq, consumer) {
			last = row.ColumnInt64(0)
			pick := run[last-first]
			d := store.Delivery{
				Lease:  store.Lease{Consumer: want.Consumer, Seq: last, Token: req.Token},
				Counts: store.Counts{Attempts: row.ColumnInt(1), Failures: row.ColumnInt(2), Lapses: row.ColumnInt(3)},
				Joins:  pick.joins,
				Waited: s.since(pick.due),
			}
			for stored := range s.rows(selectMessage, last) {
				d.Message = scanMessage(s, stored)
			}
			if d.Message.TTL != 0 && !s.exists(selectExemption, last, consumer) {
				d.ExpiresIn = timeLeft(s, d.Message)
			}
			res.Deliveries = append(res.Deliveries, d)
			if bytes += len(d.Message.Payload); bytes >= want.MaxBytes {
				break
			}
		}
		s.exec(leaseRun, first, last, consumer, req.Token, s.after(req.Duration))
		if bytes >= want.MaxBytes {
			break
		}
	}
	return res.Deliveries[before:]
}

type candidate struct {
	due, seq, route, consumer int64
	state                     int
	joins                     bool       // it is in the batch of the one before it
	tenant                    *contender // nil unless the consumer is fair
}

// scanCandidate reads a due time, a Seq, a state and a route.
func scanCandidate(row *sqlite3.Stmt, consumer int64) candidate {
	return candidate{due: row.ColumnInt64(0), seq: row.ColumnInt64(1), state: row.ColumnInt(2), route: row.ColumnInt64(3), consumer: consumer}
}

func consecutive(a, b candidate) bool { return b.seq == a.seq+1 }

func byDueTime(a, b candidate) int {
	return cmp.Or(cmp.Compare(a.due, b.due), cmp.Compare(a.seq, b.seq))
}

// longestDue merges the first n due deliveries of each wanted type.
func longestDue(s *session, want store.Want, n int) []candidate {
	var all []candidate
	for _, messageType := range want.Types {
		enough := len(all) + n
		for row := range s.rows(selectDue, want.Consumer, messageType, s.now) {
			all = append(all, scanCandidate(row, row.ColumnInt64(4)))
			if len(all) >= enough {
				break
			}
		}
	}
	slices.SortFunc(all, byDueTime)
	return slices.Compact(all) // a type may be listed twice
}
