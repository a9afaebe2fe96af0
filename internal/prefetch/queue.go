package prefetch

import (
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// Beyond its running handlers, a consumer holds at most this many leases,
	// whatever they are waiting for.
	maxHeld = 2 * maxTurnover
	// maxAlarms bounds the redeliveries that a queue wakes up for exactly. The poll
	// finds the rest.
	maxAlarms = 256
	// minReopen lets the tokens of a high rate gather, so that one claim takes several.
	minReopen = store.RateSlack / 3
)

// Item is what one handler call takes: a leased delivery, or a batch of them.
type Item interface {
	// Tenant is whose work it is.
	Tenant() string
	// Release hands it back to the store.
	Release()
}

// Load is a number of leases, and the size of their payloads.
type Load struct{ Leases, Bytes int }

// Lane is where one consumer's items run.
type Lane interface {
	Limit() int
	Running() int
	// Sleeping is how many wait between two calls.
	Sleeping() int
	// Startable is how many more the consumer's own limits would let start now.
	Startable() int
	// Signal says that the queue has an item.
	Signal()
}

// storedWork is what is known of a consumer's work in the store.
type storedWork int

const (
	noWork       storedWork = iota
	possibleWork            // a poll is due
	knownWork               // a wake-up, an alarm or the last claim said so
)

// Queue is one consumer's leased work in this process.
type Queue struct {
	budget   *Budget
	name     string
	maxBytes int
	batch    int // the most leases in one item
	lane     Lane

	items        order
	fair         *fairOrder // the same as items, or nil if tenants do not take turns
	limited      bool       // each lease uses up some of a limit that processes share
	reserved     int        // places kept for a claim or an insert under way
	held         int        // leases from Accept until Settled
	bytes        int        // of their payloads
	meter        turnoverMeter
	claimTime    time.Duration // a recent average
	lastTurnover int
	alarms       []time.Time // rising
	reopens      time.Time   // when the store lets through work that it kept back, or zero
	work         storedWork
	track        Track
	lastTurn     int64
	behind       bool // the store had more than there was room for
	scarcity
	closed bool
}

// Add adds the queue of a consumer that may hold up to maxBytes of payloads, and has up to
// batch leases in one item.
func (b *Budget) Add(name string, maxBytes, batch int, lane Lane) *Queue {
	q := &Queue{budget: b, name: name, maxBytes: maxBytes, batch: batch, lane: lane, items: new(deque.Deque[Item])}
	b.queues = append(b.queues, q)
	return q
}

// Name returns the consumer's name.
func (q *Queue) Name() string { return q.name }

func (q *Queue) pending() int { return q.items.Len() + q.reserved }

// SetShare takes the share that is in force in the store.
func (q *Queue) SetShare(share store.Share) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	q.limited = share.Limited()
	if share.Fair == (q.fair != nil) {
		return
	}
	items := q.popAll()
	if q.items, q.fair = new(deque.Deque[Item]), nil; share.Fair {
		q.fair = newFairOrder(q.roomy)
		q.items = q.fair
	}
	for _, item := range items {
		q.items.PushBack(item)
	}
}

func (q *Queue) popAll() []Item {
	items := make([]Item, q.items.Len())
	for i := range items {
		items[len(items)-1-i] = q.items.PopBack()
	}
	return items
}

// exact reports whether the consumer should lease only what it is running, because the store
// goes by the number of its leases.
func (q *Queue) exact(now time.Time) bool {
	return q.limited || q.uneven(now)
}

func (q *Queue) roomy() bool {
	quick := q.meter.average > 0 && q.meter.average < quickDispatch
	return quick && 2*min(q.lane.Startable(), q.budget.cfg.FreeSlots()) > q.lane.Limit()
}

func (q *Queue) uneven(now time.Time) bool {
	return q.fair != nil && now.Before(q.fair.calls.unevenUntil)
}

// turnover is the part of the consumer's turnover that it may fetch ahead.
func (q *Queue) turnover(now time.Time) int {
	reach := horizon
	if q.fair != nil {
		reach = fairReach(q.claimTime, q.meter.average)
	}
	q.lastTurnover = 0
	if !q.exact(now) {
		q.lastTurnover = min(q.meter.turnover(now, reach, q.lane.Limit()), maxTurnover)
	}
	return q.lastTurnover
}

// readAhead is how many items the consumer may hold with no free slot for them: its
// turnover, and the next one if it is waiting for its rate limit.
func (q *Queue) readAhead(now time.Time) int {
	n := q.turnover(now)
	if q.lane.Startable() == 0 && q.lane.Running() < q.lane.Limit() {
		n++
	}
	return n
}

// room is how many more items the consumer could take if the process had slots enough.
func (q *Queue) room(now time.Time) int {
	if q.closed || q.bytes >= q.maxBytes {
		return 0
	}
	items := q.lane.Limit() + max(maxHeld/q.batch, 2)
	if q.uneven(now) {
		items = q.lane.Limit() + q.lane.Sleeping()
	}
	return min(q.lane.Startable()+q.readAhead(now)-q.items.Len(), items-q.held/q.batch) - q.reserved
}

// Claim is how a claim went for one consumer.
type Claim struct {
	// More says that the store has more, and Track is where to ask for that.
	More  bool
	Track Track
	Took  time.Duration
	// ReopensIn is the claim's [store.Gate.Next].
	ReopensIn time.Duration
	// Scarce says that the consumer's leases keep other processes from claiming.
	Scarce bool
}

// Claimed must come before the claim's Accept.
func (q *Queue) Claimed(c Claim) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	q.claimTime += (c.Took - q.claimTime) / 4
	q.scarcity = scarcity{scarce: c.Scarce, queued: q.queued}
	if q.behind, q.track = c.More, Together; c.More {
		q.work, q.track = knownWork, c.Track
	}
	if q.reopens = (time.Time{}); c.ReopensIn > 0 {
		q.behind, q.reopens = true, time.Now().Add(max(c.ReopensIn, minReopen))
		q.budget.changed[Together].Poke()
	}
}

// Accept ends a reservation, and takes what was leased under it. Leases that are in none of the
// items count as held all the same. After Close it releases the items.
func (q *Queue) Accept(reserved int, leased Load, items []Item) {
	b := q.budget
	b.mu.Lock()
	q.reserved -= reserved
	q.held, q.bytes = q.held+leased.Leases, q.bytes+leased.Bytes
	closed := q.closed
	for i := 0; i < len(items) && !closed; i++ {
		q.items.PushBack(items[i])
	}
	// Have Plan look at a long queue again soon, to hand some back if its handlers turn slow.
	if q.scarce && len(items) > 0 {
		q.queued = time.Now()
	}
	if b.nextTrim.IsZero() && (q.items.Len() > b.slack() || q.scarce && len(items) > 0) {
		b.nextTrim = time.Now().Add(horizon)
		b.changed[Together].Poke()
	}
	if q.work != noWork {
		b.changed[q.track].Poke()
	}
	q.replanIfLow()
	b.mu.Unlock()
	if closed {
		release(items)
	} else if len(items) > 0 {
		q.lane.Signal()
	}
}

// Requeue queues, at the front, an item whose lease Accept has counted. It reports false if the
// queue is closed.
func (q *Queue) Requeue(item Item) bool {
	q.budget.mu.Lock()
	open := !q.closed
	if open {
		q.items.PushFront(item)
	}
	q.budget.mu.Unlock()
	q.lane.Signal()
	return open
}

// Wake says that the store has work for these consumers. They are woken together, so that they
// share the free slots. One that is busy with slow handlers waits a little before it claims,
// so that the least busy process wins.
func (b *Budget) Wake(queues ...*Queue) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := time.Now()
	for _, q := range queues {
		q.yield(now)
		if delay := q.meter.claimDelay(q.lane.Running()); delay > 0 && !q.behind {
			q.addAlarm(now.Add(delay))
		} else {
			q.work = knownWork
			b.changed[q.track].Poke()
		}
	}
}

// WakeAt says that the store will have work at t.
func (q *Queue) WakeAt(t time.Time) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	q.addAlarm(t)
}

func (q *Queue) addAlarm(t time.Time) {
	i, _ := slices.BinarySearchFunc(q.alarms, t, time.Time.Compare)
	q.alarms = slices.Insert(q.alarms, i, t)[:min(len(q.alarms)+1, maxAlarms)]
	if i == 0 {
		q.budget.changed[Together].Poke()
	}
}

// Take returns the next item, or nil, and whether another is queued.
func (q *Queue) Take() (item Item, more bool) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	item = q.items.PopFront()
	q.replanIfLow()
	return item, q.items.Len() > 0
}

// Ready reports whether Take would return an item.
func (q *Queue) Ready() bool {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	q.replanIfLow()
	return q.items.Len() > 0
}

// replanIfLow wakes the claim loop if this consumer is running out of work, or another
// is waiting for a slot. It runs for every item, so it uses the last measured turnover.
func (q *Queue) replanIfLow() {
	b := q.budget
	if b.starving {
		b.starving = false
		b.changed[Together].Poke()
		b.changed[Apart].Poke()
	} else if q.work != noWork && q.reserved == 0 && q.items.Len() <= q.lastTurnover/2 {
		b.changed[q.track].Poke()
	}
}

// Ran must follow every item that Take has returned. It records the dispatch, from which the
// consumer's turnover is measured; began is zero if there was none. It reports whether the
// lease should end promptly, so that the store does not take the item to be running.
func (q *Queue) Ran(item Item, began time.Time, took time.Duration) (prompt bool) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	now := began.Add(took)
	if began.IsZero() {
		now = time.Now()
	} else {
		q.meter.record(now, took)
	}
	if q.fair == nil {
		return false
	}
	q.fair.ended(item, now, q.lane.Limit())
	return q.uneven(now)
}

// Failed says that an item's call has failed. While it waits for a retry it has no slot, so
// it no longer counts against its tenant.
func (q *Queue) Failed(item Item) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	if q.fair != nil {
		q.fair.ended(item, time.Now(), q.lane.Limit())
	}
}

// Settled ends the hold on a lease whose payload has the given size.
func (q *Queue) Settled(size int) {
	q.budget.mu.Lock()
	defer q.budget.mu.Unlock()
	q.held--
	q.bytes -= size
	q.replanIfLow()
}

// Close hands back all that is queued, and has nothing queued from then on.
func (q *Queue) Close() {
	q.budget.mu.Lock()
	q.closed = true
	q.budget.mu.Unlock()
	q.HandBack(func(Item) bool { return true })
}

// HandBack releases the chosen items among those that are queued. choose is called under the
// budget's lock.
func (q *Queue) HandBack(choose func(Item) bool) {
	q.budget.mu.Lock()
	var chosen []Item
	for _, item := range q.popAll() {
		if choose(item) {
			chosen = append(chosen, item)
		} else {
			q.items.PushBack(item)
		}
	}
	q.budget.mu.Unlock()
	release(chosen)
	q.lane.Signal() // a lane that waits for its rate limit then finds that it need not
}
