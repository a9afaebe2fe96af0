package memstore

import (
	"context"
	"maps"
	"slices"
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
		s.setOrder(s.consumer(name), order, now)
	}
	return nil
}

// setOrder puts an order in force for c.
func (s *Store) setOrder(c *consumer, order store.Order, now time.Time) {
	before := c.order
	c.order = order
	switch before {
	case order:
	case store.Unordered:
		s.lineUp(c, now)
	default:
		for d := range c.dead {
			d.giveWay(now)
		}
	}
}

// lineUp builds c's lines afresh, from all its unfinished deliveries that have keys.
func (s *Store) lineUp(c *consumer, now time.Time) {
	clear(c.lines)
	var backlog []*delivery
	for _, seq := range slices.Sorted(maps.Keys(c.open)) {
		if d := c.open[seq]; d.message.Key != "" {
			backlog = append(backlog, d)
		}
	}
	for _, d := range backlog {
		d.order = c.order
		switch l := d.openLine(); d.state {
		case store.Processing:
			l.early[d] = true
		case store.DeadLettered: // it joins when it is replayed
		default:
			l.block(d)
		}
	}
	for _, d := range backlog {
		s.noteArrival(d, now)
	}
	for _, d := range backlog {
		d.advanceLine(d.message.at)
	}
}

// line holds one consumer's unfinished deliveries of one key. Only the first is
// in the due queue, so a claim never meets those that are blocked.
type line struct {
	first   *delivery
	blocked queue[*delivery]     // by Seq
	newest  map[string]*delivery // of each type, under LatestOnly; it may be a dead letter
	// early holds the deliveries that were already leased when the line was made.
	// The line has no first until all of those leases have ended.
	early map[*delivery]bool

	lastArrival time.Time // when the latest message was inserted, under LatestOnly
}

// line returns the line of d's key, or nil if d is unordered or the key has none.
func (d *delivery) line() *line {
	if d.order == store.Unordered {
		return nil
	}
	return d.consumer.lines[d.message.Key]
}

// openLine returns the line of d's key, which it adds if need be.
func (d *delivery) openLine() *line {
	if d.line() == nil {
		d.consumer.lines[d.message.Key] = &line{newest: map[string]*delivery{}, early: map[*delivery]bool{}}
	}
	return d.line()
}

// block makes d wait for its turn. A failed or dead delivery stays so.
func (l *line) block(d *delivery) {
	d.dequeue()
	if d.state == store.Pending {
		d.state = store.Blocked
	}
	d.entry = l.blocked.push(d, time.Time{}, d.message.seq)
}

// enter makes a new or replayed delivery due, unless another is first in its line.
func (d *delivery) enter(now time.Time) {
	d.await(store.Pending, now)
	if d.order != store.Unordered && d.openLine().first != d {
		d.line().block(d)
		d.advanceLine(now)
	}
}

// leasedEarly reports whether d's lease is older than its line.
func (d *delivery) leasedEarly() bool {
	l := d.line()
	return l != nil && l.early[d]
}

// fallIn gives d its place by Seq, if the lease that has just ended was older
// than its line.
func (d *delivery) fallIn(now time.Time) {
	if d.leasedEarly() {
		delete(d.line().early, d)
		d.line().block(d)
		d.advanceLine(now)
	}
}

// advanceLine makes the lowest Seq first in d's line, due from nextDue, if that
// place is free. It drops a line that is empty.
func (d *delivery) advanceLine(nextDue time.Time) {
	l := d.line()
	if l == nil || l.first != nil || len(l.early) > 0 {
		return
	}
	next := l.blocked.first()
	if next == nil {
		if len(l.newest) == 0 {
			delete(d.consumer.lines, d.message.Key)
		}
		return
	}
	next.remove()
	switch l.first = next.value; l.first.state {
	case store.Blocked:
		l.first.await(store.Pending, l.whenQuiet(nextDue))
	case store.Failed:
		l.first.await(store.Failed, l.first.due)
	}
}

// giveWay takes d out of its line. If d was first, the next is due from nextDue.
func (d *delivery) giveWay(nextDue time.Time) {
	l := d.line()
	if l == nil {
		return
	}
	d.dequeue()
	delete(l.early, d)
	if l.first == d {
		l.first = nil
	}
	d.advanceLine(nextDue)
}

// leaveLine is giveWay for a delivery that will not come back.
func (d *delivery) leaveLine(nextDue time.Time) {
	d.stopBeingNewest()
	d.giveWay(nextDue)
}

// stopBeingNewest keeps d from superseding anything more. Unless d has completed, an older
// delivery that is still leased is then the newest again, and so is tried again if it fails.
func (d *delivery) stopBeingNewest() {
	l, typ := d.line(), d.message.Type
	if l == nil || l.newest[typ] != d {
		return
	}
	delete(l.newest, typ)
	if d.state == store.Completed {
		return
	}
	consider := func(older *delivery) {
		if older == nil || older == d || older.order != store.LatestOnly || older.message.Type != typ || older.erased() {
			return
		}
		if best := l.newest[typ]; best == nil || best.message.seq < older.message.seq {
			l.newest[typ] = older
		}
	}
	consider(l.first)
	for older := range l.early {
		consider(older)
	}
}

// noteArrival settles which of a new delivery and the newest so far stays.
func (s *Store) noteArrival(d *delivery, now time.Time) {
	if d.order != store.LatestOnly || d.erased() {
		return
	}
	l, typ := d.openLine(), d.message.Type
	other := l.newest[typ]
	if other != nil && other.message.seq > d.message.seq { // d's transaction committed late
		s.supersedeIfOld(d, now)
		return
	}
	l.newest[typ], l.lastArrival = d, later(l.lastArrival, d.message.at)
	if other != nil && other.state != store.Processing {
		d.inheritWait(other)
		s.supersedeIfOld(other, now)
	}
	l.putOff()
}

// supersedeIfOld ends an unleased delivery if LatestOnly has a newer one.
func (s *Store) supersedeIfOld(d *delivery, now time.Time) {
	if l := d.line(); d.order != store.LatestOnly || l != nil && l.newest[d.message.Type] == d {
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
