package simulation

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/store"
)

// This file has the part of a scenario that concerns tenants, shared limits and outages.

var tenants = []string{"", "acme", "acme", "globex"}

// terms is how one consumer's work is shared.
type terms struct {
	fair              bool
	shared, perTenant msgflux.Limit
}

// alarm is how the hooks consumer gets a hold when its partner is down.
type alarm int

const (
	byUnavailable alarm = iota
	byTenantUnavailable
	byBreaker
)

// outage is a time in which the partner fails one tenant's calls, or everybody's.
type outage struct {
	from, to time.Duration
	everyone bool
	tenant   string
}

// partnerPlan is empty in a scenario that uses none of this.
type partnerPlan struct {
	terms    map[string]terms // by consumer
	alarm    alarm
	cooldown time.Duration
	outages  []outage
}

// addPartner adds the hooks consumer's traffic and outages, an operator, and faults in the
// calls that those bring. It also gives some of the other consumers a share.
func (s *scenario) addPartner(span time.Duration) {
	d := s.dice("partner")
	s.alarm, s.cooldown = pick(d, byUnavailable, byTenantUnavailable, byBreaker), pick(d, 100*time.Millisecond, 700*time.Millisecond, lease)
	s.terms = map[string]terms{}
	for _, c := range durableConsumers {
		if c.Name == hooks || d.oneIn(3) {
			s.terms[c.Name] = drawTerms(d, c.Name == hooks && s.alarm == byTenantUnavailable)
		}
	}
	for range d.IntN(3) {
		from := d.upTo(span + time.Second)
		s.outages = append(s.outages, outage{from, from + d.upTo(4*lease), d.oneIn(2), pick(d, tenants...)})
	}

	for range 1 + d.IntN(3) {
		s.add(d, span, (*client).publishHooks)
	}
	for range d.IntN(3) {
		s.add(d, span+lease, (*client).pause, (*client).pause, (*client).liftHolds)
	}
	for i := range s.faults {
		if d.oneIn(3) {
			s.faults[i].aim(d, partnerTargets)
		}
	}
}

var partnerTargets = []target{{"Change", 2}, {"Change", 8}, {"Check", 10}, {"Spend", 3}, {"SetShares", 3}}

func drawTerms(d dice, fair bool) terms {
	limit := func() (l msgflux.Limit) {
		if d.oneIn(2) {
			l.Concurrency = 1 + d.IntN(3)
		}
		if d.oneIn(3) {
			l.PerSecond, l.Burst = pick(d, 2.0, 5, 20), pick(d, 1, 1, 4)
		}
		return l
	}
	t := terms{fair: fair || d.oneIn(2), shared: limit()}
	if t.fair {
		t.perTenant = limit()
	}
	return t
}

func (t terms) options() (opts []msgflux.ConsumerOption) {
	if t.fair {
		opts = append(opts, msgflux.Fair())
	}
	if t.shared != (msgflux.Limit{}) {
		opts = append(opts, msgflux.WithSharedLimit(t.shared))
	}
	if t.perTenant != (msgflux.Limit{}) {
		opts = append(opts, msgflux.WithTenantLimit(t.perTenant))
	}
	return opts
}

func (n *node) registerHooks() {
	w := n.world
	// These redeliveries are used up within about a second, so most outages outlast them.
	opts := append(w.terms[hooks].options(), msgflux.WithRedelivery(redeliveries, time.Millisecond))
	if w.alarm == byBreaker {
		opts = append(opts, msgflux.WithBreaker(3, w.cooldown))
	}
	check(msgflux.Register(n.bus, hooks, msgflux.AtLeastOnce, n.callPartner, opts...))
}

var errDown = errors.New("the partner is down")

func (n *node) callPartner(ctx context.Context, msg hook) error {
	w, delivery := n.world, ledger.Delivery{Consumer: hooks, ID: msg.ID}
	if n.crashed() {
		return errCrashed
	}
	now, d := w.now(), w.dice(delivery.String())
	down := slices.ContainsFunc(w.outages, func(o outage) bool {
		return o.from <= now && now < o.to && (o.everyone || o.tenant == msg.Tenant)
	})
	w.mu.Lock()
	w.calls[delivery]++
	// A message may also fail once by itself, so that there are retries to pay for.
	stumbles := w.calls[delivery] == 1 && d.oneIn(3) && !down
	// The breaker does not promise to save every message, as when only one is failing.
	w.rejected[delivery] = w.rejected[delivery] || down && w.alarm == byBreaker
	attempts := w.calls[delivery] - w.spared[delivery]
	w.mu.Unlock()
	w.logf("%s begins %v for %q; down: %v", n.name, delivery, msg.Tenant, down)
	if got, _ := msgflux.DeliveryFromContext(ctx); got.Attempt > attempts && !w.faulted.Load() {
		w.complain("%v spent attempts on an outage, and is at attempt %d", delivery, got.Attempt)
	}

	d = w.dice("length of " + msg.ID)
	takes := pick(d, 0, 5*time.Millisecond, 5*time.Millisecond, 100*time.Millisecond, 400*time.Millisecond)
	if d.oneIn(25) {
		takes = lease + d.upTo(lease)
	}
	if err := n.work(ctx, hooks, body(msg), takes); err != nil {
		return err
	}
	if down && w.alarm != byBreaker {
		w.mu.Lock()
		w.spared[delivery]++
		w.mu.Unlock()
	}
	switch {
	case down && w.alarm == byUnavailable:
		return msgflux.Unavailable(w.cooldown, errDown)
	case down && w.alarm == byTenantUnavailable:
		return msgflux.TenantUnavailable(w.cooldown, errDown)
	case down:
		return errDown
	case stumbles:
		return errPlanned
	}
	w.logf("%s handles %v", n.name, delivery)
	w.ledger.Handled(hooks, msg.ID)
	return nil
}

func (c *client) publishHooks() {
	n := c.node()
	var msgs []hook
	var entries []ledger.Message
	for range 1 + c.dice.IntN(12) {
		msg := hook{ID: c.world.newID(), Tenant: pick(c.dice, tenants...)}
		msgs, entries = append(msgs, msg), append(entries, entry(msg))
	}
	ctx, cancel := c.context()
	defer cancel()
	n.record(func() error { return msgflux.PublishBatch(ctx, n.bus, msgs) }, entries...)
}

// pause stops a consumer for a while, just after giving it work.
func (c *client) pause() {
	w, consumer := c.world, pick(c.dice, hooks, hooks, plain, ordered, exact)
	if consumer == hooks {
		c.publishHooks()
	} else {
		c.publishBatch()
	}
	time.Sleep(pick(c.dice, 0, time.Millisecond, 50*time.Millisecond))
	check(must(admin.New(w.store)).Pause(context.Background(), consumer))
	w.note(&w.pauses, store.Scope{Consumer: consumer}, true)
	time.Sleep(pick(c.dice, 0, 300*time.Millisecond, lease, 2*lease))
	w.resume(consumer)
}

// liftHolds is an operator who does not wait for a probe, whether the partner is back or not.
func (c *client) liftHolds() {
	w, tenant := c.world, pick(c.dice, tenants...)
	w.resume(hooks)
	w.note(&w.holds, store.Scope{Consumer: hooks, OfTenant: true, Tenant: tenant}, false)
	check(must(admin.New(w.store)).ResumeTenant(context.Background(), hooks, tenant))
}

func (w *world) resume(consumer string) {
	w.note(&w.pauses, store.Scope{Consumer: consumer}, false)
	w.note(&w.holds, store.Scope{Consumer: consumer}, false)
	check(must(admin.New(w.store)).Resume(context.Background(), consumer))
}
