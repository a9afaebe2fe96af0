package telemetry

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/msgflux-go/msgflux/store"
)

// Load is what one consumer is doing in this process.
type Load struct {
	Consumer            string
	InFlight, Abandoned int
	// Depth is that of its channel, which only an at-most-once consumer has.
	Depth      int
	HasChannel bool
}

// Gauges is how one bus is read.
type Gauges struct {
	Local func() []Load
	// Stored reads Store. Of several buses with the same Store, one is asked.
	Store  store.Store
	Stored func(context.Context) []store.ConsumerStatus
}

// A gauge keeps only the last value that it is given for a consumer. So all the
// buses of one meter share one callback, which adds their counts up. Of an age, a
// limit or a flag it reports the highest.
var (
	groupsMu sync.Mutex
	groups   = map[metric.Meter]*group{}
)

type group struct {
	buses        atomic.Pointer[[]*Gauges]
	registration metric.Registration
}

// Observe reports a bus's gauges whenever a reader collects them, until stop is called.
func (t *Telemetry) Observe(bus *Gauges) (stop func() error, err error) {
	groupsMu.Lock()
	defer groupsMu.Unlock()
	key := t.meter
	if !reflect.ValueOf(key).Comparable() {
		key = &struct{ metric.Meter }{key}
	}
	g := groups[key]
	if g == nil {
		g = new(group)
		g.buses.Store(new([]*Gauges))
		if g.registration, err = g.register(t.meter); err != nil {
			return nil, err
		}
		groups[key] = g
	}
	g.buses.Store(new(append(slices.Clone(*g.buses.Load()), bus)))

	return func() error {
		groupsMu.Lock()
		rest := slices.DeleteFunc(slices.Clone(*g.buses.Load()), func(other *Gauges) bool { return other == bus })
		if g.buses.Store(&rest); len(rest) > 0 {
			groupsMu.Unlock()
			return nil
		}
		delete(groups, key)
		groupsMu.Unlock()
		return g.registration.Unregister()
	}, nil
}

// limitScope says whether a limit is the whole consumer's or each tenant's. A tenant's
// name is never an attribute, since there may be a million.
const limitScope = attribute.Key("msgflux.limit.scope")

// deliveryState says what a consumer's unfinished messages are doing.
const deliveryState = attribute.Key("msgflux.delivery.state")

// byState counts the deliveries that are neither finished nor dead. All that wait for a
// paused or held consumer count as that, since more processes would not run them sooner.
func byState(c store.ConsumerStatus) map[string]int64 {
	counts := map[string]int64{"running": c.Processing, "pending": 0, "blocked": 0, "retrying": 0, "paused": 0, "held": 0}
	switch waiting := c.Pending + c.Blocked + c.Failed; {
	case c.Paused:
		counts["paused"] = waiting
	case c.Hold != nil:
		counts["held"] = waiting
	default:
		counts["pending"], counts["blocked"], counts["retrying"] = c.Pending, c.Blocked, c.Failed
	}
	return counts
}

// series names one value of a gauge.
type series[Gauge any] struct {
	gauge    *Gauge
	consumer string
	// part is a limit's scope or a delivery's state, and otherwise zero.
	part attribute.KeyValue
}

func (s series[Gauge]) attributes() metric.ObserveOption {
	attrs := []attribute.KeyValue{system, semconv.MessagingConsumerGroupNameKey.String(s.consumer)}
	if s.part.Valid() {
		attrs = append(attrs, s.part)
	}
	return metric.WithAttributes(attrs...)
}

// readings holds the values of one collection, over all of a group's buses.
type readings[Gauge any, N int64 | float64] map[series[Gauge]]N

func (r readings[Gauge, N]) add(gauge *Gauge, consumer string, n N) {
	r[series[Gauge]{gauge: gauge, consumer: consumer}] += n
}

func (r readings[Gauge, N]) raise(gauge *Gauge, consumer, scope string, n N) {
	s := series[Gauge]{gauge: gauge, consumer: consumer}
	if scope != "" {
		s.part = limitScope.String(scope)
	}
	r[s] = max(r[s], n)
}

// instruments are the gauges of one meter.
type instruments struct {
	inFlight, abandoned, depth, backlog, deliveries, dead, held, heldTenants, concurrency metric.Int64ObservableGauge
	age, unfinishedAge, rate                                                              metric.Float64ObservableGauge
}

func (g *group) register(meter metric.Meter) (metric.Registration, error) {
	const prefix = "msgflux.consumer."
	var errs []error
	var all []metric.Observable
	whole := func(name, unit, description string) metric.Int64ObservableGauge {
		gauge, err := meter.Int64ObservableGauge(prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
		all, errs = append(all, gauge), append(errs, err)
		return gauge
	}
	fractional := func(name, unit, description string) metric.Float64ObservableGauge {
		gauge, err := meter.Float64ObservableGauge(prefix+name, metric.WithUnit(unit), metric.WithDescription(description))
		all, errs = append(all, gauge), append(errs, err)
		return gauge
	}
	in := &instruments{
		inFlight:      whole("in_flight", "{call}", "Handler calls running in this process."),
		abandoned:     whole("abandoned_handlers", "{call}", "Handler calls that ignored their context and have not returned."),
		depth:         whole("channel_depth", "{message}", "Messages in an at-most-once consumer's channel."),
		backlog:       whole("backlog", "{message}", "Stored messages that are pending, blocked or waiting for redelivery."),
		deliveries:    whole("deliveries", "{message}", "Stored messages that are neither finished nor dead, by state."),
		dead:          whole("dead_letters", "{message}", "Dead letters in the store."),
		held:          whole("held", "{hold}", "1 while the whole consumer is held, and otherwise 0."),
		heldTenants:   whole("held_tenants", "{tenant}", "Tenants that are held."),
		concurrency:   whole("concurrency_limit", "{call}", "The most handler calls that may run at once, over all processes."),
		age:           fractional("oldest_due_age", "s", "How long the oldest due message has waited."),
		unfinishedAge: fractional("oldest_unfinished_age", "s", "The age of the oldest stored message that is neither finished nor dead."),
		rate:          fractional("rate_limit", "{call}/s", "The most handler calls that may start in a second, over all processes."),
	}
	if err := errors.Join(errs...); err != nil {
		return nil, err
	}
	return meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		in.observe(ctx, o, *g.buses.Load())
		return nil
	}, all...)
}

func (in *instruments) observe(ctx context.Context, o metric.Observer, buses []*Gauges) {
	ints, floats := readings[metric.Int64ObservableGauge, int64]{}, readings[metric.Float64ObservableGauge, float64]{}
	limit := func(consumer, scope string, l store.Limit) {
		if l.Concurrency > 0 {
			ints.raise(&in.concurrency, consumer, scope, int64(l.Concurrency))
		}
		if l.PerSecond > 0 {
			floats.raise(&in.rate, consumer, scope, l.PerSecond)
		}
	}
	var asked []store.Store
	for _, bus := range buses {
		for _, l := range bus.Local() {
			ints.add(&in.inFlight, l.Consumer, int64(l.InFlight))
			ints.add(&in.abandoned, l.Consumer, int64(l.Abandoned))
			if l.HasChannel {
				ints.add(&in.depth, l.Consumer, int64(l.Depth))
			}
		}
		if bus.Store == nil || reflect.ValueOf(bus.Store).Comparable() && slices.Contains(asked, bus.Store) {
			continue
		}
		asked = append(asked, bus.Store)
		knowsOldest := bus.Store.Capabilities().Inspector != nil
		for _, c := range bus.Stored(ctx) {
			for state, n := range byState(c) {
				ints[series[metric.Int64ObservableGauge]{&in.deliveries, c.Name, deliveryState.String(state)}] += n
			}
			if knowsOldest {
				floats.raise(&in.unfinishedAge, c.Name, "", c.Oldest.Seconds())
			}
			var held int64
			if c.Hold != nil {
				held = 1
			}
			ints.add(&in.backlog, c.Name, c.Pending+c.Blocked+c.Failed)
			ints.add(&in.dead, c.Name, c.Dead)
			ints.add(&in.heldTenants, c.Name, c.HeldTenants)
			ints.raise(&in.held, c.Name, "", held)
			floats.raise(&in.age, c.Name, "", c.OldestDue.Seconds())
			limit(c.Name, "consumer", c.Share.Consumer)
			limit(c.Name, "tenant", c.Share.Tenant)
		}
	}
	for s, n := range ints {
		o.ObserveInt64(*s.gauge, n, s.attributes())
	}
	for s, n := range floats {
		o.ObserveFloat64(*s.gauge, n, s.attributes())
	}
}
