package admin_test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

// served is setUp, with a process for billing.
func served(t *testing.T) fixture {
	f := setUp(t)
	f.Serve("pod", "billing", "Order")
	return f
}

func health(t *testing.T, c *admin.Client) admin.Health {
	t.Helper()
	overview, err := c.Overview(t.Context())
	wantErr(t, errors.Join(err, overview.Incomplete), nil)
	return overview.Consumers[0]
}

func (f fixture) retrying(n int) {
	f.Publish(seed.Numbered("retry", "Order", n)...)
	f.Fail(f.Take("billing", "Order", n), "down", time.Hour)
}

func (f fixture) dying() { f.Dead("billing", "down", seed.Keyed("dead", "Order", "k", 1)...) }

func TestTroubles(t *testing.T) {
	busy := store.Tally{Completed: 30_000}
	for name, c := range map[string]struct {
		want  string
		cause func(*testing.T, fixture)
	}{
		"idle":                    {"[]", func(*testing.T, fixture) {}},
		"a death, not recorded":   {"[dying]", func(_ *testing.T, f fixture) { f.dying() }},
		"an old death":            {"[]", func(_ *testing.T, f fixture) { f.dying(); time.Sleep(6 * time.Minute) }},
		"deaths, all dealt with":  {"[]", func(_ *testing.T, f fixture) { f.Record("billing", store.Tally{Dead: 9}) }},
		"a failure, not recorded": {"[failing]", func(_ *testing.T, f fixture) { f.retrying(1) }},
		"a stray failure":         {"[]", func(_ *testing.T, f fixture) { f.Record("billing", busy); f.retrying(3) }},
		"a sudden outage":         {"[failing]", func(_ *testing.T, f fixture) { f.Record("billing", busy); f.retrying(300) }},
		"failures that are retried at once": {"[failing]", func(_ *testing.T, f fixture) {
			f.Record("billing", store.Tally{Completed: 50, Failed: 50})
			f.Publish(seed.Numbered("m", "Order", 1)...)
		}},
		"a minute late": {"[behind]", func(_ *testing.T, f fixture) { f.Publish(seed.Numbered("m", "Order", 1)...); time.Sleep(time.Minute) }},
		"paused": {"[]", func(t *testing.T, f fixture) {
			f.retrying(1)
			f.Publish(seed.Numbered("m", "Order", 1)...)
			wantErr(t, f.Pause(t.Context(), "billing"), nil)
			time.Sleep(time.Minute)
		}},
		"held": {"[held]", func(t *testing.T, f fixture) {
			f.retrying(1)
			wantErr(t, f.Capabilities().Holds.Change(t.Context(), []store.HoldChange{{Scope: store.Scope{Consumer: "billing"}, Action: store.RaiseHold, For: time.Hour}}), nil)
		}},
		"a stuck key": {"[blocked]", func(_ *testing.T, f fixture) {
			f.Order("billing", store.Ordered)
			f.dying()
			time.Sleep(6 * time.Minute)
		}},
		"a type without process":  {"[dying unserved]", func(_ *testing.T, f fixture) { f.Route("billing", "Refund"); f.dying() }},
		"broadcasts with no ears": {"[]", func(_ *testing.T, f fixture) { f.Broadcast("billing", "Rates") }},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := served(t)
				c.cause(t, f)
				if got := fmt.Sprint(health(t, f.Client).Troubles); got != c.want {
					t.Errorf("got %s, want %s", got, c.want)
				}
			})
		})
	}
}

func TestTroubleComesFirst(t *testing.T) {
	f := served(t)
	for _, name := range []string{"a-fine", "a-paused"} {
		f.Route(name, "Other")
		f.Serve(name, name, "Other")
	}
	f.Route("a-unserved", "Other")
	f.dying()
	wantErr(t, f.Pause(t.Context(), "a-paused"), nil)
	overview, err := f.Overview(t.Context())
	wantErr(t, err, nil)
	var names []string
	for _, h := range overview.Consumers {
		names = append(names, h.Name)
	}
	wantList(t, "order", names, "billing", "a-unserved", "a-paused", "a-fine")
}

func wantFlow(t *testing.T, got admin.Flow, in, out float64, clearIn time.Duration) {
	t.Helper()
	if !got.Known || math.Abs(got.In-in) > 0.01 || math.Abs(got.Out-out) > 0.01 || (got.ClearIn-clearIn).Abs() > time.Second {
		t.Errorf("got %+v, want %v in, %v out, and clear in %v", got, in, out, clearIn)
	}
}

func TestRatesComeFromHistory(t *testing.T) {
	// The answer must not depend on where in the minute a process reports.
	for _, second := range []time.Duration{0, 20, 45} {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(second * time.Second)
			f := served(t)
			f.Publish(seed.Numbered("m", "Order", 900)...)
			trade := func(name string, span time.Duration) {
				time.Sleep(span)
				f.Publish(seed.Numbered(name, "Order", int(span.Seconds()))...)
				f.Complete(f.Take("billing", "Order", 2*int(span.Seconds())))
			}
			for minute := range 6 {
				trade(fmt.Sprint(minute, "-"), time.Minute)
				f.Record("billing", store.Tally{Completed: 120})
			}
			trade("last", 10*time.Second)
			wantFlow(t, health(t, f.Client).Flow, 1, 2, 530*time.Second)
		})
	}
}

func TestAWatcherSeesADrainWithinSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := served(t)
		f.Publish(seed.Numbered("m", "Order", 400)...)
		if flow := health(t, f.Client).Flow; flow.Known {
			t.Errorf("one look gave %+v", flow)
		}
		time.Sleep(5 * time.Second)
		f.Complete(f.Take("billing", "Order", 100))
		wantFlow(t, health(t, f.Client).Flow, 0, 20, 15*time.Second)
	})
}

type noHistory struct{ store.History }

func (noHistory) Read(context.Context, store.HistoryRequest) (store.HistoryResult, error) {
	return store.HistoryResult{}, errors.New("no such table")
}

func TestTheOverviewDoesWithoutHistory(t *testing.T) {
	f := served(t)
	f.dying()
	if h := health(t, clientOf(t, f.Store, func(c *store.Capabilities) { *c = store.Capabilities{Admin: c.Admin} })); len(h.Troubles) != 1 {
		t.Errorf("with Admin alone: %v", h.Troubles)
	}
	overview, err := clientOf(t, f.Store, func(c *store.Capabilities) { c.History = noHistory{} }).Overview(t.Context())
	if err != nil || overview.Incomplete == nil || len(overview.Consumers[0].Troubles) != 1 {
		t.Errorf("with a history that fails: %+v, %v", overview, err)
	}
}

func TestHistoryChoosesItsSteps(t *testing.T) {
	f := served(t)
	f.Record("billing", store.Tally{Completed: 7})
	for _, c := range []struct {
		consumer   string
		span, step time.Duration
	}{{"", time.Hour, time.Minute}, {"", 24 * time.Hour, time.Hour}, {"billing", 24 * time.Hour, time.Minute}, {"billing", 7 * 24 * time.Hour, time.Hour}} {
		past, err := f.History(t.Context(), c.consumer, c.span)
		if err != nil || past.Step != c.step || past.Points[0].Tally.Completed != 7 || past.Now.Truncate(c.step).Sub(past.Start) != c.span-c.step {
			t.Errorf("%+v: %+v, %v", c, past, err)
		}
	}
	_, err := f.History(t.Context(), "biling", time.Hour)
	wantErr(t, err, admin.ErrNotFound, `"billing"`)
	_, err = f.History(t.Context(), "", 9*24*time.Hour)
	wantErr(t, err, admin.ErrInvalid, "8 days")
}
