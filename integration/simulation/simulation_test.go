// Package simulation runs several buses over one memstore in simulated time,
// under a workload and faults that are drawn from a seed.
//
// A seed fixes the scenario, but not the order in which goroutines run at one
// instant, so reproducing a failure may take a few tries.
package simulation

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
)

var (
	seedFlag  = flag.Uint64("seed", 0, "run only this seed, and log its events")
	seedsFlag = flag.Uint64("seeds", 0, "how many seeds to run (default 300, or 2000 if CI=true)")
)

func seeds() (first, last uint64) {
	switch {
	case *seedFlag != 0:
		return *seedFlag, *seedFlag
	case *seedsFlag != 0:
		return 1, *seedsFlag
	case testing.Short():
		return 1, 50
	case os.Getenv("CI") == "true":
		return 1, 2000
	}
	return 1, 300
}

func TestSimulation(t *testing.T) {
	first, last := seeds()
	// Thousands of waiting subtests would slow the race detector severalfold.
	shards := uint64(runtime.GOMAXPROCS(0))
	for shard := range shards {
		t.Run(fmt.Sprint("shard", shard), func(t *testing.T) {
			t.Parallel()
			for seed := first + shard; seed <= last; seed += shards {
				t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { runSeed(t, seed) })
			}
		})
	}
}

func runSeed(t *testing.T, seed uint64) {
	events, err := simulate(t, seed, nil)
	if err != nil {
		t.Errorf("seed %d: %v\nrerun: go test ./integration/simulation -run TestSimulation -seed %[1]d -count 100 -failfast", seed, err)
	}
	if *seedFlag != 0 {
		t.Log("\n" + strings.Join(events, "\n"))
	}
}

// A checker that cannot fail proves nothing, so each mutant breaks a rule on
// purpose and must be caught within the seeds of an ordinary run.
func TestMutantsAreCaught(t *testing.T) {
	catch(t, []mutantCase{
		{"removed fence", removeFence, "ran at the same time"},
		{"ack before the handler", ackEarly, " lost ["},
	})
}

func TestMutantsOfLimitsAndHoldsAreCaught(t *testing.T) {
	if testing.Short() {
		t.Skip("-short leaves out these mutants, some of which take a hundred seeds")
	}
	catch(t, []mutantCase{
		{"one place too many", misshared{limit: onePlaceMore}.wrap, "passed its concurrency"},
		{"a faster rate", misshared{limit: halfAsFastAgain}.wrap, "passed its rate"},
		{"retries that take no token", misshared{freeRetries: true}.wrap, "passed its rate"},
		{"a pause that nobody hears of", misshared{blind: true}.wrap, "began while paused"},
		{"a hold that ends early", misshared{change: halveHold}.wrap, "followed the probe"},
		{"a hold that does not end", misshared{change: endlessHold}.wrap, "stuck for"},
		{"an outage that spends redeliveries", misshared{outcome: chargeFailure}.wrap, "is a dead letter"},
		{"an outage that spends attempts", misshared{outcome: chargeAttempt}.wrap, "spent attempts"},
	})
}

func TestMutantsOfFeaturesAreCaught(t *testing.T) {
	if testing.Short() {
		t.Skip("-short leaves out these mutants, some of which take dozens of seeds")
	}
	catchAmong(t, hasFeatures, []mutantCase{
		{"a batch that is acked unseen", misfeatured{swallows: booked}.wrap, "lost [" + booked},
		{"a neighbour that is buried", misfeatured{outcome: buryRow}.wrap, "is a dead letter: " + errBadRow.Error()},
		{"a neighbour that is charged", misfeatured{delivery: chargeRow}.wrap, "was charged for a neighbour"},
		{"one batch too many", misshared{limit: onePlaceMore}.wrap, " with [" + booked + "/"},
		{"an unreadable message that is charged", misfeatured{outcome: chargeUnreadable}.wrap, "is a dead letter: msgflux: it has failed more often"},
		{"a TTL that is forgotten once leased", misfeatured{delivery: neverExpire}.wrap, "after it had expired"},
		{"a debounce that is not stored", misfeatured{impatient: true}.wrap, "before its key was quiet"},
		{"a last value that never runs", misfeatured{swallows: settled}.wrap, "lost [" + settled},
		{"a broadcast that is skipped", misfeatured{read: skipBroadcast}.wrap, "has neither got"},
		{"a broadcast that is repeated", misfeatured{read: repeatBroadcast}.wrap, "got the broadcast"},
		{"a gap that is none", misfeatured{read: claimGap}.wrap, "heard of a gap with no fault"},
		{"a cancel that nobody hears of", misshared{blind: true}.wrap, "after it was cancelled"},
		{"a cancel that does nothing", misfeatured{idle: "Cancel"}.wrap, "after it was cancelled"},
		{"an erase that does nothing", misfeatured{idle: "Erase"}.wrap, "after it was erased"},
		{"a RunNow that does nothing", misfeatured{idle: "RunNow"}.wrap, "Name:" + tasks},
		{"a backfill that does nothing", misfeatured{idle: "Backfill"}.wrap, "after its backfill"},
	})
}

type mutantCase struct {
	name    string
	mutate  mutation
	symptom string
}

func catch(t *testing.T, cases []mutantCase) { catchAmong(t, func(uint64) bool { return true }, cases) }

func catchAmong(t *testing.T, chosen func(seed uint64) bool, cases []mutantCase) {
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) {
			t.Parallel()
			for seed := uint64(1); seed <= 300; seed++ {
				if !chosen(seed) {
					continue
				}
				if _, err := simulate(t, seed, tc.mutate); err != nil && strings.Contains(err.Error(), tc.symptom) {
					t.Logf("caught by seed %d: %v", seed, err)
					return
				}
			}
			t.Errorf("no seed reported %q", tc.symptom)
		})
	}
}

// simulate runs one seed, and returns what happened and what was wrong with it.
func simulate(t *testing.T, seed uint64, mutate mutation) (events []string, err error) {
	defer func() {
		// This is how synctest reports a goroutine that was left behind.
		if r := recover(); r != nil {
			err = errors.Join(err, fmt.Errorf("%v", r))
		}
	}()
	synctest.Test(t, func(*testing.T) {
		w := newWorld(newScenario(seed), mutate)
		err = w.run()
		events = w.events
	})
	return events, err
}
