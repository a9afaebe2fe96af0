// Package postgres_test tests pgstore, and the bus over it, on a real server.
package postgres_test

import (
	"context"
	"log/slog"
	neturl "net/url"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// patience bounds every wait for something that must happen.
const patience = 60 * time.Second

type order struct{ ID int }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func open(t testing.TB, url string, opts ...pgstore.Option) *pgstore.Store {
	t.Helper()
	st, err := pgstore.Open(t.Context(), url, opts...)
	check(t, err)
	t.Cleanup(func() { check(t, st.Close()) })
	return st
}

func newPool(t testing.TB, url string, size int32) *pgxpool.Pool {
	t.Helper()
	cfg, err := pgxpool.ParseConfig(url)
	check(t, err)
	cfg.MaxConns = size
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	check(t, err)
	t.Cleanup(pool.Close)
	return pool
}

func borrow(t testing.TB, pool *pgxpool.Pool) *pgstore.Store {
	t.Helper()
	st, err := pgstore.New(t.Context(), pool)
	check(t, err)
	t.Cleanup(func() { check(t, st.Close()) })
	return st
}

// start runs a bus until the test ends. register may be nil.
func start(t testing.TB, st store.Store, register func(*msgflux.Bus), opts ...msgflux.Option) *msgflux.Bus {
	t.Helper()
	bus, err := msgflux.New(append([]msgflux.Option{msgflux.WithStore(st), msgflux.WithLogger(slog.New(slog.DiscardHandler))}, opts...)...)
	check(t, err)
	if register != nil {
		register(bus)
	}
	check(t, bus.Start(t.Context()))
	t.Cleanup(func() { stop(t, bus) })
	return bus
}

func stop(t testing.TB, bus *msgflux.Bus) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	check(t, bus.Shutdown(ctx))
}

// inbox receives the ids of the orders that a consumer handles.
type inbox chan int

func newInbox() inbox { return make(inbox, 10_000) }

func (in inbox) register(t testing.TB, name string, s msgflux.Semantics, opts ...msgflux.ConsumerOption) func(*msgflux.Bus) {
	return func(bus *msgflux.Bus) {
		check(t, msgflux.Register(bus, name, s, func(_ context.Context, o order) error { in <- o.ID; return nil }, opts...))
	}
}

func receive[T any](t testing.TB, from <-chan T) T {
	t.Helper()
	select {
	case v := <-from:
		return v
	case <-time.After(patience):
		t.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// expect checks the next ids, in any order.
func (in inbox) expect(t testing.TB, ids ...int) {
	t.Helper()
	missing := map[int]bool{}
	for _, id := range ids {
		missing[id] = true
	}
	for range ids {
		id := receive(t, in)
		if !missing[id] {
			t.Fatalf("got order %d while waiting for %v", id, missing)
		}
		delete(missing, id)
	}
}

func eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !cond(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never happened that %s", what)
		}
	}
}

func count(t testing.TB, pool *pgxpool.Pool, query string) (n int) {
	t.Helper()
	check(t, pool.QueryRow(t.Context(), query).Scan(&n))
	return n
}

func withParam(t testing.TB, address, name, value string) string {
	t.Helper()
	u, err := neturl.Parse(address)
	check(t, err)
	query := u.Query()
	query.Set(name, value)
	u.RawQuery = query.Encode()
	return u.String()
}
