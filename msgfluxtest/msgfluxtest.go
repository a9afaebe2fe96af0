// Package msgfluxtest tests code that uses a bus, with no database. A [Harness]
// is the real bus on a memstore, so messages are encoded, retried, ordered and
// scheduled as they are in production.
//
// Register consumers on [Harness.Bus], start it, publish, call
// [Harness.RunUntilIdle], and then look at [Published], [Scheduled], [Dropped]
// and [DeadLetters]. A dead letter that the test did not look at fails it.
//
// Made inside a testing/synctest bubble, a harness runs on the fake clock:
// time.Sleep(72 * time.Hour) then takes milliseconds.
package msgfluxtest

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

// Harness is a bus under test. Make one with [New]. Its methods, and the functions
// that take it, stop the test when they fail, so call them from the test's own
// goroutine. Bus and Store may be used from any.
type Harness struct {
	// Bus is for the code under test.
	Bus *msgflux.Bus
	// Store begins transactions for InTx and CompleteInTx, and is what admin.New
	// takes.
	Store *memstore.Store

	// Horizon is how soon a redelivery or a debounced message must be due for
	// RunUntilIdle to wait for it. The default is 10 seconds.
	Horizon time.Duration
	// Timeout bounds one RunUntilIdle, by the test's clock. The default is one
	// minute.
	Timeout time.Duration
	// MaxMessages bounds the messages that are published or come due during one
	// RunUntilIdle, since an endless cascade keeps a fake clock from moving. The
	// default is 100,000.
	MaxMessages int

	t   testing.TB
	spy *spy
}

// New returns a harness whose bus is not started. When the test ends, the harness
// runs until idle, shuts the bus down and looks for unexpected dead letters. To
// end a test with work unfinished, shut the bus down first.
//
// The bus logs to the test's output, its waits between retries and redeliveries
// start at a millisecond, and its housekeeping runs hourly. opts override that,
// but must not include WithStore.
func New(t testing.TB, opts ...msgflux.Option) *Harness {
	t.Helper()
	h := &Harness{Store: memstore.New(), Horizon: 10 * time.Second, Timeout: time.Minute, MaxMessages: 100_000, t: t}
	h.spy = newSpy(h.Store)

	var err error
	h.Bus, err = msgflux.New(append([]msgflux.Option{
		msgflux.WithStore(h.spy),
		msgflux.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil))),
		msgflux.WithRetry(3, time.Millisecond),
		msgflux.WithRedelivery(3, time.Millisecond),
		msgflux.WithPollInterval(time.Hour),
		msgflux.WithPromotionInterval(time.Hour),
		msgflux.WithPurge(4*time.Hour, time.Hour),
		msgflux.WithLease(time.Hour),
	}, opts...)...)
	if err != nil {
		t.Fatalf("msgfluxtest: %v", err)
	}
	if h.spy.bus.Busy == nil {
		t.Fatalf("msgfluxtest: leave out WithStore; the harness has a store of its own")
	}
	t.Cleanup(h.finish)
	return h
}

// Start starts the bus. Register its consumers first.
func (h *Harness) Start() {
	h.t.Helper()
	h.check(h.Bus.Start(h.t.Context()))
}

// Publish publishes msg, and fails the test if it is refused. It does not wait for
// the consumers.
func (h *Harness) Publish(msg any, opts ...msgflux.PublishOption) {
	h.t.Helper()
	h.check(h.Bus.Publish(h.t.Context(), msg, opts...))
}

// DeliverTwice makes every at-least-once consumer, from now on, get each message
// once more after it has handled it, as it would after a crash. That exposes
// handlers that are not idempotent.
//
// An Ordered consumer gets the repeat before the key's next message. A LatestOnly
// consumer gets none if a newer value has arrived. For a handler that calls
// CompleteInTx, the first such call returns ErrLeaseLost, so what it does in the
// transaction happens once and all else twice. A repeat spends no redelivery.
func (h *Harness) DeliverTwice() { h.spy.repeats.enable() }

func (h *Harness) check(err error) {
	h.t.Helper()
	if err != nil {
		h.t.Fatalf("msgfluxtest: %v", err)
	}
}

func (h *Harness) finish() {
	h.t.Helper()
	ctx, cancel := context.WithCancel(context.Background())
	if !h.t.Failed() && !h.t.Skipped() && h.Bus.Health(ctx) == nil {
		if err := h.awaitIdle(); err != nil {
			h.t.Errorf("msgfluxtest: at the end of the test, %v", err)
		}
	}
	// Whatever still runs has had its time, so this does not drain, and its error
	// is only ctx's.
	cancel()
	_ = h.Bus.Shutdown(ctx)
	h.reportUnexpected()
}
