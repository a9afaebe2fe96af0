package pgstore

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

// claimSQL leases one consumer's runs.
//
// heads has the earliest due run of each wanted type. Other types are never read.
// walk then locks one run after another until a limit is reached; a LIMIT could
// count only rows, and not the deliveries in them. The last run may be split, and
// then its leased part is a new row.
//
// A transaction that was open while the consumer got its order can commit messages that
// have keys and are in no line. missed looks for those, and then nothing is leased.
//
// With @gated, admitSQL has set the limit, and perhaps a probe to start from. The rest of
// a split run then moves behind the leased part, which stays ahead if it is released.
// A @batch above 1 multiplies that limit, and keeps the claim to the type of its first run.
// Without @gated, nothing is leased for a consumer that turns out to have a gate.
//
// There is a row for each leased run, or one row with an empty mask if there is none.
// Every row also has missed, unexpected_gate, and the due time of the earliest head, for the cursor.
const claimSQL = `
	WITH RECURSIVE start AS MATERIALIZED (
		SELECT least(@from_due::timestamptz, min(due)) AS due FROM {schema}.rewinds
		WHERE consumer = @consumer::bigint AND at >= @rewinds_from::timestamptz
	), heads AS MATERIALIZED (
		SELECT wanted.type, head.due FROM unnest(@types::text[]) wanted(type), LATERAL (
			SELECT due FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = wanted.type AND {unsorted}
				AND d.due BETWEEN (SELECT due FROM start) AND {now}
			ORDER BY d.due LIMIT 1
		) head
	), rules AS MATERIALIZED (
		SELECT paused OR lining_from IS NOT NULL AS stopped, NOT @gated::boolean AND (share IS NOT NULL OR has_queues OR EXISTS (
			SELECT FROM {schema}.holds WHERE consumer = @consumer::bigint AND NOT of_tenant AND tenant = ''
		)) AS unexpected_gate
		FROM {schema}.consumers WHERE id = @consumer::bigint
	), walk AS (
		SELECT coalesce(probe_due, (SELECT min(due) FROM heads)) AS due, coalesce(probe_seq, 0) AS seq, coalesce(probe_id - 1, 0) AS id,
			NULL::{schema}.deliveries AS run, 0::bigint AS places, 0::bigint AS total, 0::bigint AS bytes,
			coalesce(room * CASE WHEN held THEN 1 ELSE @batch::bigint END, @limit::bigint) AS room
		FROM json_to_record(CASE WHEN @gated::boolean THEN current_setting('msgflux.gate') ELSE '{}' END::json)
			gate(room bigint, held boolean, probe_due timestamptz, probe_seq bigint, probe_id bigint)
		WHERE NOT EXISTS (SELECT FROM rules WHERE stopped OR unexpected_gate)
			AND NOT (@with_expiry::boolean AND current_setting('msgflux.expiring', true) = 'true')
		UNION ALL
		SELECT (d).due, (d).seq, (d).id, d, n.places, w.total + n.places, w.bytes + n.places * (d).size, w.room
		FROM walk w,
			LATERAL (
				SELECT d FROM heads, LATERAL (
					SELECT d FROM {schema}.deliveries d
					WHERE d.consumer = @consumer::bigint AND d.type = heads.type AND {unsorted}
						AND (d.due, d.seq, d.id) > (w.due, w.seq, w.id) AND d.due <= {now}
						AND (@with_keys::boolean OR d.key IS NULL)
					ORDER BY d.due, d.seq, d.id LIMIT 1
					FOR UPDATE SKIP LOCKED
				) next_of_type
				WHERE @batch::bigint = 1 OR w.total = 0 OR heads.type = (w.run).type
				ORDER BY (d).due, (d).seq, (d).id LIMIT 1
			) next,
			LATERAL (
				SELECT least(bit_count((d).mask::bit(64)), w.room - w.total,
					(@max_bytes::bigint - w.bytes - 1) / greatest((d).size, 1) + 1) AS places
			) n
		WHERE w.total < w.room AND w.bytes < @max_bytes::bigint
	), missed AS MATERIALIZED (
		SELECT EXISTS (
			SELECT FROM walk, LATERAL (
				SELECT FROM {schema}.messages m
				WHERE m.seq BETWEEN (run).seq AND (run).seq | 63 AND ((run).mask >> (m.seq & 63)::int) & 1 = 1 AND coalesce(m.key, '') <> ''
				OFFSET 0
			) keyed
			WHERE places > 0 AND (run).key IS NULL AND (SELECT key_order <> {unordered} FROM {schema}.consumers WHERE id = @consumer::bigint)
		) AS missed
	), picked AS MATERIALIZED (
		SELECT (run).*, total, bytes, (run).lapses + ((run).state = {leased})::int AS new_lapses,
			CASE WHEN places = bit_count((run).mask::bit(64)) THEN (run).mask ELSE (
				SELECT bit_or(1::bigint << b) FROM (
					SELECT b FROM generate_series(0, 63) b WHERE ((run).mask >> b) & 1 = 1 ORDER BY b LIMIT places
				) lowest
			) END AS taken
		FROM walk WHERE places > 0 AND NOT (SELECT missed FROM missed)
	), whole AS (
		UPDATE {schema}.deliveries d
		SET state = {leased}, token = @token::bigint, due = {now} + @duration::bigint * {us}, lapses = p.new_lapses,
			permit = nullif(@gated::boolean, false), sorted = NULL
		FROM picked p WHERE p.taken = p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), remainder AS (
		UPDATE {schema}.deliveries d SET mask = p.mask & ~p.taken,
			seq = CASE WHEN @gated::boolean THEN (p.seq | 63) + 2 - position(B'1' IN p.taken::bit(64)) ELSE p.seq END
		FROM picked p WHERE p.taken <> p.mask AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
	), part AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, token, due, since, size, lapses, state, type, permit, expires)
		SELECT seq, taken, consumer, @token::bigint, {now} + @duration::bigint * {us}, since, size, new_lapses, {leased}, type,
			nullif(@gated::boolean, false), expires
		FROM picked WHERE taken <> mask
	)
	SELECT (extract(epoch FROM first.due) * 1000000)::bigint, (SELECT missed FROM missed), EXISTS (SELECT FROM rules WHERE unexpected_gate),
		coalesce(seq, 0), coalesce(taken, 0), coalesce(new_lapses, 0), coalesce(type, ''), coalesce(id, 0) < 0 AS out_of_turn,
		coalesce((extract(epoch FROM picked.due) * 1000000)::bigint, 0), coalesce(total, 0), coalesce(bytes, 0),
		(extract(epoch FROM expires - {now}) * 1000000)::bigint, coalesce((extract(epoch FROM {now} - picked.due) * 1000000)::bigint, 0)
	FROM (SELECT min(due) AS due FROM heads) first LEFT JOIN picked ON true`

const behindClaimsSQL = `
	SELECT (
		SELECT min(head.due) FROM unnest(@types::text[]) wanted(type), LATERAL (
			SELECT due FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = wanted.type AND {unsorted} AND d.due < @from_due::timestamptz
			ORDER BY d.due LIMIT 1
		) head
	) IS NOT NULL OR (
		SELECT seq FROM {schema}.deliveries
		WHERE consumer = @consumer::bigint AND state = {arrived} AND seq + 0 < @from_seq::bigint ORDER BY consumer, seq LIMIT 1
	) IS NOT NULL OR (
		SELECT id FROM {schema}.touched_keys WHERE consumer = @consumer::bigint AND id < @from_touch::bigint ORDER BY id LIMIT 1
	) IS NOT NULL`

// claimant is what a store remembers between the claims for one consumer and set of types.
type claimant struct {
	cursor   cursor
	hasLines atomic.Bool // the consumer has been seen to have lines of keys
	hasTTLs  atomic.Bool // the consumer has been seen to have messages with a TTL
	expiries cursor      // of the runs that have expired
	backlog  atomic.Bool // the latest claim left runs unsorted
	sorting  atomic.Bool // a goroutine is sorting its backlog
}

// claim is one consumer's part of a call.
type claim struct {
	store.Want
	*claimant
	method  *atomic.Int32
	id      int64
	expired int // over all tries

	// The rest is set anew by each try.
	search       search
	withKeys     bool
	tried        method
	gate         gate
	sweep        sweep
	found        found
	lines        lines
	untilQuiet   *int64 // see linesSQL
	runs         []claimedRun
	total, bytes int
}

type claimedRun struct {
	seq, mask int64
	// Deliveries run in the order of their keys. The first has this one, and each
	// further one has step more.
	key, step    int64
	waited       int64 // in microseconds
	lapses       int
	typ          string
	expiresIn    *int64 // in microseconds; nil without a TTL
	outOfTurn    bool
	probesTenant bool
}

// Claim implements [store.Store]. Leasing and fetching are two transactions, so
// that no lock is held while a slow client reads payloads. They share a
// connection, so that what is leased does not then wait for a busy pool.
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (res store.ClaimResult, err error) {
	claims := column(req.Wants, func(want store.Want) *claim {
		known, _ := s.claimants.LoadOrStore(want.Consumer+"\x00"+strings.Join(want.Types, "\x00"), new(claimant))
		return &claim{Want: want, claimant: known.(*claimant), method: s.methodOf(want.Consumer), id: hash(want.Consumer)}
	})
	// Locks on keys are taken in one order by everybody.
	slices.SortFunc(claims, func(a, b *claim) int { return strings.Compare(a.Consumer, b.Consumer) })

	err = s.withConn(ctx, s.pool, func(conn *pgxpool.Conn) error {
		for left := claims; len(left) > 0; {
			if err := s.lease(ctx, conn, req, left); err != nil {
				return err
			}
			var again []*claim
			for _, c := range left {
				if c.lines.lining || c.lines.missed {
					if err := s.lineUpBacklog(ctx, conn, c); err != nil {
						return err
					}
				}
				// A consumer that turns out to have keys, TTLs or a gate need not wait for the next call.
				if c.conclude() {
					again = append(again, c)
				} else if c.mayHaveMore(s.writers.current()) {
					res.More = append(res.More, c.Consumer)
				}
			}
			left = again
		}
		return s.fetch(ctx, conn, req.Token, claims, &res)
	})
	if err != nil {
		s.giveBack(ctx, req.Token, claims)
		return store.ClaimResult{}, wrap("claim", err)
	}
	for _, c := range claims {
		s.checkBehind(c.search, behindClaimsSQL, params{"consumer": c.id, "types": c.Types})
		if c.expired > 0 {
			countExpired(&res, c.Consumer, c.expired)
		}
		if c.gate.unsorted && !c.sweep.more {
			s.sortBacklog(c)
		}
		if c.gate.reported() || c.untilQuiet != nil {
			res.Gates = append(res.Gates, c.report(req.Duration, slices.Contains(res.More, c.Consumer)))
		}
	}
	return res, nil
}

func (s *Store) lease(ctx context.Context, conn *pgxpool.Conn, req store.ClaimRequest, claims []*claim) error {
	m, horizon := relaxed, s.writers.current()
	for _, c := range claims {
		c.search, c.withKeys = c.cursor.search(horizon), c.hasLines.Load()
		c.tried, c.gate, c.sweep = method(c.method.Load()), gate{}, sweep{on: c.hasTTLs.Load()}
		if c.withKeys {
			// Flushing a claim also flushes the completions before it, so that a crash
			// cannot bring a message back after the next of its key has run.
			m = durable
		}
	}
	t := s.begin(m)
	defer s.writers.look(t)()
	for _, c := range claims {
		p := c.search.start.addTo(params{
			"consumer": c.id, "types": c.Types, "limit": c.Limit, "max_bytes": c.MaxBytes, "with_keys": c.withKeys,
			"token": req.Token, "duration": micros(req.Duration), "method": int32(c.tried), "gated": c.tried != ungated,
			"with_expiry": c.sweep.on, "batch": c.batch(),
		})
		if c.withKeys {
			t.moveLines(c.Consumer, p)
		}
		if c.tried == ungated {
			t.endExpired(c)
			t.leaseByDue(c, p)
		} else {
			t.leaseThroughGate(c, p)
		}
		into(t.add(linesSQL, p), &c.found.seq, &c.found.touch, &c.lines.unmoved, &c.lines.lining, &c.untilQuiet)
	}
	return t.commitOn(ctx, conn)
}

func (t *transaction) leaseByDue(c *claim, p params) {
	var r claimedRun
	var total, bytes int
	var unexpectedGate bool
	dest := []any{
		&c.found.due, &c.lines.missed, &unexpectedGate, &r.seq, &r.mask, &r.lapses, &r.typ, &r.outOfTurn, &r.key, &total, &bytes, &r.expiresIn, &r.waited,
	}
	each(t.add(claimSQL, p), dest, func() {
		if unexpectedGate {
			c.gate.method = byDue // admitSQL corrects this guess
		}
		c.keep(r, total, bytes)
	})
}

// keep notes a leased run, with the claim's totals up to the end of that run.
func (c *claim) keep(r claimedRun, total, bytes int) {
	if r.mask != 0 {
		c.runs, c.total, c.bytes = append(c.runs, r), max(c.total, total), max(c.bytes, bytes)
		c.sweep.needed = c.sweep.needed || r.expiresIn != nil
	}
}

// conclude updates what is remembered, and reports whether to try again at once.
func (c *claim) conclude() (again bool) {
	c.search.finish(c.found)
	if c.linesHaveWork() {
		c.hasLines.Store(true)
	}
	c.concludeSweep()
	c.backlog.Store(c.gate.unsorted)
	if c.gate.method != c.tried {
		c.method.Store(int32(c.gate.method))
		return true
	}
	return c.total == 0 && (c.linesHaveWork() && !c.withKeys || c.sweep.needed && !c.sweep.on)
}

func (c *claim) linesHaveWork() bool {
	return c.found.seq != nil || c.found.touch != nil || c.lines != lines{}
}

func (c *claim) mayHaveMore(now horizon) bool {
	return c.calls() >= c.Limit || c.leftOtherTypes() || c.bytes >= c.MaxBytes || c.linesHaveWork() || c.gate.unsorted ||
		c.gate.besideSorter || c.gate.cutShort || c.sweep.more || now.resets != c.search.next.resets
}

const giveBackSQL = `
	WITH freed AS (
		UPDATE {schema}.deliveries SET state = {waiting}, token = NULL, due = since
		WHERE seq = ANY (@seqs::bigint[]) AND token = @token::bigint AND id > 0
		RETURNING consumer, due
	)
	INSERT INTO {schema}.rewinds (consumer, at, due) SELECT consumer, {now}, min(due) FROM freed GROUP BY consumer`

// giveBack frees runs that were leased and could not be read. If it fails, they lapse,
// and so does a delivery that is out of turn.
func (s *Store) giveBack(ctx context.Context, token int64, claims []*claim) {
	var seqs []int64
	for _, c := range claims {
		seqs = append(seqs, column(c.runs, func(r claimedRun) int64 { return r.seq })...)
	}
	if len(seqs) == 0 {
		return
	}
	// The call's own time has probably run out.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 100*time.Millisecond)
	defer cancel()
	t := s.begin(relaxed)
	t.add(giveBackSQL, params{"seqs": seqs, "token": token})
	_ = t.commit(ctx, s.own, "give back a claim")
}
