//go:build unix

package faults

import (
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/starve"
)

const fleetSize = 3

// killAuthor kills the worker that entered e in the journal.
func (r *rig) killAuthor(e event, workers []*worker) {
	r.t.Helper()
	r.kill(workers[slices.IndexFunc(workers, func(w *worker) bool { return w.name == e.Who })])
}

func TestAConcurrencyLimitHoldsOverProcessesLeasesAndAKill(t *testing.T) {
	t.Parallel()
	tenants := []string{"a", "b", "c"}
	// No process can fill the places alone, and any two can.
	for name, c := range map[string]struct {
		terms
		places int
	}{
		"shared":     {terms{Slots: 4, Shared: msgflux.Limit{Concurrency: 5}}, 5},
		"per tenant": {terms{Slots: 4, PerTenant: msgflux.Limit{Concurrency: 2}}, 6},
		"both":       {terms{Slots: 4, Shared: msgflux.Limit{Concurrency: 5}, PerTenant: msgflux.Limit{Concurrency: 2}}, 5},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			starve.Retry(t, func(t testing.TB) {
				r := newRig(t, newPostgres(t), hooks)
				workers := r.spawn(fleetSize, spec{Lease: r.shortLease, Terms: c.terms})
				// Short calls make the processes race for each place that comes free.
				for _, tenant := range tenants {
					r.publishMany(100, task{ID: "short-" + tenant, Tenant: tenant, Takes: 5 * time.Millisecond})
				}
				r.await(100*len(tenants), event{Kind: handled})

				for _, tenant := range tenants {
					r.publishMany(20, task{ID: "long-" + tenant, Tenant: tenant, Held: true})
				}
				r.await(c.places, event{Kind: started})
				time.Sleep(3 * r.shortLease)
				starts := r.find(event{Kind: started})
				if len(starts) != c.places {
					t.Fatalf("%d long calls were started in %d places", len(starts), c.places)
				}

				r.killAuthor(starts[0], workers)
				killed := time.Now()
				r.await(c.places+r.count(event{Kind: started, Who: starts[0].Who}), event{Kind: started})
				t.Logf("the dead process's places were in use again %v after the kill", time.Since(killed))
				r.openGate(everyone)
				r.judge(ledger.WithFaults)

				if most := r.mostAtOnce(""); most != c.places {
					t.Errorf("the most calls at once were %d, want %d", most, c.places)
				}
				for _, tenant := range tenants {
					if most, limit := r.mostAtOnce(tenant), c.PerTenant.Concurrency; limit > 0 && most > limit {
						t.Errorf("tenant %s had %d calls at once, with a limit of %d", tenant, most, limit)
					}
				}
			})
		})
	}
}

// This one would starve tests beside it, so only its cases are parallel.
func TestAnOutageCostsOneCallForEachCooldown(t *testing.T) {
	for name, terms := range map[string]terms{
		"Unavailable":          {Slots: 8, Holds: wholeConsumer},
		"TenantUnavailable":    {Slots: 8, Holds: oneTenant, Fair: true},
		"the breaker":          {Slots: 8, BreakAfter: 3},
		"the breaker and Fair": {Slots: 8, BreakAfter: 3, Fair: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			starve.Retry(t, func(t testing.TB) { sitOutOutage(t, terms) })
		})
	}
}

func sitOutOutage(t testing.TB, terms terms) {
	r := newRig(t, newPostgres(t), hooks)
	// One failure that is held against a message buries it. Only a breaker needs a redelivery,
	// for the calls that fail before it has seen enough of them.
	workers := r.spawn(fleetSize, spec{Lease: 2 * r.shortLease, Terms: terms, Redeliveries: new(min(terms.BreakAfter, 1))})
	operator := r.operator()
	// The first messages get through, so the processes are fetching ahead when the outage begins.
	check(t, operator.Pause(t.Context(), hooks))
	r.publishMany(300, task{ID: "early", Tenant: unlucky})
	r.publishMany(10_000, task{ID: "late", Tenant: unlucky, BreaksPartner: true})
	check(t, operator.Resume(t.Context(), hooks))
	r.until("the hold stands and all work is handed back", func() bool {
		s := r.standing()
		return (s.Hold != nil || s.HeldTenants > 0) && s.Processing == 0
	})
	before := r.find(event{Kind: refused})
	// Each slot may have had a call running. One that then succeeds restarts the breaker's count.
	allowed := fleetSize*terms.Slots*(1+terms.BreakAfter) + int(time.Since(before[0].At)/cooldown)
	if t.Logf("%d calls failed before the hold stood", len(before)); len(before) > allowed {
		t.Errorf("that is more than %d", allowed)
	}

	if terms.Fair {
		r.publishMany(100, task{ID: "other", Tenant: "other"})
		r.await(100, event{Kind: left, Text: "other"})
	}
	r.awaitMore(4, event{Kind: refused})

	r.openGate(hangOnce)
	r.await(1, event{Kind: started})
	calls := r.count(event{Kind: refused})
	time.Sleep(3 * cooldown)
	if more := r.count(event{Kind: refused}) - calls; more > 0 {
		t.Errorf("%d calls were made while a probe was running", more)
	}
	r.killAuthor(r.find(event{Kind: started})[0], workers)
	r.awaitMore(3, event{Kind: refused})

	// A stall can only lengthen the time from one probe to the next.
	probes := r.find(event{Kind: refused})[len(before):]
	for i := 1; i < len(probes); i++ {
		if gap := probes[i].At.Sub(probes[i-1].At); gap < cooldown {
			t.Fatalf("the call %v came only %v after %v", probes[i], gap, probes[i-1])
		}
	}
	if s := r.standing(); s.Pending+s.Failed+s.Processing < 10_000 {
		t.Errorf("too little has waited out the outage: %+v", s)
	}

	r.openGate(outageOver)
	r.judge(ledger.WithFaults)
	if s := r.standing(); s.Hold != nil || s.HeldTenants > 0 {
		t.Errorf("a hold is left: %+v", s)
	}
}

func TestPauseHandsBackPrefetchedWork(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		const slots, quick, held = 4, 1000, 500
		r := newRig(t, newPostgres(t), hooks)
		r.spawn(fleetSize, spec{Terms: terms{Slots: slots}})
		operator := r.operator()
		// Quick calls make the processes fetch ahead, and then calls that do not end fill their slots.
		check(t, operator.Pause(t.Context(), hooks))
		r.publishMany(quick, task{ID: "quick"})
		r.publishMany(held, task{ID: "held", Held: true})
		check(t, operator.Resume(t.Context(), hooks))
		r.await(fleetSize*slots, event{Kind: started})
		calls := r.count(event{Kind: entered})
		prefetched := func() int { return quick + held - calls - int(r.standing().Pending) }
		if n := prefetched(); n <= 0 {
			t.Fatalf("%d messages are prefetched, so there is nothing to hand back", n)
		}

		check(t, operator.Pause(t.Context(), hooks))
		r.until("the prefetched work is back in the store", func() bool { return prefetched() == 0 })
		r.openGate(everyone)
		r.until("the running calls are completed", func() bool { return r.standing().Processing == 0 })
		if more := r.count(event{Kind: entered}) - calls; more > 0 {
			t.Errorf("%d calls were started during the pause", more)
		}

		check(t, operator.Resume(t.Context(), hooks))
		r.judge(ledger.NoFaults)
	})
}
