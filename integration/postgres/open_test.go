package postgres_test

import (
	"errors"
	"fmt"
	"net"
	neturl "net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

func says(t testing.TB, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) || strings.Contains(err.Error(), "hunter2") {
		t.Fatalf("got error %v, want one with %q and no password", err, part)
	}
}

func TestOpenRefusals(t *testing.T) {
	t.Parallel()
	closed := must(net.Listen("tcp", "127.0.0.1:0"))
	check(t, closed.Close())
	url := pgtest.URL(t)
	for part, args := range map[string]struct {
		url string
		opt pgstore.Option
	}{
		"cannot reach":    {"postgres://app:hunter2@" + closed.Addr().String() + "/shop", pgstore.WithoutNotify()},
		"cannot parse":    {"postgres://app:hunter2@localhost:port/shop", pgstore.WithoutNotify()},
		"is empty":        {url, pgstore.WithSchema("")},
		"limit of 63":     {url, pgstore.WithSchema(strings.Repeat("s", 64))},
		"WithListenURL":   {url, pgstore.WithListenURL("postgres://app:hunter2@localhost:port")},
		"msgflux migrate": {url, pgstore.WithoutAutoMigrate()},
		"option is nil":   {url, nil},
	} {
		_, err := pgstore.Open(t.Context(), args.url, args.opt)
		says(t, err, part)
	}
	if n := count(t, newPool(t, url, 1), `SELECT count(*) FROM pg_namespace WHERE nspname = 'msgflux'`); n != 0 {
		t.Fatal("a refused Open created the schema")
	}
	_, err := pgstore.New(t.Context(), nil)
	says(t, err, "pool is nil")
}

func TestRoleWithoutDDLRightRunsOnMigrationSQL(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	owner := newPool(t, url, 1)
	role := fmt.Sprint("app_", time.Now().UnixNano())
	_, err := owner.Exec(t.Context(), must(pgstore.MigrationSQL(pgstore.WithSchema("Queue")))+fmt.Sprintf(`
		INSERT INTO "Queue".migrations VALUES (999);
		CREATE ROLE %[1]s LOGIN PASSWORD 'hunter2';
		GRANT USAGE ON SCHEMA "Queue" TO %[1]s;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA "Queue" TO %[1]s;
		GRANT USAGE ON ALL SEQUENCES IN SCHEMA "Queue" TO %[1]s`, role))
	check(t, err)
	restricted := must(neturl.Parse(url))
	restricted.User = neturl.UserPassword(role, "hunter2")

	got := newInbox()
	for _, opt := range []pgstore.Option{pgstore.WithoutAutoMigrate(), pgstore.WithListenURL(url)} {
		bus := start(t, open(t, restricted.String(), pgstore.WithSchema("Queue"), opt), got.register(t, "c", msgflux.AtLeastOnce, msgflux.Ordered()))
		check(t, bus.Publish(t.Context(), order{1}, msgflux.WithKey("k")))
		must(bus.Schedule(t.Context(), order{2}, time.Now()))
		got.expect(t, 1, 2)
		stop(t, bus)
	}
	_, err = pgstore.Open(t.Context(), restricted.String())
	says(t, err, "permission denied")
}

func TestCloseLeavesABorrowedPoolOpen(t *testing.T) {
	t.Parallel()
	pool := newPool(t, pgtest.URL(t), 1)
	st := borrow(t, pool)
	bus := start(t, st, newInbox().register(t, "c", msgflux.AtLeastOnce))
	check(t, bus.Health(t.Context()))
	check(t, st.Close())
	if err := bus.Publish(t.Context(), order{1}); !errors.Is(err, store.ErrRejected) {
		t.Fatalf("publishing on a closed store: %v", err)
	}
	says(t, bus.Health(t.Context()), "closed")
	eventually(t, "only the pool's connection is left", func() bool {
		return count(t, pool, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'`) == 1
	})
}

func TestNamesWithOneHashAreRefused(t *testing.T) {
	t.Parallel()
	st := open(t, pgtest.URL(t))
	// Two strings with the same 64-bit FNV-1a.
	must(st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "8yn0iYCKYHlIj4-BwPqk", Type: "t"}}}))
	_, err := st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "GReLUrM4wMqfg9yzV3KQ", Type: "u"}}})
	says(t, err, "same hash")
	if all := must(st.Subscribe(t.Context(), store.SubscribeRequest{})).All; len(all) != 1 {
		t.Fatalf("subscriptions: %v", all)
	}
}

func TestOverviewIsReadable(t *testing.T) {
	t.Parallel()
	url := pgtest.URL(t)
	got := newInbox()
	st := open(t, url)
	stop(t, start(t, st, newInbox().register(t, "away", msgflux.AtLeastOnce)))
	bus := start(t, st, got.register(t, "billing", msgflux.AtLeastOnce))
	check(t, bus.Publish(t.Context(), order{8812}, msgflux.WithID("a")))
	must(bus.Schedule(t.Context(), order{1}, time.Now().Add(time.Hour), msgflux.WithID("b")))
	got.expect(t, 8812)
	stop(t, bus)

	pool := newPool(t, url, 1)
	rows := must(pool.Query(t.Context(), `SELECT concat_ws(' ', id, consumer, state, attempts, payload) FROM msgflux.overview ORDER BY 1`))
	const want = `a away pending 0 {"ID":8812}|a billing completed 1 {"ID":8812}|b scheduled 0 {"ID":1}`
	if got := strings.Join(must(pgx.CollectRows(rows, pgx.RowTo[string])), "|"); got != want {
		t.Fatalf("got %s, want %s", got, want)
	}
	if n := count(t, pool, `SELECT count(*) FROM msgflux.history`); n != 0 {
		t.Fatalf("a first-try success left %d rows of history", n)
	}
}
