package pgstore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// A dump of the schema alone loses the rows of migrations and the values of the
// sequences. Logical replication keeps the rows, and loses the sequences' values.

const (
	// The store reads the last value of each of its sequences but blocks as a
	// version, and a sequence that was never used has none.
	startSequencesSQL = `
		SELECT nextval(sequence) FROM (
			SELECT format('%I.%I', $1::text, name)::regclass AS sequence FROM unnest($2::text[]) name WHERE name <> 'blocks'
		) s WHERE pg_sequence_last_value(sequence) IS NULL`
	diagnoseCopySQL = `
		SELECT NOT EXISTS (SELECT FROM {schema}.migrations) AND has_table_privilege(quote_ident($1::text) || '.migrations', 'INSERT'),
			coalesce((SELECT max(seq) FROM {schema}.messages) & -64, 0) > coalesce(pg_sequence_last_value({blocks}), 0)`
	restoreVersionSQL = `INSERT INTO {schema}.migrations DEFAULT VALUES ON CONFLICT DO NOTHING`

	// An identity's maximum takes a scan, so these are looked at only once blocks has
	// been found behind.
	identitiesSQL = `
		SELECT format('SELECT setval(%1$L, max(%2$I)) FROM %3$s HAVING max(%2$I) > coalesce(pg_sequence_last_value(%1$L), 0);',
			pg_get_serial_sequence(c.oid::regclass::text, a.attname), a.attname, c.oid::regclass)
		FROM pg_catalog.pg_namespace n
		JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid AND c.relname = ANY ($2::text[])
		JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attidentity <> ''
		WHERE n.nspname = $1::text`
	advanceBlocksSQL = `
		SELECT setval({blocks}, max(seq) & -64) FROM {schema}.messages
		HAVING max(seq) & -64 > coalesce(pg_sequence_last_value({blocks}), 0)`
	awaitLockSQL = `SELECT pg_advisory_xact_lock($1::bigint)`
)

// mendCopy writes nothing in a database that needs no mending.
func (s *Store) mendCopy(ctx context.Context, tx pgx.Tx) error {
	if _, err := tx.Exec(ctx, startSequencesSQL, s.schema.name, objectNames("SEQUENCE")); err != nil {
		return err
	}
	var unversioned, behind bool
	if err := tx.QueryRow(ctx, s.schema.sql(diagnoseCopySQL), s.schema.name).Scan(&unversioned, &behind); err != nil {
		return err
	}
	if unversioned {
		if _, err := tx.Exec(ctx, s.schema.sql(restoreVersionSQL)); err != nil {
			return err
		}
	}
	if !behind {
		return nil
	}
	err := s.advanceSequences(ctx, tx)
	if sqlState(err) == insufficientPrivilege {
		return fmt.Errorf("its rows were copied without their sequences; run `msgflux migrate` as the role that owns them, which mends that: %w", err)
	}
	return err
}

// advanceSequences does blocks last, so that the next Open repeats an interrupted run.
func (s *Store) advanceSequences(ctx context.Context, tx pgx.Tx) error {
	// Without the lock a slow process could set back a sequence that a quicker one
	// has mended and begun to use.
	if _, err := tx.Exec(ctx, awaitLockSQL, s.schema.lockID("sequences")); err != nil {
		return err
	}
	rows, err := tx.Query(ctx, identitiesSQL, s.schema.name, objectNames("TABLE"))
	if err != nil {
		return err
	}
	statements, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if err != nil {
		return err
	}
	for _, statement := range append(statements, s.schema.sql(advanceBlocksSQL)) {
		if _, err := tx.Exec(ctx, statement); err != nil {
			return err
		}
	}
	return nil
}
