package sqlitestore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// A line has no row of its own: it is the deliveries of one consumer and key. Its
// blocked members have no due time, so a claim never meets them.
const (
	upsertOrder = `
		INSERT INTO msgflux_consumers (name, ordering) VALUES (?1, ?2)
		ON CONFLICT DO UPDATE SET ordering = ?2 WHERE ordering <> ?2`

	// selectHolding selects the dead letters that hold a consumer's keys.
	selectHolding = selectDeliveries + `INDEXED BY msgflux_deliveries_dead
		WHERE ` + isDead + ` AND state = ` + deadFirst + ` AND consumer = (SELECT id FROM msgflux_consumers WHERE name = ?1)`

	stopHolding = `UPDATE OR FAIL msgflux_deliveries SET state = ` + dead + thisDelivery

	inLine = ` FROM msgflux_deliveries INDEXED BY msgflux_deliveries_line WHERE consumer = ?1 AND key = ?2`

	lineHasFirst = `SELECT 1` + inLine + ` AND state <= ` + deadFirst
	nextInLine   = `SELECT seq` + inLine + ` AND state = ` + blocked + ` ORDER BY seq`

	insertBlocked = `
		INSERT OR FAIL INTO msgflux_deliveries (seq, consumer, route, state, ordering, key)
		VALUES (?, ?, ?, ` + blocked + `, ?, ?)`

	unblock = `UPDATE OR FAIL msgflux_deliveries SET state = ` + pending + `, due = ?3` + thisDelivery

	// sameValue selects the LatestOnly deliveries of one type and key.
	sameValue = selectDeliveries + `INDEXED BY msgflux_deliveries_latest WHERE ordering = 3 AND route = ?1 AND key = ?2`

	selectReplaced = sameValue + ` AND seq < ?3 AND state <> ` + leased
	selectNewer    = sameValue + ` AND seq > ?3`
)

type keys struct{ db *database }

func (k keys) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	return named("set orders", k.db.write(ctx, synced, func(s *session) {
		for name, order := range orders {
			if s.exec(upsertOrder, name, int(order)) > 0 {
				freeKeys(s, name)
			}
		}
	}))
}

// freeKeys takes a consumer's dead letters out of their lines.
func freeKeys(s *session, consumer string) {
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
	if r.order == store.LatestOnly {
		for _, old := range collect(s.rows(selectReplaced, r.id, key, seq), scanDelivery) {
			old.remove(s, store.Superseded)
			if old.due != 0 {
				due = min(due, old.due) // or a hot key would go to the back for ever
			}
		}
	}
	delivery{consumer: r.consumer, key: key}.advanceLine(s, due)
}

// advanceLine gives d's line a first member, due at the given time, if it lacks one.
func (d delivery) advanceLine(s *session, due int64) {
	if d.key == "" || s.exists(lineHasFirst, d.consumer, d.key) {
		return
	}
	if next := s.integer(nextInLine, d.consumer, d.key); next != 0 {
		s.exec(unblock, next, d.consumer, due)
	}
}

// outdated reports whether a newer value arrived while d was leased.
func (d delivery) outdated(s *session) bool {
	return d.order == store.LatestOnly && s.exists(selectNewer, d.route, d.key, d.seq)
}
