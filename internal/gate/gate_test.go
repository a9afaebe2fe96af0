package gate

import (
	"context"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/store"
)

// answers is a store whose Check gives a fixed answer.
type answers struct {
	store.Holds
	store.CheckResult
}

func (a *answers) Check(context.Context, store.CheckRequest) (store.CheckResult, error) {
	return a.CheckResult, nil
}

func fairGate(cfg Config, breaker *Breaker) *Gate {
	cfg.Log = slog.New(slog.DiscardHandler)
	g := New(cfg).Add("c", breaker)
	g.SetShare(store.Share{Fair: true})
	return g
}

// leased returns the pass of a delivery that is asked for now.
func leased(g *Gate, tenant string, d store.Delivery) *Pass {
	p := new(Pass)
	p.Init(g, g.keeper.Begin(), &d, &store.Message{Tenant: tenant}, &d.Lease)
	return p
}

func wantStopped(t *testing.T, when string, passes []*Pass, want ...bool) {
	t.Helper()
	for i, p := range passes {
		if p.Stopped() != want[i] {
			t.Errorf("%s, pass %d is stopped: %v", when, i, p.Stopped())
		}
	}
}

func TestACheckStopsOnlyEarlierWorkOfItsScope(t *testing.T) {
	st := new(answers)
	var swept []store.DeliveryRef
	g := fairGate(Config{Holds: st, Sweep: func(cancelled []store.DeliveryRef) { swept = cancelled }}, nil)
	check := func(res store.CheckResult) {
		st.CheckResult = res
		if err := g.keeper.check(t.Context(), nil); err != nil {
			t.Fatal(err)
		}
	}
	passes := []*Pass{leased(g, "a", store.Delivery{}), leased(g, "b", store.Delivery{}), leased(g, "a", store.Delivery{ProbesTenant: true})}

	cancelled := []store.DeliveryRef{{Seq: 7, Consumer: "c"}}
	if check(store.CheckResult{Cancelled: cancelled}); !slices.Equal(swept, cancelled) {
		t.Errorf("swept %v", swept)
	}
	wantStopped(t, "after a cancel", passes, false, false, false)
	check(store.CheckResult{Held: []store.Scope{g.tenant("a")}})
	passes = append(passes, leased(g, "a", store.Delivery{}))
	wantStopped(t, "after a tenant's hold", passes, true, false, false, false)
	check(store.CheckResult{Paused: []string{"c"}})
	wantStopped(t, "after a pause", passes, true, true, true, true)
}

func TestAHoldStopsNewWorkUntilItIsStored(t *testing.T) {
	g := fairGate(Config{Holds: new(answers)}, nil)
	raiser := leased(g, "a", store.Delivery{})
	changes := raiser.Conclude(raiser.Judge(dispatch.Result{Verdict: dispatch.Postponed, Hold: dispatch.HoldTenant, Delay: time.Minute}))
	if want := []store.HoldChange{{Scope: g.tenant("a"), Action: store.RaiseHold, For: time.Minute}}; !slices.Equal(changes, want) {
		t.Fatalf("got the changes %+v", changes)
	}
	passes := []*Pass{leased(g, "a", store.Delivery{}), leased(g, "b", store.Delivery{})}
	wantStopped(t, "while it is being raised", passes, true, false)
	raiser.Settled()
	wantStopped(t, "once it is stored", append(passes, leased(g, "a", store.Delivery{})), true, false, false)
}

func TestTheBreakerNeedsSeveralMessagesToFailInARow(t *testing.T) {
	const success = 0
	for name, c := range map[string]struct {
		calls []int64 // the message that fails
		holds bool
	}{
		"one message":       {[]int64{1, 1, 1, 1}, false},
		"two messages":      {[]int64{1, 2, 1}, true},
		"a success between": {[]int64{1, 2, success, 1, 2}, false},
	} {
		g, held := fairGate(Config{Holds: new(answers)}, NewBreaker(3, time.Minute)), false
		for _, seq := range c.calls {
			if p := leased(g, "a", store.Delivery{Lease: store.Lease{Seq: seq}}); seq == success {
				p.Conclude(dispatch.Result{})
			} else if p.Judge(dispatch.Result{Verdict: dispatch.Failed}).Hold == dispatch.HoldTenant {
				held = true
			}
		}
		if held != c.holds {
			t.Errorf("%s: held is %v", name, held)
		}
	}
}
