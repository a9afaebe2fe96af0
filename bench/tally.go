package main

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// tallySlots bounds the handler calls of one wave. Every run holds that many,
	// whatever it uses, so that the collector paces all runs alike.
	tallySlots = 2_000_000
	// patience is how long a wave may go without progress.
	patience = 30 * time.Second
)

// tally checks, id by id, that each consumer handles each message exactly once.
// Messages are expected in waves, one wave at a time.
type tally struct {
	consumers           int
	slots               []atomic.Int64
	current             atomic.Pointer[wave]
	repeated, uninvited atomic.Int64
}

// wave is a run of ids. Its times can be read until the next wave is expected.
type wave struct {
	first int64
	size  int
	// handledAt has Unix nanoseconds for each message and consumer, or zero.
	handledAt []atomic.Int64
	missing   atomic.Int64
	done      chan struct{}
}

func newTally(consumers int) *tally {
	t := &tally{consumers: consumers, slots: make([]atomic.Int64, tallySlots)}
	t.current.Store(&wave{first: firstID})
	return t
}

// expect begins a wave of the next size ids.
func (t *tally) expect(size int) *wave {
	w := &wave{first: firstID + t.total(), size: size, handledAt: t.slots[:size*t.consumers], done: make(chan struct{})}
	for i := range w.handledAt {
		w.handledAt[i].Store(0)
	}
	w.missing.Store(int64(len(w.handledAt)))
	t.current.Store(w)
	return w
}

// total is the number of messages in all waves so far.
func (t *tally) total() int64 {
	w := t.current.Load()
	return w.first + int64(w.size) - firstID
}

// handlers returns one handler for each consumer.
func (t *tally) handlers() []handler {
	handlers := make([]handler, t.consumers)
	for consumer := range handlers {
		handlers[consumer] = func(id int64, at time.Time) { t.record(consumer, id, at) }
	}
	return handlers
}

func (t *tally) record(consumer int, id int64, at time.Time) {
	w := t.current.Load()
	switch i := int(id - w.first); {
	case id < firstID || i >= w.size:
		t.uninvited.Add(1)
	case i < 0 || !w.handledAt[i*t.consumers+consumer].CompareAndSwap(0, at.UnixNano()):
		t.repeated.Add(1)
	case w.missing.Add(-1) == 0:
		close(w.done)
	}
}

// verify is the verdict, once the consumers have stopped. No fault is injected
// here, so a repeat is a failure too.
func (t *tally) verify() error {
	missing, repeated, uninvited := t.current.Load().missing.Load(), t.repeated.Load(), t.uninvited.Load()
	if missing+repeated+uninvited > 0 {
		return fmt.Errorf("%d deliveries missing, %d repeated and %d never published", missing, repeated, uninvited)
	}
	return nil
}

// wait returns once every consumer has handled the whole wave.
func (w *wave) wait(ctx context.Context) error {
	for {
		before := w.missing.Load()
		select {
		case <-w.done:
			return nil
		case <-ctx.Done():
			return w.incomplete(context.Cause(ctx))
		case <-time.After(patience):
			if w.missing.Load() == before {
				return w.incomplete(errors.New("nothing was handled for " + patience.String()))
			}
		}
	}
}

func (w *wave) incomplete(cause error) error {
	for i := range w.handledAt {
		if w.handledAt[i].Load() == 0 {
			id := w.first + int64(i*w.size/len(w.handledAt))
			return fmt.Errorf("%d of %d deliveries are missing, the first with id %d: %w", w.missing.Load(), len(w.handledAt), id, cause)
		}
	}
	return cause
}

// at is when the i-th message of a wave with one consumer was handled.
func (w *wave) at(i int) time.Time { return time.Unix(0, w.handledAt[i].Load()) }

// span gives the first and the last handler call of a complete wave.
func (w *wave) span() (first, last time.Time) {
	low := w.handledAt[0].Load()
	high := low
	for i := range w.handledAt {
		at := w.handledAt[i].Load()
		low, high = min(low, at), max(high, at)
	}
	return time.Unix(0, low), time.Unix(0, high)
}
