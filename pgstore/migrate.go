package pgstore

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// A migration runs while other replicas work, so it never waits long for a lock:
// their requests would queue behind it. The processes that are starting take
// turns instead. A turn is one short transaction under an advisory lock, which
// does the next thing that the schema needs, or finds that it has to wait. No turn
// depends on an earlier one, so any process may die at any point.

var (
	//go:embed migrations/001_initial.sql
	initialSQL string
	//go:embed migrations/002_fleet.sql
	fleetSQL string
	//go:embed migrations/003_sharing.sql
	sharingSQL string
	//go:embed migrations/003_publish.sql
	publishSQL string
	//go:embed migrations/004_sharing_indexes.sql
	sharingIndexesSQL string
	//go:embed migrations/005_operating.sql
	operatingSQL string
	//go:embed migrations/006_operating_indexes.sql
	operatingIndexesSQL string
)

// migrations only add, so a process runs on a schema newer than it knows. One that
// has to shut older releases out raises the default of migrations.oldest.
var migrations = []string{initialSQL, fleetSQL, sharingSQL + "\n" + publishSQL, sharingIndexesSQL, operatingSQL, operatingIndexesSQL}

const (
	migrateLimit = 10 * time.Minute
	// A lock is waited for far less than the server's deadlock_timeout of one second,
	// so in a deadlock it is the migration that gives way. Later tries wait up to the
	// longer time, to outlast transactions that always overlap.
	lockWait, longestLockWait = 100 * time.Millisecond, 400 * time.Millisecond
	// breather is how long all starters leave a busy table alone between two tries.
	breather = time.Second

	createSchemaSQL   = "CREATE SCHEMA IF NOT EXISTS {schema};\n"
	createVersionsSQL = "CREATE TABLE {schema}.migrations (version integer PRIMARY KEY);\n"
	// The version is also the column's default, which a dump without rows keeps.
	defaultVersionSQL = "ALTER TABLE {schema}.migrations ALTER version SET DEFAULT %d;\n"
	recordVersionSQL  = "INSERT INTO {schema}.migrations VALUES (%d);\n"

	// A process that waited for this lock would hold a snapshot, and an index build
	// waits for every older snapshot.
	takeTurnSQL = `SELECT pg_try_advisory_xact_lock($1::bigint)`
	// The commit travels with the statements, so a client that freezes holds no table.
	changeSchemaSQL = "SET LOCAL lock_timeout = %d; SAVEPOINT change;\n%s\nCOMMIT AND CHAIN"
)

// MigrationSQL returns the SQL that creates the current schema from nothing, for
// use with your own migration tool and [WithoutAutoMigrate]. Each version's part
// starts with a comment that gives its number. Of the options, only [WithSchema]
// matters.
func MigrationSQL(opts ...Option) (string, error) {
	cfg, err := newConfig(opts)
	if err != nil {
		return "", err
	}
	return newSchema(cfg.schema).sql(createSchemaSQL + migrationsBetween(0, len(migrations))), nil
}

// migrationsBetween returns the SQL that takes a schema from one version to another.
func migrationsBetween(from, to int) string {
	var sql strings.Builder
	for v := from + 1; v <= to; v++ {
		fmt.Fprintf(&sql, "\n-- msgflux schema version %d\n\n", v)
		if v == 1 {
			sql.WriteString(createVersionsSQL + "\n")
		}
		sql.WriteString(migrations[v-1] + "\n")
		if v > 1 {
			fmt.Fprintf(&sql, defaultVersionSQL, v)
		}
		fmt.Fprintf(&sql, recordVersionSQL, v)
	}
	return sql.String()
}

// migrate runs no DDL, and takes no lock, when the schema is current.
func (s *Store) migrate(ctx context.Context) error {
	var found schemaState
	err := s.interact(ctx, s.own, func(tx pgx.Tx) (err error) {
		found, err = s.readSchemaState(ctx, tx)
		return err
	})
	if sqlState(err) == insufficientPrivilege {
		err = fmt.Errorf("%w; %s", err, grantAdvice)
	}
	if err != nil || found.current() {
		return wrap(fmt.Sprintf("open schema %q", s.schema.name), err)
	}
	outdated := fmt.Sprintf("schema %q is at version %d and needs version %d", s.schema.name, found.version, len(migrations))
	if s.cfg.noMigrate {
		return fmt.Errorf("pgstore: %s; run `msgflux migrate`, or apply MigrationSQL", outdated)
	}

	m := migrator{Store: s, waitingFor: "the server"}
	err = m.run(ctx)
	switch sqlState(err) {
	case insufficientPrivilege:
		err = fmt.Errorf("%w; %s, so run `msgflux migrate` as a role that may create it or that owns its tables", err, outdated)
	case readOnlyTransaction:
		err = fmt.Errorf("%w; %s, so run `msgflux migrate` on the primary, in a session that may write", err, outdated)
	case duplicateTable:
		err = fmt.Errorf("%w; %s", err, ownSchemaAdvice)
	}
	return wrap(fmt.Sprintf("migrate schema %q", s.schema.name), err)
}

// migrator is one process's part in a migration.
type migrator struct {
	*Store
	done       bool
	waitingFor string
	// contended is set once a lock could not be had in time.
	contended bool
	// building gives the result of the index statement that this process started.
	building <-chan error
}

func (m *migrator) run(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, migrateLimit)
	defer cancel()
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, breather/2) {
		err := m.interact(ctx, m.own, func(tx pgx.Tx) error { return m.takeTurn(ctx, tx) })
		if err == nil && m.done {
			return nil
		}
		if err == nil {
			err = m.awaitBuild(ctx, migrateLimit)
		}
		if err == nil || lostLockRace(err) {
			err = sleep(ctx, pause/2+rand.N(pause))
		}
		if err != nil && ctx.Err() != nil {
			return fmt.Errorf("gave up waiting for %s: %w", m.waitingFor, ctx.Err())
		}
		if err != nil {
			return err
		}
	}
}

func (m *migrator) takeTurn(ctx context.Context, tx pgx.Tx) error {
	var mine bool
	if err := tx.QueryRow(ctx, takeTurnSQL, m.schema.lockID("migrate")).Scan(&mine); err != nil {
		return err
	}
	if !mine {
		m.waitingFor = "another process that is migrating"
		return nil
	}
	found, err := m.readSchemaState(ctx, tx)
	if m.done = found.current(); err != nil || m.done {
		return err
	}

	// Nobody uses a new schema yet, so it gets all its versions at once.
	if found.version == 0 {
		sql := migrationsBetween(0, len(migrations))
		// Even with IF NOT EXISTS, creating a schema takes a right on the database.
		if !found.exists {
			sql = createSchemaSQL + sql
		}
		return m.changeSchema(ctx, tx, sql)
	}
	sql := migrationsBetween(found.version, found.version+1)
	for _, index := range indexesOf(sql) {
		step, err := m.prepareIndex(ctx, tx, index)
		if err != nil || step == indexUnderWay {
			return err
		}
		if step == indexBuilt {
			// Even for an index that exists, the statement would lock its table.
			sql = strings.Replace(sql, index.statement, "", 1)
		}
	}
	return m.changeSchema(ctx, tx, sql)
}

// changeSchema runs and commits DDL, if it can have its locks at once.
func (m *migrator) changeSchema(ctx context.Context, tx pgx.Tx, template string) error {
	wait := lockWait
	if m.contended {
		wait += rand.N(longestLockWait - lockWait)
	}
	_, err := tx.Conn().PgConn().Exec(ctx, fmt.Sprintf(changeSchemaSQL, wait.Milliseconds(), m.schema.sql(template))).ReadAll()
	if lostLockRace(err) {
		m.contended, m.waitingFor = true, "a long transaction that uses the store's tables (see pg_stat_activity)"
		// The savepoint has given up the tables, while the advisory lock still keeps
		// the other starters from trying.
		return errors.Join(err, sleep(ctx, breather))
	}
	return err
}

func lostLockRace(err error) bool {
	code := sqlState(err)
	return code == lockNotAvailable || code == deadlockDetected
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
