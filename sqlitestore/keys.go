package sqlitestore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// A line has no row of its own: it is the deliveries of one consumer and key. Its
// blocked members have no due time, so a claim never meets them.
const (
	// selectHolding selects the dead letters that hold a consumer's keys.
	selectHolding = selectDeliveries + `INDEXED BY msgflux_deliveries_dead_route
		WHERE ` + isDead + ` AND state = ` + deadFirst + ` AND route IN (SELECT id FROM msgflux_routes WHERE consumer = ?1)`

	stopHolding = `UPDATE OR FAIL msgflux_deliveries SET state = ` + dead + thisDelivery

	inLine = ` FROM msgflux_deliveries INDEXED BY msgflux_deliveries_line WHERE consumer = ?1 AND key = ?2`

	nextInLine = `SELECT seq` + inLine + ` AND state = ` + blocked + ` ORDER BY seq`

	// isHeldUp tells whether the next in line must go on waiting. A latecomer that died
	// before its turn holds up only those behind it.
	isHeldUp = `SELECT 1` + inLine + ` AND state <= ` + deadFirst + `
		AND NOT (state = ` + deadFirst + ` AND ordering = 0 AND seq > (` + nextInLine + `))`

	insertBlocked = `
		INSERT OR FAIL INTO msgflux_deliveries (seq, consumer, route, state, ordering, key)
		VALUES (?, ?, ?, ` + blocked + `, ?, ?)`

	// A negative token is the end of a delay; see block and isQuieting.
	unblock = `
		UPDATE OR FAIL msgflux_deliveries
		SET state = iif(token < 0 AND last_error > 0, ` + failed + `, ` + pending + `),
			due = CASE WHEN ` + isQuieting + ` THEN max(-token, ?3) WHEN token < 0 THEN -token ELSE ?3 END,
			token = iif(` + isQuieting + `, token, NULL)` + thisDelivery

	// sameValue selects the LatestOnly deliveries of one type and key.
	sameValue = selectDeliveries + `INDEXED BY msgflux_deliveries_latest WHERE ordering = 3 AND route = ?1 AND key = ?2`

	selectReplaced = sameValue + ` AND seq < ?3 AND state <> ` + leased
	selectNewer    = sameValue + ` AND seq > ?3`

	// selectNewerLeased also finds a latecomer, which is not in the index of values.
	selectNewerLeased = `SELECT 1` + inLine + ` AND state = ` + leased + ` AND seq > ?3 AND route = ?4`
)

type keys struct{ db *database }

func (k keys) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	return named("set orders", k.db.write(ctx, synced, func(s *session) {
		for name, order := range orders {
			setOrder(s, addConsumer(s, name), order)
		}
	}))
}

func orderOf(s *session, consumer int64) store.Order {
	return store.Order(s.integer(`SELECT ordering FROM msgflux_consumers WHERE id = ?`, consumer))
}

// setOrder puts an order in force. Claims finish lining up a backlog that is too
// large for one call.
func setOrder(s *session, consumer int64, order store.Order) {
	if before := orderOf(s, consumer); before != order {
		s.exec(`UPDATE msgflux_consumers SET ordering = ?2 WHERE id = ?1`, consumer, int(order))
		freeKeys(s, consumer)
		if before == store.Unordered {
			startLineUp(s, consumer)
		}
	}
	lineUpBacklog(s, consumer)
}

// freeKeys takes a consumer's dead letters out of their lines.
func freeKeys(s *session, consumer int64) {
	for _, d := range collect(s.rows(selectHolding, consumer), scanDelivery) {
		s.exec(stopHolding, d.seq, d.consumer)
		d.advanceLine(s, s.now)
	}
}

func (r route) linesUp(key string) bool { return key != "" && r.order != store.Unordered }

// joinLine makes a delivery at the end of its key's line.
func joinLine(s *session, r route, seq int64, key string) {
	s.exec(insertBlocked, seq, r.consumer, r.id, int(r.order), key)
	due := s.now
	if r.debounce != (store.Debounce{}) {
		debounce(s, r, seq, key)
		supersede(s, r.id, key, seq)
	} else if r.order == store.LatestOnly {
		due = supersede(s, r.id, key, seq)
	}
	delivery{consumer: r.consumer, key: key}.advanceLine(s, due)
}

// supersede ends the values of a key that are older than seq and not leased. It
// returns when their successor is due: no later than they were, or a hot key would
// go to the back for ever.
func supersede(s *session, route int64, key string, seq int64) (due int64) {
	due = s.now
	for _, old := range collect(s.rows(selectReplaced, route, key, seq), scanDelivery) {
		old.remove(s, store.Superseded)
		if old.due != 0 {
			due = min(due, old.due)
		}
	}
	return due
}

// advanceLine gives d's line a first member, due at the given time, if it lacks one.
func (d delivery) advanceLine(s *session, due int64) {
	if d.key == "" || s.exists(isHeldUp, d.consumer, d.key) {
		return
	}
	if next := s.integer(nextInLine, d.consumer, d.key); next != 0 {
		s.exec(unblock, next, d.consumer, due)
	}
}

// outdated reports whether a newer value of d's key and type waits or runs.
func (d delivery) outdated(s *session) bool {
	return d.order == store.LatestOnly &&
		(s.exists(selectNewer, d.route, d.key, d.seq) || s.exists(selectNewerLeased, d.consumer, d.key, d.seq, d.route))
}
