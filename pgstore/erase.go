package pgstore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// eraseHoldErrorsSQL replaces the errors that holds have from the action's messages. If such
// a hold is busy it reports that, and leaves the action nothing to do.
const eraseHoldErrorsSQL = `
	WITH seqs AS MATERIALIZED (
		SELECT seq FROM json_to_recordset(current_setting('msgflux.messages')::json) m(seq bigint) WHERE seq IS NOT NULL
	), texts AS MATERIALIZED (
		SELECT DISTINCT unnest(errors) AS error FROM {schema}.history WHERE seq = ANY (ARRAY(SELECT seq FROM seqs))
	), seen AS MATERIALIZED (
		SELECT ctid AS tid FROM {schema}.holds
		WHERE EXISTS (SELECT FROM seqs) AND (error_seq IN (SELECT seq FROM seqs) OR error IN (SELECT error FROM texts))
	), busy AS MATERIALIZED (
		SELECT count(*) > 0 AS busy FROM seen p
		WHERE p.tid IS DISTINCT FROM (SELECT ctid FROM {schema}.holds h WHERE h.ctid = p.tid FOR UPDATE SKIP LOCKED)
	), replaced AS (
		UPDATE {schema}.holds SET error = @erased_error::text, error_seq = NULL
		WHERE NOT (SELECT busy FROM busy) AND ctid = ANY (ARRAY(SELECT tid FROM seen))
	)
	SELECT CASE WHEN busy THEN set_config('msgflux.messages', '[]', true) = set_config('msgflux.deliveries', '[]', true) ELSE false END FROM busy`

// eraseSQL removes the action's messages, with their copies in the log of broadcasts. Within
// @limit, it also removes the copies of matching messages that have been purged. It returns
// how many messages it removed, and their keys and tenants.
const eraseSQL = `
	WITH gone AS (
		DELETE FROM {schema}.messages
		WHERE id = ANY (ARRAY(SELECT id FROM json_to_recordset(current_setting('msgflux.messages')::json) m(id text)))
		RETURNING id, seq, key, tenant
	), history AS (
		DELETE FROM {schema}.history WHERE seq = ANY (ARRAY(SELECT seq FROM gone))
	), completions AS (
		DELETE FROM {schema}.tx_completions WHERE seq = ANY (ARRAY(SELECT seq FROM gone))
	), copies AS MATERIALIZED (
		SELECT b.tid FROM gone m, LATERAL (SELECT ctid AS tid FROM {schema}.broadcasts b WHERE b.id = m.id AND b.seq - m.seq = 0 OFFSET 0) b
	), purged AS MATERIALIZED (
		SELECT tid FROM (
			(SELECT ctid AS tid, seq FROM {schema}.broadcasts WHERE id = @id::text)
			UNION ALL
			(SELECT ctid, seq FROM {schema}.broadcasts WHERE @id::text = '' AND key = @key::text ORDER BY seq DESC LIMIT @limit::int)
		) b
		WHERE NOT EXISTS (SELECT FROM {schema}.messages m WHERE m.seq = b.seq OFFSET 0)
		LIMIT (SELECT @limit::int - count(*) FROM gone)
	), unlogged AS (
		DELETE FROM {schema}.broadcasts WHERE ctid = ANY (ARRAY(SELECT tid FROM copies UNION ALL SELECT tid FROM purged))
	)
	SELECT count(*) + (SELECT count(*) FROM purged), array_remove(array_agg(DISTINCT key), NULL), array_remove(array_agg(DISTINCT tenant), NULL)
	FROM gone`

// leftToEraseSQL counts a message and its copy in the log as one. A schedule has no number to go by.
const leftToEraseSQL = `
	SELECT count(DISTINCT seq) + count(*) FILTER (WHERE seq IS NULL) FROM (
		(SELECT seq FROM {schema}.messages WHERE id = @id::text)
		UNION ALL
		(SELECT seq FROM {schema}.broadcasts WHERE id = @id::text)
		UNION ALL
		(SELECT seq FROM {schema}.messages WHERE @id::text = '' AND key = @key::text ORDER BY seq DESC LIMIT {exact_up_to})
		UNION ALL
		(SELECT seq FROM {schema}.broadcasts WHERE @id::text = '' AND key = @key::text ORDER BY seq DESC LIMIT {exact_up_to})
	) m`

func (s operator) Erase(ctx context.Context, req store.EraseRequest) (store.EraseResult, error) {
	var res store.EraseResult
	var keys, tenants []string
	p := params{
		"id": req.ID, "key": req.Key, "limit": req.Limit, "any_consumer": true, "consumer": 0, "erase": true, "erased_error": store.ErasedError,
	}
	err := s.act(ctx, "erase messages", p, func(a *action) {
		a.lock(logLock)
		a.lockMessages()
		a.guard(eraseHoldErrorsSQL)
		a.stop(func(string, bool) {})
		into(a.add(eraseSQL, p), &res.Erased, &keys, &tenants)
		into(a.add(leftToEraseSQL, p), &res.Left)
	}, func() bool { return res.Erased > 0 })
	if err != nil {
		return store.EraseResult{}, err
	}
	if req.Key != "" {
		keys = []string{req.Key} // it may have outlasted its messages
	}
	return res, s.forgetNames(ctx, keys, tenants)
}

// namedBySQL finds the consumers that have a note of any of the keys, or a row for any of the tenants.
const namedBySQL = `
	SELECT name FROM {schema}.consumers c
	WHERE EXISTS (SELECT FROM {schema}.touched_keys t WHERE t.consumer = c.id AND t.keys && @keys::text[] OFFSET 0)
		OR EXISTS (SELECT FROM {schema}.tenants t WHERE t.tenant = ANY (@tenants::text[]) AND t.consumer + 0 = c.id OFFSET 0)`

// forgetEmptyLinesSQL takes the keys that have no line out of the notes for the next claim.
const forgetEmptyLinesSQL = `
	WITH empty AS MATERIALIZED (
		SELECT array_agg(erased.key) AS keys FROM unnest(@keys::text[]) erased(key)
		WHERE NOT EXISTS (SELECT FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND d.key = erased.key OFFSET 0)
	), taken AS (
		DELETE FROM {schema}.touched_keys WHERE consumer = @consumer::bigint AND keys && (SELECT keys FROM empty) RETURNING keys
	)
	INSERT INTO {schema}.touched_keys (consumer, keys)
	SELECT @consumer::bigint, array_agg(key) FROM taken, unnest(taken.keys) key WHERE key <> ALL ((SELECT keys FROM empty)::text[]) HAVING count(*) > 0`

// forgetIdleTenantsSQL keeps a tenant whose bucket is not yet full, or it could pass its rate.
const forgetIdleTenantsSQL = `
	DELETE FROM {schema}.tenants
	WHERE tenant = ANY (@tenants::text[]) AND consumer + 0 = @consumer::bigint AND cardinality(types) = 0 AND place <= {clock}`

// forgetNames removes erased keys and tenants from what claims keep about them, where nothing
// needs them any more. Claims and purges would do so too, but a consumer may not be running.
func (s operator) forgetNames(ctx context.Context, keys, tenants []string) error {
	const doing = "erase keys and tenants"
	if len(keys)+len(tenants) == 0 {
		return nil
	}
	var consumers []string
	var name string
	p := params{"keys": keys, "tenants": tenants}
	t := s.begin(relaxed)
	each(t.add(namedBySQL, p), []any{&name}, func() { consumers = append(consumers, name) })
	if err := t.commit(ctx, s.pool, doing); err != nil {
		return err
	}
	for _, name := range consumers {
		p["consumer"] = hash(name)
		t := s.begin(durable)
		t.lockGate(name)
		t.add(forgetEmptyLinesSQL, p)
		t.add(noteTenantsSQL, p)
		t.placeTenants(p)
		t.add(forgetIdleTenantsSQL, p)
		if err := t.commit(ctx, s.pool, doing); err != nil {
			return err
		}
	}
	return nil
}
