//go:build unix

package faults

import (
	"testing"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

// The lease is long, so the workers cannot be learning of a cancel from a renewal.
func TestCancelEndsAHandlerInAnotherProcess(t *testing.T) {
	onBothStores(t, func(t *testing.T, at location) {
		r := newRig(t, at, plain)
		workers := r.spawn(fleetSize, spec{})
		tasks := []task{{ID: "stops", Held: true}, {ID: "succeeds", Held: true, Deaf: true}, {ID: "bystander", Held: true}}
		r.publish(tasks...)
		r.await(len(tasks), event{Kind: started})

		operator := r.operator()
		check(t, operator.Cancel(t.Context(), "succeeds", plain))
		check(t, operator.Cancel(t.Context(), "stops", ""))
		r.await(1, event{Kind: interrupted, ID: "stops"})
		r.openGate(everyone)
		r.until("the store is drained", r.drained)
		r.shutDown(workers...)

		if found := r.find(event{Kind: interrupted}); len(found) != 1 || found[0].Text != msgflux.ErrCancelled.Error() {
			t.Errorf("the interruptions are %v, want one by ErrCancelled", found)
		}
		if starts := r.find(event{Kind: started}); len(starts) != len(tasks) {
			t.Errorf("a handler was called again: %v", starts)
		}
		for id, want := range map[string]store.State{"stops": store.Cancelled, "succeeds": store.Completed, "bystander": store.Completed} {
			if got := r.status(id).State; got != want {
				t.Errorf("%s is %s, want %s", id, got, want)
			}
		}
	})
}
