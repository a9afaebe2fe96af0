package pgstore

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

// claimSQL leases one consumer's runs. The recursion locks one run after another
// until the limit is reached, so it locks none that it does not take; a LIMIT
// could count only rows, not the deliveries in them. The last run may be split,
// and then its leased part is a new row.
var claimSQL = `
	WITH RECURSIVE walk AS (
		SELECT $7::timestamptz AS due, 0::bigint AS seq, 0::bigint AS id, NULL::{schema}.deliveries AS run,
			0::bigint AS places, 0::bigint AS total, 0::bigint AS bytes
		WHERE NOT EXISTS (SELECT FROM {schema}.consumers WHERE id = $1::bigint AND paused)
		UNION ALL
		SELECT (d).due, (d).seq, (d).id, d, n.places, w.total + n.places, w.bytes + n.places * (d).size
		FROM walk w,
			LATERAL (
				SELECT d FROM {schema}.deliveries d
				WHERE d.consumer = $1::bigint AND d.state <= {leased}
					AND (d.due, d.seq, d.id) > (w.due, w.seq, w.id) AND d.due <= {now}
					AND d.type = ANY ($2::text[]) AND ($8::boolean OR d.key IS NULL)
				ORDER BY d.due, d.seq, d.id LIMIT 1
				FOR UPDATE SKIP LOCKED
			) next,
			LATERAL (
				SELECT least(bit_count((d).mask::bit(64)), $3::bigint - w.total,
					($4::bigint - w.bytes - 1) / greatest((d).size, 1) + 1) AS places
			) n
		WHERE w.total < $3::bigint AND w.bytes < $4::bigint
	), picked AS MATERIALIZED (
		SELECT (run).*, total, bytes, (run).lapses + ((run).state = {leased})::int AS new_lapses,
			CASE WHEN places = bit_count((run).mask::bit(64)) THEN (run).mask ELSE (
				SELECT bit_or(1::bigint << b) FROM (
					SELECT b FROM generate_series(0, 63) b WHERE ((run).mask >> b) & 1 = 1 ORDER BY b LIMIT places
				) lowest
			) END AS taken
		FROM walk WHERE places > 0
	), whole AS (
		UPDATE {schema}.deliveries d
		SET state = {leased}, token = $5::bigint, due = {now} + $6::bigint * {us}, lapses = p.new_lapses
		FROM picked p WHERE p.taken = p.mask AND ` + sameRun + `
	), remainder AS (
		UPDATE {schema}.deliveries d SET mask = p.mask & ~p.taken
		FROM picked p WHERE p.taken <> p.mask AND ` + sameRun + `
	), part AS (
		INSERT INTO {schema}.deliveries (seq, mask, consumer, token, due, since, size, lapses, state, type)
		SELECT seq, taken, consumer, $5::bigint, {now} + $6::bigint * {us}, since, size, new_lapses, {leased}, type
		FROM picked WHERE taken <> mask
	)
	SELECT seq, taken, new_lapses, type, ` + epoch("due") + `, total, bytes FROM picked`

// sameRun joins deliveries d to a row p that names a run.
const sameRun = `d.seq BETWEEN p.seq AND p.seq AND d.id BETWEEN p.id AND p.id`

// A cursor lets the claims of a backlog skip the dead index entries that an old
// snapshot keeps vacuum from removing. A run can appear behind it, so it is
// dropped whenever a claim comes up short, and at least once a second.
const (
	cursorFrom = 128 // deliveries in one claim
	cursorLife = time.Second
)

// claimant is what a store remembers between one consumer's claims.
type claimant struct {
	mu     sync.Mutex
	cursor time.Time
	swept  time.Time // when a claim last went without the cursor
	keyed  bool      // it has been seen to have lines of keys
}

// claim is one consumer's part of a call.
type claim struct {
	store.Want
	*claimant
	id           int64
	from         time.Time
	withKeys     bool
	keysWaiting  bool // its lines have changes that this claim did not reach
	runs         []claimedRun
	total, bytes int
}

type claimedRun struct {
	seq, mask, due int64
	lapses         int
	typ            string
}

// Claim implements [store.Store]. Leasing and fetching are two transactions, so
// that no lock is held while a slow client reads payloads. They share a
// connection, so that what is leased does not then wait for a busy pool.
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (res store.ClaimResult, err error) {
	claims := make([]*claim, len(req.Wants))
	for i, want := range req.Wants {
		claims[i] = s.newClaim(want)
	}
	// Locks on keys are taken in one order by everybody.
	slices.SortFunc(claims, func(a, b *claim) int { return strings.Compare(a.Consumer, b.Consumer) })

	err = s.withConn(ctx, s.pool, func(conn *pgxpool.Conn) error {
		for todo := claims; len(todo) > 0; {
			if err := s.lease(ctx, conn, req, todo); err != nil {
				return err
			}
			// A consumer that turns out to have keys need not wait for the next call.
			todo = slices.DeleteFunc(slices.Clone(todo), func(c *claim) bool {
				more := c.conclude()
				if c.keysWaiting && !c.withKeys && c.total == 0 {
					*c = *s.newClaim(c.Want)
					return false
				} else if more {
					res.More = append(res.More, c.Consumer)
				}
				return true
			})
		}
		return s.fetch(ctx, conn, req.Token, claims, &res)
	})
	if err != nil {
		s.giveBack(ctx, req.Token, claims)
		return store.ClaimResult{}, wrap("claim", err)
	}
	return res, nil
}

const giveBackSQL = `
	UPDATE {schema}.deliveries SET state = {waiting}, token = NULL, due = {now} WHERE seq = ANY ($1::bigint[]) AND token = $2::bigint`

// giveBack frees runs that were leased and could not be read. If it fails, they lapse.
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
	t.add(giveBackSQL, seqs, token)
	_ = t.commit(ctx, s.own, "give back a claim")
}

func (s *Store) newClaim(want store.Want) *claim {
	state, _ := s.claimants.LoadOrStore(want.Consumer, new(claimant))
	c := &claim{Want: want, claimant: state.(*claimant), id: hash(want.Consumer)}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.withKeys = c.keyed; !c.keyed && time.Since(c.swept) < cursorLife {
		c.from = c.cursor
	}
	if c.from.IsZero() {
		c.swept = time.Now()
	}
	return c
}

func (s *Store) lease(ctx context.Context, conn *pgxpool.Conn, req store.ClaimRequest, claims []*claim) error {
	// Flushing a claim also flushes the completions before it, so that a crash
	// cannot bring a message back after the next of its key has run.
	m := relaxed
	if slices.ContainsFunc(claims, func(c *claim) bool { return c.withKeys }) {
		m = durable
	}
	t := s.begin(m)
	for _, c := range claims {
		if c.withKeys {
			t.moveLines(c.Consumer)
		}
		var r claimedRun
		var total, bytes int
		q := t.add(claimSQL, c.id, c.Types, c.Limit, c.MaxBytes, req.Token, micros(req.Duration), c.from, c.withKeys)
		each(q, []any{&r.seq, &r.mask, &r.lapses, &r.typ, &r.due, &total, &bytes}, func() {
			c.runs, c.total, c.bytes = append(c.runs, r), max(c.total, total), max(c.bytes, bytes)
		})
		into(t.add(keysWaitingSQL, c.id, c.withKeys), &c.keysWaiting)
	}
	return t.commitOn(ctx, conn)
}

// conclude updates what is remembered, and reports whether there may be more.
func (c *claim) conclude() (more bool) {
	full := c.total >= c.Limit || c.bytes >= c.MaxBytes
	c.mu.Lock()
	defer c.mu.Unlock()
	c.keyed = c.keyed || c.keysWaiting
	if c.cursor = (time.Time{}); full && c.total >= cursorFrom {
		c.cursor = time.UnixMicro(slices.MaxFunc(c.runs, func(a, b claimedRun) int { return cmp.Compare(a.due, b.due) }).due)
	}
	return full || c.keysWaiting || !c.from.IsZero()
}
