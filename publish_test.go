package msgflux_test

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

func TestHandlerGetsMessageAndDelivery(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		var got record[*msgflux.Delivery]
		on(r, "c", s, func(ctx context.Context, p *ping) error {
			d, _ := msgflux.DeliveryFromContext(ctx)
			d.Headers["n"] = strconv.Itoa(p.N)
			got.add(&d)
			return nil
		})
		r.start().send(ping{7}, msgflux.WithHeader("tenant", "é"), msgflux.WithKey("k"))

		d := got.all()[0]
		id := uuid.MustParse(d.ID)
		equal(t, "id version", id.Version(), 7)
		equal(t, "id variant", id.Variant(), uuid.RFC4122)
		equal(t, "id time", time.Unix(id.Time().UnixTime()).Equal(time.Now()), true)
		equal(t, "delivery", strings.Join([]string{d.Type, d.Consumer, d.Key, d.Headers["tenant"], d.Headers["n"]}, " "), "msgflux_test.ping c k é 7")
		equal(t, "attempt", d.Attempt, 1)
		equal(t, "published at", d.PublishedAt.Equal(time.Now()), true)
		_, found := msgflux.DeliveryFromContext(t.Context())
		equal(t, "a delivery outside a handler", found, false)
	})
}

type ledgerEntry struct {
	Amount big.Int // marshals through a pointer only
	Tags   []string
}

func TestValuesAndPointersEncodeAlikeAndShareNothing(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithRetry(1, 0))
		var got record[string]
		on(r, "c", s, func(_ context.Context, e ledgerEntry) error {
			first := got.add(e.Amount.String()+e.Tags[0]) == 1
			if e.Tags[0] = "changed"; first {
				return errBoom
			}
			return nil
		})
		e := ledgerEntry{Amount: *big.NewInt(12), Tags: []string{"a"}}
		r.start().send(e)
		r.send(&e)
		got.want(t, "12a", "12a", "12a")
	})
}

type (
	measure   struct{ V float64 }
	explosive struct{ N int }
	badKey    struct{ N int }
)

func (explosive) MarshalJSON() ([]byte, error) { panic("cannot marshal") }
func (badKey) MessageKey() string              { return "\xff" }

func TestBadPublishIsRefusedAndHarmsNothing(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		got := r.collect("c", s)
		r.start()
		ctx := t.Context()
		var many []msgflux.PublishOption
		for i := range 65 {
			many = append(many, msgflux.WithHeader(strconv.Itoa(i), ""))
		}
		for part, err := range map[string]error{
			"message is nil":       r.Publish(ctx, nil),
			"nil *msgflux_test":    r.Publish(ctx, (*ping)(nil)),
			"NaN":                  r.Publish(ctx, measure{math.NaN()}),
			"cannot marshal":       r.Publish(ctx, explosive{}),
			"json.RawMessage":      r.Publish(ctx, json.RawMessage("\"\xff\"")),
			"MessageKey":           r.Publish(ctx, badKey{}),
			"anonymous":            r.Publish(ctx, map[string]int{}),
			"WithMaxPayloadSize":   r.Publish(ctx, blob{strings.Repeat("a", 64<<10)}),
			"WithID: the id is":    r.Publish(ctx, ping{}, msgflux.WithID("")),
			"NUL":                  r.Publish(ctx, ping{}, msgflux.WithID("a\x00")),
			"WithKey":              r.Publish(ctx, ping{}, msgflux.WithKey(strings.Repeat("k", 256))),
			"WithHeader: the name": r.Publish(ctx, ping{}, msgflux.WithHeader("", "v")),
			"UTF-8":                r.Publish(ctx, ping{}, msgflux.WithHeader("h", "\xff")),
			"past 64 headers":      r.Publish(ctx, ping{}, many...),
			"16384 bytes":          r.Publish(ctx, ping{}, msgflux.WithHeader("h", strings.Repeat("v", 16<<10))),
			"InTx":                 r.Publish(ctx, ping{}, msgflux.InTx(nil)),
			"option is nil":        r.Publish(ctx, ping{}, nil),
			"context is nil":       r.Publish(nil, ping{}), //nolint:staticcheck // The mistake under test.
			"msgflux_test.pong":    r.Publish(ctx, pong{}),
			"cannot take WithID":   msgflux.PublishBatch(ctx, r.Bus, pings(2), msgflux.WithID("a")),
			"message 1 of":         msgflux.PublishBatch(ctx, r.Bus, []*ping{{}, nil}),
			"no consumers":         msgflux.PublishBatch(ctx, r.Bus, []any{ping{}, pong{}}),
			"100001 messages":      msgflux.PublishBatch(ctx, r.Bus, pings(100_001)),
		} {
			says(t, err, part)
			equal(t, part+" is either invalid or unheard", errors.Is(err, msgflux.ErrInvalid), !errors.Is(err, msgflux.ErrNoConsumers))
		}
		is(t, r.Publish(ctx, blob{strings.Repeat("a", 64<<10)}), msgflux.ErrTooLarge)
		cancelled, cancel := context.WithCancel(ctx)
		cancel()
		is(t, r.Publish(cancelled, ping{}), context.Canceled)

		r.send(ping{1})
		got.want(t, 1)
	})
}

func TestCompressionAboveTheThreshold(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		var got record[int]
		on(r, "c", s, func(_ context.Context, b blob) error { got.add(len(b.Text)); return nil })
		on(r, "keeper", msgflux.AtLeastOnce, nothing[blob])
		r.start()
		for id, want := range map[string]struct{ text, low, high int }{"small": {4000, 4000, 4020}, "large": {60_000, 1, 1000}} {
			r.send(blob{strings.Repeat("a", want.text)}, msgflux.WithID(id))
			equal(t, "length received", got.all()[got.count()-1], want.text)
			found, err := r.admin().Find(t.Context(), store.FindRequest{ID: id, Limit: 1})
			ok(t, err)
			between(t, "bytes stored", len(found[0].Message.Payload), want.low, want.high)
		}
	})
}

func TestIDs(t *testing.T) {
	bubble(t, "a held id delivers nothing again, until it is purged", func(t *testing.T) {
		r := newRig(t, msgflux.WithPurge(time.Hour, time.Minute))
		durable, memory := r.collect("durable", msgflux.AtLeastOnce), r.collect("memory", msgflux.AtMostOnce)
		on(r, "durable", msgflux.AtLeastOnce, nothing[pong])
		r.start()
		for range 20 {
			go func() { ok(t, r.Publish(t.Context(), ping{1}, msgflux.WithID("a"))) }()
		}
		pass(59 * time.Minute)
		r.send(ping{1}, msgflux.WithID("a"))
		is(t, r.Publish(t.Context(), ping{2}, msgflux.WithID("a")), msgflux.ErrDuplicate)
		is(t, r.Publish(t.Context(), pong{}, msgflux.WithID("a")), msgflux.ErrDuplicate)
		pass(3 * time.Minute)
		r.send(ping{3}, msgflux.WithID("a"))
		durable.want(t, 1, 3)
		memory.want(t, 1, 3)
	})
	bubble(t, "without a durable consumer it only names the message", func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", msgflux.AtMostOnce)
		r.start().send(ping{1}, msgflux.WithID("a"))
		r.send(ping{2}, msgflux.WithID("a"))
		got.want(t, 1, 2)
	})
}

func TestPublishBatch(t *testing.T) {
	bubble(t, "larger than the buffer and the channel", func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxBufferedMessages(10), msgflux.WithChannelCapacity(3))
		durable := r.collect("durable", msgflux.AtLeastOnce)
		memory, release := r.stall("memory", msgflux.AtMostOnce, msgflux.WithConcurrency(1))
		r.start()
		is(t, msgflux.PublishBatch(t.Context(), r.Bus, pings(4), msgflux.NoWait()), msgflux.ErrFull)
		ok(t, msgflux.PublishBatch(t.Context(), r.Bus, []ping{}))

		done := make(chan error)
		go func() { done <- msgflux.PublishBatch(t.Context(), r.Bus, pings(500)) }()
		pass(time.Second)
		equal(t, "durable copies while the channel is full", durable.count(), 500)
		release()
		ok(t, <-done)
		equal(t, "memory copies", memory.count(), 500)
		equal(t, "in order", slices.IsSorted(memory.all()), true)
	})
	bubble(t, "cancelled while feeding", func(t *testing.T) {
		r := rigOn(t, nil, msgflux.WithChannelCapacity(3))
		got, release := r.stall("c", msgflux.AtMostOnce, msgflux.WithConcurrency(1))
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		says(t, msgflux.PublishBatch(ctx, r.start().Bus, pings(10)), "only its first 4")
		release()
		got.want(t, 0, 1, 2, 3)
		equal(t, "drops", r.drops.count(), 6)
	})
}

func TestPublishReachesAConsumerAsSoonAsItsStartReturns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		old, f := faultyRig(t)
		memory := old.collect("memory", msgflux.AtMostOnce)
		old.start().send(ping{1})

		next := rigOn(t, f.Store)
		durable := next.collect("durable", msgflux.AtLeastOnce)
		next.start()
		// A store that fails for a moment is no reason to confirm a message without storing it.
		f.fail()
		time.AfterFunc(100*time.Millisecond, func() { f.set(nil) })
		old.send(ping{3})
		pass(time.Second)
		memory.want(t, 1, 3)
		durable.want(t, 3)
	})
}

func TestAtMostOncePublishesRarelyAskTheStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		got := r.collect("c", msgflux.AtMostOnce)
		r.start()
		var calls record[string]
		f.set(func(_ context.Context, method string, call func() error) error { calls.add(method); return call() })
		for range 900 {
			r.send(ping{})
			time.Sleep(time.Millisecond)
		}
		equal(t, "handled", got.count(), 900)
		between(t, "calls to the store", calls.count(), 1, 40)
	})
}
