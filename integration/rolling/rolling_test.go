// Package rolling_test runs the last release and the working tree on one database,
// as a rolling deploy and a rollback do. Each process is the program in ./worker,
// built against one or the other.
package rolling_test

import (
	"path/filepath"
	"strconv"
	"testing"

	"github.com/msgflux-go/msgflux/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestBesideTheRelease(t *testing.T) {
	released, current := buildWorkers(t)
	fair := program{current.path, []string{"-fair"}}
	for name, newStore := range map[string]func(testing.TB) string{
		"postgres": pgtest.URL,
		"sqlite":   func(t testing.TB) string { return filepath.Join(t.TempDir(), "bus.db") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			t.Run("deploy and roll back", func(t *testing.T) { deploy(newFleet(t, newStore(t)), released, current) })
			t.Run("deploy Fair and roll back", func(t *testing.T) { deploy(newFleet(t, newStore(t)), released, fair) })
			t.Run("roll back during a hold", func(t *testing.T) { rollBackWhileHeld(newFleet(t, newStore(t)), released, fair) })
			for name, r := range map[string]relay{
				"by the release before the migration": {released, released, released, current},
				"by the release after the migration":  {current, released, released, current},
				"published here then by the release":  {released, current, released, current},
				"here for the release":                {released, current, current, released},
				"by Fair for the release":             {fair, fair, fair, released},
				"by the release for Fair":             {fair, fair, released, fair},
			} {
				t.Run("finished "+name, func(t *testing.T) { r.passFinished(newFleet(t, newStore(t))) })
				for state, commands := range map[string][]string{
					"released": {"settle release"}, "failed": {"settle fail"}, "abandoned": {"settle abandon"},
					"buried": {"settle bury"}, "replayed": {"settle bury", "replay"},
				} {
					t.Run(state+" "+name, func(t *testing.T) { r.passUnfinished(newFleet(t, newStore(t)), commands) })
				}
			}
		})
	}
}

// serve starts a worker that publishes, consumes and purges.
func (f *fleet) serve(p program, name string) *worker {
	w := f.start(p, name, "-consume", "-purge", "-periodic")
	w.do("flow")
	return w
}

// deploy goes from the release to the working tree, back, and forward again. Each
// new process starts under traffic, and works beside the one that it replaces.
func deploy(f *fleet, released, current program) {
	running := f.serve(released, "old")
	running.works(running)
	for _, step := range []struct {
		program
		name string
	}{{current, "new"}, {released, "rollback"}, {current, "final"}} {
		next := f.serve(step.program, step.name)
		next.works(next, running)
		running.works(next, running)
		running.stop()
		next.works(next)
		running = next
	}
	running.stop()

	last := f.start(current, "last", "-consume", "-purge")
	last.finishes()
	last.purges()
	last.stop()
	f.judge()
}

// rollBackWhileHeld leaves the release a backlog that is sorted by tenant and held for an hour.
// The release knows nothing of holds, so it must finish that work alone.
func rollBackWhileHeld(f *fleet, released, fair program) {
	old, next := f.serve(released, "old"), f.serve(fair, "new")
	next.works(next, old)
	next.do("outage")
	next.until("holds every consumer", func() bool { return next.do("holds") == allHolds })
	old.works(old, next)
	old.stop()

	// With no release to consume it, what both programs publish piles up behind the holds.
	publisher := f.start(released, "publisher")
	publisher.do("publish", "publish", "publish")
	next.until("has a backlog", func() bool {
		n, err := strconv.Atoi(next.do("unfinished"))
		check(f.t, err)
		return n > 400
	})
	rollback := f.serve(released, "rollback")
	rollback.works(rollback, next)
	next.stop()
	rollback.works(rollback)
	rollback.stop() // its periodic messages would keep the store from being empty
	heir := f.start(released, "heir", "-consume", "-purge")
	heir.finishes()
	heir.purges()
	heir.stop()
	f.judge()

	// The holds outlast the rollback, and cover what the release has published meanwhile.
	publisher.do("publish")
	publisher.stop()
	final := f.start(fair, "final", "-consume", "-purge")
	if holds := final.do("holds"); holds != allHolds {
		f.t.Errorf("after the rollback the holds are %s, want %s", holds, allHolds)
	}
	final.do("resume")
	final.finishes()
	final.purges()
	final.stop()
	f.judge()
}

// allHolds is the answer to "holds" once an outage has raised all that it can.
const allHolds = `latest ordered/"" plain/"" plain/"acme"`

// relay says which program plays each part as work is handed on.
type relay struct {
	founder   program // makes the tables and subscribes
	publisher program
	leaver    program // leaves the deliveries in some state
	heir      program // finishes and purges them
}

// passUnfinished has the heir find deliveries as the leaver's commands left them,
// and others that were never claimed.
func (r relay) passUnfinished(f *fleet, commands []string) {
	f.start(r.founder, "founder", "-consume").stop()
	publisher, leaver := f.start(r.publisher, "publisher"), f.start(r.leaver, "leaver")
	publisher.do("publish", "publish")
	leaver.do(commands...)
	publisher.do("publish")
	publisher.stop()
	leaver.stop()
	r.inherit(f)
}

// passFinished has the heir purge what the leaver has completed, superseded and cancelled.
func (r relay) passFinished(f *fleet) {
	f.start(r.founder, "founder", "-consume").stop()
	publisher := f.start(r.publisher, "publisher")
	publisher.do("publish") // these have to be claimed
	leaver := f.start(r.leaver, "leaver", "-consume")
	publisher.do("publish")
	leaver.do("publish") // these are leased as they are inserted
	publisher.stop()
	leaver.finishes()
	if leaver.do("count") == "0" {
		f.t.Fatal("the messages were purged before their retention had passed")
	}
	leaver.stop()
	r.inherit(f)
}

func (r relay) inherit(f *fleet) {
	heir := f.start(r.heir, "heir", "-consume", "-purge")
	heir.finishes()
	heir.purges()
	heir.stop()
	f.judge()
}
