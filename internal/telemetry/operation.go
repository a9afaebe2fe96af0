package telemetry

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
)

// Span is an operation under way. Its zero value records nothing.
type Span struct{ span trace.Span }

// Fault says how an operation failed. Its zero value is success.
type Fault struct {
	// Kind is one of a few fixed words, for the error.type attribute.
	Kind string
	Text string
	// Deferred marks a dispatch that was put off and has not failed. Kind then goes
	// in the msgflux.deferred attribute, and nothing is marked as an error.
	Deferred bool
}

func (f Fault) attribute() attribute.KeyValue {
	if f.Deferred {
		return attribute.String("msgflux.deferred", f.Kind)
	}
	return semconv.ErrorTypeKey.String(f.Kind)
}

// Identify names the message that the span is about.
func (s Span) Identify(id string) {
	if s.span != nil && s.span.IsRecording() {
		s.span.SetAttributes(semconv.MessagingMessageIDKey.String(id))
	}
}

func (s Span) end(f Fault) {
	if s.span == nil {
		return
	}
	if f.Kind != "" {
		s.span.SetAttributes(f.attribute())
	}
	if f.Kind != "" && !f.Deferred {
		s.span.SetStatus(codes.Error, f.Text)
	}
	s.span.End()
}

// operation is what a [Sender] and a [Processor] share.
type operation struct {
	t        *Telemetry
	spanName string
	spanOpts []trace.SpanStartOption
	labels   labels
}

func (t *Telemetry) operation(name, destination string, kind trace.SpanKind, attrs ...attribute.KeyValue) operation {
	attrs = append(attrs, system, semconv.MessagingOperationNameKey.String(name))
	if destination != "" {
		name += " " + destination
		attrs = append(attrs, semconv.MessagingDestinationNameKey.String(destination))
	}
	return operation{
		t: t, spanName: name, labels: newLabels(attrs...),
		spanOpts: []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithAttributes(attrs...)},
	}
}

func (o *operation) labelsFor(f Fault) labels {
	if f.Kind == "" {
		return o.labels
	}
	return o.labels.with(f.attribute())
}

// Sender observes one way of publishing one type.
type Sender struct{ operation }

// Sender takes "send" or "schedule", and no type for a batch of several.
func (t *Telemetry) Sender(name, messageType string) *Sender {
	return &Sender{t.operation(name, messageType, trace.SpanKindProducer, semconv.MessagingOperationTypeSend)}
}

// Start opens a producer span for n messages and adds its context to headers,
// which it makes if need be.
func (s *Sender) Start(ctx context.Context, n int, headers map[string]string) (Span, map[string]string) {
	if s.t.untraced() && !trace.SpanContextFromContext(ctx).IsValid() {
		return Span{}, headers
	}
	ctx, span := s.t.tracer.Start(ctx, s.spanName, s.spanOpts...)
	if n > 1 {
		span.SetAttributes(semconv.MessagingBatchMessageCountKey.Int(n))
	}
	if headers == nil {
		headers = map[string]string{}
	}
	s.t.propagator.Inject(ctx, propagation.MapCarrier(headers))
	return Span{span}, headers
}

// End closes what Start opened at the given time.
func (s *Sender) End(ctx context.Context, span Span, n int, began time.Time, f Fault) {
	span.end(f)
	if s.t.sent.Enabled(ctx) || s.t.sendDuration.Enabled(ctx) {
		l := s.labelsFor(f)
		s.t.sent.Add(ctx, int64(n), l.add...)
		s.t.sendDuration.Record(ctx, time.Since(began).Seconds(), l.record...)
	}
}

// Processor observes one consumer's handling of one type.
type Processor struct{ operation }

// Processor returns the observer for a consumer and a type.
func (t *Telemetry) Processor(consumer, messageType string) *Processor {
	return &Processor{t.operation("process", messageType, trace.SpanKindConsumer,
		semconv.MessagingOperationTypeProcess, semconv.MessagingConsumerGroupNameKey.String(consumer))}
}

// Start opens a consumer span. It is the child of the producer span, so that
// one trace shows both, and also links to it as the conventions ask.
func (p *Processor) Start(ctx context.Context, id string, headers map[string]string) (context.Context, Span) {
	if p.t.untraced() && len(headers) == 0 {
		return ctx, Span{}
	}
	ctx = p.t.propagator.Extract(ctx, propagation.MapCarrier(headers))
	opts := p.spanOpts
	if producer := trace.SpanContextFromContext(ctx); producer.IsValid() {
		opts = append([]trace.SpanStartOption{trace.WithLinks(trace.Link{SpanContext: producer})}, opts...)
	}
	ctx, span := p.t.tracer.Start(ctx, p.spanName, opts...)
	Span{span}.Identify(id)
	return ctx, Span{span}
}

// StartBatch opens the span of a call with n messages. It has no parent, and links to the
// producer span in each of the headers.
func (p *Processor) StartBatch(ctx context.Context, n int, headers []map[string]string) (context.Context, Span) {
	if p.t.untraced() {
		return ctx, Span{}
	}
	var links []trace.Link
	for _, h := range headers {
		producer := trace.SpanContextFromContext(p.t.propagator.Extract(ctx, propagation.MapCarrier(h)))
		if producer.IsValid() && (links == nil || !links[len(links)-1].SpanContext.Equal(producer)) {
			links = append(links, trace.Link{SpanContext: producer})
		}
	}
	ctx, span := p.t.tracer.Start(ctx, p.spanName, append([]trace.SpanStartOption{
		trace.WithLinks(links...), trace.WithAttributes(semconv.MessagingBatchMessageCountKey.Int(n)),
	}, p.spanOpts...)...)
	return ctx, Span{span}
}

// End closes the span of a dispatch of n messages.
func (p *Processor) End(ctx context.Context, span Span, n int, took time.Duration, f Fault) {
	span.end(f)
	if p.t.consumed.Enabled(ctx) || p.t.processDuration.Enabled(ctx) {
		l := p.labelsFor(f)
		p.t.consumed.Add(ctx, int64(n), l.add...)
		p.t.processDuration.Record(ctx, took.Seconds(), l.record...)
	}
}

// Retried counts a handler call that is not the message's first.
func (p *Processor) Retried() { p.t.retries.Add(context.Background(), 1, p.labels.add...) }

// Buried counts a dead letter.
func (p *Processor) Buried() { p.t.buried.Add(context.Background(), 1, p.labels.add...) }

// Dropped counts a lost at-most-once message.
func (p *Processor) Dropped(reason string) {
	if ctx := context.Background(); p.t.drops.Enabled(ctx) {
		p.t.drops.Add(ctx, 1, p.labels.with(attribute.String("msgflux.drop.reason", reason)).add...)
	}
}

// Consumer counts what befalls a consumer, of whatever type.
type Consumer struct {
	t      *Telemetry
	labels labels
}

// Consumer returns the counters of a consumer.
func (t *Telemetry) Consumer(name string) *Consumer {
	return &Consumer{t, newLabels(system, semconv.MessagingConsumerGroupNameKey.String(name))}
}

// Waited records the time from a message being due until its dispatch began.
func (c *Consumer) Waited(d time.Duration) {
	if ctx := context.Background(); c.t.waitDuration.Enabled(ctx) {
		c.t.waitDuration.Record(ctx, max(d, 0).Seconds(), c.labels.record...)
	}
}

// Expired counts stored messages that have ended without a further call.
func (c *Consumer) Expired(n int) { c.t.expired.Add(context.Background(), int64(n), c.labels.add...) }

// Unreadable counts a message that was left for a process that has its codec.
func (c *Consumer) Unreadable() { c.t.unreadable.Add(context.Background(), 1, c.labels.add...) }

// Gap counts a time when broadcasts may have been missed.
func (c *Consumer) Gap() { c.t.gaps.Add(context.Background(), 1, c.labels.add...) }

// Split counts a batch that failed, and is tried again in parts.
func (c *Consumer) Split() { c.t.splits.Add(context.Background(), 1, c.labels.add...) }

// Committed records one group commit.
func (t *Telemetry) Committed(messages int, took time.Duration) {
	t.commitSize.Record(context.Background(), int64(messages))
	t.commitTime.Record(context.Background(), took.Seconds())
}
