package sqlitestore

import (
	"math"
	"slices"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// This file lines up the backlog of a consumer that gets an order. The deliveries
// in that backlog are latecomers: their rows have no key and no ordering.
//
// A latecomer that waits takes its place by Seq at once. One that is leased gets
// its key, so that it holds up its line, but takes its place only when the lease
// ends. Until then its ordering stays zero. Several of one key may be leased.

// lineUpBatch is how many deliveries one call looks at for one consumer.
const lineUpBatch = 250

const (
	startLineUps = `
		INSERT OR REPLACE INTO msgflux_lineups (route, due, seq)
		SELECT id, ?2, 0 FROM msgflux_routes WHERE consumer = ?1`

	// lineUpsOf is followed by a consumer.
	lineUpsOf = ` FROM msgflux_lineups l WHERE (SELECT consumer FROM msgflux_routes WHERE id = l.route) = `

	selectLineUps = `SELECT route, due, seq` + lineUpsOf + `?1`

	// These two go on from a place in the index. With one comparison of (due, seq),
	// SQLite might read again all the deliveries that share that due time.
	selectBacklogAt    = selectDeliveries + `INDEXED BY msgflux_deliveries_due WHERE route = ?1 AND due = ?2 AND seq > ?3 ORDER BY seq LIMIT ?4`
	selectBacklogAfter = selectDeliveries + `INDEXED BY msgflux_deliveries_due WHERE route = ?1 AND due > ?2 ORDER BY due, seq LIMIT ?3`

	setLine = `UPDATE OR FAIL msgflux_deliveries SET key = ?3, ordering = ?4` + thisDelivery

	// A blocked delivery can have no due time, so one that has failed keeps the end of
	// its delay in token. It is negated there, since a lease's token is positive.
	block = `
		UPDATE OR FAIL msgflux_deliveries
		SET token = CASE WHEN state = ` + failed + ` THEN -due WHEN ` + isQuieting + ` THEN token END,
			state = ` + blocked + `, due = NULL` + thisDelivery

	selectFirsts = selectDeliveries + `INDEXED BY msgflux_deliveries_line WHERE consumer = ?1 AND key = ?2 AND state <= ` + deadFirst

	endLapsedLease = `UPDATE OR FAIL msgflux_deliveries SET token = NULL, lapses = lapses + 1, state = ` + pending + thisDelivery
)

// bookmark says how far a walk through one route's backlog has come.
type bookmark struct{ route, due, seq int64 }

func scanBookmark(row *sqlite3.Stmt) bookmark {
	return bookmark{row.ColumnInt64(0), row.ColumnInt64(1), row.ColumnInt64(2)}
}

// following returns the next n deliveries of the walk.
func (b bookmark) following(s *session, n int) []delivery {
	batch := collect(s.rows(selectBacklogAt, b.route, b.due, b.seq, n), scanDelivery)
	return append(batch, collect(s.rows(selectBacklogAfter, b.route, b.due, n-len(batch)), scanDelivery)...)
}

// lineUpBacklog does one batch of the work, and reports whether none is left.
func lineUpBacklog(s *session, consumer int64) bool {
	room := lineUpBatch
	for _, l := range collect(s.rows(selectLineUps, consumer), scanBookmark) {
		order := orderOf(s, consumer)
		var batch []delivery
		if order != store.Unordered { // the order may have been given up meanwhile
			batch = l.following(s, room)
		}
		for _, old := range batch {
			// Lining up the one before may have moved or ended this one.
			if d, ok := findDelivery(s, selectDelivery, old.seq, consumer); ok && d.key == "" {
				d.adoptKey(s, order).takePlace(s, order)
			}
		}
		if room -= len(batch); room == 0 {
			last := batch[len(batch)-1]
			s.exec(`UPDATE msgflux_lineups SET due = ?2, seq = ?3 WHERE route = ?1`, l.route, last.due, last.seq)
			return false
		}
		s.exec(`DELETE FROM msgflux_lineups WHERE route = ?`, l.route)
	}
	return true
}

func startLineUp(s *session, consumer int64) { s.exec(startLineUps, consumer, int64(math.MinInt64)) }

// adoptKey gives a latecomer the key of its message, if the order calls for it.
func (d delivery) adoptKey(s *session, order store.Order) delivery {
	if d.key == "" && order != store.Unordered {
		if d.key = s.text(`SELECT key FROM msgflux_messages WHERE seq = ?`, d.seq); d.key != "" {
			s.exec(setLine, d.seq, d.consumer, d.key, int(store.Unordered))
		}
	}
	return d
}

// isLatecomer reports whether d has a key and has yet to take its place.
func (d delivery) isLatecomer() bool { return d.key != "" && d.order == store.Unordered }

// takePlace puts a latecomer where it belongs in its line. d.state must be current.
func (d delivery) takePlace(s *session, order store.Order) {
	if !d.isLatecomer() {
		return
	}
	if d.state != stateLeased && d.state != stateDeadFirst {
		s.exec(setLine, d.seq, d.consumer, d.key, int(order))
	}
	due := s.now
	if order == store.LatestOnly {
		due = supersede(s, d.route, d.key, d.seq)
		if d.order = order; d.state != stateLeased && d.outdated(s) {
			d.remove(s, store.Superseded)
		} else if d.state == statePending && due < d.due {
			s.exec(block, d.seq, d.consumer) // advanceLine gives it the earlier time
		}
	}
	d.blockAllButFirst(s)
	d.advanceLine(s, due)
}

// blockAllButFirst leaves at most one member of d's line claimable: the one with
// the lowest Seq, and none while a lease or a dead letter holds the key.
func (d delivery) blockAllButFirst(s *session) {
	firsts := collect(s.rows(selectFirsts, d.consumer, d.key), scanDelivery)
	lowest := s.integer(nextInLine, d.consumer, d.key)
	for _, first := range firsts {
		if lowest == 0 || first.seq < lowest {
			lowest = first.seq
		}
	}
	held := slices.ContainsFunc(firsts, func(first delivery) bool {
		return first.state == stateLeased || first.state == stateDeadFirst && !first.isLatecomer()
	})
	for _, first := range firsts {
		switch {
		case first.state < stateLeased && (held || first.seq != lowest):
			s.exec(block, first.seq, first.consumer)
		case first.state == stateLeased && d.state == stateLeased && !first.isLatecomer():
			// This one has been first since an earlier order. It shares the key with d
			// now, so it too must take its place again when its lease ends.
			s.exec(setLine, first.seq, first.consumer, first.key, int(store.Unordered))
		}
	}
}

// placeLapsed makes the latecomers among a claim's candidates take their places,
// since a claim would otherwise take over several leases of one key together. It
// reports whether there were any.
func placeLapsed(s *session, due []candidate) (found bool) {
	for _, c := range due {
		if c.state != stateLeased {
			continue
		}
		if d, ok := findDelivery(s, selectDelivery, c.seq, c.consumer); ok && d.isLatecomer() {
			s.exec(endLapsedLease, d.seq, d.consumer)
			d.state, found = statePending, true
			d.takePlace(s, orderOf(s, d.consumer))
		}
	}
	return found
}
