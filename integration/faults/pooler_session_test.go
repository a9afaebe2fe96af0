//go:build unix

package faults

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/pgstore"
)

func poolerWith(t *testing.T, direct location, settings ...string) location {
	t.Helper()
	return direct.via(t, startPgBouncer(newRig(t, direct), settings...), "default_query_exec_mode", "cache_describe")
}

func TestNoListenStaysOnASharedServerConnection(t *testing.T) {
	t.Parallel()
	for _, setting := range []string{"server_round_robin = 0", "server_round_robin = 1", "default_pool_size = 1"} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			direct := newPostgres(t)
			pooled := poolerWith(t, direct, setting)
			ctx, cancel := context.WithCancel(t.Context())
			if err := openPgstore(t, pooled).Capabilities().Wakeups.Listen(ctx, func([]string) { cancel() }); !errors.Is(err, context.Canceled) {
				t.Errorf("Listen ended with %v", err)
			}
			err := openPgstore(t, direct, pgstore.WithListenURL(pooled.URL)).Capabilities().Wakeups.Listen(t.Context(), func([]string) {
				t.Fatal("it claims to be listening")
			})
			if !strings.Contains(err.Error(), "give WithListenURL a direct address") {
				t.Errorf("Listen at the pooler's address ended with %v", err)
			}

			// Open transactions make the pooler show each of its server connections.
			servers := 6
			if setting == "default_pool_size = 1" {
				servers = 1
			}
			for range servers {
				conn, err := pgx.Connect(t.Context(), pooled.URL)
				check(t, err)
				defer conn.Close(t.Context())
				results, err := conn.PgConn().Exec(t.Context(), `BEGIN; SELECT pg_listening_channels()`).ReadAll()
				check(t, err)
				if rows := results[1].Rows; len(rows) > 0 {
					t.Errorf("a server connection listens on %s", rows[0][0])
				}
			}
		})
	}
}

func TestListenWorksThroughASessionPooler(t *testing.T) {
	t.Parallel()
	wakeups := openPgstore(t, poolerWith(t, newPostgres(t), "pool_mode = session")).Capabilities().Wakeups
	ctx, cancel := context.WithCancel(deadlineIn(t, 4*pgxPatience))
	defer cancel()
	err := wakeups.Listen(ctx, func(consumers []string) {
		if consumers == nil {
			check(t, wakeups.Notify(ctx, []string{"billing"}))
		} else {
			cancel()
		}
	})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("no notification came: %v", err)
	}
}

func TestABorrowedPoolThatGetsWrongAnswersIsRefused(t *testing.T) {
	t.Parallel()
	direct := newPostgres(t)
	for addr, refused := range map[string]bool{direct.addr(t): false, poolerWith(t, direct).addr(t): true} {
		pool, err := pgxpool.New(t.Context(), direct.via(t, addr, "default_query_exec_mode", "describe_exec").URL)
		check(t, err)
		t.Cleanup(pool.Close)
		st, err := pgstore.New(t.Context(), pool)
		if !refused {
			check(t, err)
			check(t, st.Close())
		} else if err == nil || !strings.Contains(err.Error(), "to cache_describe") {
			t.Errorf("behind the pooler New gave %v", err)
		}
	}
}
