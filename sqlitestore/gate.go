package sqlitestore

import (
	"context"
	"fmt"
	"time"

	"github.com/ncruces/go-sqlite3"
)

const (
	// busyTimeout bounds a wait at the gate, and a wait for SQLite's lock.
	busyTimeout = time.Minute
	// busyPoll is the pause between tries for a lock that is held elsewhere.
	busyPoll = 500 * time.Microsecond
	// After writing for longestRun with no break, a process rests long enough
	// for a writer that polls to find the lock free.
	longestRun = 100 * time.Millisecond
	rest       = 2 * time.Millisecond
)

// gate lines up this process's writers, first come first served. SQLite's own
// lock has no queue: those who want it poll, and the unlucky starve.
type gate struct {
	turn   chan struct{}
	closed <-chan struct{}
	// These belong to the holder of the turn.
	runStart, lastLeft time.Time
}

func newGate(closed <-chan struct{}) *gate {
	return &gate{turn: make(chan struct{}, 1), closed: closed}
}

func (g *gate) enter(ctx context.Context) error {
	timeout := time.NewTimer(busyTimeout)
	defer timeout.Stop()
	select {
	case g.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	case <-g.closed:
		return errClosed
	case <-timeout.C:
		return fmt.Errorf("%w: no turn to write in %v; is a transaction left open?", sqlite3.BUSY, busyTimeout)
	}
	switch now := time.Now(); {
	case now.Sub(g.lastLeft) > busyPoll:
		g.runStart = now
	case now.Sub(g.runStart) > longestRun:
		time.Sleep(rest)
		g.runStart = time.Now()
	}
	return nil
}

func (g *gate) leave() {
	g.lastLeft = time.Now()
	<-g.turn
}
