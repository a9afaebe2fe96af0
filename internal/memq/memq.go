// Package memq is a set of bounded channels that a publisher fills all together.
//
// A publisher first reserves room in every channel that it needs, in one step, so it
// never holds some places while it waits for others. It fills them later, or gives
// them back. Waiters are served in order. A handler's wait that would close a cycle
// of full channels is refused, since it could never end. Every copy that is made is
// either taken from its channel or reported lost, once.
//
// One lock covers the whole set. It is held during the functions given to
// [Fanout.Add] and [Set.TryPut], which must not block, and during no other callback.
package memq

import (
	"container/list"
	"time"

	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/store"
)

// Mode is what a full channel does with a further message.
type Mode int

// The modes.
const (
	Wait Mode = iota
	DropOldest
	DropNewest
	DropWrite
)

// Reason says why a copy was lost.
type Reason int

// The reasons.
const (
	Full     Reason = iota
	Replaced        // by a newer message of its key and type
	Closed
)

// Loss is a copy that will never be taken.
type Loss[T any] struct {
	Item   T
	Reason Reason
}

// Set is safe for concurrent use once its channels have been added.
type Set[T any] struct {
	// Lost is told of each copy that a call has dropped, before that call returns.
	Lost func(Loss[T])
	// ErrFull and ErrClosed are wrapped by the errors for those two refusals.
	ErrFull, ErrClosed error

	mu       spin.Mutex
	channels []*Channel[T]
	closing  bool // only handlers may wait for room
	closed   bool // nothing more is queued
}

// Config describes a channel.
type Config struct {
	Name     string
	Capacity int
	Mode     Mode
	// Under any order but Unordered, a key's messages are given out one at a time.
	Order store.Order
	// Debounce is for LatestOnly.
	Debounce store.Debounce
	// Signal is called when a put has given a channel something to take.
	Signal func()
}

// Channel is one consumer's bounded queue.
type Channel[T any] struct {
	set *Set[T]
	cfg Config

	queue    storage[T]
	bytes    int       // of the payloads queued or promised
	reserved int       // places held by publishes that are committing
	promised int       // copies in transactions that are still open
	waiters  list.List // of *waiter, first come first served
	// awaits counts this consumer's handlers that wait on each other channel.
	awaits map[*Channel[T]]int
}

// Add adds a channel.
func (s *Set[T]) Add(cfg Config) *Channel[T] {
	c := &Channel[T]{set: s, cfg: cfg, queue: new(fifoQueue[T]), awaits: map[*Channel[T]]int{}}
	if cfg.Order != store.Unordered {
		c.queue = newKeyedQueue[T](cfg.Order == store.LatestOnly, cfg.Debounce, c.change)
	}
	s.channels = append(s.channels, c)
	return c
}

// change runs a change that may give the channel something to take.
func (c *Channel[T]) change(fn func()) {
	c.set.mu.Lock()
	fn()
	c.set.mu.Unlock()
	c.cfg.Signal()
}

// Hurry ends the waits of a debounced channel, now and from now on.
func (c *Channel[T]) Hurry() { c.change(c.queue.Hurry) }

// DueWithin reports whether a message that waits for its key to go quiet is due within d.
func (c *Channel[T]) DueWithin(d time.Duration) bool {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	return c.queue.DueBy(time.Now().Add(d))
}

// Fanout is the channels that get a copy of one type's messages. Its zero value has none.
type Fanout[T any] struct {
	targets []target[T]
	needs   []need[T] // of one message
}

type target[T any] struct {
	channel *Channel[T]
	newItem func(*store.Message) T
}

// Add adds a channel, with the function that makes its copy of a message.
func (f *Fanout[T]) Add(c *Channel[T], newItem func(*store.Message) T) {
	f.targets = append(f.targets, target[T]{c, newItem})
	if c.cfg.Mode == Wait {
		f.needs = append(f.needs, need[T]{c, 1})
	}
}

// Batch is the messages of one publish, each with its fanout.
type Batch[T any] struct {
	Msgs []store.Message
	To   []*Fanout[T]
}

// Slice returns the messages from i up to j.
func (b Batch[T]) Slice(i, j int) Batch[T] { return Batch[T]{b.Msgs[i:j], b.To[i:j]} }

// Copies makes all the batch's copies and queues none, for reporting them lost.
func (b Batch[T]) Copies() (items []T) {
	for i, f := range b.To {
		for _, t := range f.targets {
			items = append(items, t.newItem(&b.Msgs[i]))
		}
	}
	return items
}

// Lines names the line that each copy joins, if it joins one. Two copies get the same
// name only if they have the same channel and key.
func (b Batch[T]) Lines() (lines []string) {
	for i, f := range b.To {
		for _, t := range f.targets {
			if key := b.Msgs[i].Key; key != "" && t.channel.cfg.Order != store.Unordered {
				lines = append(lines, t.channel.cfg.Name+"\x00"+key)
			}
		}
	}
	return lines
}

// TryPut reserves and puts in one turn at the lock, if the batch is one message and
// there is room for it. It calls accepted before any copy can be taken.
func (s *Set[T]) TryPut(b Batch[T], accepted func([]store.Message)) bool {
	w := waiter[T]{needs: b.To[0].needs, msg: &b.Msgs[0]}
	s.mu.Lock()
	if len(b.Msgs) > 1 || w.blocker() != nil {
		s.mu.Unlock()
		return false
	}
	accepted(b.Msgs)
	s.putAndUnlock(b, nil)
	return true
}

// Put queues a batch's copies with no reservation, so it may overfill a channel.
func (s *Set[T]) Put(b Batch[T]) {
	s.mu.Lock()
	s.putAndUnlock(b, nil)
}

func (s *Set[T]) putAndUnlock(b Batch[T], reserved []need[T]) {
	var lost []Loss[T]
	var buffer [8]*Channel[T]
	filled := buffer[:0]
	for i, f := range b.To {
		for _, t := range f.targets {
			c, msg := t.channel, &b.Msgs[i]
			signalled := c.queue.Ready()
			if gone, why := c.put(entry[T]{msg, t.newItem(msg)}); gone.msg != nil {
				lost = append(lost, Loss[T]{gone.item, why})
			}
			if !signalled && c.queue.Ready() {
				filled = append(filled, c)
			}
		}
	}
	for _, n := range reserved {
		n.channel.reserved -= n.places
		if n.channel.cfg.Order == store.LatestOnly {
			n.channel.admitWaiters() // a replacement leaves its place unused
		}
	}
	s.mu.Unlock()

	for _, c := range filled {
		c.cfg.Signal()
	}
	for _, l := range lost {
		s.Lost(l)
	}
}

// put queues an entry, and returns the one that is lost by that, if any.
func (c *Channel[T]) put(e entry[T]) (gone entry[T], why Reason) {
	if c.set.closed {
		return e, Closed
	}
	if c.queue.Size() >= c.cfg.Capacity {
		switch c.cfg.Mode {
		case DropOldest:
			gone = c.queue.EvictOldest()
		case DropNewest:
			gone = c.queue.EvictNewest()
		case DropWrite:
			return e, Full
		}
	}
	if replaced := c.queue.Push(e); replaced.msg != nil {
		gone, why = replaced, Replaced
	}
	c.bytes += len(e.msg.Payload)
	if gone.msg != nil {
		c.bytes -= len(gone.msg.Payload)
	}
	return gone, why
}

// Take returns the next copy, or the zero value, and whether another is ready.
func (c *Channel[T]) Take() (item T, more bool) {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	e := c.queue.Pop()
	if e.msg != nil {
		c.bytes -= len(e.msg.Payload)
		c.admitWaiters()
	}
	return e.item, c.queue.Ready()
}

// Ready reports whether Take would return a copy.
func (c *Channel[T]) Ready() bool {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	return c.queue.Ready()
}

// Done frees the key of a message that was taken. It does not call Signal.
func (c *Channel[T]) Done(msg *store.Message) {
	if c.cfg.Order != store.Unordered {
		c.set.mu.Lock()
		defer c.set.mu.Unlock()
		c.queue.Done(msg)
	}
}

// Len returns the number of copies that wait.
func (c *Channel[T]) Len() int {
	c.set.mu.Lock()
	defer c.set.mu.Unlock()
	return c.queue.Size()
}

// Close refuses all waiters and all further copies. It returns those that were left,
// and does not report them to Lost.
func (s *Set[T]) Close() (left []T) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.refuseWaiters()
	for _, c := range s.channels {
		for c.queue.Size() > 0 {
			left = append(left, c.queue.EvictOldest().item)
		}
	}
	return left
}
