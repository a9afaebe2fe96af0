package sqlitestore

import (
	"cmp"
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// unsubscribeBatch is how many deliveries one call of Unsubscribe ends.
const unsubscribeBatch = 2000

const (
	// listedRoutes has the routes whose consumers are reported on. A broadcast subscription has the id 0.
	listedRoutes = `(
		SELECT id, consumer, type, subscribed FROM msgflux_routes r
		WHERE subscribed OR EXISTS (SELECT 1 FROM msgflux_deliveries INDEXED BY msgflux_deliveries_due WHERE route = r.id)
		UNION ALL
		SELECT 0, consumer, type, 1 FROM msgflux_broadcast_routes)`

	selectRoutes = `
		SELECT c.name, c.ordering, c.paused, r.id, r.type, r.subscribed, (
			SELECT count(*) FROM msgflux_announcements INDEXED BY msgflux_announcements_consumer
			WHERE consumer = c.name AND type = r.type AND until > ?)
		FROM ` + listedRoutes + ` r
		CROSS JOIN msgflux_consumers c INDEXED BY sqlite_autoindex_msgflux_consumers_1
			ON c.name = (SELECT name FROM msgflux_consumers WHERE id = r.consumer)
		ORDER BY c.name, r.type, r.id = 0`

	onRoute = ` FROM msgflux_deliveries INDEXED BY msgflux_deliveries_due WHERE route = ?1`

	// These count three ranges of one index, and read no row of the table.
	countOverdue = `SELECT count(*), count(*) FILTER (WHERE state = ` + failed + `), min(seq)` + onRoute + ` AND due <= ?2`
	countLater   = `
		SELECT count(*), count(*) FILTER (WHERE state = ` + failed + `), min(seq), count(*) FILTER (WHERE state = ` + leased + `)` +
		onRoute + ` AND due > ?2`
	countParked = `
		SELECT count(*), count(*) FILTER (WHERE state = ` + blocked + `), count(*) FILTER (WHERE state = ` + deadFirst + `)` +
		onRoute + ` AND due IS NULL`

	firstBlocked = `SELECT seq` + onRoute + ` AND due IS NULL AND state = ` + blocked + ` ORDER BY seq`
	firstDueTime = `SELECT due` + onRoute + ` AND due <= ?2 ORDER BY due`

	isSubscribed = `EXISTS (SELECT 1 FROM msgflux_routes r WHERE r.consumer = msgflux_consumers.id AND r.subscribed)`

	// theseRoutes takes a consumer and a type, which is empty for all.
	theseRoutes = `SELECT id FROM msgflux_routes WHERE consumer = ?1 AND ?2 IN ('', type)`
)

type admin struct{ db *database }

func (a admin) Announce(ctx context.Context, req store.AnnounceRequest) error {
	return named("announce", a.db.write(ctx, unsynced, func(s *session) {
		s.exec(`DELETE FROM msgflux_announcements WHERE process = ?`, req.Process)
		for _, sub := range req.Serves {
			s.exec(`INSERT OR IGNORE INTO msgflux_announcements (process, consumer, type, until) VALUES (?, ?, ?, ?)`,
				req.Process, sub.Consumer, sub.Type, s.after(req.Duration))
		}
	}))
}

func (a admin) Consumers(ctx context.Context) ([]store.ConsumerStatus, error) {
	var all []store.ConsumerStatus
	err := a.db.read(ctx, a.db.reports, func(s *session) {
		for row := range s.rows(selectRoutes, s.now) {
			if name := row.ColumnText(0); len(all) == 0 || all[len(all)-1].Name != name {
				all = append(all, store.ConsumerStatus{Name: name, Order: store.Order(row.ColumnInt(1)), Paused: row.ColumnBool(2)})
				addGates(s, &all[len(all)-1])
			}
			c := &all[len(all)-1]
			route := row.ColumnInt64(3)
			if row.ColumnBool(5) {
				c.Types = append(c.Types, store.TypeStatus{Name: row.ColumnText(4), Processes: row.ColumnInt(6), Broadcast: route == 0})
			}
			if route != 0 {
				addCounts(s, route, c)
			}
		}
	})
	return answer("consumers", all, err)
}

func addCounts(s *session, route int64, c *store.ConsumerStatus) {
	var oldest int64 // a Seq
	for row := range s.rows(countOverdue, route, s.now) {
		total, failed := row.ColumnInt64(0), row.ColumnInt64(1)
		c.Pending, c.Failed, oldest = c.Pending+total-failed, c.Failed+failed, row.ColumnInt64(2)
		if total > 0 {
			c.OldestDue = max(c.OldestDue, s.since(s.integer(firstDueTime, route, s.now)))
		}
	}
	for row := range s.rows(countLater, route, s.now) {
		total, failed, running := row.ColumnInt64(0), row.ColumnInt64(1), row.ColumnInt64(3)
		c.Pending, c.Failed, c.Processing = c.Pending+total-failed-running, c.Failed+failed, c.Processing+running
		oldest = earlier(oldest, row.ColumnInt64(2))
	}
	for row := range s.rows(countParked, route) {
		total, blocked := row.ColumnInt64(0), row.ColumnInt64(1)
		c.Dead, c.Blocked, c.KeysHeld = c.Dead+total-blocked, c.Blocked+blocked, c.KeysHeld+row.ColumnInt64(2)
		if blocked > 0 {
			oldest = earlier(oldest, s.integer(firstBlocked, route))
		}
	}
	if oldest != 0 {
		// A Seq is about the time at which it was given out, which does for an erased message.
		c.Oldest = max(c.Oldest, s.since(cmp.Or(s.integer(selectStoredAt, oldest), oldest)))
	}
}

func (a admin) SetPaused(ctx context.Context, consumer string, paused bool) (bool, error) {
	var known bool
	err := a.db.write(ctx, synced, func(s *session) {
		known = s.exec(`UPDATE msgflux_consumers SET paused = ?2 WHERE name = ?1 AND `+isSubscribed, consumer, paused) == 1
	})
	return answer("set paused", known, err)
}

func (a admin) Unsubscribe(ctx context.Context, req store.UnsubscribeRequest) (store.UnsubscribeResult, error) {
	var res store.UnsubscribeResult
	err := a.db.write(ctx, synced, func(s *session) {
		consumer := consumerIDs{}.of(s, req.Consumer)
		res.Ended = s.exec(`UPDATE msgflux_routes SET subscribed = 0 WHERE subscribed AND consumer = ?1 AND ?2 IN ('', type)`, consumer, req.Type)
		res.Ended += s.exec(`DELETE FROM msgflux_broadcast_routes WHERE consumer = ?1 AND ?2 IN ('', type)`, consumer, req.Type)
		if !hasSubscription(s, consumer) {
			s.exec(`UPDATE msgflux_consumers SET paused = 0 WHERE id = ?`, consumer)
			endHolds(s, consumer)
		}

		batch := collect(s.rows(selectDeliveries+`INDEXED BY msgflux_deliveries_due WHERE route IN (`+theseRoutes+`) LIMIT ?3`,
			consumer, req.Type, unsubscribeBatch+1), scanDelivery)
		res.Discarded, res.More = min(len(batch), unsubscribeBatch), len(batch) > unsubscribeBatch
		for _, d := range batch[:res.Discarded] {
			d.finish(s, store.Discarded)
		}
	})
	return answer("unsubscribe", res, err)
}
