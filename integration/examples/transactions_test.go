package examples_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
)

type (
	OrderPlaced struct{ ID string }
	OrderBooked struct{ ID string }
)

func placeWithPgx(ctx context.Context, pool *pgxpool.Pool, st *pgstore.Store, bus *msgflux.Bus, id string) error {
	return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO orders (id) VALUES ($1)`, id); err != nil {
			return err
		}
		return bus.Publish(ctx, OrderPlaced{ID: id}, msgflux.InTx(st.Tx(tx)))
	})
}

func placeWithSQL(ctx context.Context, db *sql.DB, st *pgstore.Store, bus *msgflux.Bus, id string) error {
	tx, err := db.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	if _, err := tx.ExecContext(ctx, `INSERT INTO orders (id) VALUES ($1)`, id); err != nil {
		return err
	}
	if err := bus.Publish(ctx, OrderPlaced{ID: id}, msgflux.InTx(st.SQLTx(tx))); err != nil {
		return err
	}
	return tx.Commit()
}

func bookkeeper(pool *pgxpool.Pool, st *pgstore.Store, bus *msgflux.Bus) msgflux.Consumer[OrderPlaced] {
	return func(ctx context.Context, o OrderPlaced) error {
		return pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, `UPDATE totals SET orders = orders + 1`); err != nil {
				return err
			}
			if err := bus.Publish(ctx, OrderBooked(o), msgflux.InTx(st.Tx(tx))); err != nil {
				return err
			}
			return msgflux.CompleteInTx(ctx, st.Tx(tx))
		})
	}
}

func TestTransactions(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	pool, err := pgxpool.New(ctx, pgtest.URL(t))
	check(t, err)
	defer pool.Close()
	db := stdlib.OpenDBFromPool(pool)
	defer db.Close()
	// An order whose id starts with "bad" fails only at its commit, after the publish.
	_, err = pool.Exec(ctx, `
		CREATE TABLE good (id text PRIMARY KEY);
		INSERT INTO good VALUES ('pgx'), ('sql'), ('refusals');
		CREATE TABLE orders (id text REFERENCES good DEFERRABLE INITIALLY DEFERRED);
		CREATE TABLE totals AS SELECT 0 AS orders`)
	check(t, err)

	st, err := pgstore.New(ctx, pool)
	check(t, err)
	defer st.Close()
	bus, err := msgflux.New(msgflux.WithStore(st))
	check(t, err)
	booked := make(chan string, 10)
	check(t, msgflux.Register(bus, "books", msgflux.AtLeastOnce, bookkeeper(pool, st, bus)))
	check(t, msgflux.Register(bus, "audit", msgflux.AtLeastOnce, func(_ context.Context, o OrderBooked) error {
		booked <- o.ID
		return nil
	}))
	check(t, bus.Start(ctx))
	defer func() { check(t, bus.Shutdown(ctx)) }()

	if placeWithPgx(ctx, pool, st, bus, "bad pgx") == nil || placeWithSQL(ctx, db, st, bus, "bad sql") == nil {
		t.Fatal("a bad order was committed")
	}
	check(t, placeWithPgx(ctx, pool, st, bus, "pgx"))
	check(t, placeWithSQL(ctx, db, st, bus, "sql"))
	check(t, pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return refusalsLeaveItUsable(ctx, t, bus, msgflux.InTx(st.Tx(tx))) }))

	for want := map[string]bool{"pgx": true, "sql": true, "refusals": true}; len(want) > 0; {
		select {
		case id := <-booked:
			if !want[id] {
				t.Fatalf("booked %q, and was waiting for %v", id, want)
			}
			delete(want, id)
		case <-ctx.Done():
			t.Fatalf("never booked: %v", want)
		}
	}
	var total int
	check(t, pool.QueryRow(ctx, `SELECT orders FROM totals`).Scan(&total))
	if total != 3 {
		t.Errorf("the total is %d, want 3", total)
	}
}

func refusalsLeaveItUsable(ctx context.Context, t *testing.T, bus *msgflux.Bus, inTx msgflux.TxOption) error {
	type unheard struct{}
	id := msgflux.WithID("taken")
	check(t, bus.Publish(ctx, OrderPlaced{ID: "refusals"}, id, inTx))
	_, scheduleErr := bus.Schedule(ctx, OrderPlaced{}, time.Now(), id, inTx)
	for _, refusal := range [][2]error{
		{bus.Publish(ctx, OrderPlaced{ID: strings.Repeat("x", 1<<20)}, inTx), msgflux.ErrTooLarge},
		{bus.Publish(ctx, OrderPlaced{}, msgflux.WithKey("\x00"), inTx), msgflux.ErrInvalid},
		{bus.Publish(ctx, unheard{}, inTx), msgflux.ErrNoConsumers},
		{bus.Publish(ctx, OrderBooked{}, id, inTx), msgflux.ErrDuplicate},
		{bus.Publish(ctx, OrderPlaced{ID: "another"}, id, inTx), msgflux.ErrDuplicate},
		{scheduleErr, msgflux.ErrDuplicate},
	} {
		if !errors.Is(refusal[0], refusal[1]) {
			t.Errorf("got %v, want %v", refusal[0], refusal[1])
		}
	}
	return bus.Publish(ctx, OrderPlaced{ID: "refusals"}, id, inTx)
}
