package telemetry

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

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
// buses of one meter share one callback, which adds their values up.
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

func (g *group) register(meter metric.Meter) (metric.Registration, error) {
	var errs []error
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		g, err := meter.Int64ObservableGauge("msgflux.consumer."+name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return g
	}
	inFlight := gauge("in_flight", "{call}", "Handler calls running in this process.")
	abandoned := gauge("abandoned_handlers", "{call}", "Handler calls that ignored their context and have not returned.")
	depth := gauge("channel_depth", "{message}", "Messages in an at-most-once consumer's channel.")
	backlog := gauge("backlog", "{message}", "Stored messages that are pending, blocked or waiting for redelivery.")
	dead := gauge("dead_letters", "{message}", "Dead letters in the store.")
	age, err := meter.Float64ObservableGauge("msgflux.consumer.oldest_due_age", metric.WithUnit("s"),
		metric.WithDescription("How long the oldest due message has waited."))
	if err := errors.Join(append(errs, err)...); err != nil {
		return nil, err
	}

	of := func(consumer string) metric.ObserveOption {
		return metric.WithAttributes(system, semconv.MessagingConsumerGroupNameKey.String(consumer))
	}
	return meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		type series struct {
			gauge    *metric.Int64ObservableGauge
			consumer string
		}
		sums, ages := map[series]int64{}, map[string]time.Duration{}
		var asked []store.Store
		for _, bus := range *g.buses.Load() {
			for _, l := range bus.Local() {
				sums[series{&inFlight, l.Consumer}] += int64(l.InFlight)
				sums[series{&abandoned, l.Consumer}] += int64(l.Abandoned)
				if l.HasChannel {
					sums[series{&depth, l.Consumer}] += int64(l.Depth)
				}
			}
			if bus.Store == nil || reflect.ValueOf(bus.Store).Comparable() && slices.Contains(asked, bus.Store) {
				continue
			}
			asked = append(asked, bus.Store)
			for _, c := range bus.Stored(ctx) {
				sums[series{&backlog, c.Name}] += c.Pending + c.Blocked + c.Failed
				sums[series{&dead, c.Name}] += c.Dead
				ages[c.Name] = max(ages[c.Name], c.OldestDue)
			}
		}
		for s, sum := range sums {
			o.ObserveInt64(*s.gauge, sum, of(s.consumer))
		}
		for consumer, oldest := range ages {
			o.ObserveFloat64(age, oldest.Seconds(), of(consumer))
		}
		return nil
	}, inFlight, abandoned, depth, backlog, dead, age)
}
