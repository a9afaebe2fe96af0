package sqlitestore

import (
	"context"
	_ "embed" // for the migrations
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/ncruces/go-sqlite3"
)

//go:embed migrations/001_tables.sql
var migration1 string

//go:embed migrations/002_fleet.sql
var migration2 string

// migrations holds version n at index n-1. A migration only adds, so that an
// older release can still use the file.
var migrations = []string{migration1, migration2}

const useWAL = "PRAGMA journal_mode = WAL;\n"

// MigrationSQL returns all migrations as one script, for the application's own
// migration tool. Its first statement puts the file in WAL mode, which SQLite
// does only outside a transaction.
func MigrationSQL() string { return useWAL + migrationsAfter(0) }

func migrationsAfter(version int) string {
	var script strings.Builder
	for v := version + 1; v <= len(migrations); v++ {
		fmt.Fprintf(&script, "\n%s\nINSERT OR IGNORE INTO msgflux_migrations (version) VALUES (%d);\n", migrations[v-1], v)
	}
	return script.String()
}

// createInWALMode repeats the change of mode itself, since SQLite does not wait
// when two connections attempt it at once.
func createInWALMode(ctx context.Context, uri string) error {
	pause := backoff.NewExponentialBackOff(backoff.WithInitialInterval(time.Millisecond),
		backoff.WithMaxInterval(100*time.Millisecond), backoff.WithMaxElapsedTime(busyTimeout))
	return backoff.Retry(func() error {
		c, err := sqlite3.OpenContext(ctx, uri)
		if err == nil {
			err = errors.Join(c.Exec(useWAL), c.Close())
		}
		if errors.Is(err, sqlite3.BUSY) {
			return err
		}
		return backoff.Permanent(err)
	}, backoff.WithContext(pause, ctx))
}

func migrate(ctx context.Context, db *database, cfg config) error {
	var version int
	var mode string
	err := db.read(ctx, db.readers, func(s *session) {
		version = schemaVersion(s)
		for row := range s.rows(`PRAGMA journal_mode`) {
			mode = row.ColumnText(0)
		}
	})
	switch {
	case err != nil:
		return err
	case version < len(migrations) && cfg.manualMigration:
		return fmt.Errorf("its msgflux tables are missing or old (version %d, need %d): run `msgflux migrate`", version, len(migrations))
	case mode != "wal":
		return fmt.Errorf("its journal mode is %s, not WAL: keep it on a local disk and run `msgflux migrate`", mode)
	case version >= len(migrations):
		return nil
	}
	return db.write(ctx, synced, func(s *session) {
		s.script(migrationsAfter(schemaVersion(s))) // another process may have come first
	})
}

func schemaVersion(s *session) int {
	if !s.exists(`SELECT 1 FROM sqlite_schema WHERE name = 'msgflux_migrations'`) {
		return 0
	}
	return int(s.integer(`SELECT max(version) FROM msgflux_migrations`))
}
