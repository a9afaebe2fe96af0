package msgfluxtest

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/msgtype"
	"github.com/msgflux-go/msgflux/store"
)

// Published returns the messages of type T that the bus has accepted so far, oldest
// first, from the test, its handlers and Every. It leaves out what was scheduled,
// refused, rolled back or skipped as a duplicate. A message published in a
// transaction is there after the commit and [Harness.RunUntilIdle].
func Published[T any](h *Harness) []T {
	h.t.Helper()
	name := typeName[T](h)
	var msgs []T
	for _, msg := range snapshot(h.spy, &h.spy.published) {
		if msg.Type == name {
			msgs = append(msgs, decode[T](h, msg))
		}
	}
	return msgs
}

// Schedule is a scheduled message that is still waiting.
type Schedule[T any] struct {
	ID      string
	At      time.Time
	Message T
}

// Scheduled returns the schedules of type T that are neither cancelled nor on
// their way, soonest first.
func Scheduled[T any](h *Harness) []Schedule[T] {
	h.t.Helper()
	ctx, admin := context.Background(), h.spy.caps.Admin
	waiting, err := admin.Schedules(ctx, store.SchedulesRequest{Type: typeName[T](h), Limit: math.MaxInt})
	h.check(err)
	var schedules []Schedule[T]
	for _, s := range waiting {
		found, err := admin.Find(ctx, store.FindRequest{ID: s.ID, Limit: 1})
		h.check(err)
		for _, m := range found {
			schedules = append(schedules, Schedule[T]{ID: s.ID, At: s.At, Message: decode[T](h, m.Message)})
		}
	}
	return schedules
}

// Drop is a message that an at-most-once consumer lost.
type Drop[T any] struct {
	ID, Consumer string
	// Message is zero if the payload does not decode into T.
	Message T
	Reason  msgflux.DropReason
	// Err is the handler's last error, or whatever else caused the loss. It may be
	// nil.
	Err error
}

// Dropped returns the losses of type T so far, oldest first.
func Dropped[T any](h *Harness) []Drop[T] {
	h.t.Helper()
	name := typeName[T](h)
	var drops []Drop[T]
	for _, d := range snapshot(h.spy, &h.spy.dropped) {
		if d.msg.Type == name {
			drops = append(drops, Drop[T]{
				ID: d.msg.ID, Consumer: d.consumer, Message: decodeOrZero[T](h, d.msg), Reason: msgflux.DropReason(d.reason), Err: d.err,
			})
		}
	}
	return drops
}

// DeadLetter is a message that an at-least-once consumer gave up.
type DeadLetter[T any] struct {
	ID, Consumer string
	// Message is zero if the payload does not decode into T.
	Message T
	// Attempts counts the handler's calls, and Error is the text of its last error.
	Attempts int
	Error    string
}

// DeadLetters returns the messages of type T that have become dead letters so far,
// oldest first, even if they have been replayed, discarded or superseded since.
// Those that it returns are expected: any other fails the test when it ends.
func DeadLetters[T any](h *Harness) []DeadLetter[T] {
	h.t.Helper()
	name := typeName[T](h)
	var letters []DeadLetter[T]
	for i, d := range snapshot(h.spy, &h.spy.dead) {
		if d.msg.Type != name {
			continue
		}
		h.spy.mu.Lock()
		h.spy.dead[i].expected = true
		h.spy.mu.Unlock()
		letters = append(letters, DeadLetter[T]{
			ID: d.msg.ID, Consumer: d.outcome.Lease.Consumer, Message: decodeOrZero[T](h, d.msg),
			Attempts: d.outcome.Counts.Attempts, Error: d.outcome.Error,
		})
	}
	return letters
}

func (h *Harness) reportUnexpected() {
	h.t.Helper()
	var lines []string
	for _, d := range snapshot(h.spy, &h.spy.dead) {
		if d.expected {
			continue
		}
		payload, err := codec.Unpack(d.msg.Payload, d.msg.Encoding)
		h.check(err)
		if name := codec.NameOf(d.msg.Payload, d.msg.Encoding); name != "" {
			payload = fmt.Appendf(nil, "(written by the codec %q)", name)
		}
		lines = append(lines, fmt.Sprintf("consumer %q gave up %s %.200s at attempt %d: %q",
			d.outcome.Lease.Consumer, d.msg.Type, payload, d.outcome.Counts.Attempts, d.outcome.Error))
	}
	if len(lines) > 0 {
		h.t.Errorf("msgfluxtest: unexpected dead letters; if the test means to cause them, read them with DeadLetters:%s", list(lines))
	}
}

// snapshot copies one of the spy's records, so that user code runs without its lock.
func snapshot[E any](s *spy, record *[]E) []E {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(*record)
}

func typeName[T any](h *Harness) string {
	h.t.Helper()
	mt, err := msgtype.Examine(reflect.TypeFor[T]())
	h.check(err)
	return mt.Name
}

func decode[T any](h *Harness, stored store.Message) T {
	h.t.Helper()
	var msg T
	if err := h.spy.bus.Decode(&stored, &msg); err != nil {
		h.t.Fatalf("msgfluxtest: message %q does not decode into %v: %v", stored.ID, reflect.TypeFor[T](), err)
	}
	return msg
}

// decodeOrZero is for a message that may have been lost because it does not decode.
func decodeOrZero[T any](h *Harness, stored store.Message) (zero T) {
	var msg T
	if h.spy.bus.Decode(&stored, &msg) != nil {
		return zero
	}
	return msg
}
