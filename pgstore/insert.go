package pgstore

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

// insertSQL writes a plan, unless the routes that it was made from are out of date
// or this is another database. It reads no table and has no ON CONFLICT, which would
// probe the index twice for every message; duplicates are found beforehand, or
// after the rare violation. The arrays are hidden in subqueries so that their
// lengths do not tempt the server to plan each call anew. A column that is the
// same for all messages comes as one value, which unnest pads with nulls.
const insertSQL = insertRows + `
	)` + insertResult

// insertAndLogSQL also copies the messages of the types @heard to the log of broadcasts. One
// that has no delivery is finished at once, in the name of one of its type's @listeners.
const insertAndLogSQL = insertRows + `
		RETURNING *
	), logged AS (
		INSERT INTO {schema}.broadcasts (xid, seq, published, nonce, ttl, due_at, encoding, id, type, key, tenant, headers, payload)
		SELECT pg_current_xact_id(), seq, published, nonce, ttl, due_at, encoding, id, type, key, tenant, headers, payload
		FROM messages WHERE type = ANY (@heard::text[])
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask)
		SELECT (@listeners::bigint[])[array_position(@heard::text[], type)], {now}, seq & -64, bit_or(1::bigint << (seq & 63)::int)
		FROM messages WHERE consumers = '' GROUP BY type, seq & -64
	)` + insertResult

const insertRows = `
	WITH taken AS MATERIALIZED (
		SELECT ARRAY(SELECT nextval({blocks}) FROM generate_series(1, (SELECT @block_count::int))) AS blocks
		WHERE pg_sequence_last_value({routes_version}) = @routes_version::bigint AND {database} = @database::text
	), runs AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, size, state, type, token, due, since, expires)
		SELECT blocks[place / 64 + 1] + place % 64, mask, consumer, size, state, type,
			CASE state WHEN {leased} THEN @token::bigint END,
			CASE state WHEN {leased} THEN {now} + @duration::bigint * {us} ELSE {now} END, {now},
			coalesce(@due::timestamptz, {now}) + nullif(ttl, 0) * {us}
		FROM taken, (
			SELECT unnest((SELECT @run_places::int[])) AS place, unnest((SELECT @run_masks::bigint[])) AS mask,
				unnest((SELECT @run_consumers::bigint[])) AS consumer, unnest((SELECT @run_sizes::int[])) AS size,
				unnest((SELECT @run_states::smallint[])) AS state, unnest((SELECT @run_types::text[])) AS type,
				unnest((SELECT @run_ttls::bigint[])) AS ttl
		) r
	), messages AS (
		INSERT INTO {schema}.messages (seq, at, published, nonce, encoding, id, type, key, tenant, consumers, headers, payload, ttl, due_at)
		SELECT blocks[place / 64 + 1] + place % 64, {now},
			coalesce(published, (@published::bigint[])[1]),
			coalesce(nonce, (@nonces::bigint[])[1]),
			coalesce(encoding, (@encodings::smallint[])[1]),
			id,
			coalesce(type, (@types::text[])[1]),
			nullif(coalesce(key, (@keys::text[])[1]), ''),
			nullif(coalesce(tenant, (@tenants::text[])[1]), ''),
			coalesce(consumers, (@consumers::bytea[])[1]),
			CASE cardinality(@headers::bytea[]) WHEN 1 THEN (@headers::bytea[])[1] ELSE headers END,
			payload,
			nullif(coalesce(ttl, (@ttls::bigint[])[1]), 0),
			coalesce(@due::timestamptz, CASE WHEN coalesce(ttl, (@ttls::bigint[])[1]) > 0 THEN {now} END)
		FROM taken, (
			SELECT unnest((SELECT @places::int[])) AS place, unnest((SELECT @published::bigint[])) AS published,
				unnest((SELECT @nonces::bigint[])) AS nonce, unnest((SELECT @encodings::smallint[])) AS encoding,
				unnest((SELECT @ids::text[])) AS id, unnest((SELECT @types::text[])) AS type, unnest((SELECT @keys::text[])) AS key,
				unnest((SELECT @tenants::text[])) AS tenant, unnest((SELECT @consumers::bytea[])) AS consumers,
				unnest((SELECT @headers::bytea[])) AS headers, unnest((SELECT @payloads::bytea[])) AS payload, unnest((SELECT @ttls::bigint[])) AS ttl
		) m`

const insertResult = `
	SELECT (SELECT array_to_string(blocks, ' ') FROM taken), pg_current_xact_id()::text`

// insertOneSQL is insertSQL for a single message and consumer, at half the cost of
// starting the statement. With @flush it also makes sure that its commit is flushed.
// Changing a setting costs about as much as a row, so it does that only where it must.
const insertOneSQL = `
	WITH message AS (
		INSERT INTO {schema}.messages (seq, at, published, nonce, encoding, id, type, key, tenant, consumers, headers, payload, ttl, due_at)
		SELECT nextval({blocks}), {now}, @published::bigint, @nonce::bigint, @encoding::smallint, @id::text, @type::text,
			nullif(@key::text, ''), nullif(@tenant::text, ''), @consumers::bytea, @headers::bytea, @payload::bytea,
			@ttl::bigint, CASE WHEN @ttl::bigint > 0 THEN {now} END
		WHERE pg_sequence_last_value({routes_version}) = @routes_version::bigint AND {database} = @database::text
			AND CASE WHEN @flush::boolean AND current_setting('synchronous_commit') = 'off'
				THEN set_config('synchronous_commit', 'on', true) <> '' ELSE true END
		RETURNING seq
	)
	INSERT INTO {schema}.deliveries (seq, mask, consumer, size, state, type, token, due, since, expires)
	SELECT seq, 1, @consumer::bigint, @size::int, @state::smallint, @type::text, @token::bigint, {now} + @duration::bigint * {us}, {now},
		{now} + @ttl::bigint * {us}
	FROM message
	RETURNING seq::text, pg_current_xact_id()::text`

// insertSettings goes before an insert in an implicit transaction, which is enough:
// an insert that reads nothing works at any isolation level. An id that an open
// transaction holds would stall the whole group, so that wait is a parameter.
const insertSettings = `SELECT set_config('statement_timeout', '0', true), set_config('lock_timeout', $1::text, true), ` +
	flushCommit + ", " + tagTransaction

// Insert implements [store.Store].
func (s *Store) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	res, err := leaser{s}.InsertLeased(ctx, store.LeasedInsertRequest{InsertRequest: req})
	return res.InsertResult, err
}

type leaser struct{ *Store }

func (s leaser) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	chosen := hasChosenID(req.Messages)
	lockTimeout := "0"
	if chosen {
		lockTimeout = "250ms"
	}
	in := insertion{
		req: req, routes: s.routes.Load(),
		reload:  func() (*routes, error) { return s.loadRoutes(ctx) },
		holders: func(ids []string) (map[string]holder, error) { return s.holders(ctx, ids) },
		write: func(p *plan, dest ...any) error {
			sql, args := s.schema.bind(p.statement(true))
			if p.single() && !chosen {
				return s.withConn(ctx, s.pool, func(conn *pgxpool.Conn) error { return conn.QueryRow(ctx, sql, args...).Scan(dest...) })
			}
			var batch pgx.Batch
			batch.Queue(insertSettings, lockTimeout)
			into(batch.Queue(sql, args...), dest...)
			return s.send(ctx, s.pool, &batch)
		},
	}
	// Ids that users choose often repeat, and a violation would undo the whole group.
	if chosen {
		if err := in.findDuplicates(); err != nil {
			return store.LeasedInsertResult{}, err
		}
	}
	res, err := in.run()
	if err == nil && has(res.Placements, store.Duplicate) && !has(res.Placements, store.Stored) {
		err = s.begin(durable).confirm(ctx, s.pool, "insert")
	}
	return res, err
}

func has(placements []store.Placement, status store.Status) bool {
	return slices.ContainsFunc(placements, func(p store.Placement) bool { return p.Status == status })
}

func hasChosenID(msgs []store.Message) bool {
	return slices.ContainsFunc(msgs, func(m store.Message) bool { return m.Nonce != 0 })
}

// insertion is one insert, through the pool or through a transaction.
type insertion struct {
	routes  *routes
	reload  func() (*routes, error)
	req     store.LeasedInsertRequest
	due     *time.Time // set for an occurrence of a periodic message
	write   func(p *plan, dest ...any) error
	holders func(ids []string) (map[string]holder, error)

	duplicates map[string]holder
	xid        string // of the transaction that wrote
}

// run plans and writes until neither the routes nor a duplicate get in the way.
func (in *insertion) run() (store.LeasedInsertResult, error) {
	for {
		p := newPlan(in.req, in.routes, in.duplicates)
		p.due = in.due
		var blocks *string
		err := in.write(p, &blocks, &in.xid)
		switch {
		case sqlState(err) == uniqueViolation:
			known, violation := len(in.duplicates), wrap("insert", err)
			if err = in.findDuplicates(); err == nil && len(in.duplicates) == known {
				// The holder has just been purged, so the caller's repeat will succeed.
				err = errors.New(violation.Error())
			}
		case errors.Is(err, sql.ErrNoRows), err == nil && blocks == nil:
			in.routes, err = in.reload()
		case err != nil:
			err = wrap("insert", err)
		default:
			return p.result(*blocks)
		}
		if err != nil {
			return store.LeasedInsertResult{}, err
		}
	}
}

func (in *insertion) findDuplicates() (err error) {
	in.duplicates, err = in.holders(column(in.req.Messages, func(m store.Message) string { return m.ID }))
	return err
}

func parseBlocks(list string) ([]int64, error) {
	var blocks []int64
	for field := range strings.FieldsSeq(list) {
		block, err := strconv.ParseInt(field, 10, 64)
		if err != nil {
			return nil, wrap("insert", err)
		}
		blocks = append(blocks, block)
	}
	return blocks, nil
}
