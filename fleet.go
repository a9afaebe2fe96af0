package msgflux

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

// membership keeps the store informed of what this process serves, and of the
// order and retention that it asks for. The store puts the strictest that any
// live process asks for in force.
type membership struct {
	caps       store.Capabilities
	process    string
	duration   time.Duration // for which the store believes one heartbeat
	serves     []store.Subscription
	broadcasts []store.Subscription
	debounces  map[string]store.Debounce
	asks       map[string]store.Terms
	shares     map[string]store.Share
	// orderChanged is told when another order comes in force for a consumer.
	orderChanged func(consumer string, order store.Order)
	log          *slog.Logger
	outage       *loop.Outage

	orders    map[string]store.Order // in force
	unserved  []store.Subscription   // those already warned of
	ordersSet time.Time              // when SetOrders was last called
}

func newMembership(r *registry, orderChanged func(string, store.Order), o *loop.Outage) *membership {
	m := &membership{
		caps: r.caps, process: processName(), duration: max(r.cfg.leaseDuration, 3*time.Second),
		asks: map[string]store.Terms{}, shares: map[string]store.Share{}, orders: map[string]store.Order{},
		debounces: map[string]store.Debounce{}, orderChanged: orderChanged, log: r.cfg.logger, outage: o,
	}
	for _, c := range r.with(AtLeastOnce) {
		m.asks[c.name], m.orders[c.name] = store.Terms{Order: c.order(), Retention: r.cfg.retention}, c.order()
		m.shares[c.name], m.debounces[c.name] = c.share(), c.debounce
		m.serves = append(m.serves, c.subscriptions()...)
	}
	for _, c := range r.with(Broadcast) {
		m.broadcasts = append(m.broadcasts, c.subscriptions()...)
	}
	return m
}

// processName tells operators where a bus runs, and tells it from any other.
func processName() string {
	host, _ := os.Hostname()
	return fmt.Sprintf("%.150s/%d/%s", text.ASCII(text.CleanError(cmp.Or(host, "unknown"))), os.Getpid(), rand.Text()[:10])
}

func (c *consumer) subscriptions() (subs []store.Subscription) {
	for name := range c.routes {
		subs = append(subs, store.Subscription{Consumer: c.name, Type: name})
	}
	return subs
}

// hasConsumers reports whether any of this process's consumers is fed from the store.
func (m *membership) hasConsumers() bool { return len(m.serves)+len(m.broadcasts) > 0 }

// declare states the terms that this process asks for, and acts on the answer.
func (m *membership) declare(ctx context.Context) error {
	if len(m.asks) == 0 {
		return nil
	} else if m.caps.Fleet == nil {
		return m.setOrders(ctx)
	}
	res, err := m.caps.Fleet.Declare(ctx, store.DeclareRequest{Process: m.process, Asks: m.asks, Duration: m.duration})
	if err != nil {
		return err
	}
	for name, terms := range res.InForce {
		if terms.Order == m.orders[name] {
			continue
		}
		m.orders[name] = terms.Order
		m.orderChanged(name, terms.Order)
		if asked := m.asks[name].Order; terms.Order != asked {
			m.log.Warn("msgflux: another process runs this consumer with a stricter order, which applies here too",
				"consumer", name, "asked", orderNames[asked], "in_force", orderNames[terms.Order])
		}
	}

	// At Start this process has not announced its own subscriptions yet.
	unserved := slices.DeleteFunc(slices.Clone(res.Unserved), func(s store.Subscription) bool { return slices.Contains(m.serves, s) })
	for _, s := range unserved {
		if !slices.Contains(m.unserved, s) {
			m.log.Warn("msgflux: messages are waiting that no running process has a handler for; "+
				"if the type was renamed, give it a MessageType method that returns the old name", "consumer", s.Consumer, "type", s.Type)
		}
	}
	m.unserved = unserved
	return nil
}

var orderNames = map[store.Order]string{
	store.Unordered: "none", store.Ordered: "Ordered", store.OrderedPastDead: "Ordered with ContinuePastDeadLetters", store.LatestOnly: "LatestOnly",
}

// setOrders is for a store without the Fleet capability, where the last call wins.
// Repeating it now and then undoes what a process that has since ended has set.
func (m *membership) setOrders(ctx context.Context) error {
	if m.caps.Keys == nil || time.Since(m.ordersSet) < max(time.Minute, 2*m.duration) {
		return nil
	}
	began := time.Now()
	err := m.caps.Keys.SetOrders(ctx, m.orders)
	if err == nil {
		m.ordersSet = began
	}
	return err
}

// setShares puts this process's limits in force. It is called at Start alone, so that the
// latest Start decides.
func (m *membership) setShares(ctx context.Context) error {
	if m.caps.Sharing == nil || len(m.shares) == 0 {
		return nil
	}
	return m.caps.Sharing.SetShares(ctx, m.shares)
}

// setDebounces is setShares for debounces.
func (m *membership) setDebounces(ctx context.Context) error {
	if m.caps.Debouncer == nil || len(m.debounces) == 0 {
		return nil
	}
	return m.caps.Debouncer.SetDebounces(ctx, m.debounces)
}

// announce tells operators and other processes which subscriptions are served here.
func (m *membership) announce(ctx context.Context) error {
	if m.caps.Admin == nil || !m.hasConsumers() {
		return nil
	}
	return m.caps.Admin.Announce(ctx, store.AnnounceRequest{Process: m.process, Serves: slices.Concat(m.serves, m.broadcasts), Duration: m.duration})
}

// run sends the heartbeats, and sends one again soon if it fails.
func (m *membership) run(ctx context.Context) {
	for wait := m.duration / 3; loop.Sleep(ctx, wait); {
		err := cmp.Or(loop.Within(ctx, loop.StoreTimeout, m.declare), loop.Within(ctx, loop.StoreTimeout, m.announce))
		wait = min(cmp.Or(m.outage.Note(ctx, err), m.duration), m.duration/3)
	}
}

// withdraw takes back the announcement and the declaration. If it fails, both
// run out by themselves.
func (m *membership) withdraw(ctx context.Context) {
	if m.caps.Admin != nil && m.hasConsumers() {
		_ = m.caps.Admin.Announce(ctx, store.AnnounceRequest{Process: m.process})
	}
	if m.caps.Fleet != nil && len(m.asks) > 0 {
		_, _ = m.caps.Fleet.Declare(ctx, store.DeclareRequest{Process: m.process})
	}
}
