package postgres_test

import (
	"context"
	"database/sql"
	"errors"
	"flag"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/internal/starve"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

var openFor = flag.Duration("open-for", 2*time.Second, "how long TestMessagesFlowPastAnOpenTransaction keeps its transaction open")

// appTx is an application's transaction, from either driver.
type appTx struct {
	store.Tx
	exec             func(sql string)
	commit, rollback func()
}

// eachKindOfTx runs a test for both drivers at every isolation level, with a store
// and transactions that share a pool of one connection.
func eachKindOfTx(t *testing.T, test txTest) {
	eachKindOfTxUnder(t, func(t testing.TB, whole func(testing.TB)) { whole(t) }, test)
}

type txTest func(t testing.TB, url string, st *pgstore.Store, begin func() appTx)

// eachKindOfTxUnder has run start each case, with the setup that belongs to it.
func eachKindOfTxUnder(t *testing.T, run func(testing.TB, func(testing.TB)), test txTest) {
	for _, level := range []string{"READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"} {
		for _, driver := range []string{"pgx", "sql"} {
			t.Run(driver+" "+level, func(t *testing.T) {
				t.Parallel()
				run(t, func(t testing.TB) {
					url, ctx := pgtest.URL(t), context.Background()
					pool := newPool(t, url, 1)
					st, db := borrow(t, pool), must(sql.Open("pgx", url))
					db.SetMaxOpenConns(1)
					t.Cleanup(func() { check(t, db.Close()) })
					test(t, url, st, func() (tx appTx) {
						if driver == "pgx" {
							x := must(pool.Begin(ctx))
							t.Cleanup(func() { _ = x.Rollback(ctx) })
							tx = appTx{st.Tx(x), func(sql string) { must(x.Exec(ctx, sql)) }, func() { check(t, x.Commit(ctx)) }, func() { check(t, x.Rollback(ctx)) }}
						} else {
							x := must(db.Begin())
							t.Cleanup(func() { _ = x.Rollback() })
							tx = appTx{st.SQLTx(x), func(sql string) { must(x.Exec(sql)) }, func() { check(t, x.Commit()) }, func() { check(t, x.Rollback()) }}
						}
						tx.exec("SET TRANSACTION ISOLATION LEVEL " + level)
						tx.exec("SELECT 1") // takes the snapshot
						return tx
					})
				})
			})
		}
	}
}

type refund struct{ ID int }

func TestInTx(t *testing.T) {
	t.Parallel()
	eachKindOfTx(t, func(t testing.TB, url string, st *pgstore.Store, begin func() appTx) {
		durable, memory, late, ctx := newInbox(), newInbox(), newInbox(), t.Context()
		bus := start(t, st, func(bus *msgflux.Bus) {
			durable.register(t, "durable", msgflux.AtLeastOnce)(bus)
			memory.register(t, "memory", msgflux.AtMostOnce)(bus)
			check(t, msgflux.Register(bus, "memory", msgflux.AtMostOnce, func(_ context.Context, r refund) error { memory <- r.ID; return nil }))
		}, noPolling, msgflux.WithPromotionInterval(20*time.Millisecond))
		reminder := must(bus.Schedule(ctx, order{-1}, time.Now().Add(time.Hour)))

		tx := begin()
		in := msgflux.InTx(tx.Tx)
		check(t, bus.Publish(ctx, order{-2}, in))
		check(t, bus.Publish(ctx, refund{-3}, in))
		must(bus.Schedule(ctx, order{-4}, time.Now(), in))
		must(bus.CancelScheduled(ctx, reminder, in))
		tx.rollback()

		// All that the other process does comes after this transaction's snapshot.
		tx = begin()
		in = msgflux.InTx(tx.Tx)
		other := start(t, open(t, url), func(bus *msgflux.Bus) {
			late.register(t, "late", msgflux.AtLeastOnce)(bus)
		}, noPolling)
		check(t, other.Publish(ctx, order{1}, msgflux.WithID("taken")))
		late.expect(t, 1)

		check(t, bus.Publish(ctx, order{1}, in, msgflux.WithID("taken")))
		if err := bus.Publish(ctx, order{-5}, in, msgflux.WithID("taken")); !errors.Is(err, msgflux.ErrDuplicate) {
			t.Fatalf("publishing another message under a taken id: %v", err)
		}
		if _, err := bus.Schedule(ctx, order{-6}, time.Now(), in, msgflux.WithID("taken")); !errors.Is(err, msgflux.ErrDuplicate) {
			t.Fatalf("scheduling a delivered id: %v", err)
		}
		if err := bus.Publish(ctx, order{-7}, in, msgflux.WithKey("\x00")); !errors.Is(err, msgflux.ErrInvalid) {
			t.Fatalf("publishing with a bad key: %v", err)
		}
		tx.exec("SAVEPOINT s")
		check(t, bus.Publish(ctx, order{-8}, in, msgflux.WithID("redone")))
		check(t, bus.Publish(ctx, refund{-9}, in))
		tx.exec("ROLLBACK TO s")
		check(t, bus.Publish(ctx, order{2}, in, msgflux.WithID("redone")))
		check(t, msgflux.PublishBatch(ctx, bus, []order{{3}, {4}}, in))
		check(t, bus.Publish(ctx, refund{5}, in))
		must(bus.Schedule(ctx, order{6}, time.Now(), in))
		if !must(bus.CancelScheduled(ctx, reminder, in)) {
			t.Fatal("a cancellation that was rolled back took effect")
		}
		if len(memory)+len(late) > 0 {
			t.Fatal("a message was seen before the commit")
		}
		tx.commit()

		durable.expect(t, 1, 2, 3, 4, 6)
		late.expect(t, 2, 3, 4, 6)
		memory.expect(t, 2, 3, 4, 5)
		stop(t, bus)
		if n := count(t, newPool(t, url, 1), `SELECT count(*) FROM msgflux.messages WHERE NOT cancelled`); n != 5 || len(memory) > 0 {
			t.Fatalf("%d messages are stored and %d more reached memory", n, len(memory))
		}
	})
}

func TestCompleteInTxAcrossRenewals(t *testing.T) {
	t.Parallel()
	eachKindOfTxUnder(t, starve.Retry, func(t testing.TB, url string, st *pgstore.Store, begin func() appTx) {
		lease := starve.Lease(t, 2*time.Second)
		db, done := newPool(t, url, 1), make(chan error, 100)
		must(db.Exec(t.Context(), `CREATE TABLE counter AS SELECT 0 AS n`))
		bus := start(t, st, func(bus *msgflux.Bus) {
			check(t, msgflux.Register(bus, "c", msgflux.AtLeastOnce, func(ctx context.Context, _ order) error {
				d, _ := msgflux.DeliveryFromContext(ctx)
				tx := begin()
				tx.exec(`UPDATE counter SET n = n + 1`)
				if d.Attempt == 2 {
					time.Sleep(lease + lease/10) // its snapshot now shows a lease that has run out
				}
				err := msgflux.CompleteInTx(ctx, tx.Tx)
				if d.Attempt == 1 {
					tx.rollback()
				} else {
					tx.commit()
				}
				done <- err
				return nil
			}))
		}, msgflux.WithLease(lease), msgflux.WithRedelivery(1, 0))
		check(t, bus.Publish(t.Context(), order{}))
		check(t, errors.Join(receive(t, done), receive(t, done)))
		stop(t, bus)
		if n := count(t, db, `SELECT n * 100 + (SELECT attempts FROM msgflux.overview WHERE state = 'completed') * 10 + (SELECT count(*) FROM msgflux.deliveries) FROM counter`); n != 120 {
			t.Fatalf("counter, attempts and unfinished runs are %d, want 1, 2 and 0", n)
		}
	})
}

func TestMessagesFlowPastAnOpenTransaction(t *testing.T) {
	t.Parallel()
	url, ctx := pgtest.URL(t), t.Context()
	pool, durable, memory := newPool(t, url, 2), newInbox(), newInbox()
	st := borrow(t, pool)
	bus := start(t, st, func(bus *msgflux.Bus) {
		durable.register(t, "durable", msgflux.AtLeastOnce, msgflux.Ordered())(bus)
		memory.register(t, "memory", msgflux.AtMostOnce, msgflux.Ordered())(bus)
	}, noPolling)
	key := msgflux.WithKey("k")

	duplicate := make(chan error, 1)
	check(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		check(t, bus.Publish(ctx, order{0}, msgflux.InTx(st.Tx(tx)), key, msgflux.WithID("held")))
		for n, end := 1, time.Now().Add(*openFor); time.Now().Before(end); n++ {
			check(t, bus.Publish(ctx, order{n}, key))
			durable.expect(t, n)
			memory.expect(t, n)
		}
		// A publish that waits for this transaction's id holds up no other.
		go func() { duplicate <- bus.Publish(ctx, order{0}, key, msgflux.WithID("held")) }()
		eventually(t, "the duplicate waits", func() bool {
			var waiting bool
			check(t, tx.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND transactionid = pg_current_xact_id()::xid)`).Scan(&waiting))
			return waiting
		})
		check(t, bus.Publish(ctx, order{-2}))
		durable.expect(t, -2)
		memory.expect(t, -2)
		return nil
	}))
	durable.expect(t, 0)
	memory.expect(t, 0)
	check(t, receive(t, duplicate))
	stop(t, bus)
	if len(durable)+len(memory) > 0 {
		t.Fatal("the duplicate was delivered")
	}
}
