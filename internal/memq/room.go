package memq

import (
	"container/list"
	"context"
	"fmt"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// This file decides who gets room in the channels, and who may wait for it.

const (
	// A publish that needs several busy channels may never find them all free at
	// once. After being sent from one to another this often, it may overfill a
	// channel by one message.
	maxMoves = 16

	// Promised copies reserve nothing, and may overfill a channel by this much.
	maxOverflow      = 100_000
	maxOverflowBytes = 256 << 20
)

// need is a number of places in a channel whose mode is Wait.
type need[T any] struct {
	channel *Channel[T]
	places  int
}

// Reservation is the room that is held for a batch's leading messages. Its zero value
// holds none.
type Reservation[T any] struct {
	needs  []need[T]
	covers int
}

// Lender is a running handler. It lends its slot while it waits for room, since the
// handler that would make room may need that very slot.
type Lender interface {
	Lend()
	TakeBack(context.Context)
}

// Caller describes who is publishing.
type Caller[T any] struct {
	NoWait  bool
	Handler Lender      // nil unless a handler is publishing
	Own     *Channel[T] // the channel that feeds that handler, if one does
}

// Reserve takes room for a whole batch, or none. A batch that is larger than one of
// its channels gets room for its first message. Deliver or Unreserve must follow.
func (s *Set[T]) Reserve(ctx context.Context, b Batch[T], caller Caller[T]) (Reservation[T], error) {
	w, covers := waiter[T]{needs: b.To[0].needs, msg: &b.Msgs[0], Caller: caller}, 1
	if len(b.Msgs) > 1 {
		needs := b.needs()
		if oversized, err := s.oversized(needs, caller); err != nil {
			return Reservation[T]{}, err
		} else if !oversized {
			w.needs, w.msg, covers = needs, nil, len(b.Msgs)
		}
	}
	return Reservation[T]{w.needs, covers}, s.reserve(ctx, w)
}

// Unreserve gives back places that will not be used.
func (s *Set[T]) Unreserve(room Reservation[T]) {
	if len(room.needs) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, n := range room.needs {
		n.channel.reserved -= n.places
	}
	for _, n := range room.needs {
		n.channel.admitWaiters()
	}
}

// Deliver queues the messages that have their room, and feeds in the rest as room
// frees. After an error, the caller must report those that it has not queued.
func (s *Set[T]) Deliver(ctx context.Context, b Batch[T], room Reservation[T], caller Caller[T]) (queued int, err error) {
	s.mu.Lock()
	s.putAndUnlock(b.Slice(0, room.covers), room.needs)
	caller.NoWait = false
	for i := room.covers; i < len(b.Msgs); i++ {
		w := waiter[T]{needs: b.To[i].needs, msg: &b.Msgs[i], Caller: caller, committed: true}
		if err := s.reserve(ctx, w); err != nil {
			return i, err
		}
		s.mu.Lock()
		s.putAndUnlock(b.Slice(i, i+1), w.needs)
	}
	return len(b.Msgs), nil
}

func (b Batch[T]) needs() (needs []need[T]) {
	for _, f := range b.To {
		for _, n := range f.needs {
			if i := slices.IndexFunc(needs, func(have need[T]) bool { return have.channel == n.channel }); i >= 0 {
				needs[i].places++
			} else {
				needs = append(needs, n)
			}
		}
	}
	return needs
}

// oversized reports whether a batch would have to be fed in after its commit, and
// refuses one that could not be.
func (s *Set[T]) oversized(needs []need[T], caller Caller[T]) (bool, error) {
	i := slices.IndexFunc(needs, func(n need[T]) bool { return n.places > n.channel.cfg.Capacity })
	if i < 0 {
		return false, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if caller.NoWait || slices.ContainsFunc(needs, func(n need[T]) bool { return n.places > n.channel.room() && n.channel.leadsTo(caller.Own) }) {
		return true, fmt.Errorf("%w: the batch is larger than the channel of %q, and cannot wait for it", s.ErrFull, needs[i].channel.cfg.Name)
	}
	return true, nil
}

// waiter is a publish that wants room.
type waiter[T any] struct {
	Caller[T]
	needs []need[T]
	msg   *store.Message // set if it is for one message
	// committed marks the rest of a batch, which may go on waiting while the set closes.
	committed bool

	on      *Channel[T]
	element *list.Element // in on.waiters; nil once it is answered
	moves   int
	answer  chan error
}

// reserve takes all the places that w needs, or none.
func (s *Set[T]) reserve(ctx context.Context, w waiter[T]) error {
	if len(w.needs) == 0 {
		return nil
	}
	s.mu.Lock()
	blocker := w.blocker()
	if blocker == nil {
		w.grant()
		s.mu.Unlock()
		return nil
	}
	if w.NoWait {
		s.mu.Unlock()
		return blocker.errFull("")
	}
	waiting := new(w)
	waiting.answer = make(chan error, 1)
	err := waiting.waitOn(blocker)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	return s.await(ctx, waiting)
}

func (s *Set[T]) await(ctx context.Context, w *waiter[T]) error {
	if w.Handler != nil {
		w.Handler.Lend()
		defer w.Handler.TakeBack(ctx)
	}
	select {
	case err := <-w.answer:
		return err
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.element == nil {
		return <-w.answer
	}
	w.leave()
	w.on.admitWaiters()
	return fmt.Errorf("msgflux: waiting for room in the channel of %q: %w", w.on.cfg.Name, ctx.Err())
}

// blocker returns a channel that has no room for w, or nil.
func (w *waiter[T]) blocker() *Channel[T] {
	for _, n := range w.needs {
		c := n.channel
		if w.msg != nil && c.queue.Replaces(w.msg) {
			continue
		}
		room := c.room()
		if w.moves >= maxMoves && c != w.on {
			room++
		} else if c.waiters.Len() > 0 && w.element == nil && c.queue.Ready() {
			return c // others were first
		}
		if room < n.places {
			return c
		}
	}
	return nil
}

func (c *Channel[T]) room() int { return c.cfg.Capacity - c.queue.Size() - c.reserved }

func (w *waiter[T]) grant() {
	for _, n := range w.needs {
		n.channel.reserved += n.places
	}
}

// waitOn puts w among c's waiters, unless that wait could never end.
func (w *waiter[T]) waitOn(c *Channel[T]) error {
	if w.refused(c.set) {
		return c.set.ErrClosed
	}
	if c.leadsTo(w.Own) {
		return c.errFull(fmt.Sprintf(", and waiting would deadlock with %q, whose handler is publishing", w.Own.cfg.Name))
	}
	if w.Own != nil {
		w.Own.awaits[c]++
	}
	w.on, w.element = c, c.waiters.PushBack(w)
	return nil
}

func (w *waiter[T]) leave() {
	w.on.waiters.Remove(w.element)
	w.element = nil
	if w.Own != nil {
		if w.Own.awaits[w.on]--; w.Own.awaits[w.on] == 0 {
			delete(w.Own.awaits, w.on)
		}
	}
}

func (w *waiter[T]) refused(s *Set[T]) bool {
	return s.closed || s.closing && w.Handler == nil && !w.committed
}

// leadsTo reports whether c is target, or its consumer waits on target through any
// chain of channels. Nothing leads to a nil target.
func (c *Channel[T]) leadsTo(target *Channel[T]) bool {
	return target != nil && c.search(target, map[*Channel[T]]bool{})
}

func (c *Channel[T]) search(target *Channel[T], seen map[*Channel[T]]bool) bool {
	seen[c] = true
	for next := range c.awaits {
		if !seen[next] && next.search(target, seen) {
			return true
		}
	}
	return c == target
}

// admitWaiters hands free room to those who have waited longest. One that is held up
// by another channel moves to that one's waiters. A batch that waits for more room
// keeps others behind it only while the consumer has messages with which to make it.
func (c *Channel[T]) admitWaiters() {
	for e := c.waiters.Front(); e != nil; {
		w := e.Value.(*waiter[T])
		e = e.Next()
		blocker := w.blocker()
		if blocker == c && (c.room() <= 0 || c.queue.Ready()) {
			return
		} else if blocker == c {
			continue
		}
		w.leave()
		if blocker == nil {
			w.grant()
			w.answer <- nil
			continue
		}
		w.moves++
		if err := w.waitOn(blocker); err != nil {
			w.answer <- err
		}
	}
}

func (c *Channel[T]) errFull(detail string) error {
	return fmt.Errorf("%w: the channel of %q is at its capacity of %d%s", c.set.ErrFull, c.cfg.Name, c.cfg.Capacity, detail)
}

// RefuseNonHandlers ends, now and from now on, the waits of callers that are not handlers.
func (s *Set[T]) RefuseNonHandlers() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closing = true
	s.refuseWaiters()
}

func (s *Set[T]) refuseWaiters() {
	for _, c := range s.channels {
		for e := c.waiters.Front(); e != nil; {
			w := e.Value.(*waiter[T])
			if e = e.Next(); w.refused(s) {
				w.leave()
				w.answer <- s.ErrClosed
			}
		}
	}
	for _, c := range s.channels {
		c.admitWaiters()
	}
}

// Promise accounts for a batch in a transaction, which will be Put whatever the room
// if that commits. After success, Unpromise must follow either way.
func (s *Set[T]) Promise(b Batch[T], noWait bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	b.adjustPromises(+1)
	for _, f := range b.To {
		for _, t := range f.targets {
			if err := t.channel.checkPromises(noWait); err != nil {
				b.adjustPromises(-1)
				return err
			}
		}
	}
	return nil
}

func (c *Channel[T]) checkPromises(noWait bool) error {
	if over := c.queue.Size() + c.promised - c.cfg.Capacity; over > maxOverflow || over > 0 && c.bytes > maxOverflowBytes {
		return c.errFull(fmt.Sprintf(", and transactions have added the most they may (%d messages or %d MiB)", maxOverflow, maxOverflowBytes>>20))
	} else if noWait && c.cfg.Mode == Wait && c.queue.Size() >= c.cfg.Capacity {
		return c.errFull("")
	}
	return nil
}

// Unpromise undoes Promise.
func (s *Set[T]) Unpromise(b Batch[T]) {
	s.mu.Lock()
	defer s.mu.Unlock()
	b.adjustPromises(-1)
}

func (b Batch[T]) adjustPromises(sign int) {
	for i, f := range b.To {
		for _, t := range f.targets {
			t.channel.promised += sign
			t.channel.bytes += sign * len(b.Msgs[i].Payload)
		}
	}
}
