package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

// flux is MsgFlux. The zero value has default options, and consumers that are
// at-least-once if there is a store.
type flux struct {
	options         []msgflux.Option
	consumerOptions []msgflux.ConsumerOption
	// mixed makes every second consumer at-most-once.
	mixed bool
	// broadcast makes the consumers get broadcasts.
	broadcast bool
	// keys is the number of keys that single publishes take in turn.
	keys int64
	// inTx gives each single publish a transaction of the application's.
	inTx bool
	// prepare adds to the bus before it starts.
	prepare func(*msgflux.Bus) error
	// watchClaim, if set, is told of each claim that succeeds.
	watchClaim func(began time.Time, res store.ClaimResult)
}

type fluxQueue struct {
	flux
	closers
	bus   *msgflux.Bus
	store store.Store
	// transact runs its argument in a transaction of the application's.
	transact func(context.Context, func(store.Tx) error) error
}

func consumerName(i int) string { return "consumer-" + strconv.Itoa(i) }

func (f flux) open(ctx context.Context, target string, handlers ...handler) (queue, error) {
	return f.start(ctx, target, handlers...)
}

// start is open for the workloads that need the bus itself.
func (f flux) start(ctx context.Context, target string, handlers ...handler) (_ *fluxQueue, err error) {
	q := &fluxQueue{flux: f}
	defer q.closeOn(ctx, &err)
	options := append([]msgflux.Option{msgflux.WithLogger(warnings)}, f.options...)
	if target != "" {
		openStore := q.openSQLite
		if strings.HasPrefix(target, "postgres://") {
			openStore = q.openPostgres
		}
		if q.store, err = openStore(ctx, target); err != nil {
			return nil, err
		}
		if f.watchClaim != nil {
			q.store = watchedStore{q.store, f.watchClaim}
		}
		options = append(options, msgflux.WithStore(q.store))
	}
	if q.bus, err = msgflux.New(options...); err != nil {
		return nil, err
	}
	for i, h := range handlers {
		semantics := msgflux.AtLeastOnce
		if target == "" || f.mixed && i%2 == 1 {
			semantics = msgflux.AtMostOnce
		} else if f.broadcast {
			semantics = msgflux.Broadcast
		}
		consume := func(_ context.Context, m message) error { h(m.ID, time.Now()); return nil }
		if err := msgflux.Register(q.bus, consumerName(i), semantics, consume, f.consumerOptions...); err != nil {
			return nil, err
		}
	}
	if f.prepare != nil {
		if err := f.prepare(q.bus); err != nil {
			return nil, err
		}
	}
	q.add(q.bus.Shutdown)
	return q, q.bus.Start(ctx)
}

func (q *fluxQueue) openPostgres(ctx context.Context, url string) (store.Store, error) {
	st, err := pgstore.Open(ctx, url)
	if err != nil {
		return nil, err
	}
	q.add(func(context.Context) error { return st.Close() })
	app, err := openPool(ctx, url, transactionPool) // connects only when used
	if err != nil {
		return nil, err
	}
	q.addPool(app)
	q.transact = func(ctx context.Context, f func(store.Tx) error) error {
		return pgx.BeginFunc(ctx, app, func(tx pgx.Tx) error { return f(st.Tx(tx)) })
	}
	return st, nil
}

func (q *fluxQueue) openSQLite(ctx context.Context, path string) (store.Store, error) {
	st, err := sqlitestore.Open(ctx, path)
	if err != nil {
		return nil, err
	}
	q.add(func(context.Context) error { return st.Close() })
	q.transact = func(ctx context.Context, f func(store.Tx) error) error {
		tx, err := st.DB().BeginTx(ctx, nil)
		if err != nil {
			return fmt.Errorf("begin: %w", err)
		}
		if err := f(st.Tx(tx)); err != nil {
			return errors.Join(err, tx.Rollback())
		}
		return tx.Commit()
	}
	return st, nil
}

func (q *fluxQueue) publish(ctx context.Context, msgs []message) error {
	switch {
	case len(msgs) > 1:
		return msgflux.PublishBatch(ctx, q.bus, msgs)
	case q.inTx:
		return q.transact(ctx, func(tx store.Tx) error { return q.bus.Publish(ctx, msgs[0], msgflux.InTx(tx)) })
	case q.keys > 0:
		return q.bus.Publish(ctx, msgs[0], msgflux.WithKey(strconv.FormatInt(msgs[0].ID%q.keys, 10)))
	default:
		return q.bus.Publish(ctx, msgs[0])
	}
}

type watchedStore struct {
	store.Store
	watchClaim func(time.Time, store.ClaimResult)
}

func (s watchedStore) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	began := time.Now()
	res, err := s.Store.Claim(ctx, req)
	if err == nil {
		s.watchClaim(began, res)
	}
	return res, err
}

// sideMessage is a second type, for load beside that which is measured.
type sideMessage message

// publishSide is a publishFunc that sends batches of sideMessage.
func (q *fluxQueue) publishSide(options ...msgflux.PublishOption) publishFunc {
	return func(ctx context.Context, msgs []message) error {
		side := make([]sideMessage, len(msgs))
		for i, m := range msgs {
			side[i] = sideMessage(m)
		}
		return msgflux.PublishBatch(ctx, q.bus, side, options...)
	}
}
