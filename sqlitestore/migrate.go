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

//go:embed migrations/003_tenants.sql
var migration3 string

// migrations holds version n at index n-1. A migration only adds, so that an older
// release can still use the file. One that cannot keep to this must insert its own
// row in msgflux_migrations, with the oldest version whose code may use the file.
var migrations = []string{migration1, migration2, migration3}

const useWAL = "PRAGMA journal_mode = WAL;\n"

// MigrationSQL returns all migrations as one script, for the application's own
// migration tool. Running it again is harmless. Its first statement puts the file in
// WAL mode, which SQLite does only outside a transaction. A tool that cannot run it
// there may leave it out, since [Open] sets the mode too.
func MigrationSQL() string { return useWAL + migrationsAfter(0) }

func migrationsAfter(version int) string {
	var script strings.Builder
	for v := version + 1; v <= len(migrations); v++ {
		fmt.Fprintf(&script, "\n%s\nINSERT OR IGNORE INTO msgflux_migrations (version) VALUES (%d);\n", migrations[v-1], v)
	}
	return script.String()
}

// migrate looks at the file before it changes anything, so that a refusal leaves
// the file as it was.
func migrate(ctx context.Context, db *database, cfg config) error {
	var version int
	var mode string
	err := db.read(ctx, db.readers, func(s *session) {
		version, mode = schemaVersion(s), s.text(`PRAGMA journal_mode`)
	})
	switch {
	case err != nil:
		return err
	case version < len(migrations) && cfg.manualMigration:
		return fmt.Errorf("its msgflux tables are missing or old (version %d, need %d): run `msgflux migrate`", version, len(migrations))
	}
	// A new file is not in WAL mode, and neither is a backup made by VACUUM INTO.
	if mode != "wal" {
		if err := enterWALMode(ctx, db); err != nil {
			return err
		}
	}
	if version >= len(migrations) {
		return nil
	}
	return db.write(ctx, synced, func(s *session) {
		s.script(migrationsAfter(schemaVersion(s))) // another process may have come first
	})
}

// enterWALMode repeats the change of mode itself, since SQLite does not wait when
// two connections attempt it at once.
func enterWALMode(ctx context.Context, db *database) error {
	pause := backoff.NewExponentialBackOff(backoff.WithInitialInterval(time.Millisecond),
		backoff.WithMaxInterval(100*time.Millisecond), backoff.WithMaxElapsedTime(busyTimeout))
	return backoff.Retry(func() error {
		err := db.use(ctx, db.readers, func(s *session) {
			if mode := s.text(useWAL); mode != "wal" {
				s.fail(fmt.Errorf("its journal mode stays %s, and the store needs WAL: keep it on a local disk, on a system with shared memory", mode))
			}
		})
		if errors.Is(err, sqlite3.BUSY) {
			return err
		}
		return backoff.Permanent(err)
	}, backoff.WithContext(pause, ctx))
}
