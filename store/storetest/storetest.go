// Package storetest checks a [store.Store] against the rules of its contract.
//
// Each rule is a subtest, such as Settle/Fencing, whose failure states the rule
// and what the store did instead. The cases of a capability that the store lacks
// are skipped.
//
// The suite runs in real time, in parallel, and gives up on a case after a
// minute. It expects the store's clock to tick at least every millisecond and to
// be within a few seconds of the test's. It cannot cut the power, so durability
// is left for the store's author to show. Nor can it wait for what a store removes
// after minutes or days: receipts, broadcasts, holds and history.
package storetest

import (
	"slices"
	"testing"

	"github.com/msgflux-go/msgflux/store"
)

// Harness tells [Run] how to reach the store under test. Its functions are
// called from parallel tests.
type Harness struct {
	// New returns an empty store that shares nothing with any other. It is called
	// once for each case, and cleans up through t.Cleanup.
	New func(t *testing.T) store.Store

	// Another opens a second instance on the data of a store that New returned, as
	// another process would, and cleans up through t.Cleanup. With it the suite
	// checks that a cancelled call leaves no lock behind that stops other processes.
	// If it is nil, one instance plays both parts.
	Another func(t *testing.T, s store.Store) store.Store

	// Begin starts a transaction on a store that New returned, as an application
	// would. It is needed if the store has [store.Transactions]. A case has up to
	// two open at once, and calls the store meanwhile. Leave the isolation level at
	// the database's default, as most applications do.
	Begin func(t *testing.T, s store.Store) Tx

	// SingleWriter is set if an open transaction blocks all other writers, as in
	// SQLite. The suite then does not expect writes to get past one.
	SingleWriter bool

	// ServerClock is set if the database is a server with a clock of its own. The
	// Clock cases then check that the store uses that clock, and not time.Now. They
	// call Another in a [testing/synctest] bubble, where time.Now is hours off. So
	// Another must open connections of its own, and its cleanup must close them and
	// end their goroutines.
	//
	// Leave it unset for a database inside the process, such as SQLite. The Clock
	// cases do not see writes in an application's transaction.
	ServerClock bool

	// NoDeadlocks is set if calls that overlap never make each other fail. Otherwise
	// a case whose calls overlap repeats one that fails, as the bus would, and logs
	// the error. The contract allows both, so this only makes the suite stricter.
	NoDeadlocks bool
}

// Tx is an open transaction of the application's.
type Tx struct {
	// Tx is what the application would pass to the bus.
	Tx store.Tx
	// The suite ends each transaction with one call to one of these.
	Commit, Rollback func() error
	// Exec runs a SAVEPOINT, ROLLBACK TO SAVEPOINT or RELEASE SAVEPOINT statement.
	// It is nil if the database has none.
	Exec func(sql string) error
}

// rule is one case of the suite.
type rule struct {
	name  string
	text  string // shown when the case fails
	check func(*probe)
}

// Run checks every rule, and returns when all cases have ended.
func Run(t *testing.T, h Harness) {
	t.Helper()
	if h.New == nil {
		t.Fatal("storetest: Harness.New is nil; it must return an empty store")
	}
	if h.ServerClock && h.Another == nil {
		t.Fatal("storetest: Harness.ServerClock is set, and needs Harness.Another")
	}
	for _, group := range []struct {
		name  string
		rules []rule
	}{
		{"General", generalRules},
		{"Subscribe", subscribeRules},
		{"Insert", insertRules},
		{"Claim", claimRules},
		{"Renew", renewRules},
		{"Settle", settleRules},
		{"Purge", purgeRules},
		{"Scheduler", schedulerRules},
		{"Leaser", leaserRules},
		{"Wakeups", wakeupRules},
		{"Transactions", transactionRules},
		{"Isolation", isolationRules},
		{"CompleteInTx", completeRules},
		{"Keys", keyRules},
		{"LatestOnly", latestRules},
		{"Periodic", periodicRules},
		{"Admin", adminRules},
		{"DeadLetters", deadLetterRules},
		{"Fleet", fleetRules},
		{"Backlog", backlogRules},
		{"Retention", retentionRules},
		{"Holder", holderRules},
		{"Sharing", sharingRules},
		{"Limits", limitRules},
		{"Holds", holdRules},
		{"Probes", probeRules},
		{"Expiry", expiryRules},
		{"Broadcasts", broadcastRules},
		{"Debouncer", debounceRules},
		{"Batches", batchRules},
		{"BatchCompleter", completeAllRules},
		{"History", historyRules},
		{"Inspector", inspectorRules},
		{"Cancel", cancelRules},
		{"RunNow", runNowRules},
		{"Erase", eraseRules},
		{"Backfill", backfillRules},
		{"Clock", clockRules},
		{"Cancellation", slices.Concat(cancellationRules, featureCuts)},
		{"Model", slices.Concat(modelRules, sharingWalks)},
	} {
		t.Run(group.name, func(t *testing.T) {
			if group.name == "Clock" && !h.ServerClock {
				t.Skip("Harness.ServerClock is not set, so nothing checks whose clock the store uses")
			}
			for _, r := range group.rules {
				t.Run(r.name, func(t *testing.T) {
					t.Parallel()
					newProbe(t, h, r, h.New(t)).perform(r.check)
				})
			}
		})
	}
}

// needing puts the same first step, which may skip the case, before each rule's check.
func needing(first func(*probe), rules []rule) []rule {
	return each(rules, func(r rule) rule {
		return rule{r.name, r.text, func(p *probe) {
			first(p)
			r.check(p)
		}}
	})
}
