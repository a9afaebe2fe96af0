package pgstore

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// routes is a copy of the subscriptions, from which inserts are planned. Each
// insert checks its version, and inserts nothing if that is out of date.
type routes struct {
	version       int64
	database      string // the value of {database}
	subscriptions store.SubscribeResult
	byType        map[string]*fanout
}

// fanout is the consumers of one type.
type fanout struct {
	targets   []target
	packed    []byte   // for messages.consumers
	listeners []string // the broadcast consumers
}

type target struct {
	id     int64
	name   string
	keyed  bool
	closed bool // to offers: it is paused, is held or has a share
}

// A change to consumers, subscriptions or whole holds takes this lock, and advances the
// version before it commits. So no publisher can go on with the old routes, even if the
// process that changed them dies at once. A reader shares the lock, so that it never
// pairs the new version with the old rows.
const routesLock = "routes"

const (
	shareLockSQL     = `SELECT true FROM pg_advisory_xact_lock_shared(@lock::bigint)`
	tryShareLockSQL  = `SELECT pg_try_advisory_xact_lock_shared(@lock::bigint)`
	routesVersionSQL = `SELECT pg_sequence_last_value({routes_version}), {database}`
	advanceRoutesSQL = `SELECT nextval({routes_version})`
	routesSQL        = `
		SELECT s.type, s.broadcast, c.id, c.name, c.key_order <> {unordered}, c.paused OR c.share IS NOT NULL
			OR EXISTS (SELECT FROM {schema}.holds h WHERE h.consumer = c.id AND NOT h.of_tenant AND h.tenant = '' OFFSET 0)
		FROM (SELECT *, false AS broadcast FROM {schema}.subscriptions UNION ALL SELECT *, true FROM {schema}.broadcast_subscriptions) s,
			LATERAL (SELECT * FROM {schema}.consumers c WHERE c.id = s.consumer OFFSET 0) c`
)

const addConsumersSQL = `
	INSERT INTO {schema}.consumers (id, name)
	SELECT * FROM unnest(@ids::bigint[], @names::text[]) ORDER BY 1
	ON CONFLICT (id) DO NOTHING`

const collisionsSQL = `
	SELECT c.name, n.name FROM unnest(@ids::bigint[], @names::text[]) n(id, name)
	JOIN {schema}.consumers c ON c.id = n.id AND c.name <> n.name`

// A new subscription may have schedules that have long been due.
const subscribeSQL = `
	WITH wanted AS (
		SELECT * FROM unnest(@consumers::bigint[], @types::text[]) WITH ORDINALITY s(consumer, type, n)
	), durable AS (
		INSERT INTO {schema}.subscriptions (consumer, type) SELECT consumer, type FROM wanted WHERE n <= @durable::bigint
		ON CONFLICT DO NOTHING RETURNING 1
	), broadcast AS (
		INSERT INTO {schema}.broadcast_subscriptions (consumer, type) SELECT consumer, type FROM wanted WHERE n > @durable::bigint
		ON CONFLICT DO NOTHING RETURNING 1
	)
	INSERT INTO {schema}.rewinds (consumer, at, due)
	SELECT {schedules}, {now}, '-infinity' WHERE EXISTS (SELECT FROM durable) OR EXISTS (SELECT FROM broadcast)`

// Subscribe implements [store.Store].
func (s *Store) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	if add := slices.Concat(req.Add, req.AddBroadcast); len(add) > 0 {
		names := column(add, func(sub store.Subscription) string { return sub.Consumer })
		types := column(add, func(sub store.Subscription) string { return sub.Type })
		err := s.addConsumers(ctx, names)
		if err == nil {
			err = s.changeRoutes(ctx, "subscribe", func(t *transaction) {
				t.add(subscribeSQL, params{"consumers": column(names, hash), "types": types, "durable": len(req.Add)})
			})
		}
		if err != nil {
			return store.SubscribeResult{}, err
		}
	}
	// This read must not wait for a writer.
	r, err := s.readRoutes(ctx, tryShareLockSQL)
	if err != nil {
		return store.SubscribeResult{}, err
	}
	return r.subscriptions, nil
}

// addConsumers records any of the named consumers that is new. The durable commit
// that follows it flushes this one too.
func (s *Store) addConsumers(ctx context.Context, names []string) error {
	var holder, name string
	var collision error
	p := params{"ids": column(names, hash), "names": names}
	t := s.begin(relaxed)
	t.lock(routesLock)
	t.add(addConsumersSQL, p)
	each(t.add(collisionsSQL, p), []any{&holder, &name}, func() {
		collision = fmt.Errorf("pgstore: %w: the consumer names %q and %q have the same hash; choose another in place of %[3]q",
			store.ErrRejected, holder, name)
	})
	if err := t.commit(ctx, s.own, "record consumers"); err != nil {
		return err
	}
	return collision
}

// changeRoutes commits a change to consumers or subscriptions.
func (s *Store) changeRoutes(ctx context.Context, doing string, change func(*transaction)) error {
	t := s.begin(durable)
	t.lock(routesLock)
	change(t)
	t.add(advanceRoutesSQL, nil)
	if err := t.confirm(ctx, s.own, doing); err != nil {
		return err
	}
	return s.advanceRoutes(ctx, doing)
}

// advanceRoutes advances the version once more, after a change has committed. Code
// for schema version 1 reads the routes without the lock, and may have paired the
// first advance with the old rows.
func (s *Store) advanceRoutes(ctx context.Context, doing string) error {
	t := s.begin(relaxed)
	t.add(advanceRoutesSQL, nil)
	return t.commit(ctx, s.own, doing)
}

func (s *Store) loadRoutes(ctx context.Context) (*routes, error) {
	return s.readRoutes(ctx, shareLockSQL)
}

// readRoutes keeps what it reads for later inserts, if it got the lock.
func (s *Store) readRoutes(ctx context.Context, lock string) (*routes, error) {
	r := &routes{byType: map[string]*fanout{}}
	var locked, broadcast bool
	var typ string
	var to target
	t := s.begin(relaxed)
	into(t.add(lock, params{"lock": s.schema.lockID(routesLock)}), &locked)
	into(t.add(routesVersionSQL, nil), &r.version, &r.database)
	each(t.add(routesSQL, nil), []any{&typ, &broadcast, &to.id, &to.name, &to.keyed, &to.closed}, func() {
		f := r.byType[typ]
		if f == nil {
			f = &fanout{packed: []byte{}} // not null, which insertSQL takes for a repeat of the first value
			r.byType[typ] = f
		}
		sub := store.Subscription{Consumer: to.name, Type: typ}
		if broadcast {
			f.listeners, r.subscriptions.Broadcast = append(f.listeners, to.name), append(r.subscriptions.Broadcast, sub)
			return
		}
		f.targets, f.packed = append(f.targets, to), binary.BigEndian.AppendUint64(f.packed, uint64(to.id))
		r.subscriptions.All = append(r.subscriptions.All, sub)
	})
	if err := t.commit(ctx, s.own, "read subscriptions"); err != nil {
		return nil, err
	}
	if locked {
		s.routes.Store(r)
	}
	return r, nil
}
