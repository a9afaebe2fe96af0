package msgflux_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
)

type (
	newOrder struct {
		ID   string
		Note string `json:",omitempty"`
	}
	refund  struct{ newOrder }
	stamped struct {
		time.Time
		Order string
	}
	failedOrder struct {
		Order string
		Cause error
	}

	// Other programs' types that are stored under newOrder's name.
	newUser   struct{ Email string }
	orderCopy struct {
		ID    string `json:",omitempty"`
		Added int    `json:",omitempty"`
	}
	numberedOrder struct{ ID json.Number }
)

func (newOrder) MessageType() string      { return "created" }
func (newUser) MessageType() string       { return "created" }
func (orderCopy) MessageType() string     { return "created" }
func (numberedOrder) MessageType() string { return "created" }
func (o *newOrder) MessageKey() string    { return o.ID }

func TestMessageThatWouldNotArriveWholeIsRefused(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		says(t, msgflux.Register(r.Bus, "c", s, nothing[refund]), "msgflux_test.refund: it inherits MessageType")
		says(t, msgflux.Register(r.Bus, "c", s, nothing[*failedOrder]), "msgflux_test.failedOrder: field Cause")
		says(t, msgflux.Every(r.Bus, "e", "@daily", func(time.Time) stamped { return stamped{} }), "field Order")
		var got record[blob]
		on(r, "c", s, func(_ context.Context, b blob) error { got.add(b); return nil })
		r.start()
		for part, msg := range map[string]any{
			"inherits MessageType": refund{},
			"field Order":          stamped{},
			"field Cause":          failedOrder{"a", errBoom},
			"blob: field Text":     blob{"\xff"},
		} {
			err := r.Publish(t.Context(), msg)
			says(t, err, part)
			is(t, err, msgflux.ErrInvalid)
		}
		r.send(blob{"\ufffd"})
		got.want(t, blob{"\ufffd"})
	})
}

// orderConsumer starts a durable consumer of newOrder, and a second bus on its store.
func orderConsumer(t *testing.T, opts ...msgflux.ConsumerOption) (consumer, publisher *rig, got *record[newOrder]) {
	consumer, got = newRig(t), new(record[newOrder])
	on(consumer, "c", msgflux.AtLeastOnce, func(_ context.Context, o newOrder) error { got.add(o); return nil }, opts...)
	return consumer.start(), rigOn(t, consumer.store).start(), got
}

func TestWrongMessageIsBuriedWithoutItsValues(t *testing.T) {
	const card = "4111111111111111"
	for reason, msg := range map[string]any{
		"none of the type's fields": newUser{card},
		"field ID is a JSON number": numberedOrder{card},
	} {
		bubble(t, reason, func(t *testing.T) {
			consumer, publisher, got := orderConsumer(t)
			publisher.send(msg)
			pass(time.Minute)
			got.want(t)
			cause := consumer.lost(msgflux.AtLeastOnce)
			contains(t, cause, reason)
			contains(t, cause, "msgflux_test.newOrder")
			equal(t, "quotations", strings.Count(cause, card)+consumer.log.count(card), 0)
		})
	}
}

func TestPublisherMayHaveItsOwnCopyOfTheType(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, publisher, got := orderConsumer(t, msgflux.WithConcurrency(1))
		publisher.send(orderCopy{})
		publisher.send(orderCopy{ID: "a", Added: 1})
		pass(time.Minute)
		got.want(t, newOrder{}, newOrder{ID: "a"})
	})
}

func TestMessageThatShouldHaveAKeyDoesNotRunWithoutOne(t *testing.T) {
	for name, option := range map[string]msgflux.ConsumerOption{"Ordered": msgflux.Ordered(), "LatestOnly": msgflux.LatestOnly()} {
		bubble(t, name, func(t *testing.T) {
			consumer, publisher, got := orderConsumer(t, option, msgflux.WithConcurrency(1))
			publisher.send(orderCopy{ID: "a"})
			publisher.send(orderCopy{ID: "b"}, msgflux.WithKey("b"))
			pass(time.Minute)
			publisher.send(orderCopy{})
			pass(time.Minute)
			got.want(t, newOrder{ID: "b"}, newOrder{})
			contains(t, consumer.lost(msgflux.AtLeastOnce), "add that method to the publisher's copy of the type, or pass WithKey")
		})
	}
}
