package pgstore

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

// A plain CREATE INDEX stops all writes to its table until it is done. So where a
// migration starts a line with CREATE INDEX IF NOT EXISTS, and the table is large
// or busy, the index is built CONCURRENTLY before the rest of that migration runs.
// Such an index may use only columns that the previous version has.

var indexStatement = regexp.MustCompile(`(?m)^CREATE INDEX IF NOT EXISTS (\w+)\s+ON \{schema\}\.(\w+)[^;]*;`)

const (
	// smallTable is the size, in bytes, up to which a plain build takes milliseconds.
	smallTable = 1 << 20
	// leftoverSuffix marks an index whose build was interrupted.
	leftoverSuffix = "_invalid"

	// Two concurrent builds on one table deadlock. A build goes on in the server
	// after its client has died, so only the server's locks show whether one is
	// running. Autovacuum takes the same lock, but has no user and gives way.
	indexStateSQL = `
		WITH relations AS (
			SELECT c.oid, c.relname FROM pg_catalog.pg_class c
			JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace WHERE n.nspname = $1::text
		)
		SELECT
			(SELECT pg_relation_size(oid) FROM relations WHERE relname = $2::text),
			EXISTS (
				SELECT FROM relations r
				JOIN pg_catalog.pg_locks l ON l.relation = r.oid AND l.mode = 'ShareUpdateExclusiveLock'
				JOIN pg_catalog.pg_stat_activity a ON a.pid = l.pid AND a.datid = l.database
				WHERE r.relname = $2::text AND a.datname = current_database() AND a.usesysid IS NOT NULL),
			(SELECT i.indisvalid FROM relations r JOIN pg_catalog.pg_index i ON i.indexrelid = r.oid WHERE r.relname = $3::text),
			EXISTS (SELECT FROM relations WHERE relname = $4::text)`

	setAsideIndexSQL = `ALTER INDEX {schema}.%s RENAME TO %s;`
	dropIndexSQL     = `DROP INDEX CONCURRENTLY IF EXISTS {schema}.%s`
	noTimeoutsSQL    = `SET statement_timeout = 0; SET lock_timeout = 0`
)

type newIndex struct{ statement, name, table string }

func indexesOf(sql string) []newIndex {
	var indexes []newIndex
	for _, match := range indexStatement.FindAllStringSubmatch(sql, -1) {
		indexes = append(indexes, newIndex{statement: match[0], name: match[1], table: match[2]})
	}
	return indexes
}

type indexStep int

const (
	indexUnderWay indexStep = iota // the migration has to wait for a later turn
	indexBuilt
	indexLeftToMigration
)

// prepareIndex does the next thing that an index needs.
func (m *migrator) prepareIndex(ctx context.Context, tx pgx.Tx, index newIndex) (indexStep, error) {
	var (
		size              *int64 // nil without the table
		valid             *bool  // nil without the index
		busy, hasLeftover bool
		leftover          = index.name + leftoverSuffix
	)
	err := tx.QueryRow(ctx, indexStateSQL, m.schema.name, index.table, index.name, leftover).Scan(&size, &busy, &valid, &hasLeftover)
	if err != nil {
		return indexUnderWay, err
	}
	waiting := fmt.Sprintf("the index %s, whose build waits for older transactions and goes on in the server", index.name)
	switch {
	case size == nil:
		return indexLeftToMigration, nil
	case hasLeftover && !busy:
		m.waitingFor = waiting
		return indexUnderWay, m.startBuild(ctx, fmt.Sprintf(dropIndexSQL, leftover))
	case valid != nil && *valid:
		return indexBuilt, nil
	case busy:
		m.waitingFor = fmt.Sprintf("an index build or a VACUUM of the table %s", index.table)
		return indexUnderWay, nil
	case valid != nil:
		// The drop runs outside the turn. Under another name it cannot hit a good index
		// that was built meanwhile.
		return indexUnderWay, m.changeSchema(ctx, tx, fmt.Sprintf(setAsideIndexSQL, index.name, leftover))
	case *size <= smallTable && !m.contended:
		return indexLeftToMigration, nil
	}
	m.waitingFor = waiting
	return indexUnderWay, m.startBuild(ctx, strings.Replace(index.statement, "INDEX", "INDEX CONCURRENTLY", 1))
}

// startBuild starts a statement that cannot run in a transaction, and keeps the
// turn until other processes can see the statement's lock. The statement outlives
// ctx, or a build that takes longer than Open may wait would never finish.
func (m *migrator) startBuild(ctx context.Context, template string) error {
	result := make(chan error, 1)
	m.building = result
	go func() { result <- m.build(ctx, m.schema.sql(template)) }()
	return m.awaitBuild(ctx, breather)
}

func (m *migrator) build(ctx context.Context, sql string) error {
	conn, shared, err := openSession(ctx, m.detachConn)
	if err != nil {
		return err
	}
	defer closeConn(conn)
	if !shared {
		if _, err := conn.Exec(ctx, noTimeoutsSQL); err != nil {
			return err
		}
	}
	_, err = conn.PgConn().Exec(context.WithoutCancel(ctx), sql).ReadAll()
	if shared && sqlState(err) == queryCanceled {
		return fmt.Errorf("%w; statement_timeout cannot be lifted through a transaction pooler, so run `msgflux migrate` on a direct address", err)
	}
	return err
}

// awaitBuild returns nil if this process has no build, or still has one at the limit.
func (m *migrator) awaitBuild(ctx context.Context, limit time.Duration) error {
	if m.building == nil {
		return nil
	}
	select {
	case err := <-m.building:
		m.building = nil
		return err
	case <-time.After(limit):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
