package msgflux_test

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

func attr(attrs []attribute.KeyValue, key attribute.Key) string {
	set := attribute.NewSet(attrs...)
	v, _ := set.Value(key)
	return v.AsString()
}

func TestSpansFormOneTrace(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		spans := tracetest.NewSpanRecorder()
		r := newRig(t, append(once, msgflux.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))))...)
		on(r, "first", s, func(ctx context.Context, _ ping) error {
			_, err := r.Schedule(ctx, pong{}, time.Now().Add(time.Minute))
			return err
		})
		on(r, "second", durably, func(context.Context, pong) error { return errBoom })
		r.start().send(ping{}, msgflux.WithID("a"))
		pass(2 * time.Minute)

		var chain []string
		var parent trace.SpanContext
		for _, span := range spans.Started() {
			equal(t, "parent of "+span.Name(), span.Parent().SpanID(), parent.SpanID())
			if span.SpanKind() == trace.SpanKindConsumer {
				equal(t, "link", span.Links()[0].SpanContext.SpanID(), parent.SpanID())
			}
			parent = span.SpanContext()
			a := span.Attributes()
			equal(t, "system", attr(a, "messaging.system.name"), "msgflux")
			chain = append(chain, fmt.Sprint(span.Name(), "|", span.SpanKind(), "|", attr(a, "messaging.consumer.group.name"), "|", attr(a, "error.type"), "|", span.Status().Description))
		}
		equal(t, "spans", strings.Join(chain, "\n"), `send msgflux_test.ping|producer|||
process msgflux_test.ping|consumer|first||
schedule msgflux_test.pong|producer|||
process msgflux_test.pong|consumer|second|failed|boom`)
		equal(t, "id", attr(spans.Started()[1].Attributes(), "messaging.message.id"), "a")
		equal(t, "ended", len(spans.Ended()), 4)
	})
}

func TestTraceContextTravelsWithoutAnSDK(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t)
		var got record[trace.TraceID]
		on(r, "c", s, func(ctx context.Context, _ ping) error {
			got.add(trace.SpanContextFromContext(ctx).TraceID())
			return nil
		})
		incoming := trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1}, SpanID: trace.SpanID{2}})
		ok(t, r.start().Publish(trace.ContextWithRemoteSpanContext(t.Context(), incoming), ping{}))
		synctest.Wait()
		got.want(t, incoming.TraceID())
	})
}

// readMetrics sums each metric by consumer and drop reason. Histograms count.
func readMetrics(t *testing.T, reader sdkmetric.Reader) map[string]float64 {
	var data metricdata.ResourceMetrics
	ok(t, reader.Collect(t.Context(), &data))
	sums := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		add := func(set attribute.Set, v float64) {
			attrs := set.ToSlice()
			equal(t, "an id on "+m.Name, slices.ContainsFunc(attrs, func(a attribute.KeyValue) bool { return strings.HasSuffix(string(a.Key), "id") }), false)
			sums[strings.TrimSpace(m.Name+" "+attr(attrs, "messaging.consumer.group.name")+" "+attr(attrs, "msgflux.drop.reason"))] += v
		}
		switch d := m.Data.(type) {
		case metricdata.Sum[int64]:
			addPoints(d.DataPoints, add)
		case metricdata.Gauge[int64]:
			addPoints(d.DataPoints, add)
		case metricdata.Gauge[float64]:
			addPoints(d.DataPoints, add)
		case metricdata.Histogram[int64]:
			add(d.DataPoints[0].Attributes, float64(d.DataPoints[0].Sum))
		case metricdata.Histogram[float64]:
			for _, p := range d.DataPoints {
				add(p.Attributes, float64(p.Count))
			}
		}
	}
	return sums
}

func addPoints[N int64 | float64](points []metricdata.DataPoint[N], add func(attribute.Set, float64)) {
	for _, p := range points {
		add(p.Attributes, float64(p.Value))
	}
}

func TestMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := sdkmetric.NewManualReader()
		r := newRig(t, msgflux.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))), msgflux.WithRetry(1, 0), msgflux.WithRedelivery(0, 0))
		stuck := make(chan struct{})
		defer close(stuck)
		one := msgflux.WithConcurrency(1)
		r.stall("behind", durably, one)
		r.stall("lossy", msgflux.AtMostOnce, one, msgflux.WithChannelCapacity(2), msgflux.WhenFull(msgflux.DropWrite))
		on(r, "failing", durably, func(context.Context, ping) error { return errBoom })
		on(r, "deaf", msgflux.AtMostOnce, func(context.Context, ping) error { <-stuck; return nil }, msgflux.WithTimeout(time.Second))
		r.start()
		for i := range 4 {
			r.send(ping{i})
		}
		pass(time.Minute)

		got := readMetrics(t, reader)
		for name, want := range map[string]float64{
			"messaging.client.sent.messages":             4,
			"messaging.client.operation.duration":        4,
			"messaging.client.consumed.messages failing": 4,
			"messaging.process.duration failing":         4,
			"msgflux.commit.size":                        4,
			"msgflux.commit.duration":                    4,
			"msgflux.consumer.backlog behind":            3,
			"msgflux.consumer.oldest_due_age behind":     60,
			"msgflux.consumer.in_flight behind":          1,
			"msgflux.consumer.retries failing":           4,
			"msgflux.consumer.dead_letters failing":      4,
			"msgflux.consumer.dead_lettered failing":     4,
			"msgflux.consumer.channel_depth lossy":       2,
			"msgflux.consumer.drops lossy full":          1,
			"msgflux.consumer.drops deaf failed":         4,
			"msgflux.consumer.abandoned_handlers deaf":   4,
		} {
			equal(t, name, got[name], want)
		}
	})
}

func TestMetricsOfExpiryCodecsBatchesAndBroadcasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, st := sdkmetric.NewManualReader(), &cutOff{Store: memstore.New()}
		r := rigOn(t, st, append(once, msgflux.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))))...)
		r.batches(durably, func(_ context.Context, msgs []ping) error { return []error{nil, errBoom}[min(len(msgs)-1, 1)] })
		on(r, "cache", msgflux.Broadcast, nothing[ping])
		on(r, "late", durably, func(context.Context, pong) error { time.Sleep(time.Second); return nil }, msgflux.WithConcurrency(1))
		on(r, "retrying", durably, func(context.Context, pong) error { return errBoom }, msgflux.WithRetry(1, time.Minute))
		on(r, "old", durably, nothing[blob])
		r.start().sendPings(4)
		ok(t, msgflux.PublishBatch(t.Context(), r.Bus, make([]pong, 3), msgflux.WithTTL(500*time.Millisecond)))
		st.down.Store(true)
		pass(time.Minute)
		st.down.Store(false)
		pass(time.Minute)
		rigOn(t, st, msgflux.WithCodec(&salted{name: "gob"})).start().send(blob{})
		pass(time.Second)

		got := readMetrics(t, reader)
		for name, want := range map[string]float64{
			"batch_splits c": 3, "broadcast_gaps cache": 1, "expired late": 2, "expired retrying": 3, "unreadable old": 1, "wait_duration c": 4,
		} {
			equal(t, name, got["msgflux.consumer."+name], want)
		}
	})
}

func TestTimeWaitedCountsFromWhenAMessageIsDue(t *testing.T) {
	for _, s := range []msgflux.Semantics{msgflux.AtMostOnce, msgflux.AtLeastOnce, msgflux.Broadcast} {
		bubble(t, fmt.Sprint("semantics ", s), func(t *testing.T) {
			reader := sdkmetric.NewManualReader()
			r := newRig(t, msgflux.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))))
			on(r, "c", s, func(context.Context, ping) error { time.Sleep(10 * time.Second); return nil }, msgflux.WithConcurrency(1))
			r.start().sendPings(2)
			if s == msgflux.AtMostOnce {
				pass(time.Minute)
				r.send(ping{})
			} else {
				_, err := r.Schedule(t.Context(), ping{}, time.Now().Add(time.Minute))
				ok(t, err)
			}
			pass(2 * time.Minute)

			var data metricdata.ResourceMetrics
			ok(t, reader.Collect(t.Context(), &data))
			all := data.ScopeMetrics[0].Metrics
			i := slices.IndexFunc(all, func(m metricdata.Metrics) bool { return m.Name == "msgflux.consumer.wait_duration" })
			waits := all[i].Data.(metricdata.Histogram[float64]).DataPoints[0]
			equal(t, "the count and the sum", fmt.Sprintf("%d %.0f", waits.Count, waits.Sum), "3 10")
		})
	}
}

func TestAtMostOnceAllocatesLittleBeyondJSON(t *testing.T) {
	bus, err := msgflux.New()
	ok(t, err)
	handled := make(chan struct{})
	ok(t, msgflux.Register(bus, "c", msgflux.AtMostOnce, func(context.Context, blob) error { handled <- struct{}{}; return nil }))
	ok(t, bus.Start(t.Context()))
	defer func() { ok(t, bus.Shutdown(t.Context())) }()

	var msg any = blob{"some text"}
	plain := testing.AllocsPerRun(1000, func() {
		data, err := json.Marshal(msg)
		ok(t, err)
		ok(t, json.Unmarshal(data, new(blob)))
	})
	ours := testing.AllocsPerRun(1000, func() {
		ok(t, bus.Publish(t.Context(), msg))
		<-handled
	})
	between(t, "further allocations", int(ours-plain), 0, 6)
}

func TestRefusedPublishesAreCountedAndTraced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader, spans := sdkmetric.NewManualReader(), tracetest.NewSpanRecorder()
		r := newRig(t, msgflux.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))),
			msgflux.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))))
		on(r, "c", durably, nothing[blob])
		_ = r.Publish(t.Context(), blob{})
		_ = r.start().Publish(t.Context(), blob{strings.Repeat("a", 1<<16)})
		_ = r.Publish(t.Context(), nil)
		_, _ = r.Schedule(t.Context(), blob{}, time.Time{})
		ok(t, r.stopWithin(time.Second))
		_ = msgflux.PublishBatch(t.Context(), r.Bus, make([]blob, 3))

		var got record[string]
		for _, span := range spans.Ended() {
			got.add(span.Name() + ": " + attr(span.Attributes(), "error.type"))
		}
		got.want(t, "send msgflux_test.blob: not_started", "send msgflux_test.blob: too_large", "send: invalid",
			"schedule msgflux_test.blob: invalid", "send msgflux_test.blob: closed")
		equal(t, "counted", readMetrics(t, reader)["messaging.client.sent.messages"], 7)
	})
}

func TestGaugesOfSeveralBusesAreSummed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		reader := sdkmetric.NewManualReader()
		provider := msgflux.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader)))
		shared := newRig(t, provider)
		rigs := []*rig{shared, rigOn(t, shared.store, provider), newRig(t, provider)}
		for _, r := range rigs {
			r.stall("c", durably, msgflux.WithConcurrency(1))
			r.start().send(ping{})
			pass(time.Second)
		}
		// The backlog comes once all handlers are running. A claim that is planned just as
		// one starts may fetch a message ahead, which would not count as backlog.
		for _, r := range rigs {
			ok(t, msgflux.PublishBatch(t.Context(), r.Bus, pings(3)))
		}
		pass(time.Second)
		got := readMetrics(t, reader)
		equal(t, "in flight", got["msgflux.consumer.in_flight c"], 3)
		equal(t, "backlog of two stores", got["msgflux.consumer.backlog c"], 6+3)

		_ = shared.stopWithin(0)
		equal(t, "in flight without the first bus", readMetrics(t, reader)["msgflux.consumer.in_flight c"], 2)
	})
}

func TestPuttingOffIsNotAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		spans := tracetest.NewSpanRecorder()
		r := newRig(t, msgflux.WithTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))))
		on(r, "c", durably, func(_ context.Context, p ping) error {
			return []error{msgflux.RetryAfter(time.Hour, nil), errBoom}[p.N]
		})
		r.start().send(ping{0})
		r.send(ping{1})
		ok(t, r.stopWithin(time.Second))

		var got record[string]
		for _, span := range spans.Ended() {
			if a := span.Attributes(); span.SpanKind() == trace.SpanKindConsumer {
				got.add(attr(a, "msgflux.deferred") + "|" + attr(a, "error.type") + "|" + span.Status().Code.String())
			}
		}
		got.want(t, "postponed||Unset", "shutdown||Unset")
	})
}
