package telemetry

import (
	"context"
	"maps"
	"strings"
	"testing"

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

func TestGaugesOfHoldsAndLimits(t *testing.T) {
	reader := sdk.NewManualReader()
	tel, err := New(nil, sdk.NewMeterProvider(sdk.WithReader(reader)), nil)
	if err != nil {
		t.Fatal(err)
	}
	addBus := func(stored *[]store.ConsumerStatus) {
		stop, err := tel.Observe(&Gauges{
			Local: func() []Load { return nil },
			Store: memstore.New(), Stored: func(context.Context) []store.ConsumerStatus { return *stored },
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = stop() })
	}
	check := func(when string, want map[string]float64) {
		t.Helper()
		var data metricdata.ResourceMetrics
		if err := reader.Collect(t.Context(), &data); err != nil {
			t.Fatal(err)
		}
		got := map[string]float64{}
		for _, m := range data.ScopeMetrics[0].Metrics {
			if strings.Contains(m.Name, "held") || strings.Contains(m.Name, "limit") {
				notePoints[int64](got, m)
				notePoints[float64](got, m)
			}
		}
		if !maps.Equal(got, want) {
			t.Errorf("%s:\n got %v\nwant %v", when, got, want)
		}
	}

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
	addBus(&stored)
	check("with one store", want)

	addBus(&stored)
	want["held_tenants hooks"] = 14
	check("with two stores, of which only counts add up", want)

	stored = []store.ConsumerStatus{{Name: "hooks"}}
	check("once the holds and limits are gone", map[string]float64{"held hooks": 0, "held_tenants hooks": 0})
}
