// Package groupcommit turns concurrent publishes into few commits.
//
// A request takes its room, joins the pending list and waits. One flusher takes
// all that is pending, inserts it in one call and answers every caller. There is
// no timer: a lone request goes at once, and those that arrive during one commit
// make up the next.
//
// A group that fails is repeated aside, while the flusher goes on. If it keeps
// failing though the store is there, the fault may be one request's, so from then
// on each is repeated by itself.
//
// Every request gets exactly one answer, and no caller's context governs a commit.
// The buffer's lock is never held during a callback.
package groupcommit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// maxGroupBytes bounds a group, unless one request is larger by itself.
	maxGroupBytes = 16 << 20
	// maxRejoin bounds the wait for the publishers that a commit has just released.
	maxRejoin = 500 * time.Microsecond
)

// InsertFunc writes one group. The token is the same on all attempts at a group.
type InsertFunc func(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error)

// Config is what a [Buffer] needs.
type Config struct {
	// Insert makes the first attempt. Reinsert makes a later one, when the first may
	// or may not have been committed.
	Insert, Reinsert InsertFunc
	NewToken         func() int64
	// Ping returns nil if the store is there.
	Ping func(context.Context) error

	// Capacity bounds the messages that await their commit. If Interval is not zero,
	// a group is held back for that long or until it has Threshold messages.
	Capacity, Threshold int
	Interval            time.Duration

	// Goroutines runs the repeats and the calls to [Request.Unattended].
	Goroutines *loop.Group
	// Closing ends when Shutdown begins. No group is held back after that, and only
	// handlers may wait for room.
	Closing context.Context
	// ErrFull and ErrClosed are wrapped by the errors for those two refusals.
	ErrFull, ErrClosed error
}

// Buffer is safe for concurrent use.
type Buffer struct {
	cfg     Config
	room    *semaphore.Weighted
	arrived loop.Signal

	mu       sync.Mutex
	pending  []*waiter
	messages int // in pending
	expected int // poke the flusher when this many publishes are pending
	closed   bool
}

// New returns a buffer, which commits nothing until [Buffer.Run] is called.
func New(cfg Config) *Buffer {
	return &Buffer{cfg: cfg, room: semaphore.NewWeighted(int64(cfg.Capacity)), arrived: loop.NewSignal()}
}

// Request is messages that are stored all together or not at all.
type Request struct {
	Msgs  []store.Message
	Bytes int
	// ChosenID is set if the user chose the id, so that another request may have it too.
	ChosenID string
	NoWait   bool
	// FromHandler lets the request wait for room even after [Config.Closing] has ended.
	FromHandler bool
	// Unattended, if set, gets the answer when the caller has left before it came.
	Unattended func(context.Context, []store.Placement, error)
}

// waiter is a request that waits to be stored.
type waiter struct {
	Request
	places int64
	since  time.Time
	sent   bool // the store has been asked to insert it
	// over is set by whichever comes first: the answer, or the caller leaving.
	over       atomic.Bool
	done       chan struct{}
	placements []store.Placement
	err        error
}

var (
	// ErrCallerLeft means that the answer goes to [Request.Unattended].
	ErrCallerLeft = errors.New("msgflux: stopped waiting for the commit, which may still happen")
	// ErrInDoubt is wrapped by every error after which the messages may be stored all the same.
	ErrInDoubt = errors.New("may or may not be stored")
)

// Commit returns once the messages are durable. If ctx ends first, the error is
// [ErrCallerLeft].
func (b *Buffer) Commit(ctx context.Context, req Request) ([]store.Placement, error) {
	w := &waiter{Request: req, places: int64(min(len(req.Msgs), b.cfg.Capacity)), done: make(chan struct{})}
	if !b.room.TryAcquire(w.places) {
		if err := b.awaitRoom(ctx, w); err != nil {
			return nil, err
		}
	}
	w.since = time.Now()

	b.mu.Lock()
	if b.closed {
		b.mu.Unlock()
		b.room.Release(w.places)
		return nil, b.cfg.ErrClosed
	}
	b.pending = append(b.pending, w)
	b.messages += len(w.Msgs)
	due := len(b.pending) >= b.expected
	b.mu.Unlock()
	if due {
		b.arrived.Poke()
	}

	select {
	case <-w.done:
	case <-ctx.Done():
		if !w.over.Swap(true) {
			return nil, fmt.Errorf("%w: %w", ErrCallerLeft, loop.WhyEnded(ctx))
		}
		<-w.done
	}
	return w.placements, w.err
}

func (b *Buffer) awaitRoom(ctx context.Context, w *waiter) error {
	if w.NoWait {
		return fmt.Errorf("%w: %d messages are awaiting their commit; see WithMaxBufferedMessages", b.cfg.ErrFull, b.cfg.Capacity)
	}
	wait, cancel := context.WithCancel(ctx)
	defer cancel()
	if !w.FromHandler {
		defer context.AfterFunc(b.cfg.Closing, cancel)()
	}
	switch err := b.room.Acquire(wait, w.places); {
	case err == nil:
		return nil
	case ctx.Err() == nil:
		return b.cfg.ErrClosed
	default:
		return fmt.Errorf("msgflux: waiting for room in the durable buffer: %w", ctx.Err())
	}
}

// group is requests that are stored by one call.
type group struct {
	waiters  []*waiter
	msgs     []store.Message
	timeout  time.Duration // of one attempt
	deadline time.Time     // of the last
}

// gather leaves out publishes whose callers have left. Stored now, one could come
// after a newer message that the same caller has had confirmed meanwhile.
func (b *Buffer) gather(waiters []*waiter) (g group) {
	count, bytes := 0, 0
	g.waiters = slices.DeleteFunc(waiters, func(w *waiter) bool {
		if w.over.Load() {
			err := ErrCallerLeft
			if w.sent {
				err = ErrInDoubt
			}
			b.answer([]*waiter{w}, nil, err)
			return true
		}
		w.sent = true
		count, bytes = count+len(w.Msgs), bytes+w.Bytes
		return false
	})
	if len(g.waiters) == 0 {
		return g
	}
	g.timeout = loop.WriteTimeout(count, bytes)
	g.deadline = g.waiters[0].since.Add(b.cfg.Interval + loop.RepeatFor + g.timeout - loop.StoreTimeout)
	if g.msgs = g.waiters[0].Msgs; len(g.waiters) > 1 {
		g.msgs = make([]store.Message, 0, count)
		for _, w := range g.waiters {
			g.msgs = append(g.msgs, w.Msgs...)
		}
	}
	return g
}

// Run is the flusher. When ctx ends it refuses all that is pending, and all that comes later.
func (b *Buffer) Run(ctx context.Context) {
	// Pausing after a failure keeps the groups of an outage few.
	pauses := loop.NewBackoff(5*time.Millisecond, 250*time.Millisecond)
	for b.arrived.Until(ctx, func() bool { return b.has(1) }) && ctx.Err() == nil {
		b.holdBack(ctx)
		g, token, began := b.gather(b.take()), b.cfg.NewToken(), time.Now()
		if len(g.waiters) == 0 {
			continue
		}
		var placements []store.Placement
		err := loop.Within(ctx, min(g.timeout, max(g.deadline.Sub(began), time.Second)), func(ctx context.Context) (err error) {
			placements, err = b.cfg.Insert(ctx, g.msgs, token)
			return err
		})
		if err != nil {
			b.cfg.Goroutines.Go(func(ctx context.Context) { b.retry(ctx, g, token, err) })
			loop.Sleep(ctx, pauses.NextBackOff())
			continue
		}
		pauses.Reset()
		took := time.Since(began)
		b.mu.Lock()
		expected := len(b.pending) + len(g.waiters)
		b.mu.Unlock()
		b.answer(g.waiters, placements, nil)
		b.awaitRejoin(ctx, expected, took)
	}

	b.mu.Lock()
	left := b.pending
	b.pending, b.closed = nil, true
	b.mu.Unlock()
	b.answer(left, nil, b.cfg.ErrClosed)
}

// has reports whether n publishes are pending, and asks for a poke when they are.
func (b *Buffer) has(n int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expected = n
	return len(b.pending) >= n
}

// awaitRejoin gives busy publishers a moment to come back. Otherwise they split
// into two groups that take turns, and each waits through two commits.
func (b *Buffer) awaitRejoin(ctx context.Context, expected int, commitTook time.Duration) {
	if expected < 2 || expected >= b.cfg.Capacity {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, min(maxRejoin, commitTook/2))
	defer cancel()
	b.arrived.Until(ctx, func() bool { return b.has(expected) })
}

// holdBack waits as WithBufferedPublishing asks. Shutdown ends the wait.
func (b *Buffer) holdBack(ctx context.Context) {
	for b.cfg.Interval > 0 && ctx.Err() == nil {
		b.mu.Lock()
		left, enough := time.Until(b.pending[0].since.Add(b.cfg.Interval)), b.messages >= b.cfg.Threshold
		b.mu.Unlock()
		if enough || left <= 0 || !b.arrived.Wait(b.cfg.Closing, left) {
			return
		}
	}
}

// take removes the next group from the pending list. A second use of an id stays
// for the group after, where the store will see it as the duplicate that it is.
func (b *Buffer) take() []*waiter {
	b.mu.Lock()
	defer b.mu.Unlock()
	taken, ids, bytes := make([]*waiter, 0, len(b.pending)), map[string]bool{}, 0
	b.pending = slices.DeleteFunc(b.pending, func(w *waiter) bool {
		if ids[w.ChosenID] || len(taken) > 0 && bytes+w.Bytes > maxGroupBytes {
			return false
		}
		if w.ChosenID != "" {
			ids[w.ChosenID] = true
		}
		taken, bytes = append(taken, w), bytes+w.Bytes
		b.messages -= len(w.Msgs)
		return true
	})
	return taken
}

// retry repeats a group whose first attempt failed with the given error.
func (b *Buffer) retry(ctx context.Context, g group, token int64, first error) {
	var placements []store.Placement
	var split, wasThere bool
	err := loop.Repeat(ctx, g.deadline, g.timeout, func(ctx context.Context) (err error) {
		if g = b.gather(g.waiters); len(g.waiters) == 0 {
			return nil
		}
		if ctx.Err() != nil {
			return first
		}
		placements, err = b.cfg.Reinsert(ctx, g.msgs, token)
		// One good ping may only mean that an outage has just ended, which is the
		// worst moment to turn one commit into thousands.
		there := err != nil && len(g.waiters) > 1 && b.cfg.Ping(ctx) == nil
		if split = there && (wasThere || errors.Is(err, store.ErrRejected)); split {
			return nil
		}
		wasThere = there
		return err
	})
	switch {
	case split:
		for _, w := range g.waiters {
			if alone := b.gather([]*waiter{w}); len(alone.waiters) > 0 {
				b.cfg.Goroutines.Go(func(ctx context.Context) { b.retry(ctx, alone, token, first) })
			}
		}
		return
	case err == nil:
	case ctx.Err() != nil:
		err = fmt.Errorf("%w; the message %w", b.cfg.ErrClosed, ErrInDoubt)
	case errors.Is(err, store.ErrRejected) && errors.Is(first, store.ErrRejected):
		err = fmt.Errorf("msgflux: store the message: %w", err)
	default:
		err = fmt.Errorf("msgflux: the store did not confirm the message, which %w: %w", ErrInDoubt, err)
	}
	b.answer(g.waiters, placements, err)
}

// answer gives each caller its part of the placements, or the error.
func (b *Buffer) answer(waiters []*waiter, placements []store.Placement, err error) {
	var places int64
	for _, w := range waiters {
		places += w.places
	}
	b.room.Release(places)
	for _, w := range waiters {
		if w.err = err; err == nil {
			w.placements, placements = placements[:len(w.Msgs)], placements[len(w.Msgs):]
		}
		if w.over.Swap(true) && w.Unattended != nil {
			b.cfg.Goroutines.Go(func(ctx context.Context) { w.Unattended(ctx, w.placements, w.err) })
		}
		close(w.done)
	}
}
