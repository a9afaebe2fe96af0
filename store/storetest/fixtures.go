package storetest

import (
	"bytes"
	"fmt"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// The consumers and message types of most cases.
const (
	billing = "billing"
	email   = "email"

	placed  = "shop.OrderPlaced"
	shipped = "shop.OrderShipped"
	unheard = "shop.Unheard" // has no subscription, unless a case adds one
)

// large is the size of an insert that fills several rows, and part of another,
// in a store that packs up to 64 deliveries into one.
const large = 150

// awkward holds distinct names that a collation, a pattern, a quoting scheme or
// a short column would confuse.
var awkward = []string{
	"name", "Name", "name ", " name", "n_me", "n%", "%", `na\me`, `\`, `'`, `"`, "a,b", "{}", "NULL", "a\nb", "?", "$1",
	"1", "01", "1.0", "\u00e9", "e\u0301", "\U0001F4E6", "\U0001F4E7",
	strings.Repeat("x", store.MaxNameBytes-1) + "a",
	strings.Repeat("x", store.MaxNameBytes-1) + "b",
	strings.Repeat("\u65e5", store.MaxNameBytes/3),
}

// The ends of the range of times.
var (
	firstTime = time.Date(1, 1, 1, 0, 0, 0, 1000, time.UTC)
	lastTime  = time.Date(9999, 12, 31, 23, 59, 59, 999999000, time.UTC)
)

// fromNow is a time in whole microseconds.
func fromNow(d time.Duration) time.Time { return time.Now().Add(d).Truncate(time.Microsecond) }

func msg(id string) store.Message { return typed(id, placed) }

func typed(id, typ string) store.Message {
	return store.Message{
		ID: id, Type: typ,
		Headers: []byte("headers of " + id), Payload: []byte("payload of " + id),
		PublishedAt: time.Date(2026, 3, 1, 12, 0, 0, 123456000, time.UTC),
	}
}

func keyed(id, key string) store.Message { return withKey(msg(id), key) }

func withKey(m store.Message, key string) store.Message {
	m.Key = key
	return m
}

func withNonce(m store.Message, nonce int64) store.Message {
	m.Nonce = nonce
	return m
}

// rich is a message with every field set.
func rich(id string) store.Message {
	m := withTenant(withNonce(keyed(id, "key of "+id), -1<<62-1), "tenant of "+id)
	m.Payload, m.Encoding = []byte{0, 0xff, '\'', '\\', 0}, 200
	return m
}

// batch returns n messages whose ids fall, so that id order is not Seq order.
func batch(prefix string, n int) []store.Message {
	msgs := make([]store.Message, n)
	for i := range msgs {
		msgs[i] = msg(fmt.Sprintf("%s%04d", prefix, n-i))
	}
	return msgs
}

func keyedBatch(key string, n int) []store.Message {
	return each(batch(key+"-", n), func(m store.Message) store.Message { return withKey(m, key) })
}

func ids(msgs []store.Message) []string {
	return each(msgs, func(m store.Message) string { return m.ID })
}

func deliveredIDs(ds []store.Delivery) []string {
	return each(ds, func(d store.Delivery) string { return d.Message.ID })
}

func leases(ds ...store.Delivery) []store.Lease {
	return each(ds, func(d store.Delivery) store.Lease { return d.Lease })
}

func refs(ds ...store.Delivery) []store.DeliveryRef {
	return each(ds, func(d store.Delivery) store.DeliveryRef {
		return store.DeliveryRef{Seq: d.Lease.Seq, Consumer: d.Lease.Consumer}
	})
}

func statuses(placements []store.Placement) []string {
	return each(placements, func(pl store.Placement) string { return statusName(pl.Status) })
}

// withoutHolder makes placements comparable. Holder has cases of its own.
func withoutHolder(pl store.Placement) store.Placement {
	pl.Holder = nil
	return pl
}

// The names of the statuses, which read better in a failure than their numbers.
const (
	stored    = "Stored"
	duplicate = "Duplicate"
	unrouted  = "Unrouted"
)

func statusName(s store.Status) string {
	if s < store.Stored || s > store.Unrouted {
		return fmt.Sprintf("Status(%d)", s)
	}
	return []string{stored, duplicate, unrouted}[s-store.Stored]
}

// intact requires that a message came back as it went in.
func (p *probe) intact(got, want store.Message) {
	p.t.Helper()
	what := fmt.Sprintf("message %q came back, and its", want.ID)
	same(p, what+" ID", got.ID, want.ID)
	same(p, what+" Type", got.Type, want.Type)
	same(p, what+" Key", got.Key, want.Key)
	p.sameTenant(what+" Tenant", got, want)
	same(p, what+" Encoding", got.Encoding, want.Encoding)
	same(p, what+" Nonce", got.Nonce, want.Nonce)
	same(p, what+" TTL", got.TTL, want.TTL)
	p.sameTime(what+" PublishedAt", got.PublishedAt, want.PublishedAt)
	p.require(bytes.Equal(got.Headers, want.Headers), "%s Headers are %.60q, want %.60q", what, got.Headers, want.Headers)
	p.require(bytes.Equal(got.Payload, want.Payload), "%s Payload is %.60q (%d bytes), want %.60q (%d bytes)",
		what, got.Payload, len(got.Payload), want.Payload, len(want.Payload))
}

// sameTenant asks nothing of a store without Sharing, which need not keep tenants.
func (p *probe) sameTenant(what string, got, want store.Message) {
	p.t.Helper()
	if p.caps.Sharing != nil {
		same(p, what, got.Tenant, want.Tenant)
	}
}

func (p *probe) sameTime(what string, got, want time.Time) {
	p.t.Helper()
	p.require(got.Equal(want), "%s is %v, want %v", what, got.UTC(), want.UTC())
}

// roughly requires a duration to be close to another, which catches wrong units.
func (p *probe) roughly(what string, got, want time.Duration) {
	p.t.Helper()
	p.require(got > 0 && (got-want).Abs() < 2*patience, "%s is %v, want about %v", what, got, want)
}

// about requires a time to be close to now plus d, which catches wrong units and zones.
func (p *probe) about(what string, got time.Time, d time.Duration) {
	p.t.Helper()
	want := time.Now().Add(d)
	p.require(got.Sub(want).Abs() < 2*patience, "%s is %v, want about %v", what, got.UTC(), want.UTC())
}
