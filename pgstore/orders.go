package pgstore

import (
	"context"
	"maps"
	"slices"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

// setOrderSQL gives a consumer the order @order, or if that is null, the strictest
// that its processes ask for. A process that has announced itself without declaring
// may rely on the present order, so it counts as asking for that. Among the orders
// other than unordered, the lowest number is the strictest.
//
// A change lets go of the keys that dead letters hold, and a first order starts the
// lining up of the backlog. There is a row only if the order changed.
const setOrderSQL = `
	WITH asked AS (
		SELECT key_order FROM {schema}.terms WHERE consumer = @consumer::bigint AND (expires > {now} OR process = @process::text)
		UNION ALL
		SELECT key_order FROM {schema}.consumers WHERE id = @consumer::bigint AND EXISTS (
			SELECT FROM {schema}.processes p
			WHERE p.consumer = @consumer::bigint AND p.expires > {now}
				AND NOT EXISTS (SELECT FROM {schema}.terms t WHERE t.process = p.process AND t.expires > {now} OFFSET 0))
	), wanted AS MATERIALIZED (
		SELECT coalesce(@order::smallint, min(nullif(key_order, {unordered})), {unordered}) AS key_order FROM asked
	), changed AS (
		UPDATE {schema}.consumers c SET key_order = w.key_order,
			lining_from = CASE WHEN w.key_order = {unordered} THEN NULL WHEN c.key_order = {unordered} THEN 0 ELSE lining_from END
		FROM wanted w WHERE c.id = @consumer::bigint AND c.key_order <> w.key_order
		RETURNING c.id
	), freed AS (
		UPDATE {schema}.deliveries SET state = {dead}
		WHERE EXISTS (SELECT FROM changed) AND consumer = @consumer::bigint AND key IS NOT NULL AND state = {dead_holding}
		RETURNING key
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys) SELECT @consumer::bigint, array_agg(key) FROM freed HAVING count(*) > 0
	)
	SELECT nextval({routes_version}) FROM changed`

// setOrder queues setOrderSQL. The transaction must hold the lock on the routes.
func (t *transaction) setOrder(consumer, process string, order *store.Order, changed *bool) {
	t.lockKeys(consumer)
	var version int64
	q := t.add(setOrderSQL, params{"consumer": hash(consumer), "process": process, "order": order})
	each(q, []any{&version}, func() { *changed = true })
}

type keys struct{ *Store }

func (s keys) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	if len(orders) == 0 {
		return nil
	}
	names := slices.Sorted(maps.Keys(orders))
	if err := s.addConsumers(ctx, names); err != nil {
		return err
	}
	return s.changeRoutes(ctx, "record key orders", func(t *transaction) {
		for _, name := range names {
			t.setOrder(name, "", new(orders[name]), new(bool))
		}
	})
}

// boundBacklogSQL finds where a consumer's backlog begins and ends, once for each new
// order, and again if a claim has met a message that was @missed.
const boundBacklogSQL = `
	UPDATE {schema}.consumers SET (lining_from, lining_to) = (
		SELECT min(seq + 0) & -64, max(seq + 0) | 63 FROM (
			(SELECT seq FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND {unsorted} AND d.key IS NULL ORDER BY d.type, d.due)
			UNION ALL
			(SELECT seq FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND {sorted} AND d.key IS NULL ORDER BY d.type, d.tenant)
		) d)
	WHERE id = @consumer::bigint AND coalesce(lining_from = 0, @missed::boolean AND key_order <> {unordered})`

// lineUpBacklogSQL applies a new order to one page of a consumer's backlog, by
// rising message number. It takes the messages that have keys out of their runs.
// Those that wait become arrivals, which claims put in their lines when the last
// page is done, and a later message at the front of such a line makes way for them.
// Those that are leased go straight into their lines, out of turn.
//
// Runs are locked in the order that outcomes use. An outcome that was written meanwhile
// may have moved a delivery to a row that this statement cannot see, so the page is then
// done again.
//
// A delivery that is out of turn holds its key while its lease lasts, and then goes
// to its proper place in the line. A negative id marks it.
//
// The consumer, the state and the message's key are tested as expressions, so that only
// the indexes on message numbers can serve the searches.
const lineUpBacklogSQL = `
	WITH page AS MATERIALIZED (
		SELECT min(seq) & -64 AS low, max(seq) | 63 AS high, count(*) = 64 AS more FROM (
			SELECT seq FROM {schema}.deliveries
			WHERE seq >= (SELECT lining_from FROM {schema}.consumers WHERE id = @consumer::bigint)
				AND seq <= (SELECT lining_to FROM {schema}.consumers WHERE id = @consumer::bigint)
				AND consumer + 0 = @consumer::bigint AND state::int IN ({waiting}, {failed}, {leased}) AND key IS NULL
			ORDER BY seq LIMIT 64
		) runs
	), seen AS MATERIALIZED (
		SELECT seq, id, token, mask FROM {schema}.deliveries
		WHERE seq BETWEEN (SELECT low FROM page) AND (SELECT high FROM page)
			AND consumer + 0 = @consumer::bigint AND state::int IN ({waiting}, {failed}, {leased}) AND key IS NULL
		ORDER BY seq & -64, token, seq, id
	), locked AS MATERIALIZED (
		SELECT d.* FROM seen p, LATERAL (
			SELECT * FROM {schema}.deliveries d WHERE d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id AND d.mask = p.mask FOR UPDATE
		) d
	), runs AS MATERIALIZED (
		SELECT d.*, keyed.mask AS keyed, keyed.seqs, keyed.keys
		FROM locked d, LATERAL (
			SELECT bit_or(1::bigint << (m.seq & 63)::int) AS mask, array_agg(m.seq) AS seqs, array_agg(m.key) AS keys
			FROM {schema}.messages m
			WHERE m.seq BETWEEN d.seq AND d.seq | 63 AND (d.mask >> (m.seq & 63)::int) & 1 = 1 AND coalesce(m.key, '') <> ''
		) keyed
		WHERE keyed.mask IS NOT NULL
	), emptied AS (
		DELETE FROM {schema}.deliveries d USING runs p WHERE p.keyed = p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), shrunk AS (
		UPDATE {schema}.deliveries d SET mask = p.mask & ~p.keyed FROM runs p WHERE p.keyed <> p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), arrived AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, due, since, size, lapses, state, type, expires)
		SELECT seq, keyed, consumer, due, since, size, lapses, {arrived}, type, expires FROM runs WHERE state <> {leased}
	), running AS (
		INSERT INTO {schema}.deliveries (seq, id, mask, consumer, token, due, since, size, lapses, state, type, key, permit, expires,
			tenant, tenant_ids, tenant_masks)
		SELECT m.seq, -nextval({deliveries_id_seq}), 1::bigint << (m.seq & 63)::int, consumer, token, due, since, size, lapses, {leased}, type, m.key, permit, expires,
			tenant, tenant_ids, tenant_masks
		FROM runs, unnest(seqs, keys) m(seq, key) WHERE state = {leased}
	), made_way AS (
		UPDATE {schema}.deliveries d SET state = {queued}, sorted = NULL
		FROM (SELECT m.key, min(m.seq) AS seq FROM runs, unnest(seqs, keys) m(seq, key) GROUP BY m.key) earliest, LATERAL (
			SELECT seq, id FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.key = earliest.key AND d.state <= {failed} AND d.seq + 0 > earliest.seq OFFSET 0
		) p
		WHERE d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.key
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys) SELECT @consumer::bigint, array_agg(key) FROM made_way HAVING count(*) > 0
	), rewound AS (
		INSERT INTO {schema}.rewinds (consumer, at, seq) SELECT @consumer::bigint, {now}, min(seq) FROM runs HAVING count(*) > 0
	)
	UPDATE {schema}.consumers SET lining_from = (SELECT high + 1 FROM page WHERE more)
	WHERE id = @consumer::bigint AND lining_from IS NOT NULL AND (SELECT count(*) FROM locked) = (SELECT count(*) FROM seen)`

// lineUpBacklog has a transaction of its own, because it waits for rows that an
// outcome may have locked, and must hold no other consumer's rows meanwhile.
func (s *Store) lineUpBacklog(ctx context.Context, conn *pgxpool.Conn, c *claim) error {
	t := s.begin(relaxed)
	t.lockKeys(c.Consumer)
	p := params{"consumer": c.id, "missed": c.lines.missed}
	t.add(boundBacklogSQL, p)
	t.add(lineUpBacklogSQL, p)
	return t.commitOn(ctx, conn)
}
