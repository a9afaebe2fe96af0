// Package telemetry emits a bus's spans and metrics, by OpenTelemetry's
// messaging conventions. Names and attributes are computed once for each type
// and consumer, and with no SDK installed a message costs no allocation.
//
// The only lock is that of [Telemetry.Observe], which holds it while it registers
// the gauges with the meter.
package telemetry

import (
	"errors"
	"reflect"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
)

const scope = "github.com/msgflux-go/msgflux"

var (
	system         = semconv.MessagingSystemNameKey.String("msgflux")
	secondsBuckets = metric.WithExplicitBucketBoundaries(
		0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300)
)

// Telemetry holds one bus's tracer and instruments.
type Telemetry struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
	// placeholder is the global provider that stood in for an SDK when the bus
	// was made. While it is still the global one, spans go nowhere.
	placeholder trace.TracerProvider

	meter                                     metric.Meter
	sent, consumed, retries, buried, drops    metric.Int64Counter
	expired, unreadable, gaps, splits         metric.Int64Counter
	sendDuration, processDuration, commitTime metric.Float64Histogram
	waitDuration                              metric.Float64Histogram
	commitSize                                metric.Int64Histogram
}

// New uses the global providers and W3C trace context in place of nil arguments.
func New(tp trace.TracerProvider, mp metric.MeterProvider, p propagation.TextMapPropagator) (*Telemetry, error) {
	t := &Telemetry{propagator: p}
	if tp == nil {
		tp = otel.GetTracerProvider()
		if p == nil && reflect.TypeOf(tp).String() == "*global.tracerProvider" {
			t.placeholder = tp
		}
	}
	if mp == nil {
		mp = otel.GetMeterProvider()
	}
	if p == nil {
		t.propagator = propagation.TraceContext{}
	}
	t.tracer = tp.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL))
	t.meter = mp.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL))

	var errs []error
	counter := func(name, unit, description string) metric.Int64Counter {
		c, err := t.meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return c
	}
	seconds := func(name, description string) metric.Float64Histogram {
		h, err := t.meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), secondsBuckets)
		errs = append(errs, err)
		return h
	}
	t.sent = counter("messaging.client.sent.messages", "{message}", "Messages that a caller tried to publish or schedule.")
	t.consumed = counter("messaging.client.consumed.messages", "{message}", "Messages dispatched to a consumer.")
	t.retries = counter("msgflux.consumer.retries", "{call}", "Handler calls after a message's first.")
	t.buried = counter("msgflux.consumer.dead_lettered", "{message}", "Messages that this process dead-lettered.")
	t.drops = counter("msgflux.consumer.drops", "{message}", "At-most-once messages that were lost.")
	t.expired = counter("msgflux.consumer.expired", "{message}", "Stored messages that this process found expired.")
	t.unreadable = counter("msgflux.consumer.unreadable", "{message}", "Times that a message was left for a process that has its codec.")
	t.gaps = counter("msgflux.consumer.broadcast_gaps", "{gap}", "Times that this process may have missed broadcasts.")
	t.splits = counter("msgflux.consumer.batch_splits", "{batch}", "Batches that failed and were tried again in parts.")
	t.sendDuration = seconds("messaging.client.operation.duration", "Time that a publish or schedule took.")
	t.processDuration = seconds("messaging.process.duration", "Time that a dispatch took, its retries included.")
	t.commitTime = seconds("msgflux.commit.duration", "Time that a group commit took.")

	var err error
	t.waitDuration, err = t.meter.Float64Histogram("msgflux.consumer.wait_duration", metric.WithUnit("s"),
		metric.WithDescription("Time from a message being due until its dispatch began."),
		metric.WithExplicitBucketBoundaries(0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600, 6*3600, 24*3600))
	errs = append(errs, err)
	t.commitSize, err = t.meter.Int64Histogram("msgflux.commit.size", metric.WithUnit("{message}"),
		metric.WithDescription("Messages in a group commit."),
		metric.WithExplicitBucketBoundaries(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 10000, 100000))
	return t, errors.Join(append(errs, err)...)
}

func (t *Telemetry) untraced() bool {
	return t.placeholder != nil && t.placeholder == otel.GetTracerProvider()
}

// labels is one set of attributes in the forms that instruments take.
type labels struct {
	attrs  []attribute.KeyValue
	add    []metric.AddOption
	record []metric.RecordOption
}

func newLabels(attrs ...attribute.KeyValue) labels {
	set := metric.WithAttributeSet(attribute.NewSet(attrs...))
	return labels{attrs: attrs, add: []metric.AddOption{set}, record: []metric.RecordOption{set}}
}

func (l labels) with(attr attribute.KeyValue) labels {
	return newLabels(append([]attribute.KeyValue{attr}, l.attrs...)...)
}
