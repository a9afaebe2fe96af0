package msgflux_test

import (
	"cmp"
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

var outages = map[string]func(context.Context, string, func() error) error{
	"refusing": func(context.Context, string, func() error) error { return errBoom },
	"silent":   func(ctx context.Context, _ string, _ func() error) error { <-ctx.Done(); return ctx.Err() },
}

func TestHealthNamesWhatFails(t *testing.T) {
	for method, activity := range map[string]string{"Insert": "publish", "Claim": "claim", "Renew": "renew leases"} {
		bubble(t, method, func(t *testing.T) {
			r, f := faultyRig(t)
			r.stall("c", durably)
			r.start().send(ping{})
			f.fail(method)
			_ = r.Publish(t.Context(), ping{})
			pass(20 * time.Second)
			says(t, r.Health(t.Context()), "failing to "+activity+": boom")
			f.set(nil)
			pass(3 * time.Second)
			ok(t, r.Health(t.Context()))
		})
	}
}

func TestHealthProbesOnlyWhilePublishesFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		got := r.collect("c", durably)
		r.start()
		var inserts record[string]
		var refusal error
		f.set(func(_ context.Context, method string, call func() error) error {
			if method == "Insert" && inserts.add(method) > 0 && refusal != nil {
				return refusal
			}
			return call()
		})
		// ask ends just short of ten seconds, when the bus's own probe would be due too.
		ask := func() error {
			for range 99 {
				_ = r.Health(t.Context())
				time.Sleep(100 * time.Millisecond)
			}
			return r.Health(t.Context())
		}
		ok(t, ask())
		equal(t, "inserts while all is well", inserts.count(), 0)

		refusal = store.ErrRejected
		is(t, r.Publish(t.Context(), ping{}), store.ErrRejected)
		before := inserts.count()
		is(t, ask(), store.ErrRejected)
		equal(t, "probes in ten seconds", inserts.count()-before, 10)
		refusal = nil
		ok(t, ask())
		got.want(t)
	})
}

func TestOneRefusedMessageLeavesTheBusHealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, _ := faultyRig(t)
		r.collect("c", durably)
		is(t, r.start().Publish(t.Context(), ping{}, msgflux.WithKey("refused")), store.ErrRejected)
		ok(t, r.Health(t.Context()))
	})
}

func TestAtMostOnceFlowsThroughAnOutage(t *testing.T) {
	for name, hook := range outages {
		bubble(t, name, func(t *testing.T) {
			r, f := faultyRig(t)
			got := r.collect("c", msgflux.AtMostOnce)
			r.start()
			pass(1100 * time.Millisecond)
			f.set(hook)
			began := time.Now()
			r.send(ping{1})
			between(t, "the first wait", time.Since(began), 0, 500*time.Millisecond)
			pass(time.Minute)
			began = time.Now()
			r.send(ping{2}, msgflux.NoWait())
			r.send(ping{3})
			equal(t, "later waits", time.Since(began), 0)
			got.want(t, 1, 2, 3)

			// A type that is not known here may have a consumer elsewhere.
			if err := r.Publish(t.Context(), pong{}); err == nil || errors.Is(err, msgflux.ErrNoConsumers) {
				t.Fatalf("got %v, want the store's error", err)
			}

			next := rigOn(t, f.Store)
			durable := next.collect("durable", durably)
			next.start()
			f.set(nil)
			pass(8 * time.Second)
			r.send(ping{4})
			pass(time.Second)
			durable.want(t, 4)
		})
	}
}

func TestIdlePublisherKnowsOfASubscriptionBeforeAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, f := faultyRig(t)
		r.collect("c", msgflux.AtMostOnce)
		r.start()
		next := rigOn(t, f.Store)
		next.collect("durable", durably)
		next.start()
		pass(2 * time.Second)
		f.fail()
		is(t, r.Publish(t.Context(), ping{}), errBoom)
	})
}

func TestNoWaitNeverSitsThroughAnOutage(t *testing.T) {
	hooks := map[string]func(context.Context, string, func() error) error{
		"read-only": func(_ context.Context, method string, call func() error) error {
			if method == "Subscribe" {
				return call()
			}
			return errBoom
		},
		"refusing": outages["refusing"], "silent": outages["silent"],
	}
	for name, hook := range hooks {
		bubble(t, name, func(t *testing.T) {
			r, f := faultyRig(t)
			got := r.collect("c", durably)
			r.start()
			f.set(hook)
			for i, msg := range []any{ping{}, ping{}, pong{}, ping{}} {
				began := time.Now()
				err := r.Publish(t.Context(), msg, msgflux.NoWait())
				if err == nil || errors.Is(err, context.Canceled) {
					t.Fatalf("publish %d: got %v, want the store's error", i, err)
				}
				between(t, "wait", time.Since(began), 0, 750*time.Millisecond)
			}
			f.set(nil)
			pass(10 * time.Second)
			r.send(ping{7}, msgflux.NoWait())
			equal(t, "the last message", got.all()[got.count()-1], 7)
		})
	}
}

func TestNoWaitWorksAgainAfterAnOutage(t *testing.T) {
	publish := func(r *rig) error { return r.Publish(r.t.Context(), ping{}, msgflux.NoWait()) }
	schedule := func(r *rig) error {
		_, err := r.Schedule(r.t.Context(), ping{}, time.Now(), msgflux.NoWait())
		return err
	}
	// Each of these calls lasts longer than NoWait's first look for a failure.
	for name, c := range map[string]struct {
		call       func(*rig) error
		hold, slow time.Duration
	}{
		"held back":     {publish, 200 * time.Millisecond, 0},
		"slow commit":   {publish, 0, 200 * time.Millisecond},
		"slow schedule": {schedule, 0, 200 * time.Millisecond},
	} {
		bubble(t, name, func(t *testing.T) {
			var opts []msgflux.Option
			if c.hold > 0 {
				opts = append(opts, msgflux.WithBufferedPublishing(c.hold, 100))
			}
			r, f := faultyRig(t, opts...)
			got := r.collect("c", durably)
			r.start()
			f.fail("Insert", "Schedule")
			is(t, c.call(r), errBoom)
			pass(3 * time.Second)
			began := time.Now()
			is(t, c.call(r), errBoom)
			between(t, "the wait during the outage", time.Since(began), 0, 100*time.Millisecond)

			f.set(func(ctx context.Context, _ string, call func() error) error {
				if !loop.Sleep(ctx, c.slow) {
					return ctx.Err()
				}
				return call()
			})
			pass(1500 * time.Millisecond)
			ok(t, c.call(r))
			pass(3 * time.Second)
			got.want(t, 0)
		})
	}
}

// A probe stores nothing, so it passes on a full disk.
func TestProbeDoesNotHideAFullDisk(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := rigOn(t, fullDisk{bare{memstore.New()}})
		r.collect("c", durably)
		r.start()
		for range 5 {
			began := time.Now()
			is(t, r.Publish(t.Context(), ping{}, msgflux.NoWait()), errBoom)
			between(t, "wait", time.Since(began), 0, 200*time.Millisecond)
			pass(3 * time.Second)
			is(t, r.Health(t.Context()), errBoom)
		}
	})
}

type fullDisk struct{ store.Store }

func (s fullDisk) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	if req.Messages[0].Type == "msgflux_test.ping" {
		return store.InsertResult{}, errBoom
	}
	return s.Store.Insert(ctx, req)
}

func TestHealthAfterAFailureInTx(t *testing.T) {
	for name, write := range map[string]func(*rig, store.Tx) error{
		"Publish": func(r *rig, tx store.Tx) error { return r.Publish(r.t.Context(), ping{}, msgflux.InTx(tx)) },
		"Schedule": func(r *rig, tx store.Tx) error {
			_, err := r.Schedule(r.t.Context(), ping{}, time.Now(), msgflux.InTx(tx))
			return err
		},
	} {
		// failInTx makes a write fail in a transaction, on a store whose own inserts go to insert.
		failInTx := func(t *testing.T, insert func(ctx context.Context) error) (*rig, *faulty) {
			r, f := faultyRig(t)
			r.collect("c", durably)
			r.start()
			f.set(func(ctx context.Context, method string, call func() error) error {
				if method == "Insert" {
					return cmp.Or(insert(ctx), call())
				}
				return call()
			})
			tx := f.Store.(*memstore.Store).Begin()
			ok(t, tx.Rollback())
			says(t, write(r, tx), "store the")
			return r, f
		}
		bubble(t, name+"/the store refuses writes", func(t *testing.T) {
			r, f := failInTx(t, func(context.Context) error { return errBoom })
			says(t, r.Health(t.Context()), "failing to publish: boom")
			pass(time.Minute)
			is(t, r.Health(t.Context()), errBoom)
			f.set(nil)
			pass(time.Second)
			ok(t, r.Health(t.Context()))
		})
		bubble(t, name+"/the transaction is at fault", func(t *testing.T) {
			var probes record[bool]
			r, _ := failInTx(t, func(context.Context) error { probes.add(true); return nil })
			ok(t, r.Health(t.Context()))
			pass(time.Minute)
			ok(t, r.Health(t.Context()))
			equal(t, "probes", probes.count(), 1)
		})
		bubble(t, name+"/the transaction holds the only write lock", func(t *testing.T) {
			r, _ := failInTx(t, func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })
			ok(t, r.Health(t.Context()))
			pass(time.Minute)
			ok(t, r.Health(t.Context()))
		})
	}
}
