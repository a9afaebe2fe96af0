package msgflux

import (
	"context"
	"sync/atomic"
)

type gateState int32

const (
	gateUnopened gateState = iota
	gateOpen
	gateHandlersOnly // Shutdown is draining
	gateClosed
)

// gate admits publishes and counts those under way, so that Shutdown can wait
// for them.
type gate struct {
	state   atomic.Int32
	inside  atomic.Int64
	emptied wakeSignal
}

func (g *gate) set(s gateState) { g.state.Store(int32(s)) }

// check reports why a caller would be refused now.
func (g *gate) check(fromHandler bool) error {
	switch s := gateState(g.state.Load()); {
	case s == gateOpen, s == gateHandlersOnly && fromHandler:
		return nil
	case s == gateUnopened:
		return ErrNotStarted
	}
	return ErrClosed
}

func (g *gate) enter(fromHandler bool) error {
	if err := g.check(fromHandler); err != nil {
		return err
	}
	// Checking again after counting means that whoever closes the gate and then
	// finds it empty has missed nobody.
	g.inside.Add(1)
	err := g.check(fromHandler)
	if err != nil {
		g.leave()
	}
	return err
}

func (g *gate) leave() {
	if g.inside.Add(-1) == 0 && gateState(g.state.Load()) != gateOpen {
		g.emptied.poke()
	}
}

func (g *gate) empty() bool { return g.inside.Load() == 0 }

func (g *gate) awaitEmpty(ctx context.Context) bool { return g.emptied.until(ctx, g.empty) }
