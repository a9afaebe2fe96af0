package pgstore

import (
	"context"
	_ "embed"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
)

//go:embed migrations/001_initial.sql
var initialSQL string

// migrations only ever add, so a process runs on a schema newer than it knows.
var migrations = []string{initialSQL}

const (
	createSchemaSQL   = "CREATE SCHEMA IF NOT EXISTS {schema};\n"
	createVersionsSQL = "CREATE TABLE {schema}.migrations (version integer PRIMARY KEY);\n"

	// The catalogs are read as tables, which needs no right and no cached lookup.
	presentSQL = `
		SELECT count(*) > 0, count(c.oid) > 0
		FROM pg_catalog.pg_namespace n
		LEFT JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid AND c.relname = 'migrations'
		WHERE n.nspname = $1::text`
	versionSQL = `SELECT coalesce(max(version), 0) FROM {schema}.migrations`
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
	return newSchema(cfg.schema).sql(createSchemaSQL + migrationsAfter(0)), nil
}

func migrationsAfter(version int) string {
	var sql strings.Builder
	for v := version + 1; v <= len(migrations); v++ {
		fmt.Fprintf(&sql, "\n-- msgflux schema version %d\n\n", v)
		if v == 1 {
			sql.WriteString(createVersionsSQL + "\n")
		}
		fmt.Fprintf(&sql, "%s\nINSERT INTO {schema}.migrations VALUES (%d);\n", migrations[v-1], v)
	}
	return sql.String()
}

// migrate runs no DDL, and takes no lock, when the schema is current.
func (s *Store) migrate(ctx context.Context) error {
	var outdated error
	err := s.interact(ctx, s.own, func(tx pgx.Tx) error {
		_, version, err := s.schemaVersion(ctx, tx)
		if err != nil || version >= len(migrations) {
			return err
		}
		if s.cfg.noMigrate {
			outdated = fmt.Errorf("pgstore: schema %q is at version %d and needs version %d; run `msgflux migrate`, or apply MigrationSQL",
				s.schema.name, version, len(migrations))
			return nil
		}

		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock($1::bigint)`, s.schema.lockID("migrate")); err != nil {
			return err
		}
		exists, version, err := s.schemaVersion(ctx, tx)
		if err != nil || version >= len(migrations) {
			return err
		}
		// Even with IF NOT EXISTS, creating a schema takes a right on the database.
		sql := migrationsAfter(version)
		if !exists {
			sql = createSchemaSQL + sql
		}
		_, err = tx.Conn().PgConn().Exec(ctx, s.schema.sql(sql)).ReadAll()
		return err
	})
	if err != nil {
		return wrap(fmt.Sprintf("migrate schema %q", s.schema.name), err)
	}
	return outdated
}

func (s *Store) schemaVersion(ctx context.Context, tx pgx.Tx) (exists bool, version int, err error) {
	var versioned bool
	if err = tx.QueryRow(ctx, presentSQL, s.schema.name).Scan(&exists, &versioned); err == nil && versioned {
		err = tx.QueryRow(ctx, s.schema.sql(versionSQL)).Scan(&version)
	}
	return exists, version, err
}
