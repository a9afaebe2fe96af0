package pgstore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

// Both statements take ranges of message numbers, one for each block. OFFSET 0 makes
// the planner probe the index once for each range.
const (
	fetchSQL = `
		SELECT m.seq, m.published, m.nonce, m.encoding, m.id, coalesce(m.key, ''), coalesce(m.tenant, ''), m.headers, m.payload,
			coalesce(m.ttl, 0), (extract(epoch FROM m.due_at) * 1000000)::bigint
		FROM unnest(@lows::bigint[], @highs::bigint[], @masks::bigint[]) r(low, high, mask), LATERAL (
			SELECT * FROM {schema}.messages m WHERE m.seq BETWEEN r.low AND r.high AND (r.mask >> (m.seq & 63)::int) & 1 = 1 OFFSET 0
		) m`
	pastsSQL = `
		SELECT p.* FROM unnest(@lows::bigint[], @highs::bigint[]) r(low, high), LATERAL (
			SELECT seq, consumer, attempts, failures, false, false FROM {schema}.history WHERE seq BETWEEN r.low AND r.high
			UNION ALL
			SELECT seq, consumer, attempts, 0, true, false FROM {schema}.tx_completions WHERE seq BETWEEN r.low AND r.high
			OFFSET 0
		) p
		UNION ALL
		SELECT seq, consumer, 0, 0, false, true FROM {schema}.cancellations
		WHERE consumer = ANY (@consumers::bigint[]) AND token <> @token::bigint
			AND seq BETWEEN (@lows::bigint[])[1] AND (@highs::bigint[])[cardinality(@highs::bigint[])]`
)

type deliveryKey struct{ seq, consumer int64 }

// past is what earlier dispatches have left of a delivery.
type past struct {
	counts    store.Counts
	completed bool
	cancelled bool // it was marked under an earlier lease
}

// fetch reads the messages of leased runs, each once however many consumers want it.
func (s *Store) fetch(ctx context.Context, conn *pgxpool.Conn, token int64, claims []*claim, res *store.ClaimResult) error {
	masks, total := map[int64]int64{}, 0
	for _, c := range claims {
		total += c.total
		for _, r := range c.runs {
			masks[blockOf(r.seq)] |= r.mask
		}
	}
	if total == 0 {
		return nil
	}
	msgs, pasts, err := s.read(ctx, conn, masks, total, params{"token": token, "consumers": column(claims, func(c *claim) int64 { return c.id })})
	if err != nil {
		return err
	}

	res.Deliveries = make([]store.Delivery, 0, total)
	var withheld []store.Outcome
	for _, c := range claims {
		before := len(withheld)
		open := int64(-1) // the batch of the last delivery that was added
		for _, e := range c.inOrder() {
			lease := store.Lease{Consumer: c.Consumer, Seq: e.seq, Token: token}
			p := pasts[deliveryKey{e.seq, c.id}]
			p.counts.Lapses = e.run.lapses
			i, found := slices.BinarySearchFunc(msgs, e.seq, func(m fetched, seq int64) int { return cmp.Compare(m.seq, seq) })
			switch {
			case p.completed || !found:
				// Its handler committed the completion, and died before the run was told.
				withheld = append(withheld, store.Outcome{Lease: lease, Action: store.Complete})
			case p.cancelled:
				// This ends it, as any outcome but a completion would.
				withheld = append(withheld, store.Outcome{Lease: lease, Action: store.Release, Counts: p.counts})
			case e.run.expiresIn != nil && *e.run.expiresIn <= 0:
				// No sweep has run yet, or it expired just after the sweep.
				withheld = append(withheld, store.Outcome{Lease: lease, Action: store.Expire, Counts: p.counts})
			case e.run.outOfTurn:
				// It must take its place in its key's line first.
				withheld = append(withheld, store.Outcome{Lease: lease, Action: store.Release, Counts: p.counts})
			default:
				msg := msgs[i].Message
				msg.Type = e.run.typ
				res.Deliveries = append(res.Deliveries, store.Delivery{
					Lease: lease, Message: msg, Counts: p.counts, ProbesConsumer: c.gate.held, ProbesTenant: e.run.probesTenant,
					ExpiresIn: timeLeft(e.run.expiresIn), Waited: durationOf(e.run.waited), Joins: c.batch() > 1 && e.key == open,
				})
				open = e.key
			}
		}
		if len(withheld) > before && !slices.Contains(res.More, c.Consumer) {
			res.More = append(res.More, c.Consumer)
		}
	}
	s.withhold(ctx, withheld, res)
	return nil
}

// withhold settles leased deliveries that must not run. If that fails, they lapse and
// come here again.
func (s *Store) withhold(ctx context.Context, outcomes []store.Outcome, res *store.ClaimResult) {
	if len(outcomes) == 0 {
		return
	}
	settled, err := s.Settle(ctx, store.SettleRequest{Outcomes: outcomes})
	for _, o := range outcomes {
		if err == nil && o.Action == store.Expire && !slices.Contains(settled.Stale, o.Lease) {
			countExpired(res, o.Lease.Consumer, 1)
		}
	}
}

// storedMessage is a message as statements return it.
type storedMessage struct {
	store.Message
	published, ttl int64
	dueAt          *int64
	encoding       int16
}

// columns returns where to scan the columns that fetchSQL has after seq.
func (m *storedMessage) columns() []any {
	return []any{&m.published, &m.Nonce, &m.encoding, &m.ID, &m.Key, &m.Tenant, &m.Headers, &m.Payload, &m.ttl, &m.dueAt}
}

func (m *storedMessage) message() store.Message {
	m.PublishedAt, m.Encoding, m.TTL, m.DueAt = time.UnixMicro(m.published), uint8(m.encoding), durationOf(m.ttl), timeOrZero(m.dueAt)
	return m.Message
}

type fetched struct {
	seq int64
	store.Message
}

// read returns the messages that the masks name, by rising number, and their pasts. It adds
// its ranges to the claim's token and consumers.
func (s *Store) read(ctx context.Context, conn *pgxpool.Conn, masks map[int64]int64, sizeHint int, ranges params) ([]fetched, map[deliveryKey]past, error) {
	blocks := slices.Sorted(maps.Keys(masks))
	ranges["lows"] = column(blocks, func(b int64) int64 { return firstOf(b, masks[b]) })
	ranges["highs"] = column(blocks, func(b int64) int64 { return lastOf(b, masks[b]) })
	ranges["masks"] = column(blocks, func(b int64) int64 { return masks[b] })
	t := s.begin(relaxed)

	msgs := make([]fetched, 0, sizeHint)
	var seq int64
	var m storedMessage
	each(t.add(fetchSQL, ranges), append([]any{&seq}, m.columns()...), func() { msgs = append(msgs, fetched{seq, m.message()}) })

	pasts := map[deliveryKey]past{}
	var key deliveryKey
	var p past
	each(t.add(pastsSQL, ranges), []any{&key.seq, &key.consumer, &p.counts.Attempts, &p.counts.Failures, &p.completed, &p.cancelled}, func() {
		known := pasts[key]
		if !p.completed && !p.cancelled {
			known.counts = p.counts
		}
		known.completed, known.cancelled = known.completed || p.completed, known.cancelled || p.cancelled
		pasts[key] = known
	})
	if err := t.commitOn(ctx, conn); err != nil {
		return nil, nil, err
	}
	slices.SortFunc(msgs, func(a, b fetched) int { return cmp.Compare(a.seq, b.seq) })
	return msgs, pasts, nil
}

type claimedSeq struct {
	seq, key int64
	run      *claimedRun
}

// inOrder lists a claim's deliveries in the order to run them.
func (c *claim) inOrder() []claimedSeq {
	list := make([]claimedSeq, 0, c.total)
	for i, r := range c.runs {
		for seq := range seqsOf(blockOf(r.seq), r.mask) {
			list = append(list, claimedSeq{seq, r.key, &c.runs[i]})
			r.key += r.step
		}
	}
	if c.batch() > 1 {
		c.keyByBatch(list)
	}
	slices.SortFunc(list, func(a, b claimedSeq) int { return cmp.Or(cmp.Compare(a.key, b.key), cmp.Compare(a.seq, b.seq)) })
	return list
}
