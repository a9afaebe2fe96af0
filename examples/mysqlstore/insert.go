package mysqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Flipping "touched" makes a write of a call that finds its work already done. Its commit
// then waits for the disk, which makes the earlier call's write durable too.
const addSubscription = `
	INSERT INTO msgflux_subscriptions (type, consumer) VALUES (?, ?)
	ON DUPLICATE KEY UPDATE touched = NOT touched`

// Subscribe implements [store.Store].
func (s *Store) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	add := &session{ctx: ctx, on: s.writes}
	for _, sub := range req.Add { // one at a time, so that two processes cannot deadlock
		add.exec(addSubscription, sub.Type, sub.Consumer)
	}
	read := &session{ctx: ctx, on: s.reads, err: add.err}
	all := query(read, func(sub *store.Subscription) []any { return []any{&sub.Type, &sub.Consumer} },
		`SELECT type, consumer FROM msgflux_subscriptions`)
	return store.SubscribeResult{All: all}, wrap(read.err)
}

// routes holds the consumers of each type.
type routes map[string][]string

// routes reads on a connection of its own. An application's transaction may have a snapshot
// from before the latest subscription.
func (s *Store) routes(ctx context.Context) (routes, error) {
	res, err := s.Subscribe(ctx, store.SubscribeRequest{})
	r := routes{}
	for _, sub := range res.All {
		r[sub.Type] = append(r[sub.Type], sub.Consumer)
	}
	return r, err
}

// Insert implements [store.Store].
func (s *Store) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	res, err := s.InsertLeased(ctx, store.LeasedInsertRequest{InsertRequest: req})
	return res.InsertResult, err
}

// InsertLeased implements [store.Leaser].
func (s *Store) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (res store.LeasedInsertResult, err error) {
	r, err := s.routes(ctx)
	if err != nil {
		return res, err
	}
	err = transact(ctx, s.writes, func(q *session) { res = insertLeased(q, r, req) })
	return res, err
}

func insert(q *session, r routes, msgs []store.Message) store.InsertResult {
	return insertLeased(q, r, store.LeasedInsertRequest{InsertRequest: store.InsertRequest{Messages: msgs}}).InsertResult
}

const addDeliveries = `INSERT INTO msgflux_deliveries (seq, consumer, type, size, token, made_at, due_at) VALUES %s`

func insertLeased(q *session, r routes, req store.LeasedInsertRequest) (res store.LeasedInsertResult) {
	routed := slices.DeleteFunc(slices.Clone(req.Messages), func(m store.Message) bool { return r[m.Type] == nil })
	placed := place(q, routed, sql.NullInt64{})
	offered, leased := map[string][]int{}, map[string][]int{}
	for _, offer := range req.Offers {
		offered[offer.Consumer] = offer.Messages
	}
	var deliveries [][]any
	for i, m := range req.Messages {
		p := cmp.Or(placed[m.ID], store.Placement{Status: store.Unrouted})
		if res.Placements = append(res.Placements, p); p.Status != store.Stored {
			continue
		}
		for _, consumer := range r[m.Type] {
			if _, ok := slices.BinarySearch(offered[consumer], i); ok {
				deliveries = append(deliveries, []any{p.Seq, consumer, m.Type, len(m.Payload), req.Token, req.Duration.Microseconds()})
				leased[consumer] = append(leased[consumer], i)
			} else {
				deliveries = append(deliveries, []any{p.Seq, consumer, m.Type, len(m.Payload), nil, 0})
				res.Waiting = append(res.Waiting, consumer)
			}
		}
	}
	lists(deliveries, "(?, ?, ?, ?, ?, "+now+", made_at + ?)", slices.Clone, func(list string, args []any) {
		q.exec(fmt.Sprintf(addDeliveries, list), args...)
	})
	for consumer, messages := range leased {
		res.Leased = append(res.Leased, store.Offer{Consumer: consumer, Messages: messages})
	}
	slices.Sort(res.Waiting)
	res.Waiting = slices.Compact(res.Waiting)
	return res
}

const messageColumns = `id, type, msg_key, headers, payload, encoding, published_at, nonce`

// The primary key decides who gets an id, and nothing looks for an id beforehand. After
// addMessages this transaction has written every one of the rows. So readHolders needs no
// lock, and sees them even through an old snapshot.
const (
	addMessages = `
		INSERT INTO msgflux_messages (` + messageColumns + `, writer, scheduled, state_at) VALUES %s
		ON DUPLICATE KEY UPDATE touched = NOT touched`
	readHolders = `
		SELECT id, type, msg_key, IF(writer = ?, NULL, payload), encoding, nonce, seq, writer, scheduled, cancelled
		FROM msgflux_messages FORCE INDEX (PRIMARY) WHERE id IN (%s)`
)

// maxBytes bounds the messages in one statement, unless it has only one.
const maxBytes = 4 << 20

// holder is the row that holds an id.
type holder struct {
	store.Message
	seq, writer          int64
	scheduled, cancelled bool
}

// place adds the messages whose ids are free, and returns each id's placement. With a due
// time it adds them as schedules.
func place(q *session, msgs []store.Message, due sql.NullInt64) map[string]store.Placement {
	writer, largest := rand.Int64(), 1
	for _, m := range msgs {
		largest = max(largest, len(m.Headers)+len(m.Payload))
	}
	for part := range slices.Chunk(msgs, max(1, maxBytes/largest)) {
		lists(part, "(?, ?, ?, ?, ?, ?, ?, ?, ?, ?, COALESCE(?, "+now+"))", func(m store.Message) []any {
			return []any{m.ID, m.Type, m.Key, m.Headers, m.Payload, m.Encoding, m.PublishedAt.UnixMicro(), m.Nonce, writer, due.Valid, due}
		}, func(list string, args []any) { q.exec(fmt.Sprintf(addMessages, list), args...) })
	}
	placed := make(map[string]store.Placement, len(msgs))
	lists(msgs, "?", messageID, func(list string, ids []any) {
		for _, h := range query(q, func(h *holder) []any {
			return []any{&h.ID, &h.Type, &h.Key, &h.Payload, &h.Encoding, &h.Nonce, &h.seq, &h.writer, &h.scheduled, &h.cancelled}
		}, fmt.Sprintf(readHolders, list), append([]any{writer}, ids...)...) {
			placed[h.ID] = h.placement(writer)
		}
	})
	return placed
}

func (h holder) placement(writer int64) store.Placement {
	if h.scheduled || h.cancelled {
		h.seq = 0 // a schedule has no Seq until it is promoted
	}
	if h.writer == writer {
		return store.Placement{Status: store.Stored, Seq: h.seq}
	}
	return store.Placement{
		Status: store.Duplicate, Seq: h.seq,
		HolderType: h.Type, HolderNonce: h.Nonce, HolderCancelled: h.cancelled, Holder: &h.Message,
	}
}

func messageID(m store.Message) []any { return []any{m.ID} }

// messageFields says where messageColumns go.
func messageFields(m *store.Message) []any {
	return []any{&m.ID, &m.Type, &m.Key, &m.Headers, &m.Payload, &m.Encoding, (*micros)(&m.PublishedAt), &m.Nonce}
}

// micros scans microseconds since 1970 into a time.
type micros time.Time

func (t *micros) Scan(column any) error {
	var n sql.NullInt64
	err := n.Scan(column)
	*t = micros(time.UnixMicro(n.Int64))
	return err
}
