package admin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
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
)

// Message is a stored message and what each consumer has made of it. Its
// payload and headers are the caller's to change.
type Message struct {
	ID, Type, Key string
	// Tenant is empty for a message without one.
	Tenant      string
	PublishedAt time.Time

	// Payload is the message's JSON. If that cannot be read, PayloadErr says why
	// and Payload holds the bytes as they are stored.
	Payload    []byte
	PayloadErr error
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
}

// Query selects messages by id, by key or by either. To look up text that may be
// one or the other, put it in both fields.
type Query struct {
	ID  string
	Key string
	// Limit is the most messages to return: 20 if zero, and at most 100.
	Limit int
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
	found, err := c.find(ctx, q.ID, q.Key, limit+1)
	if id, key := strings.TrimSpace(q.ID), strings.TrimSpace(q.Key); err == nil && len(found) == 0 && (id != q.ID || key != q.Key) {
		found, err = c.find(ctx, id, key, limit+1)
	}
	if err != nil {
		return nil, false, err
	}
	if len(found) == 0 {
		return nil, false, fmt.Errorf("%w: no message has %s; finished ones are kept only until they are purged", ErrNotFound, q.describe())
	}
	for _, status := range found[:min(len(found), limit)] {
		msgs = append(msgs, decode(status))
	}
	return msgs, len(found) > limit, nil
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

func (c *Client) find(ctx context.Context, id, key string, limit int) ([]store.MessageStatus, error) {
	var found []store.MessageStatus
	for _, req := range []store.FindRequest{{ID: id, Limit: 1}, {Key: key, Limit: limit}} {
		if req.ID == "" && req.Key == "" {
			continue
		}
		statuses, err := call(ctx, "find messages", c.admin.Find, req)
		if err != nil {
			return nil, err
		}
		for _, status := range statuses {
			if len(found) == 0 || status.Message.ID != found[0].Message.ID {
				found = append(found, status)
			}
		}
	}
	return found, nil
}

func decode(status store.MessageStatus) Message {
	stored := status.Message
	msg := Message{
		ID: stored.ID, Type: stored.Type, Key: stored.Key, Tenant: stored.Tenant, PublishedAt: stored.PublishedAt,
		ScheduledFor: status.ScheduledFor, Cancelled: status.Cancelled, Deliveries: slices.Clone(status.Deliveries),
	}
	msg.Headers, msg.HeadersErr = codec.UnpackHeaders(stored.Headers)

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
