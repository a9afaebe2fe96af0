package simulation

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
)

// node is one life of a process. A crash is modelled as a bus whose store has
// gone dead and whose handlers no longer have any effect.
type node struct {
	world *world
	slot  int
	name  string
	bus   *msgflux.Bus
	link  *link
	// local checks the at-most-once consumers, whose promises end with the process.
	local *ledger.Ledger

	// informed is set once the bus has read that its types have durable consumers.
	informed atomic.Bool
	harmed   atomic.Bool // a fault has struck its link
	// serving is the time at which Start returned. It is nil before that, and once Shutdown begins.
	serving atomic.Pointer[time.Duration]

	alive context.Context
	crash context.CancelFunc
	stop  chan time.Duration // asks for a Shutdown with this timeout
}

// patience is a Shutdown timeout that no scenario should reach.
const patience = 10 * time.Minute

func newNode(w *world, slot int, periodic bool) *node {
	n := &node{world: w, slot: slot, local: ledger.New(append(slices.Clip(memoryConsumers), talliedRows)...), stop: make(chan time.Duration, 1)}
	n.alive, n.crash = context.WithCancel(context.Background())
	w.mu.Lock()
	w.nodes = append(w.nodes, n)
	n.name = fmt.Sprint("bus", len(w.nodes))
	w.mu.Unlock()

	plan := w.slots[slot]
	n.link = &link{node: n}
	n.bus = must(msgflux.New(append([]msgflux.Option{
		msgflux.WithStore(newLinkedStore(w.store, n.link, plan)), msgflux.WithLogger(slog.New(slog.DiscardHandler)), n.codecs(),
	}, plan.options...)...))
	n.registerMemory()
	if !plan.publishOnly {
		n.registerDurable()
	}
	if w.features != nil {
		n.registerFeatures(plan)
	}
	if periodic {
		check(msgflux.Every(n.bus, "clock", "@every 4s", func(due time.Time) tick {
			msg := tick{ID: fmt.Sprint("tick", due.Unix())}
			w.ledger.Begin(entry(msg))
			return msg
		}))
	}
	return n
}

func (n *node) crashed() bool { return n.alive.Err() != nil }

// pause waits for d, unless ctx ends or the node crashes.
func (n *node) pause(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		case <-n.alive.Done():
		}
	}
	if n.crashed() {
		return errCrashed
	}
	return ctx.Err()
}

// live starts the bus, and returns when it has ended and may be replaced.
func (n *node) live(ctx context.Context) {
	w := n.world
	for !n.crashed() && ctx.Err() == nil {
		if n.bus.Start(ctx) == nil {
			w.logf("%s started in slot %d", n.name, n.slot)
			n.serving.Store(new(w.now()))
			w.current[n.slot].Store(n)
			break
		}
		time.Sleep(500 * time.Millisecond)
	}

	limit := patience
	select {
	case limit = <-n.stop:
	case <-n.alive.Done():
		limit = 0
	case <-ctx.Done():
	}
	n.serving.Store(nil)
	w.logf("%s shuts down within %v; crashed: %v", n.name, limit, n.crashed())
	stopping, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	began := time.Now()
	err := n.bus.Shutdown(stopping)
	// After a fault, Shutdown may have to report outcomes that it could not write.
	failed := errors.Is(err, context.DeadlineExceeded) || err != nil && !w.faulted.Load()
	if took := time.Since(began); took > limit+time.Second || limit == patience && failed {
		w.complain("%s: Shutdown with a timeout of %v took %v: %v", n.name, limit, took, err)
	}
	time.Sleep(w.dice(n.name).upTo(time.Second))
}

func (n *node) check() error {
	report := n.local.Check()
	if n.crashed() {
		report.Lost = nil
	}
	if err := report.Err(ledger.NoFaults); err != nil {
		return fmt.Errorf("%s: %w", n.name, err)
	}
	return nil
}

// promises returns a function to call when a publish that begins now has returned
// nil. It reports whether the durable consumers are owed the message. They are not
// if the bus was cut off from the store before it could learn of them.
func (n *node) promises() func() bool {
	informed := n.informed.Load()
	return func() bool { return informed || !n.harmed.Load() }
}
