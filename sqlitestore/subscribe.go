package sqlitestore

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	selectSubscriptions = `
		SELECT (SELECT name FROM msgflux_consumers WHERE id = r.consumer), r.type
		FROM msgflux_routes r
		WHERE r.subscribed`

	insertRoute = `INSERT INTO msgflux_routes (consumer, type) VALUES (?, ?) ON CONFLICT DO UPDATE SET subscribed = 1`

	selectBroadcastRoutes = `SELECT (SELECT name FROM msgflux_consumers WHERE id = b.consumer), b.type FROM msgflux_broadcast_routes b`

	// A broadcast subscription has no route.
	selectFanOut = `
		SELECT r.id, c.id, c.name, c.ordering, c.paused OR ` + isGated + `, c.ordering = 3 AND ` + isDebounced + `
		FROM msgflux_routes r JOIN msgflux_consumers c ON c.id = r.consumer
		WHERE r.type = ?1 AND r.subscribed
		UNION ALL
		SELECT 0, 0, (SELECT name FROM msgflux_consumers WHERE id = b.consumer), 0, 0, 0
		FROM msgflux_broadcast_routes b WHERE b.type = ?1`
)

// Subscribe implements [store.Store]. It writes only if a subscription is new.
func (s *Store) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	var res store.SubscribeResult
	list := func(s *session) {
		res.All = collect(s.rows(selectSubscriptions), scanSubscription)
		res.Broadcast = collect(s.rows(selectBroadcastRoutes), scanSubscription)
	}
	var anyNew bool
	err := s.db.read(ctx, s.db.readers, func(s *session) {
		list(s)
		anyNew = lacksAny(res.All, req.Add) || lacksAny(res.Broadcast, req.AddBroadcast)
		if !anyNew && len(req.Add)+len(req.AddBroadcast) > 0 {
			s.syncWAL()
		}
	})
	if err == nil && anyNew {
		err = s.db.write(ctx, synced, func(s *session) {
			for _, sub := range req.Add {
				s.exec(insertRoute, addConsumer(s, sub.Consumer), sub.Type)
			}
			for _, sub := range req.AddBroadcast {
				s.exec(`INSERT OR IGNORE INTO msgflux_broadcast_routes (consumer, type) VALUES (?, ?)`, addConsumer(s, sub.Consumer), sub.Type)
			}
			list(s)
		})
	}
	return answer("subscribe", res, err)
}

func scanSubscription(row *sqlite3.Stmt) store.Subscription {
	return store.Subscription{Consumer: row.ColumnText(0), Type: row.ColumnText(1)}
}

func lacksAny(have, want []store.Subscription) bool {
	return slices.ContainsFunc(want, func(sub store.Subscription) bool { return !slices.Contains(have, sub) })
}

// addConsumer returns the number of a consumer, which it records if it is new.
func addConsumer(s *session, name string) int64 {
	s.exec(`INSERT INTO msgflux_consumers (name) VALUES (?) ON CONFLICT DO NOTHING`, name)
	return consumerIDs{}.of(s, name)
}

// route is a subscription, with its consumer's settings.
type route struct {
	id, consumer int64
	name         string
	order        store.Order
	declines     bool           // it takes no lease with an insert
	debounce     store.Debounce // zero unless it applies
}

// fanOut is where the messages of one type go.
type fanOut struct {
	routes    []route
	readers   []string // the consumers with a broadcast subscription
	consumers string   // as in msgflux_messages
}

func loadFanOut(s *session, messageType string) fanOut {
	var f fanOut
	var ids []string
	for row := range s.rows(selectFanOut, messageType) {
		r := route{id: row.ColumnInt64(0), consumer: row.ColumnInt64(1), name: row.ColumnText(2),
			order: store.Order(row.ColumnInt(3)), declines: row.ColumnBool(4)}
		if r.id == 0 {
			f.readers = append(f.readers, r.name)
			continue
		}
		if row.ColumnBool(5) {
			r.debounce = loadDebounce(s, r.consumer)
		}
		f.routes = append(f.routes, r)
		ids = append(ids, strconv.FormatInt(r.consumer, 10))
	}
	f.consumers = "[" + strings.Join(ids, ",") + "]"
	return f
}

// consumerIDs remembers, for one call, the numbers of consumers. An unknown name
// has zero, which matches no row.
type consumerIDs map[string]int64

func (ids consumerIDs) of(s *session, name string) int64 {
	id, ok := ids[name]
	if !ok {
		id = s.integer(`SELECT id FROM msgflux_consumers WHERE name = ?`, name)
		ids[name] = id
	}
	return id
}
