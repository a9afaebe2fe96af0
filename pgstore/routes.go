package pgstore

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/msgflux-go/msgflux/store"
)

// routes is a copy of the subscriptions, from which inserts are planned. Each
// insert checks its version, and inserts nothing if that is out of date.
type routes struct {
	version int64
	all     []store.Subscription
	byType  map[string]*fanout
}

// fanout is the consumers of one type.
type fanout struct {
	targets []target
	packed  []byte // for messages.consumers
}

type target struct {
	id     int64
	name   string
	keyed  bool
	paused bool
}

const (
	routesVersionSQL = `SELECT pg_sequence_last_value({routes_version})`
	advanceRoutesSQL = `SELECT nextval({routes_version})`
	routesSQL        = `
		SELECT s.type, c.id, c.name, c.key_order <> 0, c.paused
		FROM {schema}.subscriptions s JOIN {schema}.consumers c ON c.id = s.consumer`

	addConsumersSQL = `
		INSERT INTO {schema}.consumers (id, name)
		SELECT * FROM unnest($1::bigint[], $2::text[])
		ON CONFLICT (id) DO NOTHING`
	collisionsSQL = `
		SELECT c.name, n.name FROM unnest($1::bigint[], $2::text[]) n(id, name)
		JOIN {schema}.consumers c ON c.id = n.id AND c.name <> n.name`
	subscribeSQL = `
		INSERT INTO {schema}.subscriptions (consumer, type)
		SELECT * FROM unnest($1::bigint[], $2::text[])
		ON CONFLICT DO NOTHING`
)

// Subscribe implements [store.Store].
func (s *Store) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	if len(req.Add) > 0 {
		var names, types []string
		for _, sub := range req.Add {
			names, types = append(names, sub.Consumer), append(types, sub.Type)
		}
		ids, err := s.addConsumers(ctx, names)
		if err == nil {
			err = s.changeRoutes(ctx, "subscribe", func(t *transaction) { t.add(subscribeSQL, ids, types) })
		}
		if err != nil {
			return store.SubscribeResult{}, err
		}
	}
	r, err := s.loadRoutes(ctx)
	if err != nil {
		return store.SubscribeResult{}, err
	}
	return store.SubscribeResult{All: r.all}, nil
}

// addConsumers returns the ids of the named consumers, recording any that is new.
func (s *Store) addConsumers(ctx context.Context, names []string) ([]int64, error) {
	ids := make([]int64, len(names))
	for i, name := range names {
		ids[i] = hash(name)
	}
	var holder, name string
	var collision error
	t := s.begin(durable)
	t.lock("routes")
	t.add(addConsumersSQL, ids, names)
	each(t.add(collisionsSQL, ids, names), []any{&holder, &name}, func() {
		collision = fmt.Errorf("pgstore: %w: the consumer names %q and %q have the same hash; choose another in place of %[3]q",
			store.ErrRejected, holder, name)
	})
	if err := t.commit(ctx, s.own, "record consumers"); err != nil {
		return nil, err
	}
	return ids, collision
}

// changeRoutes commits a change to consumers or subscriptions and then advances
// the version, so that whoever reads the new version reads the change too.
func (s *Store) changeRoutes(ctx context.Context, doing string, change func(*transaction)) error {
	t := s.begin(durable)
	t.lock("routes")
	change(t)
	if err := t.commit(ctx, s.own, doing); err != nil {
		return err
	}
	t = s.begin(durable)
	t.add(advanceRoutesSQL)
	return t.commit(ctx, s.own, doing)
}

func (s *Store) loadRoutes(ctx context.Context) (*routes, error) {
	r := &routes{byType: map[string]*fanout{}}
	var typ string
	var to target
	t := s.begin(relaxed)
	into(t.add(routesVersionSQL), &r.version)
	each(t.add(routesSQL), []any{&typ, &to.id, &to.name, &to.keyed, &to.paused}, func() {
		f := r.byType[typ]
		if f == nil {
			f = new(fanout)
			r.byType[typ] = f
		}
		f.targets, f.packed = append(f.targets, to), binary.BigEndian.AppendUint64(f.packed, uint64(to.id))
		r.all = append(r.all, store.Subscription{Consumer: to.name, Type: typ})
	})
	if err := t.commit(ctx, s.own, "read subscriptions"); err != nil {
		return nil, err
	}
	s.routes.Store(r)
	return r, nil
}
