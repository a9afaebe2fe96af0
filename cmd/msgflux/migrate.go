package main

import (
	"context"
	"path/filepath"
	"strings"

	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
)

func (in *invocation) migrate(ctx context.Context) error {
	if in.sql {
		return in.printMigration()
	}
	if in.dialect != "" {
		return usagef("--dialect goes with --sql")
	}
	target, err := parseTarget(in.store, in.schema)
	if err != nil {
		return err
	}
	st, err := target.open(ctx, true)
	if err != nil {
		return err
	}
	if err := st.Close(); err != nil {
		return err
	}
	if in.json {
		return writeJSON(in.out, map[string]bool{"current": true})
	}
	in.out.linef("The store in %s is up to date.", target.name())
	return nil
}

func (in *invocation) printMigration() (err error) {
	t := target{dialect: strings.ToLower(in.dialect), schema: in.schema}
	if t.dialect == "" {
		if in.store == "" {
			return usagef("say whose SQL to print: --dialect postgres, --dialect sqlite, or a store")
		}
		if t, err = parseTarget(in.store, in.schema); err != nil {
			return err
		}
		// No store is opened here, so none can refuse a mistyped URL.
		if t.dialect == sqlite && (mayHoldSecret.MatchString(t.address) || strings.Contains(filepath.Base(t.address), "=")) {
			return usagef("the store is neither a PostgreSQL URL nor a plain path; say whose SQL to print with --dialect")
		}
	}
	var sql string
	switch t.dialect {
	case postgres, "postgresql":
		if sql, err = pgstore.MigrationSQL(t.postgresOptions()...); err != nil {
			return usagef("%v", err)
		}
	case sqlite, "sqlite3":
		if t.schema != "" {
			return usagef("--schema is for PostgreSQL")
		}
		sql = sqlitestore.MigrationSQL()
	default:
		return usagef("there is no dialect %q; use postgres or sqlite", in.dialect)
	}
	if in.json {
		return writeJSON(in.out, map[string]string{"sql": sql})
	}
	in.out.verbatim(sql)
	return nil
}
