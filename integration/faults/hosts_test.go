//go:build unix

package faults

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// mutableHost forwards to a server until it is muted. From then on it answers
// nothing, on old connections and new ones alike, and closes none.
type mutableHost struct {
	net.Listener
	muted atomic.Bool
}

func startMutableHost(t *testing.T, at location) *mutableHost {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	h, upstream, ctx := &mutableHost{Listener: listener}, at.addr(t), t.Context()
	context.AfterFunc(ctx, func() { _ = h.Close() })
	go func() {
		for client, err := h.Accept(); err == nil; client, err = h.Accept() {
			context.AfterFunc(ctx, func() { _ = client.Close() })
			go h.serve(client, upstream)
		}
	}()
	return h
}

func (h *mutableHost) serve(client net.Conn, upstream string) {
	if h.muted.Load() {
		_, _ = io.Copy(io.Discard, client)
		return
	}
	server, err := net.Dial("tcp", upstream)
	if err != nil {
		return
	}
	defer server.Close()
	go h.forward(client, server)
	h.forward(server, client)
}

func (h *mutableHost) forward(to, from net.Conn) {
	buffer := make([]byte, 32<<10)
	for n, err := from.Read(buffer); err == nil; n, err = from.Read(buffer) {
		if !h.muted.Load() {
			_, _ = to.Write(buffer[:n])
		}
	}
	if !h.muted.Load() {
		_ = to.Close()
	}
}

func (l location) addr(t *testing.T) string {
	t.Helper()
	server := l.config(t)
	return net.JoinHostPort(server.Host, fmt.Sprint(server.Port))
}

func openPgstore(t testing.TB, at location, opts ...pgstore.Option) *pgstore.Store {
	t.Helper()
	st, err := pgstore.Open(t.Context(), at.URL, opts...)
	check(t, err)
	t.Cleanup(func() { check(t, st.Close()) })
	return st
}

func insertWithin(t *testing.T, st store.Store, limit time.Duration) error {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	_, err := st.Insert(ctx, store.InsertRequest{Messages: []store.Message{{ID: "unrouted", Type: "none"}}})
	return err
}

// pgxPatience is how long pgx waits for the answer to a cancel request.
const pgxPatience = 15 * time.Second

func TestASilentHostIsLeftForTheNext(t *testing.T) {
	t.Parallel()
	direct := newPostgres(t)
	first := startMutableHost(t, direct)
	// Pinging each of these connections in turn would take longer than pgx's patience.
	st := openPgstore(t, direct.via(t, first.Addr().String()+","+direct.addr(t), "pool_max_conns", "20", "pool_min_conns", "20"))
	r := newRig(t, direct)
	r.until("the pool is full", func() bool {
		return r.number(`SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()`) > 20
	})
	check(t, insertWithin(t, st, time.Minute))

	first.muted.Store(true)
	began := time.Now()
	if insertWithin(t, st, 1500*time.Millisecond) == nil {
		t.Fatal("the silent host answered")
	}
	check(t, insertWithin(t, st, pgxPatience*2/3))
	t.Logf("failed over in %v", time.Since(began))
}

func TestASilentHostDoesNotHoldUpClose(t *testing.T) {
	t.Parallel()
	direct := newPostgres(t)
	host := startMutableHost(t, direct)
	st := openPgstore(t, direct.via(t, host.Addr().String()))
	check(t, insertWithin(t, st, time.Minute))
	host.muted.Store(true)
	// One connection is lost in a query, and one in the ping that follows idleness.
	_, queried := st.Subscribe(deadlineIn(t, 100*time.Millisecond), store.SubscribeRequest{})
	time.Sleep(time.Second)
	if pinged := insertWithin(t, st, 1100*time.Millisecond); queried == nil || pinged == nil {
		t.Fatal("the silent host answered")
	}

	began := time.Now()
	closed := make(chan error, 1)
	go func() { closed <- st.Close() }()
	select {
	case err := <-closed:
		check(t, err)
	case <-time.After(pgxPatience / 2):
		t.Fatal("Close waits for the silent host")
	}
	t.Logf("closed in %v", time.Since(began))
}

func deadlineIn(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func TestASilentHostKeepsNoSlotOfABorrowedPool(t *testing.T) {
	t.Parallel()
	direct := newPostgres(t)
	host := startMutableHost(t, direct)
	cfg, err := pgxpool.ParseConfig(direct.via(t, host.Addr().String()).URL)
	check(t, err)
	cfg.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	pool, err := pgxpool.NewWithConfig(t.Context(), cfg)
	check(t, err)
	t.Cleanup(pool.Close)
	st, err := pgstore.New(t.Context(), pool)
	check(t, err)
	defer st.Close()
	check(t, insertWithin(t, st, time.Minute))

	host.muted.Store(true)
	if insertWithin(t, st, time.Second) == nil {
		t.Fatal("the silent host answered")
	}
	if n := pool.Stat().TotalConns(); n != 0 {
		t.Errorf("the pool still counts %d connections", n)
	}
}

func TestOfSeveralHostsThePrimaryIsChosen(t *testing.T) {
	t.Parallel()
	primary := pgtest.Cluster(t, "fsync=off")
	at := location{URL: primary.URL()}
	openPgstore(t, at)
	standby, err := primary.Standby(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, standby.Close()) })
	both := standby.Addr() + "," + primary.Addr()
	check(t, insertWithin(t, openPgstore(t, at.via(t, both)), time.Minute))

	check(t, primary.Crash(t.Context()))
	if _, err := pgstore.Open(t.Context(), at.via(t, both).URL); err == nil || !strings.Contains(err.Error(), "target_session_attrs=any") {
		t.Errorf("with only a standby up, Open gave %v", err)
	}
	openPgstore(t, at.via(t, both, "target_session_attrs", "any"))
}
