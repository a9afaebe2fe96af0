package msgflux

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
)

// Past its deadline Shutdown takes at most one more second: first for cancelled
// handlers to return, then for their leases to be released, then for the loops.
const (
	handlerExitWait = 550 * time.Millisecond
	lastWritesWait  = 850 * time.Millisecond // counted from the deadline too
	loopExitWait    = 100 * time.Millisecond
)

// stopping is a Shutdown under way, shared by all who call it.
type stopping struct {
	expire context.CancelFunc // a caller's deadline has passed
	done   chan struct{}
	err    error // what was left unfinished; set before done is closed
}

// Shutdown stops the bus without losing what it can finish. It refuses new
// publishes with [ErrClosed], hands durable work that has not started back to the
// store, drains the channels, and lets running handlers finish and publish.
//
// If ctx ends first, Shutdown cancels the handlers, takes at most one more second
// to release the leases of those that return, reports the at-most-once messages
// that are lost, and returns ctx's error. No durable message is lost either way.
//
// nil means that all went well. Every caller gets an error if another's deadline
// cut the drain short, at-most-once messages were dropped, or the outcomes of
// handlers could not be stored, so that their messages will run again.
//
// It is safe at any time and any number of times. It does not close the store.
// Called with a handler's context it cannot wait, and so returns an error after
// setting the shutdown going.
func (b *Bus) Shutdown(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	s := b.beginShutdown()
	if b.handlerBehind(ctx) != nil {
		return errors.New("msgflux: Shutdown has begun, but a handler cannot wait for it")
	}
	select {
	case <-s.done:
		return s.err
	default:
	}
	select {
	case <-s.done:
		return s.err
	case <-ctx.Done():
		s.expire()
		<-s.done
		return ctx.Err()
	}
}

func (b *Bus) beginShutdown() *stopping {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.stopping != nil {
		return b.stopping
	}
	graceful, expire := context.WithCancel(context.Background())
	s := &stopping{expire: expire, done: make(chan struct{})}
	was := b.phase
	b.stopping, b.phase = s, closed
	if was != running {
		if was == starting {
			b.cancelStart()
		}
		b.gate.set(gateClosed)
		close(s.done)
		return s
	}

	b.gate.set(gateHandlersOnly)
	b.publisher.memory.refuseOutsiders()
	if b.durable != nil {
		b.durable.stopIntake()
	}
	go func() {
		defer close(s.done)
		defer expire()
		s.err = b.stop(graceful)
	}()
	return s
}

// stop drains until graceful ends, and then stops whatever is left.
func (b *Bus) stop(graceful context.Context) error {
	handlers, endHandlers := outlast(graceful, handlerExitWait)
	defer endHandlers()
	writes, endWrites := outlast(graceful, lastWritesWait)
	defer endWrites()
	// Reporting a loss calls user code, which must not hold up the rest.
	var reports sync.WaitGroup
	reports.Go(func() { b.engine.drain(b.lanes) })

	cut := b.drain(graceful)

	b.gate.set(gateClosed)
	memory := b.publisher.memory
	sleepers, lost := b.engine.stop(b.lanes), memory.close()
	reports.Go(func() { memory.drops.report(lost...) })
	for _, j := range sleepers {
		reports.Go(func() { b.engine.dismiss(j, j.last.interrupted(ErrClosed)) })
	}
	if watcher := b.publisher.transactions; watcher != nil {
		reports.Go(watcher.close)
	}
	// The lease of a handler that is still running is left to lapse.
	stuck := b.engine.join(handlers)
	for _, j := range stuck {
		if j.lease == nil {
			reports.Go(func() { j.finish(result{}.interrupted(ErrClosed)) })
		}
	}
	await(handlers, reports.Wait)

	unwritten := 0
	if b.durable != nil {
		unwritten = b.durable.stop(writes)
		reports.Go(b.durable.doubts.close)
	}
	await(writes, reports.Wait)
	await(writes, func() { _ = b.stopGauges() })
	dropped := memory.drops.atShutdown.Load()
	if dropped > 0 || len(stuck) > 0 || unwritten > 0 {
		b.cfg.logger.Warn("msgflux: shut down with work unfinished",
			"at_most_once_dropped", dropped, "handlers_still_running", len(stuck), "outcomes_not_stored", unwritten)
	}
	// The copies of a transaction that is still open were never confirmed to anybody.
	if dropped -= memory.drops.uncommitted.Load(); dropped > 0 {
		cut = errors.Join(cut, fmt.Errorf("%d at-most-once messages were dropped", dropped))
	}
	if unwritten > 0 {
		cut = errors.Join(cut, fmt.Errorf("the outcomes of %d deliveries were not stored, so they will be delivered again", unwritten))
	}
	if cut != nil {
		return fmt.Errorf("msgflux: shut down with work unfinished: %w", cut)
	}
	return nil
}

// drain waits until no publish is under way and no handler has work. Each can
// cause the other, as can a transaction that has just committed.
func (b *Bus) drain(ctx context.Context) (err error) {
	watcher := b.publisher.transactions
	for b.gate.awaitEmpty(ctx) && b.engine.quiet.until(ctx, b.engine.idle) {
		if watcher != nil {
			if err = within(ctx, storeTimeout, watcher.look); err != nil && watcher.holdsCopies() {
				err = fmt.Errorf("at-most-once messages were dropped whose transactions may have committed: %w", err)
			} else {
				err = nil
			}
		}
		if b.gate.empty() && b.engine.idle() {
			return err
		}
	}
	return errors.New("the context of a call to Shutdown ended before the handlers and publishes had")
}

// outlast returns a context that ends d after ctx does.
func outlast(ctx context.Context, d time.Duration) (context.Context, func()) {
	later, cancel := context.WithCancel(context.Background())
	go func() {
		select {
		case <-ctx.Done():
			sleep(later, d)
			cancel()
		case <-later.Done():
		}
	}()
	return later, cancel
}
