package main

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/pgstore"
)

const callSize metric = "messages in a call"

func batchWorkload() workload {
	const singly, usual, large = "one by one", "batches of 100, the default", "batches of 500"
	w := workload{name: "feat-batch", title: "Writing a row for each message of a backlog, with CompleteInTx", metrics: []metric{rate, callSize}}
	w.add(singly, writeRows(0, 10_000))
	w.add(usual, writeRows(100, 100_000), ratio(rate, usual, singly))
	w.add(large, writeRows(500, 100_000), ratio(rate, large, singly).atLeast(10))
	return w
}

const (
	createOrders = `CREATE TABLE orders (id bigint NOT NULL, customer text NOT NULL, cents bigint NOT NULL)`
	insertOrder  = `INSERT INTO orders VALUES ($1, $2, $3)`
	insertOrders = `INSERT INTO orders SELECT * FROM unnest($1::bigint[], $2::text[], $3::bigint[])`
)

// rowWriter is a consumer that writes a row for each message, and completes in that transaction.
type rowWriter struct {
	app       *pgxpool.Pool
	store     *pgstore.Store
	committed handler

	calls atomic.Int64
	begin sync.Once
	began time.Time
}

func (r *rowWriter) writeOne(ctx context.Context, m message) error {
	return r.write(ctx, []message{m}, insertOrder, m.ID, m.Customer, m.Cents)
}

func (r *rowWriter) writeMany(ctx context.Context, msgs []message) error {
	ids, customers, cents := make([]int64, len(msgs)), make([]string, len(msgs)), make([]int64, len(msgs))
	for i, m := range msgs {
		ids[i], customers[i], cents[i] = m.ID, m.Customer, m.Cents
	}
	return r.write(ctx, msgs, insertOrders, ids, customers, cents)
}

func (r *rowWriter) write(ctx context.Context, msgs []message, insert string, args ...any) error {
	r.begin.Do(func() { r.began = time.Now() })
	r.calls.Add(1)
	err := pgx.BeginFunc(ctx, r.app, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, insert, args...); err != nil {
			return err
		}
		return msgflux.CompleteInTx(ctx, r.store.Tx(tx))
	})
	if err != nil {
		return err
	}
	now := time.Now()
	for _, m := range msgs {
		r.committed(m.ID, now)
	}
	return nil
}

// writeRows measures from the start of the first handler call to the last commit. A batch of
// zero is an ordinary consumer.
func writeRows(batch, backlog int) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		w, err := t.storeBacklog(ctx, flux{}, t.scaled(backlog))
		if err != nil {
			return nil, err
		}
		r := &rowWriter{committed: t.tally.handlers()[0]}
		if r.app, err = t.openWarmPool(ctx, senderSlots); err != nil {
			return nil, err
		}
		if _, err := r.app.Exec(ctx, createOrders); err != nil {
			return nil, err
		}
		if r.store, err = pgstore.Open(ctx, t.target); err != nil {
			return nil, err
		}
		t.running.add(func(context.Context) error { return r.store.Close() })
		bus, err := msgflux.New(msgflux.WithStore(r.store), msgflux.WithLogger(warnings), msgflux.WithMaxParallelism(senderSlots))
		if err != nil {
			return nil, err
		}
		t.running.add(bus.Shutdown)
		if batch == 0 {
			err = msgflux.Register(bus, consumerName(0), msgflux.AtLeastOnce, r.writeOne)
		} else {
			err = msgflux.RegisterBatch(bus, consumerName(0), msgflux.AtLeastOnce, r.writeMany, msgflux.WithBatch(batch, 0))
		}
		if err := cmp.Or(err, bus.Start(ctx)); err != nil {
			return nil, err
		}
		if err := w.wait(ctx); err != nil {
			return nil, err
		}

		var rows, ids int
		if err := r.app.QueryRow(ctx, `SELECT count(*), count(DISTINCT id) FROM orders`).Scan(&rows, &ids); err != nil {
			return nil, err
		} else if rows != w.size || ids != w.size {
			return nil, fmt.Errorf("there are %d rows for %d messages, want one for each of %d", rows, ids, w.size)
		}
		_, last := w.span()
		return figures{rate: perSecond(w.size, last.Sub(r.began)), callSize: float64(w.size) / float64(r.calls.Load())}, nil
	}
}

// openWarmPool returns a pool whose connections are all open, so that no measurement pays for that.
func (t *trial) openWarmPool(ctx context.Context, size int32) (*pgxpool.Pool, error) {
	pool, err := openPool(ctx, t.target, size)
	if err != nil {
		return nil, err
	}
	t.running.addPool(pool)
	for range t.scaled(int(size)) {
		conn, err := pool.Acquire(ctx)
		if err != nil {
			return nil, err
		}
		defer conn.Release()
	}
	return pool, nil
}
