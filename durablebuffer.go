package msgflux

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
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
// A group that fails is repeated aside, while the flusher goes on. If it keeps
// failing though the store is there, the fault may be one publish's, so from then
// on each is repeated by itself.
type durableBuffer struct {
	// insert makes the first attempt, and may lease under the token. reinsert
	// makes a later one, when the first may or may not have been committed.
	insert, reinsert func(ctx context.Context, msgs []store.Message, token int64) ([]store.Placement, error)
	ping             func(context.Context) error
	attempted        func(context.Context, error) // is told the result of every attempt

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
	places int64
	since  time.Time
	sent   bool // the store has been asked to insert it
	// unattended gets the answer if the caller has left by then.
	unattended func(context.Context, []store.Placement, error)
	// settled is set by whichever comes first: the answer, or the caller leaving.
	settled    atomic.Bool
	done       chan struct{}
	placements []store.Placement
	err        error
}

var (
	errCallerLeft = errors.New("msgflux: stopped waiting for the commit, which may still happen")
	errInDoubt    = errors.New("may or may not be stored")
)

// commit stores a publication, and returns once that is durable. If ctx ends
// first, the error is errCallerLeft, and unattended gets the answer later.
func (b *durableBuffer) commit(ctx context.Context, p *publication, unattended func(context.Context, []store.Placement, error)) ([]store.Placement, error) {
	c := &commit{publication: p, places: int64(min(len(p.msgs), b.capacity)), unattended: unattended, done: make(chan struct{})}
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
	case <-ctx.Done():
		if !c.settled.Swap(true) {
			return nil, fmt.Errorf("%w: %w", errCallerLeft, whyEnded(ctx))
		}
		<-c.done
	}
	return c.placements, c.err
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
	commits  []*commit
	msgs     []store.Message
	timeout  time.Duration // of one attempt
	deadline time.Time     // of the last
}

// gather leaves out publishes whose callers have left. Stored now, one could come
// after a newer message that the same caller has had confirmed meanwhile.
func (b *durableBuffer) gather(commits []*commit) (g group) {
	count, bytes := 0, 0
	g.commits = slices.DeleteFunc(commits, func(c *commit) bool {
		if c.settled.Load() {
			err := errCallerLeft
			if c.sent {
				err = errInDoubt
			}
			b.answer([]*commit{c}, nil, err)
			return true
		}
		c.sent = true
		count, bytes = count+len(c.msgs), bytes+c.bytes
		return false
	})
	if len(g.commits) == 0 {
		return g
	}
	g.timeout = writeTimeout(count, bytes)
	g.deadline = g.commits[0].since.Add(b.interval + repeatFor + g.timeout - storeTimeout)
	if g.msgs = g.commits[0].msgs; len(g.commits) > 1 {
		g.msgs = make([]store.Message, 0, count)
		for _, c := range g.commits {
			g.msgs = append(g.msgs, c.msgs...)
		}
	}
	return g
}

// run is the flusher.
func (b *durableBuffer) run(ctx context.Context) {
	// Pausing after a failure keeps the groups of an outage few.
	pauses := newBackoff(5*time.Millisecond, 250*time.Millisecond)
	for b.arrived.until(ctx, func() bool { return b.has(1) }) && ctx.Err() == nil {
		b.hold(ctx)
		g, token, began := b.gather(b.take()), newToken(), time.Now()
		if len(g.commits) == 0 {
			continue
		}
		var placements []store.Placement
		err := within(ctx, min(g.timeout, max(g.deadline.Sub(began), time.Second)), func(ctx context.Context) (err error) {
			placements, err = b.insert(ctx, g.msgs, token)
			b.attempted(ctx, err)
			return err
		})
		if err != nil {
			b.tasks.start(func(ctx context.Context) { b.retry(ctx, g, token, err) })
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
	left := b.pending
	b.pending, b.closed = nil, true
	b.mu.Unlock()
	b.answer(left, nil, ErrClosed)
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
func (b *durableBuffer) take() []*commit {
	b.mu.Lock()
	defer b.mu.Unlock()
	taken, ids, bytes := make([]*commit, 0, len(b.pending)), map[string]bool{}, 0
	b.pending = slices.DeleteFunc(b.pending, func(c *commit) bool {
		if ids[c.id] || len(taken) > 0 && bytes+c.bytes > maxGroupBytes {
			return false
		}
		if c.id != "" {
			ids[c.id] = true
		}
		taken, bytes = append(taken, c), bytes+c.bytes
		b.messages -= len(c.msgs)
		return true
	})
	return taken
}

// retry repeats a group whose first attempt failed with the given error.
func (b *durableBuffer) retry(ctx context.Context, g group, token int64, first error) {
	var placements []store.Placement
	var split, wasThere bool
	err := repeat(ctx, g.deadline, g.timeout, func(ctx context.Context) (err error) {
		if g = b.gather(g.commits); len(g.commits) == 0 {
			return nil
		}
		if ctx.Err() != nil {
			return first
		}
		placements, err = b.reinsert(ctx, g.msgs, token)
		b.attempted(ctx, err)
		// One good ping may only mean that an outage has just ended, which is the
		// worst moment to turn one commit into thousands.
		there := err != nil && len(g.commits) > 1 && b.ping(ctx) == nil
		if split = there && (wasThere || errors.Is(err, store.ErrRejected)); split {
			return nil
		}
		wasThere = there
		return err
	})
	switch {
	case split:
		for _, c := range g.commits {
			if alone := b.gather([]*commit{c}); len(alone.commits) > 0 {
				b.tasks.start(func(ctx context.Context) { b.retry(ctx, alone, token, first) })
			}
		}
		return
	case err == nil:
	case ctx.Err() != nil:
		err = fmt.Errorf("%w; the message %w", ErrClosed, errInDoubt)
	case errors.Is(err, store.ErrRejected) && errors.Is(first, store.ErrRejected):
		err = fmt.Errorf("msgflux: store the message: %w", err)
	default:
		err = fmt.Errorf("msgflux: the store did not confirm the message, which %w: %w", errInDoubt, err)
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
		if c.settled.Swap(true) && c.unattended != nil {
			b.tasks.start(func(ctx context.Context) { c.unattended(ctx, c.placements, c.err) })
		}
		close(c.done)
	}
}
