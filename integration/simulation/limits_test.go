package simulation

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

// This file checks the handler calls of a run against its limits, holds and pauses.

// turn is the start or the end of a hold or a pause.
type turn struct {
	scope store.Scope
	at    time.Duration
	stops bool
}

func (w *world) note(turns *[]turn, scope store.Scope, stops bool) {
	w.logf("%+v is stopped: %v; by a pause: %v", scope, stops, turns == &w.pauses)
	w.mu.Lock()
	defer w.mu.Unlock()
	*turns = append(*turns, turn{scope, w.now(), stops})
}

// runsIn returns the runs of a consumer or a tenant, in the order of their starts.
func (w *world) runsIn(scope store.Scope) (in []run) {
	for _, runs := range w.runs {
		for _, r := range runs {
			if r.consumer == scope.Consumer && (!scope.OfTenant || r.tenant == scope.Tenant) {
				in = append(in, r)
			}
		}
	}
	slices.SortFunc(in, func(a, b run) int { return cmp.Or(cmp.Compare(a.from, b.from), cmp.Compare(a.to, b.to)) })
	return in
}

func (w *world) checkLimits() {
	all := map[string]terms{}
	if maps.Copy(all, w.terms); w.features != nil {
		maps.Copy(all, w.features.terms)
	}
	for consumer, t := range all {
		limits := map[store.Scope]msgflux.Limit{{Consumer: consumer}: t.shared}
		for _, tenant := range tenants {
			limits[store.Scope{Consumer: consumer, OfTenant: true, Tenant: tenant}] = t.perTenant
		}
		for scope, l := range limits {
			if l.Concurrency > 0 {
				w.checkConcurrency(scope, l.Concurrency)
			}
			if l.PerSecond > 0 {
				w.checkRate(scope, l)
			}
		}
	}
}

// checkConcurrency makes no allowance for faults. A run ends with its context, and so with its lease.
func (w *world) checkConcurrency(scope store.Scope, limit int) {
	var running []run
	for _, r := range w.runsIn(scope) {
		running = slices.DeleteFunc(append(running, r), func(other run) bool { return other.to <= r.from })
		if len(running) > limit {
			w.complain("%+v passed its concurrency of %d with %v", scope, limit, running)
			return
		}
	}
}

// checkRate looks at every window of a second or more.
func (w *world) checkRate(scope store.Scope, l msgflux.Limit) {
	runs := w.runsIn(scope)
	for i, first := range runs {
		for k, last := range runs[i:] {
			window := max(last.from-first.from, time.Second) + 50*time.Millisecond
			if float64(k+1) > float64(l.Burst)+l.PerSecond*window.Seconds() {
				w.complain("%+v passed its rate of %+v with %d calls from %v to %v", scope, l, k+1, first, last)
				return
			}
		}
	}
}

// begunDuring returns the runs that began under a stop, once their bus should have known of it.
// A bus whose link has been harmed may not have been able to find out.
func (w *world) begunDuring(stop turn, turns []turn) []run {
	end := time.Duration(math.MaxInt64)
	for _, t := range turns {
		if t.scope == stop.scope && !t.stops && t.at >= stop.at {
			end = min(end, t.at)
		}
	}
	notice := 20 * time.Millisecond
	if w.faulted.Load() || slices.ContainsFunc(w.slots, func(p slotPlan) bool { return p.noWakeups }) {
		notice += 500 * time.Millisecond
	}
	return slices.DeleteFunc(w.runsIn(stop.scope), func(r run) bool {
		return !stop.stops || r.node.harmed.Load() || r.from <= stop.at+notice || r.from >= end
	})
}

// checkStops requires that nothing starts under a pause, and only probes under a hold.
func (w *world) checkStops() {
	for _, pause := range w.pauses {
		if runs := w.begunDuring(pause, w.pauses); len(runs) > 0 {
			w.complain("%v began while paused since %v", runs[0], pause.at)
		}
	}
	// A fault may keep a probe's failure from the store, and then the next probe goes at once.
	gap := w.cooldown
	if w.faulted.Load() {
		gap = 0
	}
	for _, hold := range w.holds {
		// The probe of an earlier hold may still have been waiting for a slot, and no hold stops it.
		probes := slices.DeleteFunc(w.begunDuring(hold, w.holds), func(r run) bool { return r.probeSince > 0 && r.probeSince <= hold.at })
		for i := 1; i < len(probes); i++ {
			if probes[i].from < probes[i-1].to+gap {
				w.complain("%v followed the probe %v too soon, with %+v held since %v", probes[i], probes[i-1], hold.scope, hold.at)
				return
			}
		}
	}
}
