package simulation

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// drainLimit is far more simulated time than any scenario needs.
const drainLimit = 10 * time.Minute

// world is one run of a scenario.
type world struct {
	*scenario
	memory   *memstore.Store
	store    store.Store // memory, or a mutant of it
	ledger   *ledger.Ledger
	injector injector
	journal  *journal
	began    time.Time

	current []atomic.Pointer[node] // by slot
	faulted atomic.Bool
	lastID  atomic.Int64

	mu            sync.Mutex
	nodes         []*node
	calls         map[ledger.Delivery]int
	spared        map[ledger.Delivery]int // the calls that asked for a hold, and so spend no attempt
	rejected      map[ledger.Delivery]bool
	runs          map[string][]run // by what must run one at a time
	holds, pauses []turn
	probes        map[string]time.Duration // by message id: when it was claimed as a probe that has yet to run
	problems      []error
	events        []string
}

// run is the time during which a handler had every right to think itself alone.
type run struct {
	node                 *node
	consumer, tenant, id string
	from, to             time.Duration
	probeSince           time.Duration // when it was claimed as a probe, or zero
}

func (r run) String() string {
	return fmt.Sprintf("%s/%s on %s (%v to %v)", r.consumer, r.id, r.node.name, r.from, r.to)
}

func newWorld(s *scenario, mutate mutation) *world {
	w := &world{
		scenario: s, memory: memstore.New(), ledger: ledger.New(slices.Concat(durableConsumers, featureConsumers)...),
		began: time.Now(), journal: newJournal(),
		injector: injector{faults: s.faults, calls: map[string]int{}},
		current:  make([]atomic.Pointer[node], len(s.slots)),
		calls:    map[ledger.Delivery]int{}, spared: map[ledger.Delivery]int{},
		rejected: map[ledger.Delivery]bool{}, runs: map[string][]run{}, probes: map[string]time.Duration{},
	}
	if w.store = w.memory; mutate != nil {
		w.store = mutate(w.memory)
	}
	return w
}

func (w *world) now() time.Duration { return time.Since(w.began) }

func (w *world) logf(format string, args ...any) {
	if *seedFlag == 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.events = append(w.events, fmt.Sprintf("%9.3f ", w.now().Seconds())+fmt.Sprintf(format, args...))
}

// injected notes a fault, after which duplicates are allowed.
func (w *world) injected(format string, args ...any) {
	w.faulted.Store(true)
	w.logf("FAULT "+format, args...)
}

func (w *world) complain(format string, args ...any) {
	w.logf("PROBLEM "+format, args...)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.problems = append(w.problems, fmt.Errorf(format, args...))
}

func (w *world) run() error {
	drained := w.serve(w.periodic, func() {
		for w.current[0].Load() == nil {
			time.Sleep(60 * time.Millisecond)
		}
		var clients sync.WaitGroup
		for i, a := range w.actions {
			clients.Go(func() {
				time.Sleep(a.at)
				a.do(&client{world: w, dice: w.dice(fmt.Sprint("action", i)), slot: a.slot})
			})
		}
		clients.Wait()
	})
	// Shutting down may itself have committed something.
	for drained && w.backlog() != "" {
		drained = w.serve(false, func() {})
	}

	w.checkRuns()
	w.checkLimits()
	w.checkStops()
	w.checkJournal()
	problems := append(w.problems, w.ledger.Check().Err(ledger.Faults(w.faulted.Load())))
	for _, n := range w.nodes {
		problems = append(problems, n.check())
	}
	return errors.Join(problems...)
}

// serve keeps a bus running in every slot during the work, and after it until
// the store is drained. It reports whether that happened.
func (w *world) serve(periodic bool, work func()) bool {
	ctx, stop := context.WithCancel(context.Background())
	var supervisors sync.WaitGroup
	for slot := range w.slots {
		supervisors.Go(func() {
			for ctx.Err() == nil {
				newNode(w, slot, periodic).live(ctx)
			}
		})
	}
	work()
	backlog := w.backlog()
	for deadline := w.now() + drainLimit; backlog != "" && w.now() < deadline; backlog = w.backlog() {
		time.Sleep(490 * time.Millisecond)
	}
	if backlog != "" {
		w.complain("stuck for %v with %s", drainLimit, backlog)
	}
	w.injector.disarm()
	stop()
	supervisors.Wait()
	time.Sleep(2 * longestFault) // for calls that land late and handlers that overstay
	synctest.Wait()
	return backlog == ""
}

// backlog deals with dead letters as an operator would, and then describes some
// of the work that is left, if any is.
func (w *world) backlog() string {
	ctx, caps := context.Background(), w.memory.Capabilities()
	for _, dead := range must(caps.Admin.DeadLetters(ctx, store.DeadLettersRequest{Limit: 1000})) {
		id := must(caps.Admin.Find(ctx, store.FindRequest{ID: dead.ID, Limit: 1}))
		if len(id) == 0 {
			continue // superseded and purged just now
		}
		d := ledger.Delivery{Consumer: dead.Ref.Consumer, ID: idOf(id[0].Message)}
		w.mu.Lock()
		rejected := w.rejected[d]
		w.mu.Unlock()
		refs := []store.DeliveryRef{dead.Ref}
		if rejected {
			w.logf("replay %v", d)
			must(caps.Admin.Replay(ctx, refs))
		} else {
			if d != (ledger.Delivery{Consumer: plain, ID: w.poison}) && !w.journal.isBad(d.ID) {
				w.complain("%v is a dead letter: %s", d, dead.Failure.Error)
			}
			w.ledger.Excuse(d.Consumer, d.ID)
			must(caps.Admin.Discard(ctx, refs))
		}
		check(caps.Wakeups.Notify(ctx, nil))
	}

	w.runParkedTasks()

	// Schedules come first, since they turn into deliveries.
	if waiting := must(caps.Admin.Schedules(ctx, store.SchedulesRequest{Limit: 1})); len(waiting) > 0 {
		return fmt.Sprintf("the schedule %+v", waiting[0])
	}
	for _, c := range must(caps.Admin.Consumers(ctx)) {
		if c.Pending+c.Blocked+c.Processing+c.Failed+c.Dead > 0 {
			return fmt.Sprintf("the consumer %+v", c)
		}
	}
	return w.missingBroadcast()
}

// checkRuns needs no allowance for faults: in simulated time, a handler's context
// ends no later than its lease.
func (w *world) checkRuns() {
	for what, runs := range w.runs {
		for i, a := range runs {
			for _, b := range runs[:i] {
				if a.from < b.to && b.from < a.to {
					w.complain("%s: %v and %v ran at the same time", what, b, a)
				}
			}
		}
	}
}

// check and must are for calls that fail only if the simulation itself is wrong.
func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}
