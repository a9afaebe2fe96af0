package telemetry

import (
	"context"
	"maps"
	"regexp"
	"strings"
	"testing"
	"time"

	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// notePoints names each point by its gauge and the values of its attributes.
func notePoints[N int64 | float64](into map[string]float64, m metricdata.Metrics) {
	gauge, _ := m.Data.(metricdata.Gauge[N])
	for _, point := range gauge.DataPoints {
		name := strings.TrimPrefix(m.Name, "msgflux.consumer.")
		for _, attr := range point.Attributes.ToSlice() {
			if attr != system {
				name += " " + attr.Value.AsString()
			}
		}
		into[name] = float64(point.Value)
	}
}

// watched is a meter whose buses all report the same consumers.
type watched struct {
	t      *testing.T
	tel    *Telemetry
	reader *sdk.ManualReader
	names  *regexp.Regexp // of the gauges that are checked
}

func watch(t *testing.T, names string) watched {
	reader := sdk.NewManualReader()
	tel, err := New(nil, sdk.NewMeterProvider(sdk.WithReader(reader)), nil)
	if err != nil {
		t.Fatal(err)
	}
	return watched{t, tel, reader, regexp.MustCompile(names)}
}

func (w watched) addBus(st store.Store, stored *[]store.ConsumerStatus) {
	stop, err := w.tel.Observe(&Gauges{
		Local: func() []Load { return nil },
		Store: st, Stored: func(context.Context) []store.ConsumerStatus { return *stored },
	})
	if err != nil {
		w.t.Fatal(err)
	}
	w.t.Cleanup(func() { _ = stop() })
}

func (w watched) check(when string, want map[string]float64) {
	w.t.Helper()
	var data metricdata.ResourceMetrics
	if err := w.reader.Collect(w.t.Context(), &data); err != nil {
		w.t.Fatal(err)
	}
	got := map[string]float64{}
	for _, m := range data.ScopeMetrics[0].Metrics {
		if w.names.MatchString(m.Name) {
			notePoints[int64](got, m)
			notePoints[float64](got, m)
		}
	}
	if !maps.Equal(got, want) {
		w.t.Errorf("%s:\n got %v\nwant %v", when, got, want)
	}
}

func TestParkedWorkIsToldApart(t *testing.T) {
	w := watch(t, "deliveries")
	stored := []store.ConsumerStatus{{Name: "c", Pending: 1, Blocked: 2, Failed: 4, Processing: 8, Dead: 16}}
	w.addBus(memstore.New(), &stored)
	want := func(pending, blocked, retrying, held, paused float64) map[string]float64 {
		return map[string]float64{
			"deliveries c pending": pending, "deliveries c blocked": blocked, "deliveries c retrying": retrying,
			"deliveries c running": 8, "deliveries c held": held, "deliveries c paused": paused,
		}
	}
	w.check("at work", want(1, 2, 4, 0, 0))
	stored[0].Hold = new(store.Hold)
	w.check("held", want(0, 0, 0, 7, 0))
	stored[0].Paused = true
	w.check("paused too", want(0, 0, 0, 0, 7))
}

// able is a store with just these capabilities.
type able struct {
	store.Store
	caps store.Capabilities
}

func (a able) Capabilities() store.Capabilities { return a.caps }

func TestTheOldestUnfinishedAgeIsAbsentWhereItIsUnknown(t *testing.T) {
	w := watch(t, "oldest")
	stored := []store.ConsumerStatus{{Name: "c", Oldest: time.Hour}}
	w.addBus(able{}, &stored)
	w.check("without Inspector", map[string]float64{"oldest_due_age c": 0})
	w.addBus(able{caps: store.Capabilities{Inspector: struct{ store.Inspector }{}}}, &stored)
	w.check("with it", map[string]float64{"oldest_due_age c": 0, "oldest_unfinished_age c": 3600})
}

func TestGaugesOfHoldsAndLimits(t *testing.T) {
	w := watch(t, "held|limit")
	stored := []store.ConsumerStatus{{Name: "plain"}, {Name: "mail", Share: store.Share{Consumer: store.Limit{PerSecond: 9, Burst: 1}}}, {
		Name: "hooks", Hold: &store.Hold{Error: "down"}, HeldTenants: 7,
		Share: store.Share{Fair: true, Consumer: store.Limit{Concurrency: 40}, Tenant: store.Limit{Concurrency: 4, PerSecond: 0.5, Burst: 1}},
	}}
	want := map[string]float64{
		"held plain": 0, "held_tenants plain": 0,
		"held mail": 0, "held_tenants mail": 0, "rate_limit mail consumer": 9,
		"held hooks": 1, "held_tenants hooks": 7,
		"concurrency_limit hooks consumer": 40, "concurrency_limit hooks tenant": 4, "rate_limit hooks tenant": 0.5,
	}
	w.addBus(memstore.New(), &stored)
	w.check("with one store", want)

	w.addBus(memstore.New(), &stored)
	want["held_tenants hooks"] = 14
	w.check("with two stores, of which only counts add up", want)

	stored = []store.ConsumerStatus{{Name: "hooks"}}
	w.check("once the holds and limits are gone", map[string]float64{"held hooks": 0, "held_tenants hooks": 0})
}
