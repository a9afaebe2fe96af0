//go:build unix

package faults

import (
	"slices"
	"testing"
	"time"
)

// edit is a publish. The store has stamped and committed it at some time between these two.
type edit struct{ begun, confirmed time.Time }

// follows reports whether e is certainly newer than other.
func (e edit) follows(other edit) bool { return e.begun.After(other.confirmed) }

// A stall makes quiet periods of its own, so the test cannot expect a number of runs. It asks of
// each run that the edits, as they were really made, leave room for a reason.
func TestEachDebouncedRunFollowsAQuietPeriodOrMaxWait(t *testing.T) {
	t.Parallel()
	r := newRig(t, newPostgres(t), debounced)
	each := load{Publishers: 1, Each: 334, Pause: 8 * time.Millisecond, Task: task{Key: "document"}, OneKey: true, Gated: true}
	workers := r.spawn(fleetSize, spec{Load: each})
	r.openGate(everyone)
	r.await(fleetSize*each.Each, event{Kind: confirmed})
	r.until("the store is drained", r.drained)
	r.shutDown(workers...)

	byID := map[string]edit{}
	for _, e := range r.find(event{Kind: begun}) {
		byID[e.ID] = edit{begun: e.At}
	}
	var edits []edit
	for _, e := range r.find(event{Kind: confirmed}) {
		byID[e.ID] = edit{byID[e.ID].begun, e.At}
		edits = append(edits, byID[e.ID])
	}

	runs := r.find(event{Kind: handled})
	t.Logf("%d edits in %v gave %d runs", len(edits), edits[len(edits)-1].confirmed.Sub(edits[0].begun), len(runs))
	var previous edit
	for _, run := range runs {
		ran := byID[run.ID]
		if ran == previous || previous.follows(ran) {
			t.Errorf("%v is no newer than the run before it", run)
		}
		quietAt := ran.begun.Add(quiet)
		wasQuiet := !run.At.Before(quietAt) && !slices.ContainsFunc(edits, func(e edit) bool {
			return e.follows(ran) && e.confirmed.Before(quietAt)
		})
		waitedLongest := slices.ContainsFunc(edits, func(e edit) bool {
			return e != previous && !previous.follows(e) && run.At.Sub(e.begun) >= maxWait
		})
		if !wasQuiet && !waitedLongest {
			t.Errorf("%v came %v after its edit, with no quiet period and before maxWait", run, run.At.Sub(ran.begun))
		}
		previous = ran
	}
	if slices.ContainsFunc(edits, func(e edit) bool { return e.follows(previous) }) {
		t.Errorf("the last value has not run: the runs are %v", runs)
	}
}
