//go:build unix

package faults

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/msgflux-go/msgflux/pgstore"
)

// upgrade is a database at version 1, which a release of that version is using.
type upgrade struct {
	*rig
	db *pgxpool.Pool
	// index is one that version 2 adds to messages.
	index string
}

const (
	addSchedules = `
		INSERT INTO msgflux.messages (at, published, nonce, encoding, id, type)
		SELECT now() + interval '1 day', 0, 0, 0, gen_random_uuid(), 't' FROM generate_series(1, $1::int)`
	countBuilds = `
		SELECT count(*) FROM pg_stat_progress_create_index
		WHERE datname = current_database() AND command = 'CREATE INDEX CONCURRENTLY'`
	manyRows = 20_000
)

func newUpgrade(t *testing.T, rows int) *upgrade {
	t.Helper()
	u := &upgrade{rig: newRig(t, newPostgres(t))}
	script, err := pgstore.MigrationSQL()
	check(t, err)
	first, later, _ := strings.Cut(script, "-- msgflux schema version 2\n")
	match := regexp.MustCompile(`CREATE INDEX IF NOT EXISTS (\w+)\s+ON "msgflux".messages\b`).FindStringSubmatch(later)
	if match == nil {
		t.Fatal("no migration adds an index to messages")
	}
	u.index = match[1]
	u.db, err = pgxpool.New(t.Context(), u.store.URL)
	check(t, err)
	t.Cleanup(u.db.Close)
	u.exec(first)
	u.exec(addSchedules, rows)
	return u
}

func (u *upgrade) exec(sql string, args ...any) {
	u.t.Helper()
	_, err := u.db.Exec(u.t.Context(), sql, args...)
	check(u.t, err)
}

func (u *upgrade) ask(query string) (n int) {
	u.t.Helper()
	check(u.t, u.db.QueryRow(u.t.Context(), query).Scan(&n))
	return n
}

// hold runs a statement in a transaction that stays open until release is called.
func (u *upgrade) hold(sql string, args ...any) (release func()) {
	u.t.Helper()
	tx, err := u.db.Begin(u.t.Context())
	check(u.t, err)
	release = func() { _ = tx.Rollback(context.Background()) }
	u.t.Cleanup(release)
	_, err = tx.Exec(u.t.Context(), sql, args...)
	check(u.t, err)
	return release
}

// startOpening returns a function that waits until all the stores have opened.
func (u *upgrade) startOpening(ctx context.Context, at location, n int) (wait func() error) {
	var starters errgroup.Group
	for range n {
		starters.Go(func() error {
			st, err := pgstore.Open(ctx, at.URL)
			if err != nil {
				return err
			}
			return st.Close()
		})
	}
	return starters.Wait
}

// write stands for the running release. It fails if it queues behind the migration
// for as long as the test holds that up.
func (u *upgrade) write() {
	u.t.Helper()
	check(u.t, pgx.BeginFunc(u.t.Context(), u.db, func(tx pgx.Tx) error {
		if _, err := tx.Exec(u.t.Context(), `SET LOCAL lock_timeout = '10s'; SELECT max(version) FROM msgflux.migrations`); err != nil {
			return err
		}
		_, err := tx.Exec(u.t.Context(), addSchedules, 1)
		return err
	}))
}

func (u *upgrade) wantFinished() {
	u.t.Helper()
	openPgstore(u.t, u.store, pgstore.WithoutAutoMigrate())
	const indexes = `SELECT count(*) FROM pg_index WHERE indrelid = 'msgflux.messages'::regclass AND `
	if n := u.ask(indexes + `NOT indisvalid`); n > 0 {
		u.t.Errorf("%d invalid indexes are left", n)
	}
	if u.ask(indexes+fmt.Sprintf(`indexrelid = to_regclass('msgflux.%s')`, u.index)) != 1 {
		u.t.Errorf("the index %s is missing", u.index)
	}
	if n := u.ask(`SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()`); n > 0 {
		u.t.Errorf("the server broke %d deadlocks", n)
	}
}

func TestAMigrationLetsWritersPass(t *testing.T) {
	t.Parallel()
	for name, rows := range map[string]int{"a small table": 1, "a large table": manyRows} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u := newUpgrade(t, rows)
			release := u.hold(addSchedules, 1)
			// The session's own limit must not cut a build short.
			wait := u.startOpening(t.Context(), u.store.via(t, u.store.addr(t), "lock_timeout", "1"), 2)
			u.until("an index is being built", func() bool { u.write(); return u.ask(countBuilds) == 1 })
			u.write()
			release()
			check(t, wait())
			u.wantFinished()
		})
	}
}

func TestAMigrationGivesWayToALongReader(t *testing.T) {
	t.Parallel()
	// Version 2 alters the first of these, and version 3 the second.
	for _, table := range []string{"msgflux.migrations", "msgflux.deliveries"} {
		t.Run(table, func(t *testing.T) {
			t.Parallel()
			u := newUpgrade(t, 1)
			release := u.hold(`LOCK ` + table + ` IN ACCESS SHARE MODE`)
			wait := u.startOpening(t.Context(), u.store, 2)
			u.until("the migration wants the table", func() bool {
				return u.ask(`SELECT count(*) FROM pg_locks WHERE relation = '`+table+`'::regclass AND NOT granted
					AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`) > 0
			})
			u.write()
			release()
			check(t, wait())
			u.wantFinished()
		})
	}
}

func TestAnIndexBuildOutlivesTheOpenThatBeganIt(t *testing.T) {
	t.Parallel()
	u := newUpgrade(t, manyRows)
	release := u.hold(addSchedules, 1)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	wait := u.startOpening(ctx, u.store, 1)
	u.until("the index is being built", func() bool { return u.ask(countBuilds) == 1 })
	cancel()
	if err := wait(); err == nil || !strings.Contains(err.Error(), "gave up waiting for the index") {
		t.Errorf("Open gave %v", err)
	}
	release()
	u.until("the build ends", func() bool { return u.ask(countBuilds) == 0 })
	if n := u.ask(`SELECT count(*) FROM pg_index WHERE NOT indisvalid`); n > 0 {
		t.Error("the build was given up")
	}
	check(t, u.startOpening(t.Context(), u.store, 1)())
	u.wantFinished()
}

func TestSixteenProcessesUpgradeALargeDatabase(t *testing.T) {
	for _, route := range []string{"direct", "through PgBouncer"} {
		for _, buildDies := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s, the build dies with its process: %v", route, buildDies), func(t *testing.T) {
				u := newUpgrade(t, manyRows)
				at := u.store
				if route != "direct" {
					at = poolerWith(t, at)
				}
				release := u.hold(addSchedules, 1)
				victim := u.launchAll(1, spec{Store: at})[0]
				u.until("the index is being built", func() bool { return u.ask(countBuilds) == 1 })
				wait := u.startOpening(t.Context(), at, 15)
				u.kill(victim)
				if buildDies {
					u.exec(`SELECT pg_terminate_backend(pid) FROM pg_stat_progress_create_index WHERE datname = current_database()`)
				}
				u.write()
				release()
				check(t, wait())
				u.wantFinished()
			})
		}
	}
}
