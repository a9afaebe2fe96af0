package pgstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
)

// Publishers and outcomes know nothing of fairness, and write their runs unsorted. The
// claims of a fair consumer sort the runs that are due into a queue for each tenant,
// and lease only from those. A run that has several tenants is split for that.
//
// Sorting changes neither a run's state nor its lease. Code that knows nothing of
// tenants can therefore still claim it, through the index of schema version 1.

const (
	// claimPage is how many deliveries of each type a claim sorts at each end of a backlog.
	// One that knows of no backlog sorts more at the oldest end, if its limit is higher.
	claimPage = 256
	// sortPage is about how many, over all types, are sorted at a time in the background
	// while claims go on.
	sortPage = 4096
	// lockedPage is the same for work that keeps claims waiting, which includes unsorting.
	lockedPage = 1024
	// sortRest is the pause after each such page. Without it the consumer's locks would never
	// be free during a long backlog, and whoever needs one would always wait for a page.
	sortRest = 5 * time.Millisecond
)

// sortSQL sorts a page of the oldest runs of each type. If that leaves any, then with
// @both_ends it also sorts a few of the newest, so that they need not wait for a backlog.
// The first part of a run keeps the row, on which an outcome may be waiting.
//
// It returns the due time of the earliest run for the cursor, whether it met a message
// that is missed as in claimSQL, and whether runs are left.
const sortSQL = `
	WITH RECURSIVE rules AS MATERIALIZED (
		SELECT key_order <> {unordered} AS keyed FROM {schema}.consumers
		WHERE id = @consumer::bigint AND (share -> 'fair')::boolean AND NOT paused AND lining_from IS NULL
	), heads AS MATERIALIZED (
		SELECT wanted.type, head.due FROM unnest(@types::text[]) wanted(type), LATERAL (
			SELECT due FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = wanted.type AND {unsorted} AND d.due <= {now} AND d.due >= (
				SELECT least(@from_due::timestamptz, min(due)) FROM {schema}.rewinds
				WHERE consumer = @consumer::bigint AND at >= @rewinds_from::timestamptz)
			ORDER BY d.due LIMIT 1
		) head
	), oldest AS (
		SELECT type, due, 0::bigint AS seq, 0::bigint AS id, NULL::{schema}.deliveries AS run, 0::bigint AS total FROM heads, rules
		UNION ALL
		SELECT w.type, (d).due, (d).seq, (d).id, d, w.total + bit_count((d).mask::bit(64))
		FROM oldest w, LATERAL (
			SELECT d FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = w.type AND {unsorted}
				AND (d.due, d.seq, d.id) > (w.due, w.seq, w.id) AND d.due <= {now}
			ORDER BY d.due, d.seq, d.id LIMIT 1 FOR UPDATE SKIP LOCKED
		) next
		WHERE w.total < @page::bigint
	), newest AS (
		SELECT type, due AS after_due, seq AS after_seq, id AS after_id,
			{now} + {us} AS due, 0::bigint AS seq, 0::bigint AS id, NULL::{schema}.deliveries AS run, 0::bigint AS total
		FROM oldest WHERE total >= @page::bigint AND @both_ends::boolean
		UNION ALL
		SELECT w.type, w.after_due, w.after_seq, w.after_id, (d).due, (d).seq, (d).id, d, w.total + bit_count((d).mask::bit(64))
		FROM newest w, LATERAL (
			SELECT d FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = w.type AND {unsorted}
				AND (d.due, d.seq, d.id) < (w.due, w.seq, w.id) AND d.due >= w.after_due
			ORDER BY d.due DESC, d.seq DESC, d.id DESC LIMIT 1 FOR UPDATE SKIP LOCKED
		) next
		WHERE w.total < {claim_page} AND ((d).due, (d).seq, (d).id) > (w.after_due, w.after_seq, w.after_id)
	), parts AS MATERIALIZED (
		SELECT run, coalesce(part.tenant, '') AS tenant, coalesce(part.mask, (run).mask) AS mask, part.seq, coalesce(part.n, 1) AS n, part.keyed
		FROM (
			SELECT run, seq, (run).mask FROM oldest WHERE total > 0 UNION ALL SELECT run, seq, (run).mask FROM newest WHERE total > 0 OFFSET 0
		) page
		LEFT JOIN LATERAL (
			SELECT min(m.tenant) AS tenant, min(m.seq) AS seq, bit_or(1::bigint << (m.seq & 63)::int) AS mask, bool_or(m.key IS NOT NULL) AS keyed,
				row_number() OVER (ORDER BY min(m.seq)) AS n
			FROM {schema}.messages m
			WHERE m.seq BETWEEN page.seq AND (page.seq | 63) + 1 - position(B'1' IN page.mask::bit(64)) AND (page.mask >> (m.seq & 63)::int) & 1 = 1
			GROUP BY {tenant_id}
		) part ON true
	), missed AS MATERIALIZED (
		SELECT EXISTS (SELECT FROM parts WHERE keyed AND (run).key IS NULL AND (SELECT keyed FROM rules)) AS missed
	), kept AS (
		UPDATE {schema}.deliveries d SET mask = p.mask, tenant = p.tenant, sorted = d.due
		FROM parts p WHERE p.n = 1 AND NOT (SELECT missed FROM missed)
			AND d.seq BETWEEN (run).seq AND (run).seq AND d.id BETWEEN (run).id AND (run).id
	), split AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, token, due, since, size, lapses, state, type, tenant, sorted, permit, expires)
		SELECT seq, mask, (run).consumer, (run).token, (run).due, (run).since, (run).size, (run).lapses, (run).state, (run).type,
			tenant, (run).due, (run).permit, (run).expires
		FROM parts WHERE n > 1 AND NOT (SELECT missed FROM missed)
	), news AS (
		SELECT array_agg(tenant ORDER BY tenant)::text AS tenants, types, head FROM (
			SELECT tenant, array_agg(type) AS types, min(head) AS head
			FROM (SELECT tenant, (run).type, min((run).due) AS head FROM parts GROUP BY 1, 2) added GROUP BY tenant
		) each GROUP BY types, head
	)
	SELECT (SELECT (extract(epoch FROM min(due)) * 1000000)::bigint FROM heads), missed,
		CASE WHEN @both_ends::boolean THEN EXISTS (SELECT FROM newest WHERE total >= {claim_page})
			ELSE EXISTS (SELECT FROM oldest WHERE total >= @page::bigint) END
	FROM missed
	WHERE set_config('msgflux.missed', missed::text, true) IS NOT NULL
		AND set_config('msgflux.tenants', (SELECT coalesce(json_agg(news), '[]')::text FROM news), true) IS NOT NULL`

// placeSQL brings up to date the rows of the tenants in msgflux.tenants, and is the only
// statement that decides a tenant's place. An entry there lists tenants. It may name types
// and a head that their queues have gained, tokens that each has spent, the turn that each has
// taken, and an earliest place. A tenant is passed over if its row has those types and that head.
const placeSQL = `
	WITH rules AS MATERIALIZED (
		SELECT (share -> 'tenant_rate')::float8 / 1e6 AS rate, (share -> 'tenant_capacity')::float8 AS capacity,
			(SELECT front FROM {schema}.gates WHERE consumer = @consumer::bigint ORDER BY version DESC LIMIT 1) AS front
		FROM {schema}.consumers WHERE id = @consumer::bigint AND (share -> 'fair')::boolean
	), changed AS MATERIALIZED (
		SELECT news.tenant, news.place, old.tid, greatest(old.version + 1, {clock}) AS version, rules.*,
			coalesce(queue.types, '{}') AS types, queue.head,
			coalesce(news.turn, CASE WHEN old.turn > 0 THEN old.turn END, coalesce(queue.seq, 0) - (1::bigint << 62)) AS turn,
			least(capacity, old.tokens + greatest({clock} - old.filled, 0) * rate) - coalesce(news.spent, 0) AS tokens
		FROM (
			SELECT unnest(tenants) AS tenant, unnest(turns) AS turn, types, head, spent, place
			FROM json_to_recordset(current_setting('msgflux.tenants')::json)
				entry(tenants text[], turns bigint[], types text[], head timestamptz, spent float8, place bigint)
		) news
		CROSS JOIN rules
		LEFT JOIN LATERAL (
			SELECT ctid AS tid, * FROM {schema}.tenants t
			WHERE t.tenant = news.tenant AND t.consumer = @consumer::bigint ORDER BY t.version DESC LIMIT 1
		) old ON true
		CROSS JOIN LATERAL (
			SELECT array_agg(known.type) AS types, min(first.due) AS head, min(first.seq) AS seq
			FROM (SELECT unnest(CASE WHEN news.types <@ old.types IS NOT false AND old.types IS NOT NULL THEN old.types
				ELSE ARRAY(SELECT DISTINCT unnest(old.types || news.types)) END) AS type) known, LATERAL (
				SELECT due, seq FROM {schema}.deliveries d
				WHERE d.consumer = @consumer::bigint AND d.type = known.type AND d.tenant = news.tenant AND {sorted}
					AND d.due >= least(old.head, news.head)
				ORDER BY d.due, d.seq LIMIT 1
			) first
		) queue
		WHERE (news.types <@ old.types AND old.head <= news.head) IS NOT true
	), replaced AS (
		DELETE FROM {schema}.tenants WHERE ctid = ANY (ARRAY(SELECT tid FROM changed WHERE tid IS NOT NULL))
	)
	INSERT INTO {schema}.tenants (consumer, tenant, version, turn, tokens, filled, head, types, place)
	SELECT @consumer::bigint, tenant, version, turn, tokens, {clock}, head, types, CASE
		WHEN types = '{}' THEN {clock} + least(coalesce((capacity - tokens) / rate, 0), {longest_wait})::bigint
		ELSE greatest(0, turn, front, place,
			CASE WHEN tokens + 1e-9 < 1 THEN {clock} + ceil(least((1 - tokens) / rate, {longest_wait}))::bigint END,
			(SELECT until FROM {schema}.holds h WHERE h.consumer = @consumer::bigint AND h.of_tenant AND h.tenant = c.tenant)) END
	FROM changed c`

// unsortSQL takes a page of runs out of the queues of a consumer that is no longer fair.
// When none is left it removes the tenants, and then the mark that brings claims here.
// It reports whether there is more to do.
const unsortSQL = `
	WITH page AS MATERIALIZED (
		SELECT seq, id FROM {schema}.deliveries d
		WHERE (SELECT has_queues AND (share -> 'fair')::boolean IS NOT true FROM {schema}.consumers WHERE id = @consumer::bigint)
			AND d.consumer = @consumer::bigint AND {sorted}
		ORDER BY d.type, d.tenant, d.due LIMIT @page::int
	), locked AS MATERIALIZED (
		SELECT d.* FROM page p, LATERAL (
			SELECT seq, id FROM {schema}.deliveries d WHERE d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id FOR UPDATE SKIP LOCKED
		) d
	), freed AS (
		UPDATE {schema}.deliveries d SET sorted = NULL FROM locked p WHERE d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.due
	), rewound AS (
		INSERT INTO {schema}.rewinds (consumer, at, due) SELECT @consumer::bigint, {now}, min(due) FROM freed HAVING count(*) > 0
	), emptied AS MATERIALIZED (
		SELECT FROM {schema}.consumers
		WHERE id = @consumer::bigint AND has_queues AND (share -> 'fair')::boolean IS NOT true
			AND (SELECT count(*) FROM page) = (SELECT count(*) FROM freed) AND (SELECT count(*) FROM page) < @page::int
	), removed AS (
		DELETE FROM {schema}.tenants WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM {schema}.tenants
			WHERE EXISTS (SELECT FROM emptied) AND consumer = @consumer::bigint AND types <> '{}' ORDER BY place LIMIT @page::int))
		RETURNING 1
	), unmarked AS (
		UPDATE {schema}.consumers SET has_queues = false
		WHERE id = @consumer::bigint AND EXISTS (SELECT FROM emptied) AND (SELECT count(*) FROM removed) < @page::int
		RETURNING 1
	)
	SELECT NOT EXISTS (SELECT FROM unmarked) AND (EXISTS (SELECT FROM page) OR EXISTS (SELECT FROM removed))`

// forgetTypeSQL is for a type whose runs an operator has discarded, or for all types. No
// claim will ask for it again, so none would find out that those queues are empty.
const forgetTypeSQL = `
	UPDATE {schema}.tenants SET types = CASE @type::text WHEN '' THEN '{}' ELSE array_remove(types, @type::text) END
	WHERE consumer = @consumer::bigint AND types <> '{}' AND (@type::text = '' OR @type::text = ANY (types))
		AND NOT EXISTS (SELECT FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND @type::text IN ('', d.type) AND {sorted})`

// The three methods below need the lock on the gate.

func (t *transaction) placeTenants(p params) { t.add(placeSQL, p) }

func (t *transaction) sort(p params, firstDue **int64, missed, more *bool) {
	into(t.add(sortSQL, p), firstDue, missed, more)
	t.placeTenants(p)
}

func (t *transaction) unsort(p params, more *bool) {
	p["page"] = lockedPage
	into(t.add(unsortSQL, p), more)
}

// sortBacklog goes on in the background with the sorting or unsorting that a claim has
// left, since slow handlers may not make room for another claim for a long time. It only
// helps the claims, so it just stops at an error, or at anything that they must see to.
func (s *Store) sortBacklog(c *claim) {
	if !c.sorting.CompareAndSwap(false, true) {
		return
	}
	// Rewinds are left to the claims, or each page would start at the same place.
	from := bookmark{from: c.search.start.from}
	from.horizon.due = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)
	ofEachType := func(page int) int { return max(page/max(len(c.Types), 1), claimPage) }
	go func() {
		defer c.sorting.Store(false)
		for more, missed := true, false; more && !missed; {
			var firstDue *int64
			p := from.addTo(params{"consumer": c.id, "types": c.Types, "page": ofEachType(sortPage), "both_ends": false})
			t := s.begin(relaxed)
			switch {
			case c.tried != byTurn:
				t.lockGate(c.Consumer)
				t.unsort(p, &more)
			case c.withKeys:
				// Code for schema version 1 waits for the runs in lines while it holds keysLock.
				p["page"] = ofEachType(lockedPage)
				t.lockSorting(c.Consumer)
				t.lockGate(c.Consumer)
				t.sort(p, &firstDue, &missed, &more)
			default:
				t.lockSorting(c.Consumer)
				into(t.add(sortSQL, p), &firstDue, &missed, &more)
				t.lockGateAfterSort(c.Consumer)
				t.placeTenants(p)
			}
			ctx, cancel := context.WithTimeout(s.open, checkTimeout)
			err := t.commit(ctx, s.pool, "sort a backlog")
			cancel()
			if err != nil || more && !loop.Sleep(s.open, sortRest) {
				return
			}
			from.from.due = timeOrZero(firstDue)
		}
	}()
}
