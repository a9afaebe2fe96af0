package msgflux_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

const cooldown = 10 * time.Second

// flaky returns a partner that takes 10 ms, and answers the customer "down" with err until up is set.
func flaky(err error) (p *partner, up *atomic.Bool) {
	up = new(atomic.Bool)
	return &partner{answer: func(_ context.Context, h hook) error {
		if time.Sleep(10 * time.Millisecond); h.Customer == "down" && !up.Load() {
			return err
		}
		return nil
	}}, up
}

func (r *rig) operator() *admin.Client {
	c, err := admin.New(r.store)
	ok(r.t, err)
	return c
}

func TestAnOutageCostsOneCallForEachCooldown(t *testing.T) {
	breaker, fair := msgflux.WithBreaker(5, cooldown), msgflux.Fair()
	for name, c := range map[string]struct {
		err  error
		opts []msgflux.ConsumerOption
	}{
		"Unavailable":          {fmt.Errorf("wrapped: %w", msgflux.Unavailable(cooldown, errBoom)), nil},
		"Unavailable and Fair": {msgflux.Unavailable(cooldown, errBoom), []msgflux.ConsumerOption{fair}},
		"TenantUnavailable":    {msgflux.TenantUnavailable(cooldown, errBoom), []msgflux.ConsumerOption{fair}},
		"the breaker":          {errBoom, []msgflux.ConsumerOption{breaker}},
		"the breaker and Fair": {errBoom, []msgflux.ConsumerOption{breaker, fair}},
		"the breaker and a limit": {errBoom, []msgflux.ConsumerOption{
			breaker, msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 6, PerSecond: 1000, Burst: 6}),
		}},
	} {
		bubble(t, name, func(t *testing.T) {
			p, up := flaky(c.err)
			up.Store(true)
			rigs := replicas(t, 3, p, append(c.opts, msgflux.WithConcurrency(4), msgflux.WithRedelivery(0, 0))...)
			rigs[0].sendHooks("down", 1500)
			pass(505 * time.Millisecond) // by now work is prefetched
			up.Store(false)
			before := p.done()
			pass(time.Second)
			// Each process needs two rounds of its four slots to see five failures. The other three
			// calls of the second round end at that same instant, and each may be followed by one more.
			between(t, "calls that failed before the hold stood", len(p.callsOf("*"))-before, 1, 3*(2*4+3))
			equal(t, "leased during the hold", rigs[0].status("hooks").Processing, 0)

			before = len(p.callsOf("*"))
			pass(30 * cooldown)
			probes := p.callsOf("*")[before:]
			equal(t, "probes", len(probes), 30)
			for i := 1; i < len(probes); i++ {
				between(t, "between probes", probes[i].at.Sub(probes[i-1].at), cooldown, cooldown+50*time.Millisecond)
				equal(t, "a probe repeats a message", probes[i].N == probes[i-1].N, false)
			}

			up.Store(true)
			pass(2 * cooldown)
			equal(t, "delivered", p.done(), 1500)
			status := rigs[0].status("hooks")
			equal(t, "dead letters and holds", status.Dead+status.HeldTenants, 0)
			equal(t, "the hold", status.Hold, nil)
		})
	}
}

func TestHolds(t *testing.T) {
	bubble(t, "a held tenant slows no other, and an operator lifts its hold", func(t *testing.T) {
		p, up := flaky(msgflux.TenantUnavailable(time.Hour, errBoom))
		r := replicas(t, 2, p, msgflux.Fair())[0]
		r.sendHooks("down", 500)
		pass(time.Second)
		r.sendHooks("fine", 64)
		pass(15 * time.Millisecond)
		equal(t, "delivered", p.done(), 64)
		equal(t, "held tenants", r.status("hooks").HeldTenants, 1)
		up.Store(true)
		ok(t, r.operator().ResumeTenant(t.Context(), "hooks", "down"))
		pass(500 * time.Millisecond)
		equal(t, "delivered", p.done(), 564)
	})
	bubble(t, "a hold survives a restart, and spends no attempt", func(t *testing.T) {
		p, up := flaky(msgflux.Unavailable(time.Hour, errBoom))
		first := replicas(t, 1, p)[0]
		first.sendHooks("down", 1)
		raised := time.Now().Add(10 * time.Millisecond)
		pass(90 * time.Minute)
		ok(t, first.stopWithin(time.Second))

		r := rigOn(t, first.store)
		on(r, "hooks", msgflux.AtLeastOnce, p.handle)
		r.start().sendHooks("fine", 3)
		pass(time.Minute)
		equal(t, "calls", len(p.callsOf("*")), 2)
		hold := r.status("hooks").Hold
		equal(t, "the hold", fmt.Sprint(hold.Error, hold.Since.Sub(raised)), "boom0s")
		up.Store(true)
		ok(t, r.operator().Resume(t.Context(), "hooks"))
		pass(20 * time.Millisecond)
		equal(t, "delivered", p.done(), 4)
		equal(t, "the last attempt", p.callsOf("down")[2].attempt, 1)
	})
	bubble(t, "a failure during a hold is not retried, but Permanent buries", func(t *testing.T) {
		p := &partner{answer: func(_ context.Context, h hook) error {
			time.Sleep(time.Duration(h.N) * time.Second)
			return []error{errBoom, msgflux.Unavailable(time.Hour, nil), errBoom, msgflux.Permanent(errBoom)}[h.N]
		}}
		// The first is waiting for a retry when the hold comes, and others run elsewhere.
		r := replicas(t, 2, p, msgflux.WithConcurrency(2), msgflux.WithRetry(3, time.Minute), msgflux.WithRedelivery(0, 0))[0]
		r.sendHooks("a", 4)
		pass(5 * time.Second)
		status := r.status("hooks")
		equal(t, "leased, failed and dead", fmt.Sprint(status.Processing, status.Failed, status.Dead), "0 3 1")
		pass(30 * time.Minute)
		equal(t, "calls", len(p.callsOf("*")), 4)
	})
	for name, end := range map[string]func(*rig, chan error){
		"Permanent": func(_ *rig, answer chan error) { answer <- msgflux.Permanent(errBoom) },
		"Shutdown":  func(r *rig, _ chan error) { _ = r.stopWithin(time.Millisecond) },
	} {
		bubble(t, "a probe that ends with "+name+" passes its turn at once", func(t *testing.T) {
			answer := make(chan error)
			p := &partner{answer: func(ctx context.Context, _ hook) error {
				select {
				case err := <-answer:
					return err
				case <-ctx.Done():
					return ctx.Err()
				}
			}}
			first := replicas(t, 1, p, msgflux.WithConcurrency(1))[0]
			first.sendHooks("a", 5)
			answer <- msgflux.Unavailable(time.Minute, nil)
			pass(61 * time.Second)
			second := rigOn(t, first.store)
			on(second, "hooks", msgflux.AtLeastOnce, p.handle)
			second.start()
			equal(t, "calls, with the probe running", len(p.callsOf("*")), 2)
			end(first, answer)
			pass(10 * time.Millisecond)
			equal(t, "calls, with the next probe running", len(p.callsOf("*")), 3)
			close(answer)
			pass(time.Second)
			equal(t, "left", second.status("hooks").Pending+second.status("hooks").Failed, 0)
		})
	}
	bubble(t, "a tenant can be held while its consumer is paused", func(t *testing.T) {
		p := &partner{answer: func(context.Context, hook) error {
			time.Sleep(10 * time.Second)
			return msgflux.TenantUnavailable(time.Hour, errBoom)
		}}
		r := replicas(t, 1, p, msgflux.Fair())[0]
		r.sendHooks("a", 1)
		ok(t, r.operator().Pause(t.Context(), "hooks"))
		pass(time.Minute)
		equal(t, "held tenants", r.status("hooks").HeldTenants, 1)
	})
	bubble(t, "a probe that asks for a retry renews the hold", func(t *testing.T) {
		var calls atomic.Int64
		p := &partner{answer: func(context.Context, hook) error {
			if calls.Add(1) == 1 {
				return msgflux.Unavailable(cooldown, nil)
			}
			return msgflux.RetryAfter(time.Second, errBoom)
		}}
		replicas(t, 1, p, msgflux.WithConcurrency(1))[0].sendHooks("a", 10)
		pass(3*cooldown + time.Second)
		equal(t, "calls", calls.Load(), 4)
	})
}

func TestAHoldThatCannotBeRaisedIsRetryAfter(t *testing.T) {
	for name, c := range map[string]struct {
		s     msgflux.Semantics
		store store.Store
		err   error
	}{
		"at most once":     {msgflux.AtMostOnce, nil, msgflux.Unavailable(time.Minute, nil)},
		"without Holds":    {msgflux.AtLeastOnce, bare{memstore.New()}, msgflux.Unavailable(time.Minute, nil)},
		"a tenant, unfair": {msgflux.AtLeastOnce, memstore.New(), msgflux.TenantUnavailable(time.Minute, nil)},
	} {
		bubble(t, name, func(t *testing.T) {
			r, calls := rigOn(t, c.store), new(record[int])
			on(r, "c", c.s, func(_ context.Context, p ping) error {
				if calls.add(p.N) == 1 {
					return c.err
				}
				return nil
			}, msgflux.WithRetry(0, 0))
			r.start().send(ping{1})
			r.send(ping{2})
			pass(59 * time.Second)
			calls.want(t, 1, 2)
			pass(2 * time.Second)
			calls.want(t, 1, 2, 1)
		})
	}
}

func TestBreaker(t *testing.T) {
	breaker := msgflux.WithBreaker(3, cooldown)
	bubble(t, "a lone bad message dies as usual", func(t *testing.T) {
		p, _ := flaky(errBoom)
		r := replicas(t, 1, p, breaker)[0]
		for i := range 2 {
			r.sendHooks("down", 1)
			pass(time.Minute)
			equal(t, "attempts", r.dead()[i].Attempts, 16)
		}
		equal(t, "the hold", r.status("hooks").Hold, nil)
	})
	for name, err := range map[string]error{"Permanent": msgflux.Permanent(errBoom), "RetryAfter": msgflux.RetryAfter(time.Hour, errBoom)} {
		bubble(t, name+" does not count", func(t *testing.T) {
			p, _ := flaky(err)
			r := replicas(t, 1, p, breaker, msgflux.WithConcurrency(1))[0]
			r.sendHooks("down", 20)
			pass(time.Second)
			equal(t, "calls", len(p.callsOf("*")), 20)
		})
	}
	bubble(t, "a success ends the count", func(t *testing.T) {
		p, _ := flaky(errBoom)
		r := replicas(t, 1, p, breaker, msgflux.WithConcurrency(1), msgflux.WithRetry(0, 0), msgflux.WithRedelivery(0, 0))[0]
		for range 5 {
			r.sendHooks("down", 2)
			r.sendHooks("fine", 1)
		}
		pass(time.Second)
		equal(t, "dead letters", len(r.dead()), 10)
	})
	bubble(t, "a few bad messages cannot keep it shut", func(t *testing.T) {
		p, _ := flaky(errBoom)
		r := replicas(t, 1, p, breaker)[0]
		r.sendHooks("down", 4)
		pass(10*cooldown + time.Second)
		equal(t, "dead letters while nothing shows the partner to be up", len(r.dead()), 0)
		for i := range 8 {
			r.sendHooks("fine", 1)
			pass(cooldown + time.Second)
			equal(t, "delivered", p.done(), i+1)
		}
	})
	bubble(t, "a partner that comes and goes costs no message", func(t *testing.T) {
		var next atomic.Int64 // it takes one call in five seconds, and after three minutes none
		end := time.Now().Add(3 * time.Minute)
		p := &partner{answer: func(context.Context, hook) error {
			time.Sleep(10 * time.Millisecond)
			if now, at := time.Now(), next.Load(); now.After(end) || now.UnixNano() < at || !next.CompareAndSwap(at, now.Add(5*time.Second).UnixNano()) {
				return errBoom
			}
			return nil
		}}
		r := replicas(t, 1, p, breaker)[0]
		r.sendHooks("a", 30)
		pass(10 * time.Minute)
		equal(t, "dead letters", len(r.dead()), 0)
	})
	bubble(t, "many tenants with one message each are held when all fail", func(t *testing.T) {
		p := &partner{answer: func(context.Context, hook) error { return errBoom }}
		r := replicas(t, 1, p, breaker, msgflux.Fair())[0]
		for i := range 50 {
			r.sendHooks(fmt.Sprint(i), 1)
		}
		pass(time.Minute)
		equal(t, "dead letters and holds", fmt.Sprint(len(r.dead()), r.status("hooks").HeldTenants), "0 50")
	})
	bubble(t, "timeouts count", func(t *testing.T) {
		p := &partner{answer: func(ctx context.Context, _ hook) error { <-ctx.Done(); return ctx.Err() }}
		r := replicas(t, 1, p, breaker, msgflux.WithTimeout(time.Second), msgflux.WithConcurrency(3))[0]
		r.sendHooks("down", 100)
		pass(5 * time.Second)
		between(t, "calls", len(p.callsOf("*")), 3, 5)
	})
}

// deaf is a store whose wake-ups never arrive, as behind a transaction pooler.
type deaf struct{ store.Store }

func (d deaf) Capabilities() store.Capabilities {
	caps := d.Store.Capabilities()
	caps.Wakeups = nil
	return caps
}

func TestPauseHandsBackPrefetchedWork(t *testing.T) {
	for name, c := range map[string]struct {
		store  store.Store
		within time.Duration
	}{"with wake-ups": {memstore.New(), 0}, "without": {deaf{memstore.New()}, 520 * time.Millisecond}} {
		bubble(t, name, func(t *testing.T) {
			p, r := taking(5*time.Millisecond), rigOn(t, c.store)
			on(r, "hooks", msgflux.AtLeastOnce, p.handle, msgflux.WithConcurrency(4))
			r.start().sendHooks("a", 2000)
			pass(802 * time.Millisecond)
			between(t, "prefetched", int(r.status("hooks").Processing), 50, 2000)
			ok(t, r.operator().Pause(t.Context(), "hooks"))
			synctest.Wait()
			pass(c.within)
			calls := len(p.callsOf("*"))
			pass(time.Minute)
			equal(t, "later calls", len(p.callsOf("*")), calls)
			equal(t, "leased", r.status("hooks").Processing, 0)
			ok(t, r.operator().Resume(t.Context(), "hooks"))
			pass(time.Minute)
			equal(t, "calls in all", len(p.callsOf("*")), 2000)
		})
	}
}
