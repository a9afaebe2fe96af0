package admin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/store"
)

// Messages come with their payloads, so fewer fit in an answer than in a list.
const (
	defaultMessages = 20
	maxMessages     = 100
	// maxSkipped bounds the messages that a cursor has the store read again.
	maxSkipped = 1000
)

// Message is a stored message and what each consumer has made of it. Its
// payload and headers are the caller's to change.
type Message struct {
	ID, Type, Key string
	// Tenant is empty for a message without one.
	Tenant      string
	PublishedAt time.Time
	// DueAt is when a scheduled or periodic message, or one with a TTL, was or will be
	// first due. It is zero for any other. The message expires TTL later, unless that is zero.
	DueAt time.Time
	TTL   time.Duration

	// Payload is the message's JSON. If that cannot be read, PayloadErr says why
	// and Payload holds the bytes as they are stored.
	Payload    []byte
	PayloadErr error
	// Codec names the codec that wrote the payload, and is empty for JSON. Only the
	// application can read such a payload, so PayloadErr is set too.
	Codec string
	// Size is the payload's length in bytes, before compression.
	Size int
	// Headers is nil if there are none, or if HeadersErr says that they cannot
	// be read.
	Headers    map[string]string
	HeadersErr error

	// ScheduledFor is the due time of a waiting schedule, and otherwise zero.
	ScheduledFor time.Time
	// Cancelled is set for a cancelled schedule.
	Cancelled bool
	// Deliveries has one entry for each durable consumer, finished or not.
	Deliveries []store.DeliveryStatus

	// Cursor, as that of the same query, continues the search after this message. It is
	// empty past the 1,000th message of a store that lacks [store.Inspector].
	Cursor string
}

// Query selects messages by id, by key or by either. To look up text that may be
// one or the other, put it in both fields.
type Query struct {
	ID  string
	Key string
	// Limit is the most messages to return: 20 if zero, and at most 100.
	Limit int
	// Cursor is empty for the first page, and then the last [Message.Cursor] of the page before.
	Cursor string
}

// Find returns the message with the query's id, then those with its key, newest
// first, and whether the limit left some out. Finished messages are found until
// they are purged. Space around pasted text is ignored unless a message has it.
// Finding nothing is [ErrNotFound].
func (c *Client) Find(ctx context.Context, q Query) (msgs []Message, more bool, err error) {
	limit, err := checkLimit(q.Limit, defaultMessages, maxMessages)
	if err = cmp.Or(err, checkName("id", q.ID), checkName("key", q.Key)); err != nil {
		return nil, false, err
	}
	if q.ID == "" && q.Key == "" {
		return nil, false, fmt.Errorf("%w: give an id or a key", ErrInvalid)
	}
	q.Limit = limit + 1
	msgs, err = c.search(ctx, q)
	trimmed := q
	trimmed.ID, trimmed.Key = strings.TrimSpace(q.ID), strings.TrimSpace(q.Key)
	if err == nil && len(msgs) == 0 && trimmed != q {
		msgs, err = c.search(ctx, trimmed)
	}
	if err != nil {
		return nil, false, err
	}
	if len(msgs) == 0 {
		return nil, false, q.notFound()
	}
	return msgs[:min(len(msgs), limit)], len(msgs) > limit, nil
}

func (q Query) notFound() error {
	return fmt.Errorf("%w: no message has %s; finished ones are kept only until they are purged", ErrNotFound, q.describe())
}

func (q Query) describe() string {
	switch {
	case q.Key == "":
		return fmt.Sprintf("the id %q", q.ID)
	case q.ID == "":
		return fmt.Sprintf("the key %q", q.Key)
	case q.ID == q.Key:
		return fmt.Sprintf("the id or key %q", q.ID)
	}
	return fmt.Sprintf("the id %q or the key %q", q.ID, q.Key)
}

// A position among a key's messages is a Seq, where the store can start from one. It is
// otherwise a number of messages to skip, as it is among schedules, which have no Seq.
const (
	bySeq  = "seq"
	bySkip = "skip"
)

func (c *Client) search(ctx context.Context, q Query) (msgs []Message, err error) {
	at, _, err := Page{Cursor: q.Cursor}.open(keyList)
	if err != nil {
		return nil, err
	}
	req, skip := store.FindRequest{Key: q.Key}, 0
	switch {
	case at.name == bySeq && at.number > 0 && c.inspector != nil:
		req.Before = at.number
	case at.name == bySkip && at.number >= 0 && at.number <= maxSkipped:
		skip = int(at.number)
	case q.Cursor != "":
		return nil, errCursor
	case q.ID != "":
		found, err := c.find(ctx, store.FindRequest{ID: q.ID, Limit: 1})
		if err != nil {
			return nil, err
		}
		for _, status := range found {
			msgs = append(msgs, decode(status, position{0, bySkip}.cursor(keyList)))
		}
	}
	if q.Key == "" {
		return msgs, nil
	}
	req.Limit = skip + q.Limit + 1 // one of them may be the message with the id
	found, err := c.find(ctx, req)
	for i := skip; i < len(found) && len(msgs) < q.Limit; i++ {
		if found[i].Message.ID != q.ID {
			msgs = append(msgs, decode(found[i], c.cursorAfter(found[i], i+1)))
		}
	}
	return msgs, err
}

func (c *Client) cursorAfter(status store.MessageStatus, place int) string {
	switch {
	case c.inspector != nil && status.Seq > 0:
		return position{status.Seq, bySeq}.cursor(keyList)
	case place <= maxSkipped:
		return position{int64(place), bySkip}.cursor(keyList)
	case c.inspector != nil: // the remaining schedules are passed over
		return position{math.MaxInt64, bySeq}.cursor(keyList)
	}
	return ""
}

func (c *Client) find(ctx context.Context, req store.FindRequest) ([]store.MessageStatus, error) {
	return call(ctx, "find messages", c.admin.Find, req)
}

func decode(status store.MessageStatus, cursor string) Message {
	stored := status.Message
	msg := Message{
		ID: stored.ID, Type: stored.Type, Key: stored.Key, Tenant: stored.Tenant, PublishedAt: stored.PublishedAt,
		DueAt: stored.DueAt, TTL: stored.TTL, Cursor: cursor,
		Codec: codec.NameOf(stored.Payload, stored.Encoding), Size: codec.Size(stored.Payload, stored.Encoding),
		ScheduledFor: status.ScheduledFor, Cancelled: status.Cancelled, Deliveries: slices.Clone(status.Deliveries),
	}
	msg.Headers, msg.HeadersErr = codec.UnpackHeaders(stored.Headers)

	if msg.Codec != "" {
		msg.Payload, msg.PayloadErr = bytes.Clone(stored.Payload), fmt.Errorf("payload was written by the codec %q", msg.Codec)
		return msg
	}
	payload, err := codec.Unpack(stored.Payload, stored.Encoding)
	if err == nil && (!json.Valid(payload) || !utf8.Valid(payload)) {
		err = errors.New("payload is not valid JSON")
	}
	if err != nil {
		payload, msg.PayloadErr = stored.Payload, err
	}
	if err != nil || stored.Encoding == codec.Plain {
		payload = bytes.Clone(payload) // memstore returns the bytes that it keeps
	}
	msg.Payload = payload
	return msg
}
