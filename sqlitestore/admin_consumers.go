package sqlitestore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// unsubscribeBatch is how many deliveries one call of Unsubscribe ends.
const unsubscribeBatch = 2000

const (
	selectRoutes = `
		SELECT c.name, c.ordering, c.paused, r.id, r.type, r.subscribed, coalesce(a.processes, 0)
		FROM msgflux_routes r
		JOIN msgflux_consumers c ON c.id = r.consumer
		LEFT JOIN (SELECT consumer, type, count(*) AS processes FROM msgflux_announcements WHERE until > ? GROUP BY 1, 2) a
			ON a.consumer = c.name AND a.type = r.type
		WHERE r.subscribed OR EXISTS (SELECT 1 FROM msgflux_deliveries d WHERE d.route = r.id)
		ORDER BY c.name, r.type`

	// countDeliveries reads three ranges of one index, and no row of the table.
	countDeliveries = `
		SELECT overdue.total - overdue.failed + later.total - later.failed - later.leased,
			parked.total - parked.dead, later.leased, overdue.failed + later.failed, parked.dead,
			(SELECT ?2 - min(due) FROM msgflux_deliveries WHERE route = ?1 AND due <= ?2)
		FROM (SELECT count(*) AS total, count(*) FILTER (WHERE state = ` + failed + `) AS failed
				FROM msgflux_deliveries WHERE route = ?1 AND due <= ?2) overdue,
			(SELECT count(*) AS total, count(*) FILTER (WHERE state = ` + failed + `) AS failed,
					count(*) FILTER (WHERE state = ` + leased + `) AS leased
				FROM msgflux_deliveries WHERE route = ?1 AND due > ?2) later,
			(SELECT count(*) AS total, count(*) FILTER (WHERE state <> ` + blocked + `) AS dead
				FROM msgflux_deliveries WHERE route = ?1 AND due IS NULL) parked`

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
			if row.ColumnBool(5) {
				c.Types = append(c.Types, store.TypeStatus{Name: row.ColumnText(4), Processes: row.ColumnInt(6)})
			}
			addCounts(s, row.ColumnInt64(3), c)
		}
	})
	return answer("consumers", all, err)
}

func addCounts(s *session, route int64, c *store.ConsumerStatus) {
	for row := range s.rows(countDeliveries, route, s.now) {
		for i, count := range []*int64{&c.Pending, &c.Blocked, &c.Processing, &c.Failed, &c.Dead} {
			*count += row.ColumnInt64(i)
		}
		c.OldestDue = max(c.OldestDue, time.Duration(row.ColumnInt64(5))*time.Microsecond)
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
		res.Ended = s.exec(`UPDATE msgflux_routes SET subscribed = 0 WHERE subscribed AND id IN (`+theseRoutes+`)`, consumer, req.Type)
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
