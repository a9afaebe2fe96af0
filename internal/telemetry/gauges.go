package telemetry

import (
	"context"
	"errors"

	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/msgflux-go/msgflux/internal/human"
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

// Observe reports gauges whenever a reader collects them, until stop is called.
// local reads this process and stored reads the store.
func (t *Telemetry) Observe(local func() []Load, stored func(context.Context) []store.ConsumerStatus) (stop func() error, err error) {
	var errs []error
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		g, err := t.meter.Int64ObservableGauge("msgflux.consumer."+name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return g
	}
	inFlight := gauge("in_flight", "{call}", "Handler calls running in this process.")
	abandoned := gauge("abandoned_handlers", "{call}", "Handler calls that ignored their context and have not returned.")
	depth := gauge("channel_depth", "{message}", "Messages in an at-most-once consumer's channel.")
	backlog := gauge("backlog", "{message}", "Stored messages that are pending, blocked or waiting for redelivery.")
	dead := gauge("dead_letters", "{message}", "Dead letters in the store.")
	age, err := t.meter.Float64ObservableGauge("msgflux.consumer.oldest_due_age", metric.WithUnit("s"),
		metric.WithDescription("How long the oldest due message has waited."))
	if err := errors.Join(append(errs, err)...); err != nil {
		return nil, err
	}

	of := func(consumer string) metric.ObserveOption {
		return metric.WithAttributes(system, semconv.MessagingConsumerGroupNameKey.String(consumer))
	}
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		for _, l := range local() {
			o.ObserveInt64(inFlight, int64(l.InFlight), of(l.Consumer))
			o.ObserveInt64(abandoned, int64(l.Abandoned), of(l.Consumer))
			if l.HasChannel {
				o.ObserveInt64(depth, int64(l.Depth), of(l.Consumer))
			}
		}
		for _, c := range stored(ctx) {
			o.ObserveInt64(backlog, human.Backlog(c), of(c.Name))
			o.ObserveInt64(dead, c.Dead, of(c.Name))
			o.ObserveFloat64(age, c.OldestDue.Seconds(), of(c.Name))
		}
		return nil
	}, inFlight, abandoned, depth, backlog, dead, age)
	if err != nil {
		return nil, err
	}
	return registration.Unregister, nil
}
