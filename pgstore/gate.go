package pgstore

import (
	"math"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// A consumer that has a share or a hold is claimed through its gate. Such claims take
// turns under the consumer's lock, so counting and leasing cannot race. The leases
// themselves are the permits: nothing has to be given back when one ends or lapses.
//
// A claim is still one round trip. Its statements pass their findings on in settings
// of the transaction:
//
//	msgflux.clock    the time at which it got the lock
//	msgflux.expiring from expireSQL: expired runs are left, so nothing may be leased
//	msgflux.gate     from admitSQL: how many it may lease, and the gate's state
//	msgflux.running  from admitSQL: how many each tenant has running, by the hash of its name
//	msgflux.missed   from sortSQL: a message has yet to join its key's line
//	msgflux.tenants  for placeSQL: the tenants whose queue, bucket or hold has changed

// method is how a consumer's deliveries are chosen. A claim uses the one that was right
// last time. If that is now wrong, it leases nothing and tries again.
type method int32

const (
	ungated   method = iota
	byDue            // within its limits and hold, those due longest
	unsorting        // the same, while the queues from when it was fair are taken apart
	byTurn           // it is fair
)

// methodOf returns where a consumer's method is remembered. SetShares makes the first guess,
// which spares a new process the planning of statements that it will not use.
func (s *Store) methodOf(consumer string) *atomic.Int32 {
	known, _ := s.methods.LoadOrStore(consumer, new(atomic.Int32))
	return known.(*atomic.Int32)
}

// admitSQL works out how many deliveries a claim may lease.
//
// It finds the leases through the tokens of the claims that took them, and forgets a
// token that has none left. So it never steps over the index entries of finished work.
// A lease that has run out keeps its token on the list, since it may yet be renewed.
//
// It admits nothing while expired runs may be in the way, since those would take tokens.
const admitSQL = `
	WITH gate AS MATERIALIZED (
		SELECT * FROM {schema}.gates WHERE consumer = @consumer::bigint ORDER BY version DESC LIMIT 1
	), leases AS MATERIALIZED (
		SELECT d.* FROM unnest((SELECT claims FROM gate)) claim(token), LATERAL (
			SELECT seq, mask, token, due, coalesce(tenant_ids, ARRAY[{tenant_id}]) AS tenants, coalesce(tenant_masks, ARRAY[mask]) AS masks
			FROM {schema}.deliveries d
			WHERE d.token = claim.token AND d.consumer = @consumer::bigint AND d.permit OFFSET 0
		) d
	), running AS MATERIALIZED (
		SELECT seq, token, due, tenants, masks, mask & ~(
			SELECT coalesce(bit_or(1::bigint << (x.seq & 63)::int), 0) FROM {schema}.tx_completions x
			WHERE x.seq BETWEEN l.seq AND l.seq | 63 AND x.consumer = @consumer::bigint
		) AS mask
		FROM leases l WHERE due > {now}
	), by_tenant AS (
		SELECT tenant, sum(bit_count((mask & own)::bit(64))) AS n
		FROM (SELECT mask, unnest(tenants) AS tenant, unnest(masks) AS own FROM running WHERE @method::int = {by_turn}) each
		WHERE tenant IS NOT NULL AND mask & own <> 0 GROUP BY tenant
	), facts AS MATERIALIZED (
		SELECT c.share, c.paused, c.lining_from IS NOT NULL AS lining, s.concurrency,
			CASE WHEN s.fair THEN {by_turn} WHEN c.has_queues THEN {unsorting}
				WHEN c.share IS NOT NULL OR h.until IS NOT NULL THEN {by_due} ELSE {ungated} END AS method,
			h.until IS NOT NULL AS held, greatest(h.until - {clock}, 0) AS hold_left,
			EXISTS (
				SELECT FROM running r WHERE r.token = h.probe_token AND r.seq >> 6 = h.probe_seq >> 6 AND (r.mask >> (h.probe_seq & 63)::int) & 1 = 1
			) AS probe_is_out,
			least(s.capacity, g.tokens + greatest({clock} - g.filled, 0) * s.rate / 1e6) AS tokens,
			(SELECT coalesce(sum(bit_count(mask::bit(64))), 0)::bigint FROM running) AS running,
			CASE WHEN @with_expiry::boolean THEN current_setting('msgflux.expiring')::boolean ELSE (
				SELECT seq FROM {schema}.deliveries d WHERE d.consumer = @consumer::bigint AND {expiring} ORDER BY d.type, greatest(d.due, d.expires) LIMIT 1
			) IS NOT NULL END AS expiring,
			greatest(g.turn, {clock}) AS turn, coalesce(g.front, 0) AS front
		FROM {schema}.consumers c
		CROSS JOIN jsonb_to_record(coalesce(c.share, '{}')) s(fair boolean, concurrency bigint, rate float8, capacity float8)
		LEFT JOIN gate g ON true
		LEFT JOIN (SELECT * FROM {schema}.holds WHERE consumer = @consumer::bigint AND NOT of_tenant AND tenant = '') h ON true
		WHERE c.id = @consumer::bigint
	), verdict AS MATERIALIZED (
		SELECT CASE WHEN method <> @method::int OR paused OR lining OR expiring OR hold_left > 0 OR probe_is_out THEN 0
			ELSE greatest(0, least(@limit::bigint, concurrency - running, floor(tokens + 1e-9), CASE WHEN held THEN 1 END))::bigint END AS room,
			held, tokens, turn, front, ARRAY(SELECT DISTINCT token FROM leases ORDER BY token) AS claims
		FROM facts
	), probe AS (
		SELECT d.* FROM unnest(@types::text[]) wanted(type), LATERAL (
			SELECT due AS probe_due, seq AS probe_seq, id AS probe_id, state FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = wanted.type AND {unsorted} AND d.due <= {now} AND d.due >= (
				SELECT least(@from_due::timestamptz, min(due)) FROM {schema}.rewinds
				WHERE consumer = @consumer::bigint AND at >= @rewinds_from::timestamptz)
			ORDER BY d.due, d.seq, d.id LIMIT {probe_search}
		) d
		WHERE (SELECT held AND room > 0 FROM verdict) AND @method::int <> {by_turn}
		ORDER BY state = {failed}, probe_due, probe_seq, probe_id LIMIT 1
	)
	SELECT method, share::text, paused, held, hold_left, probe_is_out, expiring, running, coalesce(tokens, 0),
		(SELECT coalesce(extract(epoch FROM min(due) - {now}) * 1000000, 0)::bigint FROM running)
	FROM facts
	WHERE set_config('msgflux.gate', (SELECT row_to_json(g)::text FROM (SELECT * FROM verdict LEFT JOIN probe ON true) g), true) IS NOT NULL
		AND set_config('msgflux.running', (SELECT coalesce(json_object_agg(tenant, n), '{}')::text FROM by_tenant), true) IS NOT NULL`

// recordSQL charges the gate for what a claim has leased, and notes the probe of a
// whole consumer. It writes nothing if nothing has changed. It returns whether a
// tenant is ready to go, and the wait for the next one that is not.
const recordSQL = `
	WITH admitted AS MATERIALIZED (
		SELECT a.*, taken.*
		FROM json_to_record(current_setting('msgflux.gate')::json) a(held boolean, tokens float8, turn bigint, front bigint, claims bigint[]), (
			SELECT coalesce(sum(bit_count(mask::bit(64))), 0)::bigint AS n, min((seq | 63) + 1 - position(B'1' IN mask::bit(64))) AS seq
			FROM {schema}.deliveries d WHERE d.token = @token::bigint AND d.consumer = @consumer::bigint AND d.permit
		) taken
	), old AS MATERIALIZED (
		SELECT ctid AS tid, version, claims FROM {schema}.gates WHERE consumer = @consumer::bigint ORDER BY version DESC LIMIT 1
	), written AS (
		INSERT INTO {schema}.gates (consumer, version, turn, front, tokens, filled, claims)
		SELECT @consumer::bigint, greatest((SELECT version + 1 FROM old), {clock}), turn + n,
			least(turn, (
				SELECT place FROM {schema}.tenants t
				WHERE t.consumer = @consumer::bigint AND t.types <> '{}' AND t.place >= a.front ORDER BY t.place LIMIT 1)),
			tokens - n, {clock}, CASE WHEN n > 0 THEN array_remove(claims, @token::bigint) || @token::bigint ELSE claims END
		FROM admitted a
		WHERE n > 0 OR cardinality(claims) < (SELECT cardinality(claims) FROM old) OR current_setting('msgflux.tenants') <> '[]'
		RETURNING 1
	), replaced AS (
		DELETE FROM {schema}.gates WHERE ctid = (SELECT tid FROM old, written)
	), probed AS (
		UPDATE {schema}.holds SET probe_seq = (SELECT seq FROM admitted), probe_token = @token::bigint
		WHERE (SELECT held AND n > 0 FROM admitted) AND consumer = @consumer::bigint AND NOT of_tenant AND tenant = ''
	)
	SELECT (
			SELECT place FROM {schema}.tenants t
			WHERE t.consumer = @consumer::bigint AND t.types <> '{}' AND t.types && @types::text[] AND t.place BETWEEN a.front AND a.turn + a.n
			ORDER BY t.place LIMIT 1
		) IS NOT NULL, coalesce((
			SELECT place - a.turn FROM {schema}.tenants t
			WHERE t.consumer = @consumer::bigint AND t.types <> '{}' AND t.types && @types::text[] AND t.place > a.turn AND t.place > t.turn
			ORDER BY t.place LIMIT 1
		), 0)
	FROM admitted a`

// gate is what one try of a claim learns about its consumer's gate. Its times are
// waits in microseconds, and zero for none.
type gate struct {
	// besideSorter says that the claim knew of a backlog, and did not wait for the page that is
	// being sorted. It may have passed over that page, so another claim must follow.
	besideSorter bool

	// These are from before the claim leased anything.
	method                   method
	share                    store.Share
	paused, held, probeIsOut bool
	holdLeft, firstLapse     int64
	running                  int
	tokens                   float64

	// These are from afterwards.
	tenantIsReady bool
	nextTenant    int64
	unsorted      bool // runs have yet to be moved into the tenants' queues, or out of them
	cutShort      bool // tenants that had nothing to give may have hidden others
}

func (t *transaction) leaseThroughGate(c *claim, p params) {
	g := &c.gate
	page := claimPage
	if c.tried == byTurn && c.backlog.Load() {
		g.besideSorter = true
	} else if c.tried == byTurn {
		page = max(c.Limit, claimPage)
		t.lockSorting(c.Consumer)
	}
	t.lockGate(c.Consumer)
	t.endExpired(c)
	switch c.tried {
	case byTurn:
		p["page"], p["both_ends"] = page, true
		t.sort(p, &c.found.due, &c.lines.missed, &g.unsorted)
	case unsorting:
		t.unsort(p, &g.unsorted)
	default:
	}
	into(t.add(admitSQL, p), (*int32)(&g.method), (*storedShare)(&g.share), &g.paused, &g.held, &g.holdLeft, &g.probeIsOut,
		&c.sweep.needed, &g.running, &g.tokens, &g.firstLapse)
	if c.tried == byTurn {
		t.leaseByTurn(c, p)
	} else {
		t.leaseByDue(c, p)
	}
	if c.batch() > 1 {
		t.add(joinSQL, p)
	}
	into(t.add(recordSQL, p), &g.tenantIsReady, &g.nextTenant)
}

func (g *gate) reported() bool { return !g.paused && (g.held || g.share != store.Share{}) }

// report describes the gate after a claim whose leases last for the given time.
func (c *claim) report(lease time.Duration, more bool) store.Gate {
	report := store.Gate{Consumer: c.Consumer, Share: c.gate.share}
	waiting := c.found.due != nil
	if c.tried == byTurn {
		waiting = c.gate.tenantIsReady || c.gate.nextTenant > 0
	}
	if more {
		return report
	}
	var wait int64
	if waiting && c.gate.reported() {
		wait = c.gate.wait(c.calls(), micros(lease))
	}
	if c.untilQuiet != nil {
		wait = soonest(wait, *c.untilQuiet)
	}
	report.Next = durationOf(wait)
	return report
}

// wait returns how long what the claim left behind has to wait at least.
func (g *gate) wait(taken int, lease int64) int64 {
	lapse := g.firstLapse
	if taken > 0 {
		lapse = soonest(lapse, lease)
	}
	wait, limit := g.holdLeft, g.share.Consumer
	if g.probeIsOut || g.held && taken > 0 || limit.Concurrency > 0 && g.running+taken >= limit.Concurrency {
		wait = max(wait, lapse)
	}
	if lacking := float64(taken+1) - g.tokens; limit.PerSecond > 0 && lacking > 0 {
		wait = max(wait, int64(math.Ceil(min(lacking/limit.PerSecond*1e6, longestWait))))
	}
	if wait == 0 {
		// The consumer has room, so a tenant that is ready waits for one of its own leases.
		if wait = g.nextTenant; g.tenantIsReady {
			wait = soonest(wait, lapse)
		}
	}
	return min(wait, longestWait)
}

// soonest returns the shorter of two waits, where zero stands for none.
func soonest(a, b int64) int64 {
	if a == 0 || b == 0 {
		return a + b
	}
	return min(a, b)
}
