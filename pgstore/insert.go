package pgstore

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

// insertSQL writes a plan. It reads no table and has no ON CONFLICT, which would
// probe the index twice for every message; duplicates are found beforehand, or
// after the rare violation. The arrays are hidden in subqueries so that their
// lengths do not tempt the server to plan each call anew. A column that is the
// same for all messages comes as one value, which unnest pads with nulls.
const insertSQL = `
	WITH taken AS MATERIALIZED (
		SELECT ARRAY(SELECT nextval({blocks}) FROM generate_series(1, (SELECT $2::int))) AS blocks
		WHERE pg_sequence_last_value({routes_version}) = $1::bigint
	), messages AS (
		INSERT INTO {schema}.messages (seq, at, published, nonce, encoding, id, type, key, consumers, headers, payload)
		SELECT blocks[place / 64 + 1] + place % 64, {now}, coalesce(published, ($4::bigint[])[1]), coalesce(nonce, ($5::bigint[])[1]),
			coalesce(encoding, ($6::smallint[])[1]), id, coalesce(type, ($8::text[])[1]), nullif(coalesce(key, ($9::text[])[1]), ''),
			coalesce(consumers, ($10::bytea[])[1]), CASE cardinality($11::bytea[]) WHEN 1 THEN ($11::bytea[])[1] ELSE headers END, payload
		FROM taken, (
			SELECT unnest((SELECT $3::int[])) AS place, unnest((SELECT $4::bigint[])) AS published,
				unnest((SELECT $5::bigint[])) AS nonce, unnest((SELECT $6::smallint[])) AS encoding,
				unnest((SELECT $7::text[])) AS id, unnest((SELECT $8::text[])) AS type, unnest((SELECT $9::text[])) AS key,
				unnest((SELECT $10::bytea[])) AS consumers, unnest((SELECT $11::bytea[])) AS headers,
				unnest((SELECT $12::bytea[])) AS payload
		) m
	), runs AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, size, state, type, token, due, since)
		SELECT blocks[place / 64 + 1] + place % 64, mask, consumer, size, state, type,
			CASE state WHEN {leased} THEN $19::bigint END,
			CASE state WHEN {leased} THEN {now} + $20::bigint * {us} ELSE {now} END, {now}
		FROM taken, (
			SELECT unnest((SELECT $13::int[])) AS place, unnest((SELECT $14::bigint[])) AS mask,
				unnest((SELECT $15::bigint[])) AS consumer, unnest((SELECT $16::int[])) AS size,
				unnest((SELECT $17::smallint[])) AS state, unnest((SELECT $18::text[])) AS type
		) r
	)
	SELECT (SELECT array_to_string(blocks, ' ') FROM taken), pg_current_xact_id()::text`

// insertOneSQL is insertSQL for a single message, at half the cost of starting
// the statement. condition may add to the check of the routes.
func insertOneSQL(condition string) string {
	return `
	WITH message AS (
		INSERT INTO {schema}.messages (seq, at, published, nonce, encoding, id, type, key, consumers, headers, payload)
		SELECT nextval({blocks}), {now}, $2::bigint, $3::bigint, $4::smallint, $5::text, $6::text, nullif($7::text, ''), $8::bytea, $9::bytea, $10::bytea
		WHERE pg_sequence_last_value({routes_version}) = $1::bigint` + condition + `
		RETURNING seq
	)
	INSERT INTO {schema}.deliveries (seq, mask, consumer, size, state, type, token, due, since)
	SELECT seq, 1, $11::bigint, $12::int, $13::smallint, $6::text, $14::bigint, {now} + $15::bigint * {us}, {now} FROM message
	RETURNING seq::text, pg_current_xact_id()::text`
}

var (
	insertOneInTxSQL = insertOneSQL("")
	// Changing a setting costs about as much as a row, so this one does so only
	// where it must.
	insertOneAloneSQL = insertOneSQL(` AND (current_setting('synchronous_commit') <> 'off' OR ` + flushCommit + ` <> '')`)
)

// insertSettingsSQL goes before an insert in an implicit transaction, which is
// enough: an insert that reads nothing works at any isolation level. An id that an
// open transaction holds would stall the whole group, so that wait is a parameter.
const insertSettingsSQL = `SELECT set_config('statement_timeout', '0', true), set_config('lock_timeout', $1::text, true), ` +
	flushCommit + ", " + tagTransaction

const holdersSQL = `
	SELECT coalesce(json_agg(json_build_object('ID', id, 'Type', type, 'Nonce', nonce, 'Seq', seq, 'Cancelled', cancelled)), '[]')::text
	FROM {schema}.messages WHERE id = ANY ($1::text[])`

// holder is the message that has an id.
type holder struct {
	ID, Type   string
	Nonce, Seq int64
	Cancelled  bool
}

func (h holder) placement() store.Placement {
	return store.Placement{Status: store.Duplicate, Seq: h.Seq, HolderType: h.Type, HolderNonce: h.Nonce, HolderCancelled: h.Cancelled}
}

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
		store: s.Store, req: req,
		holders: func(ids []string) (map[string]holder, error) { return s.holders(ctx, ids) },
		write: func(p *plan, dest ...any) error {
			template, args := p.statement(insertOneAloneSQL)
			if p.single() && !chosen {
				return s.withConn(ctx, s.pool, func(conn *pgxpool.Conn) error {
					return conn.QueryRow(ctx, s.schema.sql(template), args...).Scan(dest...)
				})
			}
			var batch pgx.Batch
			batch.Queue(insertSettingsSQL, lockTimeout)
			into(batch.Queue(s.schema.sql(template), args...), dest...)
			return s.send(ctx, s.pool, &batch)
		},
	}
	// Ids that users choose often repeat, and a violation would undo the whole group.
	if chosen {
		if err := in.findDuplicates(); err != nil {
			return store.LeasedInsertResult{}, err
		}
	}
	return in.run(ctx)
}

func hasChosenID(msgs []store.Message) bool {
	return slices.ContainsFunc(msgs, func(m store.Message) bool { return m.Nonce != 0 })
}

func (s *Store) holders(ctx context.Context, ids []string) (map[string]holder, error) {
	var found string
	t := s.begin(relaxed)
	into(t.add(holdersSQL, ids), &found)
	if err := t.commit(ctx, s.own, "look for duplicates"); err != nil {
		return nil, err
	}
	return parseHolders(found)
}

// insertion is one insert, through the pool or through a transaction.
type insertion struct {
	store   *Store
	req     store.LeasedInsertRequest
	write   func(p *plan, dest ...any) error
	holders func(ids []string) (map[string]holder, error)

	duplicates map[string]holder
	xid        string // of the transaction that wrote
}

// run plans and writes until neither the routes nor a duplicate get in the way.
func (in *insertion) run(ctx context.Context) (store.LeasedInsertResult, error) {
	r := in.store.routes.Load()
	for {
		p := newPlan(in.req, r, in.duplicates)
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
			r, err = in.store.loadRoutes(ctx)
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
	ids := make([]string, len(in.req.Messages))
	for i := range ids {
		ids[i] = in.req.Messages[i].ID
	}
	in.duplicates, err = in.holders(ids)
	return err
}

func parseHolders(found string) (map[string]holder, error) {
	var list []holder
	if err := json.Unmarshal([]byte(found), &list); err != nil {
		return nil, wrap("look for duplicates", err)
	}
	holders := make(map[string]holder, len(list))
	for _, h := range list {
		holders[h.ID] = h
	}
	return holders, nil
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
