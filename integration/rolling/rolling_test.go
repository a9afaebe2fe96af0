// Package rolling_test runs the last release and the working tree on one database,
// as a rolling deploy and a rollback do. Each process is the program in ./worker,
// built against one or the other.
package rolling_test

import (
	"path/filepath"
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
	for name, newStore := range map[string]func(testing.TB) string{
		"postgres": pgtest.URL,
		"sqlite":   func(t testing.TB) string { return filepath.Join(t.TempDir(), "bus.db") },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			t.Run("deploy and roll back", func(t *testing.T) { deploy(newFleet(t, newStore(t)), released, current) })
			for name, r := range map[string]relay{
				"by the release before the migration": {released, released, released, current},
				"by the release after the migration":  {current, released, released, current},
				"published here then by the release":  {released, current, released, current},
				"here for the release":                {released, current, current, released},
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

// deploy goes from the release to the working tree, back, and forward again. Each
// new process starts under traffic, and works beside the one that it replaces.
func deploy(f *fleet, released, current program) {
	serve := func(p program, name string) *worker {
		w := f.start(p, name, "-consume", "-purge", "-periodic")
		w.do("flow")
		return w
	}
	running := serve(released, "old")
	running.works(running)
	for _, step := range []struct {
		program
		name string
	}{{current, "new"}, {released, "rollback"}, {current, "final"}} {
		next := serve(step.program, step.name)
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
