package pgstore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

const (
	ownSchemaAdvice = "give the store a schema of its own, with pgstore.WithSchema or --schema"

	// The catalogs are read as tables, which needs no right and no cached lookup.
	// Every version of the store has routes_version beside its migrations table.
	presentSQL = `
		SELECT count(*) > 0, count(m.oid) > 0, count(r.oid) > 0, coalesce(max(pg_get_expr(d.adbin, d.adrelid)), '1')
		FROM pg_catalog.pg_namespace n
		LEFT JOIN pg_catalog.pg_class m ON m.relnamespace = n.oid AND m.relname = 'migrations'
		LEFT JOIN pg_catalog.pg_class r ON r.relnamespace = n.oid AND r.relname = 'routes_version'
		LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid = m.oid AND d.adnum = 1
		WHERE n.nspname = $1::text`
	// Version 1 has no column oldest. A schema that was copied without its rows has
	// only the default of the column version to go by.
	versionSQL = `
		SELECT coalesce(max(version), $1::text::integer), coalesce(max((to_jsonb(m) ->> 'oldest')::integer), 1)
		FROM {schema}.migrations m`
)

// schemaState is what the database has of the store's schema.
type schemaState struct {
	exists  bool
	version int // 0 if it has no tables
}

func (st schemaState) current() bool { return st.version >= len(migrations) }

// readSchemaState refuses a schema that this release must not use.
func (s *Store) readSchemaState(ctx context.Context, tx pgx.Tx) (st schemaState, err error) {
	var versioned, ours bool
	var defaultVersion string
	if err := tx.QueryRow(ctx, presentSQL, s.schema.name).Scan(&st.exists, &versioned, &ours, &defaultVersion); err != nil || !versioned {
		return st, err
	}
	if !ours {
		return st, fmt.Errorf("its table migrations belongs to something other than msgflux; %s", ownSchemaAdvice)
	}
	var oldest int
	err = tx.QueryRow(ctx, s.schema.sql(versionSQL), defaultVersion).Scan(&st.version, &oldest)
	if err == nil && oldest > len(migrations) {
		err = fmt.Errorf("a later release has changed it, and it needs a release that knows version %d, while this one knows version %d; upgrade msgflux in this program",
			oldest, len(migrations))
	}
	return st, err
}
