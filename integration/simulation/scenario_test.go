package simulation

import (
	"hash/fnv"
	"math/rand/v2"
	"time"

	"github.com/msgflux-go/msgflux"
)

const (
	lease        = 3 * time.Second
	timeout      = 4 * lease
	longestFault = 4 * lease // outlasts every deadline and repeat of the bus's
	// No message but the poisonous one can be charged more often than
	// maxFailures + maxFaults, so any other that runs out of redeliveries is a bug.
	maxFailures  = 3
	maxFaults    = 4
	maxRestarts  = 3
	redeliveries = maxFailures + maxFaults + maxRestarts
)

// scenario is all that a seed decides.
type scenario struct {
	seed    uint64
	slots   []slotPlan
	actions []action
	faults  []fault
	// poison is the id of a message that crashes whoever runs it, or empty.
	poison   string
	periodic bool
	// eagerPurge keeps no finished message, so ids cannot be repeated.
	eagerPurge bool
	partnerPlan
	features *featurePlan // nil in a scenario whose store lacks them
}

// slotPlan configures the buses that follow one another in one place, like the
// restarts of a replica.
type slotPlan struct {
	options             []msgflux.Option
	publishOnly         bool
	noLeaser, noWakeups bool
}

// action is something that the application does at a given time.
type action struct {
	at   time.Duration
	slot int
	do   func(c *client)
}

type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

// upTo returns a time on a coarse grid, so that events often coincide.
func (d dice) upTo(limit time.Duration) time.Duration { return limit / 20 * time.Duration(d.IntN(21)) }

func pick[T any](d dice, among ...T) T { return among[d.IntN(len(among))] }

// dice returns the random numbers for one purpose, which are the same whenever
// they are asked for.
func (s *scenario) dice(purpose string) dice {
	h := fnv.New64a()
	h.Write([]byte(purpose))
	return dice{rand.New(rand.NewPCG(s.seed, h.Sum64()))}
}

func newScenario(seed uint64) *scenario {
	s := &scenario{seed: seed}
	d := s.dice("scenario")
	faulty, restarting := !d.oneIn(4), d.oneIn(2)
	s.periodic, s.eagerPurge = d.oneIn(5), !faulty && d.oneIn(2)
	if faulty && d.oneIn(12) {
		s.poison = "m1"
	}
	// Where nothing goes wrong, wake-ups must be enough without the poll.
	unpolled := !faulty && !restarting

	for i := range 2 + d.IntN(2) {
		plan := slotPlan{publishOnly: i == 2 && d.oneIn(2), noLeaser: d.oneIn(4), noWakeups: !unpolled && d.oneIn(6)}
		plan.options = []msgflux.Option{
			msgflux.WithLease(lease), msgflux.WithTimeout(timeout),
			msgflux.WithRetry(d.IntN(3), 30*time.Millisecond), msgflux.WithRedelivery(redeliveries, 50*time.Millisecond),
			msgflux.WithMaxParallelism(pick(d, 1, 2, 8, 32)), msgflux.WithChannelCapacity(pick(d, 1, 3, 1000)),
			msgflux.WithMaxBufferedMessages(pick(d, 2, 1000)), msgflux.WithBufferedPublishing(pick(d, 0, 0, 20*time.Millisecond), 2),
		}
		if unpolled {
			plan.options = append(plan.options, msgflux.WithPollInterval(time.Hour))
		}
		if s.eagerPurge {
			plan.options = append(plan.options, msgflux.WithPurge(0, 500*time.Millisecond))
		}
		s.slots = append(s.slots, plan)
	}

	span := pick(d, 20*time.Millisecond, time.Second, 2*lease)
	for range 4 + d.IntN(10) {
		s.add(d, span, (*client).publish, (*client).publish, (*client).publishBatch, (*client).publishWithID,
			(*client).transact, (*client).schedule)
	}
	for i := d.IntN(maxRestarts); restarting && i >= 0; i-- {
		if faulty {
			s.add(d, 2*span, (*client).shutDown, (*client).shutDownInHaste, (*client).crash)
		} else {
			s.add(d, 2*span, (*client).shutDown)
		}
	}
	for i := d.IntN(maxFaults); faulty && i >= 0; i-- {
		f := fault{harm: harm(d.IntN(int(harms))), lasts: pick(d, 0, d.upTo(lease), lease+d.upTo(2*lease), longestFault)}
		f.aim(d, targets)
		s.faults = append(s.faults, f)
	}
	if d.oneIn(2) {
		s.addPartner(span)
	}
	if hasFeatures(seed) {
		s.addFeatures(span)
	}
	return s
}

// add adds one of these actions, at some time within the limit.
func (s *scenario) add(d dice, within time.Duration, do ...func(*client)) {
	s.actions = append(s.actions, action{at: d.upTo(within), slot: d.IntN(len(s.slots)), do: pick(d, do...)})
}

// target is a store call to aim at, with about as many calls as a run makes while
// it is busy. An empty name counts all calls.
type target struct {
	method string
	calls  int
}

func (f *fault) aim(d dice, among []target) {
	t := pick(d, among...)
	f.method, f.nth = t.method, 1+d.IntN(t.calls)
}

var targets = []target{
	{"", 30}, {"", 200}, {"", 200}, {"Insert", 8}, {"Insert", 8}, {"Claim", 30}, {"Claim", 30},
	{"Settle", 20}, {"Settle", 20}, {"Renew", 4}, {"Renew", 4}, {"Subscribe", 6}, {"Purge", 2},
	{"Schedule", 2}, {"Cancel", 1}, {"Promote", 8}, {"Notify", 10}, {"Listen", 3}, {"Fire", 3},
	{"Tx.Insert", 4}, {"Tx.Complete", 6}, {"Fates", 10}, {"Declare", 4},
}
