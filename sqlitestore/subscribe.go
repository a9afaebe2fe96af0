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

	selectFanOut = `
		SELECT r.id, c.id, c.name, c.ordering, c.paused OR ` + isGated + `
		FROM msgflux_routes r JOIN msgflux_consumers c ON c.id = r.consumer
		WHERE r.type = ? AND r.subscribed`
)

// Subscribe implements [store.Store]. It writes only if a subscription is new.
func (s *Store) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	var res store.SubscribeResult
	list := func(s *session) {
		res.All = collect(s.rows(selectSubscriptions), func(row *sqlite3.Stmt) store.Subscription {
			return store.Subscription{Consumer: row.ColumnText(0), Type: row.ColumnText(1)}
		})
	}
	isNew := func(sub store.Subscription) bool { return !slices.Contains(res.All, sub) }
	err := s.db.read(ctx, s.db.readers, func(s *session) {
		if list(s); len(req.Add) > 0 && !slices.ContainsFunc(req.Add, isNew) {
			s.syncWAL()
		}
	})
	if err == nil && slices.ContainsFunc(req.Add, isNew) {
		err = s.db.write(ctx, synced, func(s *session) {
			for _, sub := range req.Add {
				s.exec(insertRoute, addConsumer(s, sub.Consumer), sub.Type)
			}
			list(s)
		})
	}
	return answer("subscribe", res, err)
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
	declines     bool // it takes no lease with an insert
}

// fanOut is where the messages of one type go.
type fanOut struct {
	routes    []route
	consumers string // as in msgflux_messages
}

func loadFanOut(s *session, messageType string) fanOut {
	var f fanOut
	var ids []string
	for row := range s.rows(selectFanOut, messageType) {
		r := route{row.ColumnInt64(0), row.ColumnInt64(1), row.ColumnText(2), store.Order(row.ColumnInt(3)), row.ColumnBool(4)}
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
