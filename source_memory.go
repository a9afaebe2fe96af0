package msgflux

import (
	"cmp"
	"container/list"
	"context"
	"errors"
	"fmt"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/store"
)

// memorySource feeds the at-most-once consumers, each from its own channel.
//
// A publish first reserves room in all of its channels at once, so that it never
// holds some while it waits for others, and enqueues after its commit. One lock
// covers all the channels, which is what makes that a single step.
type memorySource struct {
	engine   *engine
	drops    *dropReporter
	channels []*channel

	mu      spin.Mutex
	closing bool // only handlers may wait for room
	closed  bool // nothing more is queued
}

// channel is one consumer's bounded queue.
type channel struct {
	source   *memorySource
	consumer *consumer
	capacity int

	queue    jobQueue
	bytes    int       // of the payloads queued or promised
	reserved int       // places held by publishes that are committing
	promised int       // copies in transactions that are still open
	waiters  list.List // of *waiter, first come first served
	// awaits counts this consumer's handlers that wait on each other channel.
	awaits map[*channel]int
}

// jobQueue is a channel's storage: first in, first out, or by key.
type jobQueue interface {
	size() int
	// push adds a job, and returns the one that it replaces, if any.
	push(j *job) (replaced *job)
	// replaces reports whether push would replace a job.
	replaces(msg *store.Message) bool
	// ready reports whether pop would return a job.
	ready() bool
	pop() *job
	// done is called for every popped job when it has ended.
	done(j *job)
	evictOldest() *job
	evictNewest() *job
}

type fifoQueue struct{ jobs deque.Deque[*job] }

func (q *fifoQueue) size() int                    { return q.jobs.Len() }
func (q *fifoQueue) push(j *job) *job             { q.jobs.PushBack(j); return nil }
func (q *fifoQueue) replaces(*store.Message) bool { return false }
func (q *fifoQueue) ready() bool                  { return q.jobs.Len() > 0 }
func (q *fifoQueue) pop() *job                    { return q.jobs.PopFront() }
func (q *fifoQueue) done(*job)                    {}
func (q *fifoQueue) evictOldest() *job            { return q.jobs.PopFront() }
func (q *fifoQueue) evictNewest() *job            { return q.jobs.PopBack() }

func (s *memorySource) addChannel(c *consumer, defaultCapacity int) *channel {
	ch := &channel{
		source: s, consumer: c, capacity: cmp.Or(c.capacity, defaultCapacity),
		queue: new(fifoQueue), awaits: map[*channel]int{},
	}
	if c.order() != store.Unordered {
		ch.queue = newKeyedQueue(c.latestOnly)
	}
	s.channels = append(s.channels, ch)
	return ch
}

// unreserve gives back places that will not be used.
func (s *memorySource) unreserve(needs []need) {
	if len(needs) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range needs {
		n.channel.reserved -= n.places
	}
	for _, n := range needs {
		n.channel.admitWaiters()
	}
}

// enqueue puts a copy of each message in the channel of each of its at-most-once
// consumers, using up the places that were reserved for them.
func (s *memorySource) enqueue(msgs []store.Message, types []*messageType, reserved []need) {
	s.mu.Lock()
	s.enqueueAndUnlock(msgs, types, reserved)
}

// enqueueIfRoom saves a turn at the lock for one message with no commit to wait for.
func (s *memorySource) enqueueIfRoom(p *publication) bool {
	w := waiter{needs: p.types[0].room, msg: &p.msgs[0]}
	s.mu.Lock()
	if len(p.msgs) > 1 || w.blocker() != nil {
		s.mu.Unlock()
		return false
	}
	s.enqueueAndUnlock(p.msgs, p.types, nil)
	return true
}

func (s *memorySource) enqueueAndUnlock(msgs []store.Message, types []*messageType, reserved []need) {
	var lost []loss
	var buffer [8]*lane
	touched := buffer[:0]
	for i, mt := range types {
		for _, r := range mt.memory {
			// The engine already knows of a channel that had a job ready.
			c := r.consumer.channel
			known := c.queue.ready()
			if l := c.put(newJob(&msgs[i], r)); l.job != nil {
				lost = append(lost, l)
			}
			if !known && c.queue.ready() {
				touched = append(touched, r.consumer.lane)
			}
		}
	}
	for _, n := range reserved {
		n.channel.reserved -= n.places
		if n.channel.consumer.latestOnly {
			n.channel.admitWaiters() // a replacement leaves its place unused
		}
	}
	s.mu.Unlock()

	for _, l := range touched {
		l.signal()
	}
	s.drops.report(lost...)
}

// put queues a job, and returns what that costs by the channel's mode.
func (c *channel) put(j *job) (lost loss) {
	if c.source.closed {
		return loss{job: j, reason: DroppedAtShutdown}
	}
	if c.queue.size() >= c.capacity {
		switch c.consumer.whenFull {
		case DropOldest:
			lost = loss{job: c.queue.evictOldest(), reason: DroppedFull}
		case DropNewest:
			lost = loss{job: c.queue.evictNewest(), reason: DroppedFull}
		case DropWrite:
			return loss{job: j, reason: DroppedFull}
		}
	}
	if replaced := c.queue.push(j); replaced != nil {
		lost = loss{job: replaced, reason: DroppedSuperseded}
	}
	c.bytes += len(j.msg.Payload)
	if lost.job != nil {
		c.bytes -= len(lost.job.msg.Payload)
	}
	return lost
}

// deliver enqueues the messages that have their room, and feeds in the rest as
// room frees.
func (s *memorySource) deliver(ctx context.Context, p *publication, room reservation) error {
	s.enqueue(p.msgs[:room.covers], p.types[:room.covers], room.needs)
	for i := room.covers; i < len(p.msgs); i++ {
		w := waiter{needs: p.types[i].room, msg: &p.msgs[i], caller: p.caller, committed: true}
		if err := s.reserve(ctx, w, false); err != nil {
			s.drops.reportAll(p.msgs[i:], p.types[i:], DroppedFull, err)
			if errors.Is(err, ErrFull) {
				err = errors.New(err.Error()) // ErrFull would promise that nothing was published
			}
			return fmt.Errorf("%w; the batch is stored for any at-least-once consumer, but only its first %d messages reached the at-most-once ones", err, i)
		}
		s.enqueue(p.msgs[i:i+1], p.types[i:i+1], w.needs)
	}
	return nil
}

func (c *channel) take() (*job, bool) {
	c.source.mu.Lock()
	defer c.source.mu.Unlock()
	j := c.queue.pop()
	if j != nil {
		c.bytes -= len(j.msg.Payload)
		c.admitWaiters()
	}
	return j, c.queue.ready()
}

func (c *channel) waiting() bool {
	c.source.mu.Lock()
	defer c.source.mu.Unlock()
	return c.queue.ready()
}

func (c *channel) finish(j *job, r result) {
	switch {
	case r.verdict == interrupted:
		c.source.drops.report(loss{job: j, reason: DroppedAtShutdown, result: r})
	case r.verdict != succeeded:
		c.source.drops.report(loss{job: j, reason: DroppedFailed, result: r})
	}
	if c.consumer.order() != store.Unordered {
		c.source.mu.Lock()
		defer c.source.mu.Unlock()
		c.queue.done(j)
	}
}

func (c *channel) depth() int {
	c.source.mu.Lock()
	defer c.source.mu.Unlock()
	return c.queue.size()
}

// close refuses all further messages, and returns those that were left.
func (s *memorySource) close() (lost []loss) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.refuseWaiters()
	for _, c := range s.channels {
		for c.queue.size() > 0 {
			lost = append(lost, loss{job: c.queue.evictOldest(), reason: DroppedAtShutdown})
		}
	}
	return lost
}
