package pgstore

import (
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// A run's messages all expire at once, at the time in its column expires. Once a claim
// has met such a run, the consumer's later claims begin with a sweep. A sweep ends whole
// runs, and reads no message.

// expiryPage is about how many deliveries of each type one sweep ends. A run counts for
// eight more than it has, since it costs about that much.
const expiryPage = 8192

// expireSQL is the sweep. It takes the runs that are both due and expired, in the order
// of its index. Those that are queued behind their keys go too, or a long line would take
// a claim for each. Under LatestOnly they stay, since they have yet to replace the one in front.
//
// It returns how many deliveries it ended, the place of the earliest run for the cursor,
// and whether any are left. It puts the last in msgflux.expiring too.
const expireSQL = `
	WITH RECURSIVE rules AS MATERIALIZED (
		SELECT key_order = {latest_only} AS latest_only, NOT paused AND lining_from IS NULL AS open
		FROM {schema}.consumers WHERE id = @consumer::bigint
	), heads AS MATERIALIZED (
		SELECT wanted.type, head.place FROM unnest(@types::text[]) wanted(type), LATERAL (
			SELECT greatest(d.due, d.expires) AS place FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = wanted.type AND {expiring}
				AND greatest(d.due, d.expires) <= {now} AND greatest(d.due, d.expires) >= (
					SELECT least(@from_due::timestamptz, min(due)) FROM {schema}.rewinds
					WHERE consumer = @consumer::bigint AND at >= @rewinds_from::timestamptz)
			ORDER BY greatest(d.due, d.expires) LIMIT 1
		) head
	), walk AS (
		SELECT type, place, 0::bigint AS seq, 0::bigint AS id, 0::bigint AS total FROM heads WHERE (SELECT open FROM rules)
		UNION ALL
		SELECT w.type, next.place, next.seq, next.id, w.total + 8 + bit_count(next.mask::bit(64))
		FROM walk w, LATERAL (
			SELECT greatest(d.due, d.expires) AS place, seq, id, mask FROM {schema}.deliveries d
			WHERE d.consumer = @consumer::bigint AND d.type = w.type AND {expiring}
				AND (greatest(d.due, d.expires), d.seq, d.id) > (w.place, w.seq, w.id) AND greatest(d.due, d.expires) <= {now}
				AND NOT (d.state = {queued} AND (SELECT latest_only FROM rules))
			ORDER BY greatest(d.due, d.expires), d.seq, d.id LIMIT 1 FOR UPDATE SKIP LOCKED
		) next
		WHERE w.total < {expiry_page}
	), gone AS (
		DELETE FROM {schema}.deliveries d USING walk p
		WHERE p.total > 0 AND d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id
		RETURNING d.seq, d.mask, d.since, d.type, d.key
	), touched AS (
		INSERT INTO {schema}.touched_keys (consumer, keys)
		SELECT @consumer::bigint, array_agg(key) FROM gone WHERE key IS NOT NULL HAVING count(*) > 0
	), finished AS (
		INSERT INTO {schema}.finished (consumer, at, block, mask)
		SELECT @consumer::bigint, since, seq & -64, bit_or(mask) FROM gone GROUP BY since, seq & -64
		ON CONFLICT DO NOTHING
	), expired AS MATERIALIZED (
		SELECT seq, type, mask & ~(
			SELECT coalesce(bit_or(1::bigint << (x.seq & 63)::int), 0) FROM {schema}.tx_completions x
			WHERE x.seq BETWEEN g.seq AND g.seq | 63 AND x.consumer = @consumer::bigint
		) AS mask
		FROM gone g
	), recorded AS (
		INSERT INTO {schema}.history (seq, consumer, type, ending)
		SELECT n, @consumer::bigint, type, 'expired' FROM (
			SELECT generate_series(seq, (seq | 63) + 1 - position(B'1' IN mask::bit(64))) AS n, mask, type FROM expired WHERE mask <> 0
		) each WHERE (mask >> (n & 63)::int) & 1 = 1
		ON CONFLICT (seq, consumer) DO UPDATE SET ending = excluded.ending
	)
	SELECT (SELECT coalesce(sum(bit_count(mask::bit(64))), 0)::bigint FROM expired),
		(SELECT (extract(epoch FROM min(place)) * 1000000)::bigint FROM heads),
		set_config('msgflux.expiring', EXISTS (SELECT FROM walk WHERE total >= {expiry_page})::text, true)::boolean`

type expiry struct{}

func (expiry) KeepsExpiry() {}

// sweep is what one try of a claim does and learns about expiry.
type sweep struct {
	on     bool // the try begins with a sweep
	needed bool // it has met a run with a TTL

	search search
	ended  int
	first  found
	more   bool
}

// endExpired queues the sweep, if the try has one. A claim that takes the consumer's lock
// must do that first, since whoever holds the lock may wait for these rows.
func (t *transaction) endExpired(c *claim) {
	s := &c.sweep
	if !s.on {
		return
	}
	s.search = c.expiries.search(c.search.next)
	into(t.add(expireSQL, s.search.start.addTo(params{"consumer": c.id, "types": c.Types})), &s.ended, &s.first.due, &s.more)
}

func (c *claim) concludeSweep() {
	if c.sweep.on {
		c.sweep.search.finish(c.sweep.first)
		c.expired += c.sweep.ended
	} else if c.sweep.needed {
		c.hasTTLs.Store(true)
	}
}

func countExpired(res *store.ClaimResult, consumer string, n int) {
	if res.Expired == nil {
		res.Expired = map[string]int{}
	}
	res.Expired[consumer] += n
}

// timeLeft turns a number of microseconds until expiry, or nil for never, into an ExpiresIn.
func timeLeft(micros *int64) time.Duration {
	switch {
	case micros == nil:
		return 0
	case *micros == 0:
		return -time.Microsecond
	}
	return durationOf(*micros)
}
