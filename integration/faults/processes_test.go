//go:build unix

package faults

import (
	"fmt"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/starve"
	"github.com/msgflux-go/msgflux/store"
)

// This one would starve tests beside it, so it is not parallel.
func TestEightProcessesHandleEachMessageOnce(t *testing.T) {
	r := newRig(t, newPostgres(t), plain)
	// Half is published where it can be leased at once, and half must be claimed.
	workers := r.spawn(8, spec{Load: load{Publishers: 25, Each: 25}})
	r.outside().run(t.Context(), load{Publishers: 100, Each: 50})
	r.await(10_000, event{Kind: confirmed})
	if report := r.judge(ledger.NoFaults); report.Handled != 10_000 {
		t.Errorf("handled %d messages", report.Handled)
	}
	r.awaitEach(handled, workers)
	r.shutDown(workers...)
}

func TestRestartAfterKillDeliversAllThatWasConfirmed(t *testing.T) {
	t.Parallel()
	retryOnBothStores(t, func(t testing.TB, at location) {
		r := newRig(t, at, plain)
		busy := load{Publishers: 16, Pause: 10 * time.Millisecond, Task: task{Takes: 20 * time.Millisecond}}
		workers := r.spawn(3, spec{Lease: r.shortLease, Load: busy})
		r.publish(task{ID: "running", Held: true})
		r.await(1, event{Kind: started})
		r.awaitMore(300, event{Kind: confirmed})
		r.kill(workers...)

		r.openGate(everyone)
		r.spawn(1, spec{})
		r.judge(ledger.WithFaults)
	})
}

func TestAStoppedProcessChangesNothingWhenItResumes(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), plain)
		first := r.spawn(1, spec{Lease: 2 * r.shortLease})[0]
		tasks := []task{
			{ID: "acks", Held: true, Deaf: true},
			{ID: "fails", Held: true, Deaf: true, Fails: 1},
			{ID: "notices", Held: true},
		}
		awaitStarts := func(who string) {
			for _, task := range tasks {
				r.await(1, event{Kind: started, Who: who, ID: task.ID})
			}
		}
		r.publish(tasks...)
		awaitStarts(first.name)
		r.signal(first, syscall.SIGSTOP)
		second := r.start(spec{})
		awaitStarts(second.Name)
		statuses := func() (all []store.DeliveryStatus) {
			for _, task := range tasks {
				all = append(all, r.status(task.ID))
			}
			return all
		}
		before, starts := statuses(), r.count(event{Kind: started})

		r.signal(first, syscall.SIGCONT)
		r.await(1, event{Kind: interrupted, Who: first.name, ID: "notices", Text: msgflux.ErrLeaseLost.Error()})
		r.await(2, event{Kind: stale, Who: first.name, What: "Renew"})
		r.openGate(first.name)
		r.await(len(tasks), event{Kind: stale, Who: first.name, What: "Settle"})
		r.shutDown(first)

		if after := statuses(); !reflect.DeepEqual(after, before) || after[0].State != store.Processing {
			t.Errorf("the deliveries went from %+v to %+v", before, after)
		}
		if now := r.count(event{Kind: started}); now != starts {
			t.Errorf("%d handlers were started meanwhile", now-starts)
		}
		r.openGate(everyone)
		r.judge(ledger.WithFaults)
		r.wantNone(event{Kind: stale, Who: second.Name})
	})
}

func TestRenewalOutlastsTheLeaseAndAKillEndsIt(t *testing.T) {
	t.Parallel()
	retryOnBothStores(t, func(t testing.TB, at location) {
		r := newRig(t, at, plain)
		workers := r.spawn(2, spec{Lease: r.shortLease})
		r.publish(task{ID: "long", Held: true})
		r.await(1, event{Kind: started})
		time.Sleep(5 * r.shortLease)
		starts, interruptions := r.find(event{Kind: started}), r.count(event{Kind: interrupted})
		if len(starts) > 1 || interruptions > 0 {
			t.Fatalf("the handler was started %d times and interrupted %d times", len(starts), interruptions)
		}
		holder := workers[0]
		if starts[0].Who != holder.name {
			holder = workers[1]
		}
		r.kill(holder)
		killed := time.Now()
		r.await(2, event{Kind: started})
		t.Logf("taken over %v after the kill", time.Since(killed))
		if took := time.Since(killed); took > 15*r.shortLease {
			t.Errorf("the takeover took %v", took)
		}
		r.openGate(everyone)
		r.judge(ledger.WithFaults)
	})
}

// deadly returns n tasks, among which the deaths are spread evenly.
func deadly(n int, deaths ...death) []task {
	tasks := make([]task, n)
	for i := range tasks {
		tasks[i].ID = fmt.Sprint("t", i)
	}
	for i, point := range deaths {
		tasks[(i+1)*n/(len(deaths)+1)].Dies = point
	}
	return tasks
}

func TestCompleteInTxCountsExactlyThroughKills(t *testing.T) {
	t.Parallel()
	retryOnBothStores(t, func(t testing.TB, at location) {
		r := newRig(t, at, counter)
		r.supervise(2, spec{Lease: 2 * r.shortLease})
		deaths := []death{beforeCommit, afterEffect, beforeEffect, afterEffect, beforeCommit}
		r.publish(deadly(150, deaths...)...)
		r.judge(ledger.WithFaults)
		if n := r.number(`SELECT n FROM counter`); n != 150 {
			t.Errorf("the counter is at %d, want 150", n)
		}
		// One kill can come just before another task's own.
		if n := r.count(event{Kind: died}); n < len(deaths)-2 {
			t.Errorf("only %d processes were killed", n)
		}
	})
}

func TestOrderHoldsThroughRetriesAndKills(t *testing.T) {
	t.Parallel()
	retryOnBothStores(t, func(t testing.TB, at location) {
		r := newRig(t, at, ordered)
		r.supervise(3, spec{Lease: 2 * r.shortLease})
		tasks := deadly(200, afterEffect, beforeEffect, afterEffect)
		for i := range tasks {
			tasks[i].Key, tasks[i].Takes = fmt.Sprint("key", i%8), time.Duration(i%3)*time.Millisecond
			if i%7 == 0 && tasks[i].Dies == "" {
				tasks[i].Fails = 1 + i%3 // a retry, or a redelivery too
			}
		}
		r.publish(tasks...)
		r.await(3, event{Kind: died})
		r.judge(ledger.WithFaults)
	})
}

func TestPoisonAloneBecomesADeadLetter(t *testing.T) {
	t.Parallel()
	retryOnBothStores(t, func(t testing.TB, at location) {
		r := newRig(t, at, plain)
		r.shutDown(r.spawn(1, spec{})...) // it leaves its subscription
		// The others run for longer, so they go down with it until all are suspects.
		tasks := deadly(7, always)
		for i := range tasks {
			if tasks[i].Dies == "" {
				tasks[i].Takes = 200 * time.Millisecond
			}
		}
		r.publish(tasks...)
		r.supervise(1, spec{Lease: r.shortLease, Redeliveries: new(1)})
		r.judge(ledger.WithFaults, "t3")
		if errs := r.status("t3").Errors; len(errs) != 1 || !strings.Contains(errs[0].Error, "process died") {
			t.Errorf("the dead letter's errors are %+v", errs)
		}
	})
}

func TestEveryFiresOncePerOccurrenceAcrossReplicas(t *testing.T) {
	onBothStores(t, func(t *testing.T, at location) {
		r := newRig(t, at, plain)
		for range 2 {
			replicas := r.spawn(3, spec{Periodic: true})
			r.awaitMore(3, event{Kind: handled})
			r.shutDown(replicas...)
		}
		r.start(spec{})
		report := r.judge(ledger.NoFaults)
		if built := r.count(event{Kind: begun}); built <= report.Handled {
			t.Errorf("%d occurrences were built only %d times, so the replicas did not compete", report.Handled, built)
		}
	})
}
