//go:build unix

package faults

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/internal/starve"
)

// outage runs two busy services through a fault, and checks that they recover by
// themselves. No message may be charged a failure for it.
func outage(r *rig, at location, fault func()) {
	r.t.Helper()
	startLatecomer := r.addLatecomer()
	sp := spec{Store: at, Lease: 2 * r.shortLease, Redeliveries: new(3)}
	services := []*service{r.start(sp), r.start(sp)}
	stops := []func(){r.flow(services[0], trickle), r.flow(services[1], trickle)}
	r.publish(task{ID: "running", Key: "own", Held: true})
	r.await(len(r.consumers), event{Kind: started})
	r.await(50, event{Kind: handled})

	fault()

	over := time.Now()
	r.openGate(everyone)
	for i, s := range services {
		r.awaitMore(20, event{Kind: confirmed, Who: s.Name})
		r.awaitMore(1, event{Kind: called, Who: s.Name, What: "Claim"})
		r.awaitMore(1, event{Kind: handled, Who: s.Name})
		r.awaitMore(1, event{Kind: called, Who: s.Name, What: "Settle"})
		stops[i]()
	}
	// Both work again. This one's long lease finishes the backlog even on a machine
	// too busy for theirs.
	startLatecomer()
	r.judge(ledger.WithFaults)
	r.wantNone(event{Kind: charged})
	r.t.Logf("recovered and drained in %v", time.Since(over))
}

func TestCrashedServerIsDownForSeveralLeases(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		server := pgtest.Cluster(t)
		r := newRig(t, location{URL: server.URL()}, plain, ordered)
		outage(r, r.store, func() {
			check(t, server.Crash(t.Context()))
			time.Sleep(6 * r.shortLease)
			check(t, server.Restart(t.Context()))
		})

		// The outage is one error and one recovery for each of a bus's loops. A call
		// that hits a connection which died unnoticed may add another pair.
		const linesPerBus, callsPerBus = 30, 400
		const buses = 3
		if n := r.count(event{Kind: logged}); n == 0 || n > buses*linesPerBus {
			t.Errorf("the outage was logged in %d lines", n)
		}
		if n := r.count(event{Kind: callFailed}); n == 0 || n > buses*callsPerBus {
			t.Errorf("%d calls failed, which is no backoff", n)
		}
	})
}

func TestStandbyIsPromoted(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		primary := pgtest.Cluster(t)
		standby, err := primary.Standby(t.Context())
		check(t, err)
		t.Cleanup(func() { check(t, standby.Close()) })
		both := location{URL: primary.URL()}.via(t, primary.Addr()+","+standby.Addr(), "target_session_attrs", "read-write")
		r := newRig(t, both, plain, ordered)
		outage(r, both, func() {
			check(t, primary.Crash(t.Context()))
			r.await(1, event{Kind: callFailed})
			check(t, standby.Promote(t.Context()))
		})
	})
}

func TestOverlappingWritesNeverDeadlock(t *testing.T) {
	t.Parallel()
	r := newRig(t, newPostgres(t), plain, "second", ordered)
	r.anyOrder = true
	// Handlers last long enough to be renewed just as they are acked and purged.
	const lease, publishers, each = 240 * time.Millisecond, 8, 20
	workers := r.spawn(4, spec{Lease: lease, EagerPurge: true, Load: load{
		Publishers: publishers, Each: each, Pause: lease / 4, Task: task{Key: "k", Takes: lease / 3},
	}})
	// A process that resumes after its leases have lapsed writes to others' rows.
	for _, w := range workers {
		r.awaitMore(1, event{Kind: called, What: "Purge"})
		r.signal(w, syscall.SIGSTOP)
		time.Sleep(2 * lease)
		r.signal(w, syscall.SIGCONT)
	}
	r.await(len(workers)*publishers*each, event{Kind: confirmed})
	r.start(spec{}) // makes progress even where short leases cannot
	r.judge(ledger.WithFaults)
	r.shutDown(workers...)

	r.await(1, event{Kind: called, What: "Renew"})
	for _, e := range r.find(event{Kind: callFailed}) {
		if strings.Contains(e.Text, "deadlock") {
			t.Errorf("%+v", e)
		}
	}
	if n := r.number(`SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()`); n > 0 {
		t.Errorf("the server broke %d deadlocks", n)
	}
}

func TestSixteenProcessesStartOnAnEmptyDatabase(t *testing.T) {
	retryOnBothStores(t, func(t testing.TB, at location) {
		r := newRig(t, at, plain)
		sp := spec{Load: load{Publishers: 1, Each: 1}, Lease: 2 * r.shortLease}
		var victim *worker
		disconnect := func() {}
		if at.URL == "" {
			victim = r.launchAll(1, sp)[0]
		} else {
			// This one is stuck in the middle of the migration, with its lock.
			proxy, proxied := at.proxied(t)
			migrating := proxy.SilenceNext("CREATE TABLE")
			victim, disconnect = r.launchAll(1, spec{Store: proxied})[0], proxy.Cut
			r.until("the migration is under way", func() bool { return isClosed(migrating) })
		}
		survivors := r.launchAll(15, sp)
		if at.URL != "" {
			r.awaitEach(opening, survivors)
		}
		r.await(1, event{Kind: opening, Who: victim.name})
		r.kill(victim)
		disconnect()

		r.awaitEach(confirmed, survivors)
		r.judge(ledger.WithFaults)
	})
}
