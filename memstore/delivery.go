package memstore

import (
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// delivery is one message on its way to one consumer.
//
// A pending, failed or leased delivery stands in its consumer's due queue, unless
// it waits behind its key. A lease only moves it back to the time when the lease
// runs out, so a lapse needs no step of its own: the delivery comes up again.
// A Fair consumer has its due queues in its tenants.
type delivery struct {
	message  *message
	consumer *consumer
	order    store.Order // the consumer's when this was made or lined up; Unordered without a key

	state  store.State // stays Processing after a lapse, as the lease is still current
	token  int64       // of the latest lease, or zero before the first
	made   time.Time   // or replayed
	due    time.Time
	counts store.Counts
	errors []store.Failure
	entry  *entry[*delivery] // in the due queue, or among the blocked of its line

	debounce *debounce // nil without one, and from the first lease on
	joins    bool      // its latest lease is in the batch of another delivery, which counts as running for both
	revived  bool      // an operator has given it out again, so it never expires
}

// admit starts a new delivery on its way.
func (s *Store) admit(d *delivery, now time.Time) {
	c, m := d.consumer, d.message
	if !s.routes.has(c, m.Type) { // unsubscribed while the insert's transaction was open
		s.finish(d, store.Discarded, now)
		return
	}
	c.open[m.seq], d.made = d, now
	if m.Key != "" {
		d.order = c.order
	}
	if d.order == store.LatestOnly && c.debounced() {
		d.debounce = &debounce{Debounce: c.debounce, since: m.at}
	}
	d.enter(now)
	s.noteArrival(d, now)
}

// await puts d in the due queue, for the given time.
func (d *delivery) await(state store.State, due time.Time) {
	d.dequeue()
	d.state, d.due = state, due
	d.entry = d.dueQueue().push(d, due, d.message.seq)
	if sh := d.consumer.share; sh != nil && state == store.Processing && !d.joins {
		sh.startRunning(d)
	}
}

// dueQueue returns the due queue that d belongs in, for the caller to change.
func (d *delivery) dueQueue() *queue[*delivery] {
	queues := d.consumer.due
	if d.consumer.fair() {
		queues = d.consumer.share.touch(d.message.Tenant).due
	}
	return queues.of(d.message.Type)
}

// dequeue takes d out of the queue that it is in, if any.
func (d *delivery) dequeue() {
	d.entry.remove()
	if sh := d.consumer.share; sh != nil {
		sh.stopRunning(d)
		if sh.Fair {
			sh.touch(d.message.Tenant)
		}
	}
}

func (d *delivery) lease(token int64, until time.Time) {
	d.token, d.debounce = token, nil
	d.await(store.Processing, until)
}

func (d *delivery) neverLeased() bool { return d.token == 0 }

// leasedBy reports whether d, which may be nil, has a current lease with this token.
func (d *delivery) leasedBy(token int64) bool {
	return d != nil && d.state == store.Processing && d.token == token
}

// bury makes d a dead letter. Whether it holds its key goes by the consumer's
// present order, and not by its own.
func (d *delivery) bury(now time.Time) {
	d.dequeue()
	d.state = store.DeadLettered
	d.consumer.dead[d] = store.Cause(d.lastFailure().Error)
	if d.consumer.order != store.Ordered {
		d.giveWay(now)
	}
}

// finish ends d in one of the final states. The next in its line, if d was
// first, is due from nextDue.
func (s *Store) finish(d *delivery, state store.State, nextDue time.Time) {
	d.dequeue()
	d.state = state
	delete(d.consumer.open, d.message.seq)
	delete(d.consumer.dead, d)
	delete(d.consumer.marked, d)
	d.leaveLine(nextDue)

	d.message.unfinished--
	if d.message.unfinished == 0 && !d.erased() {
		s.retire(d.message)
	}
}

func (d *delivery) finished() bool { return d.consumer.open[d.message.seq] != d }

// lastFailure returns d's last error, or zero.
func (d *delivery) lastFailure() store.Failure {
	if len(d.errors) == 0 {
		return store.Failure{}
	}
	return d.errors[len(d.errors)-1]
}

func (d *delivery) recordError(text string, now time.Time) {
	d.errors = append(d.errors, store.Failure{At: now, Error: text})
	d.errors = d.errors[max(0, len(d.errors)-store.KeptErrors):]
}
