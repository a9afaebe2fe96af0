package msgfluxtest_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

// started returns a running harness whose one consumer, "worker", handles pings.
func started(t testing.TB, s msgflux.Semantics, handle func(context.Context, *msgflux.Bus, ping) error, opts ...msgflux.ConsumerOption) *msgfluxtest.Harness {
	h := msgfluxtest.New(t)
	check(t, msgflux.Register(h.Bus, "worker", s, func(ctx context.Context, p ping) error { return handle(ctx, h.Bus, p) }, opts...))
	h.Start()
	return h
}

func rejectOdd(_ context.Context, _ *msgflux.Bus, p ping) error {
	if p.N%2 == 1 {
		return msgflux.Permanent(errors.New("odd"))
	}
	return nil
}

func hang(ctx context.Context, _ *msgflux.Bus, _ ping) error {
	<-ctx.Done()
	return ctx.Err()
}

func TestUnexpectedDeadLettersFail(t *testing.T) {
	t.Parallel()
	for name, then := range map[string]func(*msgfluxtest.Harness){
		"never waited for": func(h *msgfluxtest.Harness) { h.Publish(ping{3}) },
		"another type was read": func(h *msgfluxtest.Harness) {
			h.Publish(ping{3})
			h.RunUntilIdle()
			msgfluxtest.DeadLetters[pong](h)
		},
		"after those that were read": func(h *msgfluxtest.Harness) {
			h.Publish(ping{1})
			h.RunUntilIdle()
			msgfluxtest.DeadLetters[ping](h)
			h.Publish(ping{3})
		},
		"superseded since": func(h *msgfluxtest.Harness) {
			h.Publish(ping{3}, msgflux.WithKey("k"))
			h.RunUntilIdle()
			h.Publish(ping{4}, msgflux.WithKey("k"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBothClocks(t, func(t *testing.T) {
				mustFail(t, func(t testing.TB) { then(started(t, msgflux.AtLeastOnce, rejectOdd, msgflux.LatestOnly())) },
					"unexpected dead letters", `DeadLetters:`+"\n"+`  - consumer "worker" gave up msgfluxtest_test.ping {"N":3} at attempt 1: "odd"`)
			})
		})
	}
}

func TestAnEndlessCascadeFails(t *testing.T) {
	t.Parallel()
	publish := func(ctx context.Context, bus *msgflux.Bus, p ping) error { return bus.Publish(ctx, p) }
	schedule := func(ctx context.Context, bus *msgflux.Bus, p ping) error {
		_, err := bus.Schedule(ctx, p, time.Now())
		return err
	}
	for name, start := range map[string]func(testing.TB) *msgfluxtest.Harness{
		"in memory":   func(t testing.TB) *msgfluxtest.Harness { return started(t, msgflux.AtMostOnce, publish) },
		"durable":     func(t testing.TB) *msgfluxtest.Harness { return started(t, msgflux.AtLeastOnce, publish) },
		"by schedule": func(t testing.TB) *msgfluxtest.Harness { return started(t, msgflux.AtLeastOnce, schedule) },
	} {
		t.Run(name, func(t *testing.T) {
			onBothClocks(t, func(t *testing.T) {
				mustFail(t, func(t testing.TB) {
					h := start(t)
					h.MaxMessages = 200
					h.Publish(ping{})
					h.RunUntilIdle()
				}, "not idle after 200 messages", "last published: msgfluxtest_test.ping")
			})
		})
	}
}

func TestAHandlerThatHangsFails(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		mustFail(t, func(t testing.TB) {
			h := started(t, msgflux.AtLeastOnce, hang)
			h.Timeout = 50 * time.Millisecond
			h.Publish(ping{})
			h.RunUntilIdle()
		}, "not idle after 50ms", `consumer "worker" has`)
	})
}

func TestOtherFailures(t *testing.T) {
	t.Parallel()
	for phrase, test := range map[string]func(testing.TB){
		"WithLease must be from": func(t testing.TB) { msgfluxtest.New(t, msgflux.WithLease(0)) },
		"leave out WithStore":    func(t testing.TB) { msgfluxtest.New(t, msgflux.WithStore(memstore.New())) },
		"needs a running bus":    func(t testing.TB) { msgfluxtest.New(t).RunUntilIdle() },
		"is an interface":        func(t testing.TB) { msgfluxtest.Published[any](msgfluxtest.New(t)) },
		"already called":         func(t testing.TB) { started(t, msgflux.AtMostOnce, rejectOdd).Start() },
		"no consumers":           func(t testing.TB) { started(t, msgflux.AtMostOnce, rejectOdd).Publish(pong{}) },
		"at the end of the test": func(t testing.TB) { started(t, msgflux.AtMostOnce, hang).Publish(ping{}) },
		"does not decode into": func(t testing.TB) {
			h := started(t, msgflux.AtMostOnce, rejectOdd)
			h.Publish(ping{})
			type ping struct{ N string }
			msgfluxtest.Published[ping](h)
		},
		"429 from the partner": func(t testing.TB) {
			h := started(t, msgflux.AtLeastOnce, func(context.Context, *msgflux.Bus, ping) error {
				return msgflux.RetryAfter(7*time.Second, errors.New("429 from the partner"))
			})
			h.Publish(ping{})
			h.RunUntilIdle()
		},
	} {
		t.Run(phrase, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { mustFail(t, test, "msgfluxtest: ", phrase) })
		})
	}
}

func TestATestMayShutDownWithWorkUnfinished(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := started(t, msgflux.AtMostOnce, hang)
		h.Publish(ping{1})
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		equal(t, h.Bus.Shutdown(ctx), context.DeadlineExceeded)
		drops := msgfluxtest.Dropped[ping](h)
		if len(drops) != 1 || drops[0].Reason != msgflux.DroppedAtShutdown {
			t.Errorf("got %+v, want one drop at shutdown", drops)
		}
	})
}
