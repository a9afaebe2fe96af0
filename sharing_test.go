package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

type (
	hook struct {
		Customer string
		N        int
	}
	pointerHook struct{ Customer string }
	numberHook  struct{ Customer int }
)

func (h hook) MessageTenant() string         { return h.Customer }
func (h *pointerHook) MessageTenant() string { return h.Customer }
func (h numberHook) MessageTenant() int      { return h.Customer }

func (r *rig) sendHooks(customer string, n int) {
	r.t.Helper()
	hooks := make([]hook, n)
	for i := range hooks {
		hooks[i] = hook{customer, i}
	}
	ok(r.t, msgflux.PublishBatch(r.t.Context(), r.Bus, hooks))
	synctest.Wait()
}

// partner is what the handlers of several buses call. It records each call.
type partner struct {
	// answer may sleep. If it is nil, every call succeeds at once.
	answer func(context.Context, hook) error

	mu            sync.Mutex
	calls         []partnerCall
	running, peak map[string]int // by customer, and for all under "*"
	delivered     int
}

type partnerCall struct {
	hook
	at      time.Time
	attempt int
}

func (p *partner) handle(ctx context.Context, h hook) (err error) {
	d, _ := msgflux.DeliveryFromContext(ctx)
	p.mu.Lock()
	p.calls = append(p.calls, partnerCall{h, time.Now(), d.Attempt})
	p.count(h.Customer, 1)
	p.mu.Unlock()
	if p.answer != nil {
		err = p.answer(ctx, h)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.count(h.Customer, -1); err == nil {
		p.delivered++
	}
	return err
}

func (p *partner) count(customer string, n int) {
	if p.running == nil {
		p.running, p.peak = map[string]int{}, map[string]int{}
	}
	for _, name := range []string{customer, "*"} {
		p.running[name] += n
		p.peak[name] = max(p.peak[name], p.running[name])
	}
}

// callsOf lists one customer's calls, or all for "*".
func (p *partner) callsOf(customer string) []partnerCall {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.calls), func(c partnerCall) bool { return customer != "*" && c.Customer != customer })
}

func (p *partner) load(customer string) (running, peak int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.running[customer], p.peak[customer]
}

func (p *partner) done() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.delivered
}

func taking(d time.Duration) *partner {
	return &partner{answer: func(context.Context, hook) error { time.Sleep(d); return nil }}
}

// replicas starts n buses on one store, whose consumer "hooks" calls p.
func replicas(t *testing.T, n int, p *partner, opts ...msgflux.ConsumerOption) (rigs []*rig) {
	st := memstore.New()
	for range n {
		r := rigOn(t, st)
		on(r, "hooks", msgflux.AtLeastOnce, p.handle, opts...)
		rigs = append(rigs, r.start())
	}
	return rigs
}

// keptTo fails if any window of a second or more has more calls than a rate allows.
func keptTo(t *testing.T, calls []partnerCall, l msgflux.Limit) {
	t.Helper()
	for i, first := range calls {
		for n, last := range calls[i:] {
			window := max(last.at.Sub(first.at), time.Second) + 50*time.Millisecond
			if allowed := float64(max(l.Burst, 1)) + l.PerSecond*window.Seconds(); float64(n+1) > allowed {
				t.Fatalf("%d calls within %v, where %.1f are allowed", n+1, last.at.Sub(first.at), allowed)
			}
		}
	}
}

func TestTenantReachesTheHandler(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r, got := newRig(t), new(record[string])
		note := func(ctx context.Context) {
			d, _ := msgflux.DeliveryFromContext(ctx)
			got.add(d.Tenant)
		}
		on(r, "c", s, func(ctx context.Context, _ hook) error { note(ctx); return nil })
		on(r, "c", s, func(ctx context.Context, _ pointerHook) error { note(ctx); return nil })
		r.start()
		r.send(hook{Customer: "own"})
		r.send(hook{Customer: "own"}, msgflux.WithTenant("given"))
		r.send(hook{Customer: "own"}, msgflux.WithTenant(""))
		r.send(pointerHook{"pointer"})
		r.send(hook{})
		got.want(t, "own", "given", "own", "pointer", "")

		for _, name := range []string{"a\x00", "\xff", strings.Repeat("x", 256)} {
			err := r.Publish(t.Context(), hook{}, msgflux.WithTenant(name))
			is(t, err, msgflux.ErrInvalid)
			says(t, err, "WithTenant")
		}
		says(t, r.Publish(t.Context(), hook{Customer: strings.Repeat("x", 256)}), "MessageTenant")
		says(t, r.Publish(t.Context(), numberHook{1}), "MessageTenant method would be ignored")
	})
	bubble(t, "a schedule keeps it, and an id belongs to one tenant", func(t *testing.T) {
		r, got := newRig(t), new(record[string])
		on(r, "c", msgflux.AtLeastOnce, func(ctx context.Context, _ ping) error {
			d, _ := msgflux.DeliveryFromContext(ctx)
			got.add(d.Tenant)
			return nil
		}, msgflux.Fair())
		_, err := r.start().Schedule(t.Context(), ping{}, time.Now().Add(time.Second), msgflux.WithTenant("later"))
		ok(t, err)
		r.send(ping{}, msgflux.WithID("1"), msgflux.WithTenant("a"))
		r.send(ping{}, msgflux.WithID("1"), msgflux.WithTenant("a"))
		is(t, r.Publish(t.Context(), ping{}, msgflux.WithID("1"), msgflux.WithTenant("b")), msgflux.ErrDuplicate)
		pass(2 * time.Second)
		got.want(t, "a", "later")
	})
}

func TestSharingOptionsAreChecked(t *testing.T) {
	handler := func(context.Context, ping) error { return nil }
	one := msgflux.Limit{Concurrency: 1}
	for name, opt := range map[string]msgflux.ConsumerOption{
		"Fair": msgflux.Fair(), "WithSharedLimit": msgflux.WithSharedLimit(one), "WithTenantLimit": msgflux.WithTenantLimit(one),
		"WithBreaker": msgflux.WithBreaker(5, time.Second),
	} {
		says(t, msgflux.Register(newRig(t).Bus, "c", msgflux.AtMostOnce, handler, opt), name+" is for at-least-once")
		err := msgflux.Register(rigOn(t, bare{memstore.New()}).Bus, "c", msgflux.AtLeastOnce, handler, opt)
		is(t, err, errors.ErrUnsupported)
		says(t, err, name)
	}
	r := newRig(t)
	for _, l := range []msgflux.Limit{
		{}, {Concurrency: -1}, {Concurrency: math.MaxInt}, {PerSecond: -1}, {PerSecond: math.NaN()}, {PerSecond: math.Inf(1)},
		{PerSecond: 1, Burst: -1}, {Concurrency: 1, Burst: 5},
	} {
		says(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, handler, msgflux.WithSharedLimit(l)), "WithSharedLimit")
		says(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, handler, msgflux.WithTenantLimit(l)), "WithTenantLimit")
	}
	for _, opt := range []msgflux.ConsumerOption{msgflux.WithBreaker(0, time.Second), msgflux.WithBreaker(5, 0), msgflux.WithBreaker(5, math.MaxInt64)} {
		says(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, handler, opt), "WithBreaker")
	}
	on(r, "c", msgflux.AtLeastOnce, handler, msgflux.WithSharedLimit(one))
	says(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, new(partner).handle, msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 2})), "WithSharedLimit covers all")

	bubble(t, "a store that would lose the tenant", func(t *testing.T) {
		r := rigOn(t, bare{memstore.New()})
		r.collect("c", msgflux.AtLeastOnce)
		err := r.start().Publish(t.Context(), ping{}, msgflux.WithTenant("a"))
		is(t, err, errors.ErrUnsupported)
		says(t, err, "WithTenant")
	})
}

func TestFairConsumer(t *testing.T) {
	for _, run := range []time.Duration{time.Millisecond, 10 * time.Millisecond, time.Second} {
		bubble(t, fmt.Sprint("another tenant waits for one run of ", run), func(t *testing.T) {
			p := taking(run)
			r := replicas(t, 1, p, msgflux.Fair(), msgflux.WithConcurrency(4))[0]
			r.sendHooks("big", 4000)
			pass(max(500*time.Millisecond, 2*run))
			running, _ := p.load("big")
			equal(t, "the slots of a lone tenant", running, 4)
			for i := range 5 {
				sent := time.Now()
				r.sendHooks("small", 1)
				pass(run + 37*time.Millisecond)
				equal(t, "calls", len(p.callsOf("small")), i+1)
				between(t, "the wait", p.callsOf("small")[i].at.Sub(sent), 0, run+25*time.Millisecond)
			}
		})
	}
	for _, spread := range []time.Duration{0, time.Millisecond, 100 * time.Millisecond} {
		bubble(t, fmt.Sprint("long calls that end ", spread, " apart get no more slots than short ones"), func(t *testing.T) {
			p := &partner{answer: func(_ context.Context, h hook) error {
				time.Sleep(map[string]time.Duration{"slow": time.Second + time.Duration(h.N%8)*spread, "fast": 2 * time.Millisecond}[h.Customer])
				return nil
			}}
			r := replicas(t, 1, p, msgflux.Fair(), msgflux.WithConcurrency(8))[0]
			r.sendHooks("slow", 100)
			r.sendHooks("fast", 8000)
			pass(1800 * time.Millisecond)
			for range 10 {
				pass(201 * time.Millisecond)
				running, _ := p.load("slow")
				between(t, "the slow tenant's slots", running, 3, 5)
			}
		})
	}
	bubble(t, "a tenant whose calls fail and wait for retries slows no other", func(t *testing.T) {
		p, _ := flaky(errBoom)
		r := replicas(t, 1, p, msgflux.Fair(), msgflux.WithConcurrency(4))[0]
		r.sendHooks("down", 40)
		pass(500 * time.Millisecond)
		r.sendHooks("fine", 400)
		pass(1300 * time.Millisecond) // a second of its own, and the other tenant's 80 retries
		equal(t, "delivered", p.done(), 400)
	})
	bubble(t, "keys keep their order", func(t *testing.T) {
		p := taking(time.Millisecond)
		r := replicas(t, 2, p, msgflux.Fair(), msgflux.Ordered())[0]
		for i := range 20 {
			ok(t, r.Publish(t.Context(), hook{fmt.Sprint(i % 3), i}, msgflux.WithKey("k")))
		}
		pass(time.Second)
		equal(t, "delivered", p.done(), 20)
		equal(t, "in order", slices.IsSortedFunc(p.callsOf("*"), func(a, b partnerCall) int { return a.N - b.N }), true)
	})
}

func TestSharedLimits(t *testing.T) {
	bubble(t, "concurrency, with handlers that outlast their leases", func(t *testing.T) {
		p := taking(100 * time.Second)
		rigs := replicas(t, 3, p, msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 5}), msgflux.WithConcurrency(2))
		rigs[0].sendHooks("a", 15)
		pass(301 * time.Second)
		_, peak := p.load("*")
		equal(t, "the most at once", peak, 5)
		equal(t, "delivered", p.done(), 15)
	})
	bubble(t, "concurrency for each tenant", func(t *testing.T) {
		p := taking(time.Second)
		rigs := replicas(t, 3, p, msgflux.WithTenantLimit(msgflux.Limit{Concurrency: 2}))
		for _, customer := range []string{"a", "b", ""} {
			rigs[0].sendHooks(customer, 10)
		}
		pass(5200 * time.Millisecond)
		equal(t, "delivered", p.done(), 30)
		for _, customer := range []string{"a", "b", ""} {
			_, peak := p.load(customer)
			equal(t, "the most at once", peak, 2)
		}
	})
	for _, l := range []msgflux.Limit{{PerSecond: 3}, {PerSecond: 20, Burst: 10}, {PerSecond: 300}} {
		bubble(t, fmt.Sprintf("%+v counts retries too", l), func(t *testing.T) {
			p := &partner{answer: func(ctx context.Context, h hook) error {
				if d, _ := msgflux.DeliveryFromContext(ctx); d.Attempt <= h.N%3 {
					return errBoom
				}
				return nil
			}}
			rigs := replicas(t, 3, p, msgflux.WithSharedLimit(l))
			rigs[0].sendHooks("a", 1000)
			pass(4 * time.Second)
			calls := p.callsOf("*")
			keptTo(t, calls, l)
			between(t, "calls", len(calls), int(0.9*4*l.PerSecond), math.MaxInt)
			equal(t, "dead letters", len(rigs[0].dead()), 0)
		})
	}
	bubble(t, "a rate holds although calls wait for slots, and is not starved by that", func(t *testing.T) {
		p, st, l := new(partner), memstore.New(), msgflux.Limit{PerSecond: 2}
		for range 3 {
			r := rigOn(t, st, msgflux.WithMaxParallelism(1))
			on(r, "hooks", msgflux.AtLeastOnce, p.handle, msgflux.WithSharedLimit(l))
			on(r, "busy", msgflux.AtMostOnce, func(context.Context, ping) error { time.Sleep(2 * time.Second); return nil })
			ok(t, msgflux.PublishBatch(t.Context(), r.start().Bus, pings(15)))
			r.sendHooks("a", 10)
		}
		pass(20 * time.Second)
		keptTo(t, p.callsOf("*"), l)
		between(t, "delivered", p.done(), 6, 30)
	})
	bubble(t, "both rates hold when retries wait for their tenants' tokens", func(t *testing.T) {
		p := &partner{answer: func(ctx context.Context, h hook) error {
			if d, _ := msgflux.DeliveryFromContext(ctx); d.Attempt == 1 && h.Customer[0] == 'a' {
				return errBoom
			}
			return nil
		}}
		all, each := msgflux.Limit{PerSecond: 10}, msgflux.Limit{PerSecond: 0.2}
		r := replicas(t, 2, p, msgflux.WithSharedLimit(all), msgflux.WithTenantLimit(each))[0]
		for i := range 100 {
			r.sendHooks(fmt.Sprint([]string{"a", "b", "b", "b"}[i/25], i), 2)
		}
		pass(time.Minute)
		keptTo(t, p.callsOf("*"), all)
		for i := range 25 {
			keptTo(t, p.callsOf(fmt.Sprint("a", i)), each)
		}
		equal(t, "delivered", p.done(), 200)
	})
	bubble(t, "a rate holds although the store's replies come late", func(t *testing.T) {
		p, l := new(partner), msgflux.Limit{PerSecond: 10, Burst: 10}
		late, f := faultyRig(t)
		f.set(func(_ context.Context, method string, call func() error) error {
			err := call()
			if method == "Claim" && len(p.callsOf("*")) == 0 {
				time.Sleep(1500 * time.Millisecond)
			}
			return err
		})
		on(late, "hooks", msgflux.AtLeastOnce, p.handle, msgflux.WithSharedLimit(l))
		late.start().sendHooks("a", 100)
		pass(2 * time.Second)
		prompt := rigOn(t, f.Store)
		on(prompt, "hooks", msgflux.AtLeastOnce, p.handle, msgflux.WithSharedLimit(l))
		prompt.start()
		pass(20 * time.Second)
		keptTo(t, p.callsOf("*"), l)
		equal(t, "delivered", p.done(), 100)
	})
	for _, idle := range []bool{true, false} {
		bubble(t, fmt.Sprint("a process with no free slot does not sit on the only place; another is idle: ", idle), func(t *testing.T) {
			p, l := taking(10*time.Millisecond), msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 1})
			full := newRig(t, msgflux.WithMaxParallelism(1))
			on(full, "hooks", msgflux.AtLeastOnce, p.handle, l)
			on(full, "busy", msgflux.AtMostOnce, func(context.Context, ping) error { time.Sleep(1700 * time.Millisecond); return nil })
			ok(t, msgflux.PublishBatch(t.Context(), full.start().Bus, pings(20)))
			other := rigOn(t, full.store)
			if idle {
				on(other, "hooks", msgflux.AtLeastOnce, p.handle, l)
			}
			other.start().sendHooks("a", 1000)
			pass(11 * time.Second)
			between(t, "delivered", p.done(), map[bool]int{true: 950, false: 3}[idle], 1000)
		})
	}
	bubble(t, "one tenant's rate slows no other", func(t *testing.T) {
		p, l := new(partner), msgflux.Limit{PerSecond: 5, Burst: 2}
		r := replicas(t, 2, p, msgflux.WithTenantLimit(l))[0]
		r.sendHooks("big", 1000)
		pass(3 * time.Second)
		r.sendHooks("small", 2)
		equal(t, "the other tenant's calls", len(p.callsOf("small")), 2)
		keptTo(t, p.callsOf("big"), l)
		between(t, "calls", len(p.callsOf("big")), 15, 17)
	})
	bubble(t, "the latest Start's limit is in force", func(t *testing.T) {
		p := taking(time.Second)
		first := replicas(t, 1, p)[0]
		for _, c := range []struct {
			opts []msgflux.ConsumerOption
			want int
		}{{[]msgflux.ConsumerOption{msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 3})}, 3}, {nil, 20}} {
			later := rigOn(t, first.store)
			on(later, "hooks", msgflux.AtLeastOnce, p.handle, c.opts...)
			ok(t, later.start().stopWithin(time.Second))
			first.sendHooks("a", 20)
			pass(100 * time.Millisecond)
			running, _ := p.load("*")
			equal(t, "running", running, c.want)
			pass(time.Minute)
		}
	})
}
