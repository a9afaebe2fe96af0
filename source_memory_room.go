package msgflux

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

	// Copies from transactions reserve nothing, and may overfill a channel by
	// this much.
	maxTxOverflow      = maxBatch
	maxTxOverflowBytes = maxBatchBytes
)

// need is a number of places in a channel whose mode is Wait.
type need struct {
	channel *channel
	places  int
}

// reservation is the room that is held for a publication's leading messages.
type reservation struct {
	needs  []need
	covers int
}

// reserveFor reserves room for a whole publication. A batch that is larger than
// one of its channels gets room for its first message.
func (s *memorySource) reserveFor(ctx context.Context, p *publication) (reservation, error) {
	w, covers := waiter{needs: p.types[0].room, msg: &p.msgs[0], caller: p.caller}, 1
	if len(p.msgs) > 1 {
		needs := roomFor(p.types)
		if oversized, err := s.oversized(needs, p); err != nil {
			return reservation{}, err
		} else if !oversized {
			w.needs, w.msg, covers = needs, nil, len(p.msgs)
		}
	}
	return reservation{w.needs, covers}, s.reserve(ctx, w, p.noWait)
}

func roomFor(types []*messageType) (needs []need) {
	for _, mt := range types {
		for _, n := range mt.room {
			if i := slices.IndexFunc(needs, func(have need) bool { return have.channel == n.channel }); i >= 0 {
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
func (s *memorySource) oversized(needs []need, p *publication) (bool, error) {
	i := slices.IndexFunc(needs, func(n need) bool { return n.places > n.channel.capacity })
	if i < 0 {
		return false, nil
	}
	refusal := fmt.Errorf("%w: the batch is larger than the channel of %q, and cannot wait for it", ErrFull, needs[i].channel.consumer.name)
	if p.noWait {
		return true, refusal
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	own := (&waiter{caller: p.caller}).ownChannel()
	if own != nil && slices.ContainsFunc(needs, func(n need) bool { return n.places > n.channel.room() && n.channel.leadsTo(own, map[*channel]bool{}) }) {
		return true, refusal
	}
	return true, nil
}

// waiter is a publish that wants room.
type waiter struct {
	needs  []need
	msg    *store.Message // set if it is for one message
	caller *job           // the handler that is publishing, if any
	// committed marks the rest of a batch, which Shutdown lets finish.
	committed bool

	on      *channel
	element *list.Element // in on.waiters; nil once it is answered
	moves   int
	answer  chan error
}

// reserve takes all the places that w needs, or none.
func (s *memorySource) reserve(ctx context.Context, w waiter, noWait bool) error {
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
	if noWait {
		s.mu.Unlock()
		return blocker.errFull("")
	}
	queued := new(w)
	queued.answer = make(chan error, 1)
	err := queued.waitOn(blocker)
	s.mu.Unlock()
	if err != nil {
		return err
	}
	return s.await(ctx, queued)
}

func (s *memorySource) await(ctx context.Context, w *waiter) error {
	if w.caller != nil {
		s.engine.lend(w.caller)
		defer s.engine.reclaim(w.caller)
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
	return fmt.Errorf("msgflux: waiting for room in the channel of %q: %w", w.on.consumer.name, ctx.Err())
}

// blocker returns a channel that has no room for w, or nil.
func (w *waiter) blocker() *channel {
	for _, n := range w.needs {
		c := n.channel
		if w.msg != nil && c.queue.replaces(w.msg) {
			continue
		}
		room := c.room()
		if w.moves >= maxMoves && c != w.on {
			room++
		} else if c.waiters.Len() > 0 && w.element == nil && c.queue.ready() {
			return c // others were first
		}
		if room < n.places {
			return c
		}
	}
	return nil
}

func (c *channel) room() int { return c.capacity - c.queue.size() - c.reserved }

func (w *waiter) grant() {
	for _, n := range w.needs {
		n.channel.reserved += n.places
	}
}

// waitOn puts w in c's line, unless that wait could never end.
func (w *waiter) waitOn(c *channel) error {
	if w.refused(c.source) {
		return ErrClosed
	}
	if own := w.ownChannel(); own != nil {
		if c.leadsTo(own, map[*channel]bool{}) {
			return c.errFull(fmt.Sprintf(", and waiting would deadlock with %q, whose handler is publishing", own.consumer.name))
		}
		own.awaits[c]++
	}
	w.on, w.element = c, c.waiters.PushBack(w)
	return nil
}

func (w *waiter) leave() {
	w.on.waiters.Remove(w.element)
	w.element = nil
	if own := w.ownChannel(); own != nil {
		if own.awaits[w.on]--; own.awaits[w.on] == 0 {
			delete(own.awaits, w.on)
		}
	}
}

func (w *waiter) refused(s *memorySource) bool {
	return s.closed || s.closing && w.caller == nil && !w.committed
}

func (w *waiter) ownChannel() *channel {
	if w.caller == nil {
		return nil
	}
	return w.caller.route.consumer.channel
}

// leadsTo reports whether c is target, or its consumer waits on target through
// any chain of channels.
func (c *channel) leadsTo(target *channel, seen map[*channel]bool) bool {
	if c == target {
		return true
	}
	seen[c] = true
	for next := range c.awaits {
		if !seen[next] && next.leadsTo(target, seen) {
			return true
		}
	}
	return false
}

// admitWaiters hands free room to those first in line. One that is now held up
// by another channel moves to that one's line. A batch that waits for more room
// keeps others behind it only while the consumer has jobs with which to make it.
func (c *channel) admitWaiters() {
	for e := c.waiters.Front(); e != nil; {
		w := e.Value.(*waiter)
		e = e.Next()
		blocker := w.blocker()
		if blocker == c && (c.room() <= 0 || c.queue.ready()) {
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

func (c *channel) errFull(detail string) error {
	return fmt.Errorf("%w: the channel of %q is at its capacity of %d%s", ErrFull, c.consumer.name, c.capacity, detail)
}

// refuseOutsiders ends the waits of publishes that do not come from a handler.
func (s *memorySource) refuseOutsiders() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closing = true
	s.refuseWaiters()
}

func (s *memorySource) refuseWaiters() {
	for _, c := range s.channels {
		for e := c.waiters.Front(); e != nil; {
			w := e.Value.(*waiter)
			if e = e.Next(); w.refused(s) {
				w.leave()
				w.answer <- ErrClosed
			}
		}
	}
	for _, c := range s.channels {
		c.admitWaiters()
	}
}

// promise accounts for the copies of a publication in a transaction, which are
// enqueued whatever the room once it commits.
func (s *memorySource) promise(p *publication, noWait bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.adjustPromises(+1)
	for _, mt := range p.kinds {
		for _, r := range mt.memory {
			c := r.consumer.channel
			var err error
			if over := c.queue.size() + c.promised - c.capacity; over > maxTxOverflow || over > 0 && c.bytes > maxTxOverflowBytes {
				err = c.errFull(fmt.Sprintf(", and transactions have added the most they may (%d messages or %d MiB)",
					maxTxOverflow, maxTxOverflowBytes>>20))
			} else if noWait && r.consumer.whenFull == Wait && c.queue.size() >= c.capacity {
				err = c.errFull("")
			}
			if err != nil {
				p.adjustPromises(-1)
				return err
			}
		}
	}
	return nil
}

// unpromise undoes promise.
func (s *memorySource) unpromise(p *publication) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.adjustPromises(-1)
}

func (p *publication) adjustPromises(sign int) {
	for i, mt := range p.types {
		for _, r := range mt.memory {
			r.consumer.channel.promised += sign
			r.consumer.channel.bytes += sign * len(p.msgs[i].Payload)
		}
	}
}
