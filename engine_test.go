package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

func attempt(ctx context.Context) int {
	d, _ := msgflux.DeliveryFromContext(ctx)
	return d.Attempt
}

// once allows a message a single handler call.
var once = []msgflux.Option{msgflux.WithRetry(0, 0), msgflux.WithRedelivery(0, 0)}

func TestParallelismAndConcurrencyLimits(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithMaxParallelism(8))
		greedy, releaseGreedy := r.stall("greedy", s)
		var pongs atomic.Int64
		on(r, "other", msgflux.AtLeastOnce, func(context.Context, pong) error { pongs.Add(1); time.Sleep(time.Minute); return nil })
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(50)))
		pass(time.Second)
		equal(t, "one consumer's share", greedy.count(), 6)
		ok(t, msgflux.PublishBatch(t.Context(), r.Bus, make([]pong, 5)))
		pass(time.Second)
		equal(t, "the slots that were left", pongs.Load(), 2)
		releaseGreedy()
		equal(t, "handled", greedy.count(), 50)
	})
}

func TestConsumersTakeTurns(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithMaxParallelism(1))
		var turns record[string]
		work := func(name string) { turns.add(name); time.Sleep(time.Millisecond) }
		on(r, "backlog", s, func(context.Context, ping) error { work("backlog"); return nil })
		on(r, "late", 1-s, func(context.Context, pong) error { work("late"); return nil })
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(1000)))
		pass(100 * time.Millisecond)
		before := turns.count()
		r.send(pong{})
		pass(10 * time.Millisecond)
		between(t, "turns that it waited", slices.Index(turns.all(), "late")-before, 0, 2)
	})
}

func TestRetriesDoubleAndHoldNoSlot(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithMaxParallelism(1), msgflux.WithRedelivery(0, 0))
		var calls record[time.Time]
		on(r, "c", s, func(ctx context.Context, _ pong) error {
			equal(t, "attempt", attempt(ctx), calls.add(time.Now()))
			return errBoom
		})
		other := r.collect("c", s)
		r.start().send(pong{})
		r.send(ping{1})
		other.want(t, 1)

		pass(time.Minute)
		at := calls.all()
		equal(t, "calls", len(at), 4)
		for i, nominal := range []time.Duration{200, 400, 800} {
			nominal *= time.Millisecond
			between(t, "wait", at[i+1].Sub(at[i]), nominal*8/10, nominal*12/10+1)
		}
		equal(t, "cause", r.lost(s), "boom")
	})
}

func TestJobsWaitingForARetryAreBounded(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithRetry(1, time.Minute), msgflux.WithChannelCapacity(5000))
		var calls atomic.Int64
		on(r, "c", s, func(context.Context, ping) error { calls.Add(1); return errBoom })
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(3000)))
		pass(10 * time.Second)
		between(t, "messages begun", int(calls.Load()), 1024, 1024+32)
		_ = r.stopWithin(0)
	})
}

func TestTimeoutCoversTheRetries(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithRedelivery(0, 0))
		var ends record[error]
		on(r, "c", s, func(ctx context.Context, _ ping) error {
			if attempt(ctx) == 1 {
				return errBoom
			}
			child, cancel := context.WithCancel(ctx)
			defer cancel()
			<-child.Done()
			ends.add(child.Err())
			return errors.New("gave up")
		}, msgflux.WithTimeout(time.Second))
		r.start().send(ping{})
		pass(time.Second - 1)
		ends.want(t)
		pass(time.Second)
		ends.want(t, context.DeadlineExceeded)
		contains(t, r.lost(s), "timeout of 1s ran out")
		contains(t, r.lost(s), "gave up")
	})
}

func TestPermanentEndsAtOnce(t *testing.T) {
	ok(t, msgflux.Permanent(nil))
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		var calls record[int]
		on(r, "c", s, func(ctx context.Context, _ ping) error {
			calls.add(attempt(ctx))
			return fmt.Errorf("charge: %w", msgflux.Permanent(errBoom))
		})
		r.start().send(ping{})
		pass(time.Minute)
		calls.want(t, 1)
		equal(t, "cause", r.lost(s), "charge: boom")
	})
}

func TestRetryAfterSpendsNothing(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, once...)
		var calls record[time.Time]
		waits := []time.Duration{-time.Hour, 0, 10 * time.Second, time.Minute}
		on(r, "c", s, func(context.Context, ping) error {
			if n := calls.add(time.Now()); n <= len(waits) {
				return msgflux.RetryAfter(waits[n-1], nil)
			}
			return nil
		})
		r.start().send(ping{})
		pass(2 * time.Minute)
		at := calls.all()
		equal(t, "calls", len(at), 5)
		for i, wait := range waits {
			wait = max(wait, 100*time.Millisecond)
			between(t, "wait", at[i+1].Sub(at[i]), wait, wait+50*time.Millisecond)
		}
		equal(t, "losses", r.drops.count()+len(r.dead()), 0)
	})
	bubble(t, "in memory it ends with the timeout", func(t *testing.T) {
		r := rigOn(t, nil, msgflux.WithTimeout(time.Minute))
		on(r, "c", msgflux.AtMostOnce, func(context.Context, ping) error { return msgflux.RetryAfter(time.Hour, errBoom) })
		r.start().send(ping{})
		pass(time.Minute)
		contains(t, r.lost(msgflux.AtMostOnce), "timeout")
	})
}

type (
	nilError      struct{ text string }
	exitingError  struct{}
	unwrapPanics  struct{}
	panicsForEver struct{}
	badDecoder    struct{ N int }
)

func (e *nilError) Error() string               { return e.text }
func (exitingError) Error() string              { runtime.Goexit(); return "" }
func (unwrapPanics) Error() string              { return "looks fine" }
func (unwrapPanics) Unwrap() error              { panic("cannot unwrap") }
func (p panicsForEver) Error() string           { panic(p) }
func (*badDecoder) UnmarshalJSON([]byte) error  { panic("cannot decode") }
func (badDecoder) MarshalJSON() ([]byte, error) { return []byte(`{}`), nil }

func TestUserCodeCostsOneAttempt(t *testing.T) {
	for name, misbehave := range map[string]func() error{
		"panic":           func() error { panic("kaput") },
		"nil panic":       func() error { panic(nil) },
		"Goexit":          func() error { runtime.Goexit(); return nil },
		"typed nil":       func() error { return (*nilError)(nil) },
		"Error exits":     func() error { return exitingError{} },
		"Unwrap panics":   func() error { return unwrapPanics{} },
		"panics for ever": func() error { return panicsForEver{} },
		"empty text":      func() error { return errors.New("") },
	} {
		t.Run(name, func(t *testing.T) {
			both(t, func(t *testing.T, s msgflux.Semantics) {
				r := newRig(t, msgflux.WithMaxParallelism(1), msgflux.WithRetry(1, 0), msgflux.WithRedelivery(0, 0))
				var calls record[int]
				on(r, "c", s, func(ctx context.Context, p ping) error {
					if calls.add(p.N); attempt(ctx) <= p.N {
						return misbehave()
					}
					return nil
				})
				r.start().send(ping{1})
				r.send(ping{2})
				r.send(ping{0})
				pass(time.Second)
				calls.want(t, 1, 1, 2, 2, 0)
				equal(t, "losses", r.drops.count()+len(r.dead()), 1)
			})
		})
	}
	t.Run("decoder", func(t *testing.T) {
		both(t, func(t *testing.T, s msgflux.Semantics) {
			r := newRig(t, once...)
			on(r, "c", s, nothing[badDecoder])
			r.start().send(badDecoder{})
			pass(time.Second)
			equal(t, "cause", r.lost(s), "panic: cannot decode msgflux_test.badDecoder, because one of its methods panics")
			equal(t, "stacks logged", r.log.count("stack="), 1)
		})
	})
	bubble(t, "drop handler", func(t *testing.T) {
		stuck := make(chan struct{})
		defer close(stuck)
		misdeeds := []func(){func() { panic("kaput") }, runtime.Goexit, func() { <-stuck }}
		var calls record[int]
		r := rigOn(t, nil, msgflux.WithMaxParallelism(1), msgflux.WithDropHandler(func(context.Context, msgflux.Drop) { misdeeds[calls.add(0)-1]() }))
		on(r, "c", msgflux.AtMostOnce, func(context.Context, pong) error { return msgflux.Permanent(errBoom) })
		got := r.collect("c", msgflux.AtMostOnce)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, []any{pong{}, pong{}, pong{}, ping{1}}))
		pass(5 * time.Second)
		got.want(t, 1)
		equal(t, "failures logged", r.log.count("drop handler failed"), 3)
	})
}

func TestErrorTextIsCleanedAndCapped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, once...)
		on(r, "c", msgflux.AtLeastOnce, func(context.Context, ping) error { return errors.New("a\x00b\xff" + strings.Repeat("é", 1<<20)) })
		r.start().send(ping{})
		pass(time.Second)
		text := r.lost(msgflux.AtLeastOnce)
		between(t, "length", len(text), 4000, store.MaxErrorBytes)
		equal(t, "clean", utf8.ValidString(text) && strings.HasPrefix(text, "a\uFFFDb\uFFFDé"), true)
	})
}

func TestMiddlewareWrapsEachCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var steps record[string]
		named := func(name string) msgflux.Middleware {
			return func(next msgflux.Handler) msgflux.Handler {
				return func(ctx context.Context, msg any) error {
					steps.add(fmt.Sprintf("%s %T %d", name, msg, attempt(ctx)))
					return next(ctx, msg)
				}
			}
		}
		r := rigOn(t, nil, msgflux.WithMiddleware(named("outer")), msgflux.WithMiddleware(named("inner")), msgflux.WithRetry(1, 0))
		on(r, "default", msgflux.AtMostOnce, func(context.Context, *ping) error { return errBoom })
		on(r, "own", msgflux.AtMostOnce, nothing[pong], msgflux.WithMiddleware(named("own")))
		on(r, "none", msgflux.AtMostOnce, nothing[blob], msgflux.WithMiddleware())
		r.start().send(ping{})
		r.send(pong{})
		r.send(blob{})
		steps.want(t, "outer *msgflux_test.ping 1", "inner *msgflux_test.ping 1",
			"outer *msgflux_test.ping 2", "inner *msgflux_test.ping 2",
			"outer msgflux_test.pong 1", "inner msgflux_test.pong 1", "own msgflux_test.pong 1",
			"outer msgflux_test.blob 1", "inner msgflux_test.blob 1")
	})
}

func TestHandlersThatIgnoreTheirContextAreAbandoned(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, append(once, msgflux.WithMaxParallelism(4), msgflux.WithTimeout(time.Second))...)
		stuck := make(chan struct{})
		var calls atomic.Int64
		on(r, "deaf", s, func(context.Context, pong) error { calls.Add(1); <-stuck; return nil })
		got := r.collect("other", s)
		r.start().send(pong{})
		pass(8 * time.Second)
		contains(t, r.lost(s), "abandoned")

		ok(t, msgflux.PublishBatch(t.Context(), r.Bus, make([]pong, 200)))
		pass(20 * time.Minute)
		equal(t, "calls that never return", calls.Load(), 100+3)
		r.send(ping{1})
		got.want(t, 1)

		close(stuck)
		pass(time.Minute)
		equal(t, "calls once they return", calls.Load(), 201)
	})
}

func TestRateLimit(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, msgflux.WithMaxParallelism(1))
		limited := r.collect("limited", s, msgflux.WithRateLimit(10, 5))
		free := r.collect("free", s)
		ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(200)))
		pass(time.Millisecond)
		equal(t, "the burst", limited.count(), 5)
		equal(t, "handled by the other consumer", free.count(), 200)
		pass(10 * time.Second)
		between(t, "after ten seconds", limited.count(), 104, 105)
		if s == msgflux.AtLeastOnce {
			between(t, "leases held", int(r.status("limited").Processing), 0, 5)
			pass(10 * time.Second)
		}
		ok(t, r.stopWithin(time.Minute))
		equal(t, "in the end", limited.count(), 200)
	})
}

func TestPublishFromAHandlerKeepsItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, append(once, msgflux.WithMaxParallelism(1), msgflux.WithChannelCapacity(1))...)
		got, release := r.stall("next", msgflux.AtMostOnce)
		var took record[time.Duration]
		on(r, "c", durably, func(ctx context.Context, _ pong) error {
			began := time.Now()
			for n := 0; r.Publish(ctx, ping{n}) == nil && ctx.Err() == nil; n++ {
				equal(t, "still before the deadline", time.Since(began), 0)
			}
			took.add(time.Since(began))
			return nil
		}, msgflux.WithTimeout(time.Second))
		r.start().send(pong{})
		pass(time.Minute)
		took.want(t, time.Second)
		equal(t, "dead letters", len(r.dead()), 0)
		got.want(t, 0)
		release()
		got.want(t, 0, 1)
	})
}

func TestOptionsThatCannotTakeEffect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithMaxParallelism(32))
		wait, drop := msgflux.WhenFull(msgflux.Wait), msgflux.WhenFull(msgflux.DropOldest)
		on(r, "waits", msgflux.AtMostOnce, nothing[ping], wait)
		says(t, msgflux.Register(r.Bus, "waits", msgflux.AtMostOnce, nothing[pong], drop), "two modes")
		on(r, "drops", msgflux.AtMostOnce, nothing[ping], drop)
		says(t, msgflux.Register(r.Bus, "drops", msgflux.AtMostOnce, nothing[pong], wait), "two modes")
		on(r, "drops", msgflux.AtMostOnce, nothing[pong])
		equal(t, "warnings so far", r.log.count("level=WARN"), 0)

		on(r, "wide", durably, nothing[ping], msgflux.WithConcurrency(500), msgflux.WithChannelCapacity(5))
		on(r, "memory", msgflux.AtMostOnce, nothing[ping], msgflux.WithRedelivery(0, 0))
		r.start()
		for _, part := range []string{"WithMaxParallelism caps", "consumer=wide options=[WithChannelCapacity]", "consumer=memory options=[WithRedelivery]"} {
			equal(t, part, r.log.count(part), 1)
		}
	})
}
