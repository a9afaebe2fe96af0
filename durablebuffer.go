package msgflux

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// maxGroupBytes bounds a group, unless one publication is larger by itself.
	maxGroupBytes = 16 << 20
	// maxRejoin bounds the wait for the publishers that a commit has just released.
	maxRejoin = 500 * time.Microsecond
)

// durableBuffer turns concurrent publishes into few commits.
//
// A publish takes its room, joins the pending list and waits. One flusher takes
// all that is pending, inserts it in one call and answers every caller. There is
// no timer: a lone publish goes at once, and those that arrive during one commit
// make up the next. No caller's context governs a commit.
//
// A group that fails is repeated aside, while the flusher goes on. If it fails
// again though the store is there, the fault may be one publish's, so from then
// on each is repeated by itself.
type durableBuffer struct {
	// insert makes the first attempt, and may lease under the token. reinsert
	// makes a later one, when the first may or may not have been committed.
	insert, reinsert func(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error)
	ping             func(context.Context) error

	telemetry *telemetry.Telemetry
	tasks     *tasks
	closing   context.Context // ends the waits of callers that are not handlers
	capacity  int
	interval  time.Duration
	threshold int

	room    *semaphore.Weighted
	arrived wakeSignal

	mu       sync.Mutex
	pending  []*commit
	messages int // in pending
	expected int // poke the flusher when this many publishes are pending
	closed   bool
}

// commit is one publication waiting to be stored.
type commit struct {
	*publication
	places     int64
	since      time.Time
	done       chan struct{}
	placements []store.Placement
	err        error
}

// commit stores a publication, and returns once that is durable.
func (b *durableBuffer) commit(ctx context.Context, p *publication) ([]store.Placement, error) {
	c := &commit{publication: p, places: int64(min(len(p.msgs), b.capacity)), done: make(chan struct{})}
	if !b.room.TryAcquire(c.places) {
		if err := b.awaitRoom(ctx, c); err != nil {
			return nil, err
		}
	}
	c.since = time.Now()

	b.mu.Lock()
	if b.closed {
		b.mu.Unlock()
		b.room.Release(c.places)
		return nil, ErrClosed
	}
	b.pending = append(b.pending, c)
	b.messages += len(p.msgs)
	due := len(b.pending) >= b.expected
	b.mu.Unlock()
	if due {
		b.arrived.poke()
	}

	select {
	case <-c.done:
		return c.placements, c.err
	case <-ctx.Done():
		return nil, fmt.Errorf("msgflux: waiting for the commit, which may still happen: %w", ctx.Err())
	}
}

func (b *durableBuffer) awaitRoom(ctx context.Context, c *commit) error {
	if c.noWait {
		return fmt.Errorf("%w: %d messages are awaiting their commit; see WithMaxBufferedMessages", ErrFull, b.capacity)
	}
	wait, cancel := context.WithCancel(ctx)
	defer cancel()
	if c.caller == nil {
		defer context.AfterFunc(b.closing, cancel)()
	}
	switch err := b.room.Acquire(wait, c.places); {
	case err == nil:
		return nil
	case ctx.Err() == nil:
		return ErrClosed
	default:
		return fmt.Errorf("msgflux: waiting for room in the durable buffer: %w", ctx.Err())
	}
}

// group is publications that are stored by one call.
type group struct {
	commits []*commit
	msgs    []store.Message
	bytes   int
	token   int64
}

// run is the flusher.
func (b *durableBuffer) run(ctx context.Context) {
	// Pausing after a failure keeps the groups of an outage few.
	pauses := newBackoff(5*time.Millisecond, 250*time.Millisecond)
	for b.arrived.until(ctx, func() bool { return b.has(1) }) && ctx.Err() == nil {
		b.hold(ctx)
		g, began := b.take(), time.Now()
		var placements []store.Placement
		err := within(ctx, insertTimeout(len(g.msgs), g.bytes), func(ctx context.Context) (err error) {
			placements, err = b.insert(ctx, g.msgs, g.token)
			return err
		})
		if err != nil {
			b.tasks.start(func(ctx context.Context) { b.retry(ctx, g, err) })
			sleep(ctx, pauses.NextBackOff())
			continue
		}
		pauses.Reset()
		took := time.Since(began)
		b.telemetry.Committed(len(g.msgs), took)
		b.mu.Lock()
		expected := len(b.pending) + len(g.commits)
		b.mu.Unlock()
		b.answer(g.commits, placements, nil)
		b.awaitRejoin(ctx, expected, took)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	b.answer(b.pending, nil, ErrClosed)
}

// has reports whether n publishes are pending, and asks for a poke when they are.
func (b *durableBuffer) has(n int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.expected = n
	return len(b.pending) >= n
}

// awaitRejoin gives busy publishers a moment to come back. Otherwise they split
// into two groups that take turns, and each waits through two commits.
func (b *durableBuffer) awaitRejoin(ctx context.Context, expected int, commitTook time.Duration) {
	if expected < 2 || expected >= b.capacity {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, min(maxRejoin, commitTook/2))
	defer cancel()
	b.arrived.until(ctx, func() bool { return b.has(expected) })
}

// hold waits as WithBufferedPublishing asks. Shutdown ends the wait.
func (b *durableBuffer) hold(ctx context.Context) {
	for b.interval > 0 && ctx.Err() == nil {
		b.mu.Lock()
		left, enough := time.Until(b.pending[0].since.Add(b.interval)), b.messages >= b.threshold
		b.mu.Unlock()
		if enough || left <= 0 || !b.arrived.wait(b.closing, left) {
			return
		}
	}
}

// take removes the next group from the pending list. A second use of an id stays
// for the group after, where the store will see it as the duplicate that it is.
func (b *durableBuffer) take() group {
	b.mu.Lock()
	g, ids, count := group{commits: make([]*commit, 0, len(b.pending)), token: newToken()}, map[string]bool{}, 0
	b.pending = slices.DeleteFunc(b.pending, func(c *commit) bool {
		if ids[c.id] || len(g.commits) > 0 && g.bytes+c.bytes > maxGroupBytes {
			return false
		}
		if c.id != "" {
			ids[c.id] = true
		}
		g.commits, g.bytes, count = append(g.commits, c), g.bytes+c.bytes, count+len(c.msgs)
		return true
	})
	b.messages -= count
	b.mu.Unlock()

	g.msgs = g.commits[0].msgs
	if len(g.commits) > 1 {
		g.msgs = make([]store.Message, 0, count)
		for _, c := range g.commits {
			g.msgs = append(g.msgs, c.msgs...)
		}
	}
	return g
}

// retry repeats a group whose first attempt failed with the given error.
func (b *durableBuffer) retry(ctx context.Context, g group, first error) {
	timeout := insertTimeout(len(g.msgs), g.bytes)
	var placements []store.Placement
	split := false
	err := repeat(ctx, g.commits[0].since.Add(repeatFor+timeout-storeTimeout), timeout, func(ctx context.Context) (err error) {
		if ctx.Err() != nil {
			return first
		}
		placements, err = b.reinsert(ctx, g.msgs, g.token)
		if split = err != nil && len(g.commits) > 1 && b.ping(ctx) == nil; split {
			return nil
		}
		return err
	})
	switch {
	case split:
		for _, c := range g.commits {
			alone := group{commits: []*commit{c}, msgs: c.msgs, bytes: c.bytes, token: g.token}
			b.tasks.start(func(ctx context.Context) { b.retry(ctx, alone, first) })
		}
		return
	case err == nil:
	case ctx.Err() != nil:
		err = fmt.Errorf("%w; the message may or may not be stored", ErrClosed)
	case errors.Is(err, store.ErrRejected) && errors.Is(first, store.ErrRejected):
		err = fmt.Errorf("msgflux: store the message: %w", err)
	default:
		err = fmt.Errorf("msgflux: the store did not confirm the message, which may or may not be stored: %w", err)
	}
	b.answer(g.commits, placements, err)
}

// answer gives each caller its part of the placements, or the error.
func (b *durableBuffer) answer(commits []*commit, placements []store.Placement, err error) {
	var places int64
	for _, c := range commits {
		places += c.places
	}
	b.room.Release(places)
	for _, c := range commits {
		if c.err = err; err == nil {
			c.placements, placements = placements[:len(c.msgs)], placements[len(c.msgs):]
		}
		close(c.done)
	}
}

// insertTimeout allows a large insert more time than other calls.
func insertTimeout(messages, bytes int) time.Duration {
	return storeTimeout + time.Duration(messages/2000+bytes>>21)*time.Second
}
