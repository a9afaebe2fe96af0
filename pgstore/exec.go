package pgstore

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Nearly every call is one transaction, sent in one round trip. A client that
// freezes while it waits then holds no lock. Each transaction sets for itself
// whatever it depends on, so neither the session's defaults nor a pooler matter.

// mode is the settings of one transaction.
type mode string

const (
	common = `SELECT set_config('statement_timeout', '0', true), set_config('lock_timeout', '0', true),
		set_config('bytea_output', 'hex', true), set_config('jit', 'off', true),
		set_config('max_parallel_workers_per_gather', '0', true), ` + tagTransaction

	// A queue's tables swing between empty and huge, and a plan that was cached
	// while they were empty would scan them. These settings forbid that. The
	// statements do their part by joining through LATERAL, or where they write, by
	// a range (BETWEEN x AND x), which unlike an equality can be neither hashed nor
	// merged. An index probe for each row is then the only plan there is.
	pinned = `, set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('enable_indexscan', 'on', true), set_config('enable_nestloop', 'on', true),
		set_config('plan_cache_mode', 'force_generic_plan', true)`

	// flushCommit keeps a stricter setting, such as remote_apply.
	flushCommit = `set_config('synchronous_commit',
		coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true)`

	// durable is for writes that must survive a power cut.
	durable mode = common + pinned + ", " + flushCommit
	// relaxed is for reads, and for writes whose loss only repeats a delivery.
	relaxed mode = common + pinned + `, set_config('synchronous_commit', 'off', true)`
	// scanning is for an operator's requests that go over whole tables.
	scanning mode = common + `, set_config('plan_cache_mode', 'force_custom_plan', true),
		set_config('work_mem', '32MB', true), ` + flushCommit
	// surveying is for counts and searches that go over whole tables. They may use as many
	// parallel workers as the server's own setting allows.
	surveying mode = common + `, set_config('plan_cache_mode', 'force_custom_plan', true), set_config('work_mem', '32MB', true),
		set_config('synchronous_commit', 'off', true), set_config('max_parallel_workers_per_gather', NULL, true)`
	// hashing is surveying for a grouping or join that no index serves, whatever the statistics
	// say. A shared hash table could outgrow the little shared memory that a container has.
	hashing mode = surveying + `, set_config('enable_nestloop', 'off', true), set_config('enable_sort', 'off', true),
		set_config('enable_hashagg', 'on', true), set_config('enable_hashjoin', 'on', true), set_config('enable_parallel_hash', 'off', true)`
)

// transaction gathers statements for one round trip.
type transaction struct {
	store *Store
	batch pgx.Batch
}

func (s *Store) begin(m mode) *transaction {
	t := &transaction{store: s}
	t.batch.Queue("BEGIN ISOLATION LEVEL READ COMMITTED")
	t.batch.Queue(string(m))
	return t
}

// add queues a statement. Its rows can be had through the result's callbacks.
func (t *transaction) add(template string, p params) *pgx.QueuedQuery {
	sql, args := t.store.schema.bind(template, p)
	return t.batch.Queue(sql, args...)
}

const lockSQL = `SELECT pg_advisory_xact_lock(@lock::bigint)`

// lock queues taking one of the schema's advisory locks until the commit.
func (t *transaction) lock(purpose string) {
	t.add(lockSQL, params{"lock": t.store.schema.lockID(purpose)})
}

func (t *transaction) commit(ctx context.Context, pool *pgxpool.Pool, doing string) error {
	return wrap(doing, t.store.withConn(ctx, pool, func(conn *pgxpool.Conn) error { return t.commitOn(ctx, conn) }))
}

func (t *transaction) commitOn(ctx context.Context, conn *pgxpool.Conn) error {
	t.batch.Queue("COMMIT")
	return conn.SendBatch(ctx, &t.batch).Close()
}

// These two write a row and remove it again, if the transaction has written nothing.
// A transaction gets its id at its first write.
const (
	writeSomethingSQL = `
		INSERT INTO {schema}.tx_marks (id, xid, at)
		SELECT -pg_current_xact_id()::text::bigint, pg_current_xact_id(), {now}
		WHERE (SELECT pg_current_xact_id_if_assigned() IS NULL)`
	undoSomethingSQL = `DELETE FROM {schema}.tx_marks WHERE id = (SELECT -pg_current_xact_id()::text::bigint)`
)

// confirm is commit for a call that may find its work already done. That work may
// be an earlier try's, which committed on this server and timed out while waiting
// for a synchronous standby. A commit that wrote nothing waits for no standby, so
// confirm makes sure that something is written. The standby then has all earlier
// commits too.
func (t *transaction) confirm(ctx context.Context, pool *pgxpool.Pool, doing string) error {
	t.add(writeSomethingSQL, nil)
	t.add(undoSomethingSQL, nil)
	return t.commit(ctx, pool, doing)
}

// each calls fn after scanning each of a statement's rows into dest.
func each(q *pgx.QueuedQuery, dest []any, fn func()) {
	q.Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, dest, func() error { fn(); return nil })
		return err
	})
}

// into scans a statement's only row.
func into(q *pgx.QueuedQuery, dest ...any) {
	q.QueryRow(func(row pgx.Row) error { return row.Scan(dest...) })
}

func (s *Store) send(ctx context.Context, pool *pgxpool.Pool, batch *pgx.Batch) error {
	return s.withConn(ctx, pool, func(conn *pgxpool.Conn) error { return conn.SendBatch(ctx, batch).Close() })
}

// interact runs a transaction of several round trips. The server ends it if the
// client stalls, so that its locks are not held for long.
func (s *Store) interact(ctx context.Context, pool *pgxpool.Pool, fn func(pgx.Tx) error) error {
	return s.withConn(ctx, pool, func(conn *pgxpool.Conn) error {
		return pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			const settings = common + ", " + flushCommit + `, set_config('idle_in_transaction_session_timeout', '10s', true)`
			if _, err := tx.Exec(ctx, settings); err != nil {
				return err
			}
			return fn(tx)
		})
	})
}
