package memstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type keys struct{ *Store }

func (s keys) SetOrders(ctx context.Context, orders map[string]store.Order) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()
	now := time.Now()

	for name, order := range orders {
		if c := s.consumer(name); c.order != order {
			c.order = order
			c.freeKeys(now)
		}
	}
	return nil
}

// freeKeys takes the consumer's dead letters out of their lines.
func (c *consumer) freeKeys(now time.Time) {
	for _, l := range c.lines {
		if l.first != nil && l.first.state == store.DeadLettered {
			l.first.giveWay(now)
		}
	}
}

// line holds one consumer's unfinished deliveries of one key. Only the first is
// in the due queue, so a claim never meets those that are blocked.
type line struct {
	first   *delivery
	blocked queue[*delivery]     // by Seq
	newest  map[string]*delivery // of each type, under LatestOnly; it may be a dead letter
}

// line returns the line of d's key, or nil if d is unordered or the key has none.
func (d *delivery) line() *line {
	if d.order == store.Unordered {
		return nil
	}
	return d.consumer.lines[d.message.Key]
}

// enter makes a new or replayed delivery due, unless another is first in its line.
func (d *delivery) enter(now time.Time) {
	if d.order == store.Unordered {
		d.await(store.Pending, now)
		return
	}
	l := d.line()
	if l == nil {
		l = &line{newest: map[string]*delivery{}}
		d.consumer.lines[d.message.Key] = l
	}
	if l.first == nil || l.first == d {
		l.first = d
		d.await(store.Pending, now)
		return
	}
	d.state, d.due = store.Blocked, now
	d.entry = l.blocked.push(d, time.Time{}, d.message.seq)
}

// giveWay lets the next in line be first, due from nextDue, if d is first now.
func (d *delivery) giveWay(nextDue time.Time) {
	l := d.line()
	if l == nil {
		return
	}
	if l.first == d {
		l.first = nil
		if next := l.blocked.first(); next != nil {
			l.first = next.value
			l.first.await(store.Pending, nextDue)
		}
	}
	if l.first == nil && len(l.newest) == 0 {
		delete(d.consumer.lines, d.message.Key)
	}
}

// leaveLine is giveWay for a delivery that will not come back.
func (d *delivery) leaveLine(nextDue time.Time) {
	if l := d.line(); l != nil && l.newest[d.message.Type] == d {
		delete(l.newest, d.message.Type)
	}
	d.giveWay(nextDue)
}

// noteArrival settles which of a new delivery and the newest so far stays.
func (s *Store) noteArrival(d *delivery, now time.Time) {
	if d.order != store.LatestOnly {
		return
	}
	newest, typ := d.line().newest, d.message.Type
	other := newest[typ]
	if other != nil && other.message.seq > d.message.seq { // d's transaction committed late
		s.supersedeIfOld(d, now)
		return
	}
	newest[typ] = d
	if other != nil && other.state != store.Processing {
		s.supersedeIfOld(other, now)
	}
}

// supersedeIfOld ends an unleased delivery if LatestOnly has a newer one.
func (s *Store) supersedeIfOld(d *delivery, now time.Time) {
	if d.order != store.LatestOnly || d.line().newest[d.message.Type] == d {
		return
	}
	// The key keeps its place in the due queue. Were it sent to the back by each
	// update, a hot key would never run.
	nextDue := now
	if d.due.Before(now) {
		nextDue = d.due
	}
	s.finish(d, store.Superseded, nextDue)
}
