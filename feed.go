package msgflux

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// maxClaim keeps one claim short, since other consumers wait behind it.
	maxClaim = 2048
	// Beyond its running handlers, a consumer holds at most this many leases and
	// bytes of payload, whatever they are waiting for.
	maxHeld      = 2 * maxPrefetch
	maxHeldBytes = 32 << 20
	// maxAlarms bounds the redeliveries that a feed wakes up for exactly. The
	// poll finds the rest.
	maxAlarms = 256
)

// feed is one at-least-once consumer's leased work in this process.
//
// It holds what the consumer can start now, plus what it will get through in the
// next moment at its measured pace. A fast consumer thus never waits for a claim,
// and a slow one leaves the backlog to other processes.
type feed struct {
	consumer *consumer
	types    []string
	maxBytes int
	nudge    wakeSignal // the polling source's
	leases   *leaseKeeper
	outcomes *outcomes
	// transactions is the store's capability, for CompleteInTx. It may be nil.
	transactions store.Transactions

	// ordered says that an order is in force, whichever process asked for it.
	ordered atomic.Bool

	mu       spin.Mutex
	queue    deque.Deque[*job]
	reserved int // places kept for a claim or an insert under way
	held     int // leases, from accept until their outcome is written
	bytes    int // of their payloads
	pace     pace
	alarms   []time.Time // rising; each sets wanted
	wanted   bool        // the store may have work
	behind   bool        // it had more than there was room for
	closed   bool
}

func (f *feed) newJob(msg *store.Message, l store.Lease, counts store.Counts) *job {
	j := newJob(msg, f.consumer.routes[msg.Type])
	j.attempts.Store(int64(counts.Attempts))
	j.lease = &lease{Lease: l, counts: counts, job: j}
	return j
}

// window is how many jobs should be queued or on their way.
func (f *feed) window(now time.Time) int {
	lane := f.consumer.lane
	return lane.capacity() + f.pace.prefetch(now, lane.limit)
}

// room is how many more jobs the feed can take.
func (f *feed) room(now time.Time) int {
	if f.closed || f.bytes >= f.maxBytes {
		return 0
	}
	return min(f.window(now)-f.queue.Len(), maxHeld+f.consumer.lane.limit-f.held) - f.reserved
}

// want reserves room for a claim if one is worth making now. It also returns
// when to be asked again, or the zero time.
func (f *feed) want(now time.Time, polling bool) (want store.Want, again time.Time) {
	f.mu.Lock()
	rung, _ := slices.BinarySearchFunc(f.alarms, now.Add(1), time.Time.Compare)
	f.alarms = slices.Delete(f.alarms, 0, rung)
	f.wanted = f.wanted || polling || rung > 0
	if len(f.alarms) > 0 {
		again = f.alarms[0]
	}

	// Handlers that have turned slow should not sit on what was fetched before.
	var surplus []*job
	for keep := 2 * f.window(now); f.queue.Len() > keep+f.consumer.lane.limit; {
		surplus = append(surplus, f.queue.PopBack())
	}
	if review := now.Add(paceHorizon); f.queue.Len() > f.consumer.lane.limit && (again.IsZero() || review.Before(again)) {
		again = review
	}

	if f.wanted {
		// Waiting until the queue is half empty makes claims few and large.
		if room := f.room(now); room > 0 && room >= f.queue.Len() {
			want = store.Want{Consumer: f.consumer.name, Types: f.types, Limit: min(room, maxClaim), MaxBytes: f.maxBytes - f.bytes}
			f.reserved += want.Limit
			f.wanted = false
		} else {
			f.behind = true
		}
	}
	f.mu.Unlock()
	f.outcomes.release(surplus)
	return want, again
}

// claimed notes whether the store had more than a claim took.
func (f *feed) claimed(more bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.wanted, f.behind = f.wanted || more, more
}

// reserve keeps room for as many of the indexed messages as this process should
// lease while inserting them. That is none while older work waits in the store,
// and none for a slow consumer, whose work is better spread over all processes.
func (f *feed) reserve(msgs []store.Message, indexes []int) (n int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.behind || f.pace.slow() {
		return 0
	}
	room := min(f.room(time.Now()), len(indexes))
	for bytes := f.bytes; n < room && bytes < f.maxBytes; n++ {
		bytes += len(msgs[indexes[n]].Payload)
	}
	f.reserved += n
	f.behind = n < len(indexes)
	return n
}

// accept takes jobs that were leased by a request sent at the given time, and
// ends the reservation that was made for them.
func (f *feed) accept(jobs []*job, reserved int, sent time.Time) {
	f.leases.hold(jobs, sent)
	var irregular []*job
	f.mu.Lock()
	f.reserved -= reserved
	f.held += len(jobs)
	for _, j := range jobs {
		f.bytes += len(j.msg.Payload)
		if f.closed || !codec.Known(j.msg.Encoding) || j.lease.suspect() || j.lease.exhausted() {
			irregular = append(irregular, j)
		} else {
			f.queue.PushBack(j)
		}
	}
	// The source must know of a long queue, to review it.
	if f.wanted || f.queue.Len() > f.consumer.lane.limit && f.queue.Len() == len(jobs) {
		f.nudge.poke()
	}
	f.mu.Unlock()

	f.outcomes.divert(irregular)
	if len(jobs) > 0 {
		f.consumer.lane.signal()
	}
}

// readmit puts a suspect at the head of the queue, unless the feed is closed.
func (f *feed) readmit(j *job) bool {
	f.mu.Lock()
	open := !f.closed
	if open {
		f.queue.PushFront(j)
	}
	f.mu.Unlock()
	f.consumer.lane.signal()
	return open
}

// wake notes that the store may have work. A process that is busy with slow
// handlers waits a little before it claims, so that the least busy one wins.
func (f *feed) wake() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if delay := f.pace.deference(int(f.consumer.lane.running.Load())); delay > 0 && !f.behind {
		f.addAlarm(time.Now().Add(delay))
		return
	}
	f.wanted = true
	f.nudge.poke()
}

// wakeAt is wake at a later time.
func (f *feed) wakeAt(t time.Time) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.addAlarm(t)
}

func (f *feed) addAlarm(t time.Time) {
	i, _ := slices.BinarySearchFunc(f.alarms, t, time.Time.Compare)
	f.alarms = slices.Insert(f.alarms, i, t)[:min(len(f.alarms)+1, maxAlarms)]
	if i == 0 {
		f.nudge.poke()
	}
}

func (f *feed) take() (*job, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	j := f.queue.PopFront()
	f.nudgeIfLow()
	return j, f.queue.Len() > 0
}

func (f *feed) waiting() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.nudgeIfLow()
	return f.queue.Len() > 0
}

// nudgeIfLow runs for every job, so it goes by the last measured pace.
func (f *feed) nudgeIfLow() {
	if f.wanted && f.reserved == 0 && f.queue.Len() <= f.pace.lastPrefetch/2 {
		f.nudge.poke()
	}
}

func (f *feed) finish(j *job, r result) {
	if !j.began.IsZero() {
		f.mu.Lock()
		f.pace.record(j.began.Add(r.took), r.took)
		f.mu.Unlock()
	}
	f.outcomes.record(j, r)
}

// settled ends the feed's hold on a job.
func (f *feed) settled(j *job) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.held--
	f.bytes -= len(j.msg.Payload)
	f.nudgeIfLow()
}

// setOrder takes the order in force. What was fetched without one goes back, for
// the store to put in line.
func (f *feed) setOrder(order store.Order) {
	if ordered := order != store.Unordered; !f.ordered.Swap(ordered) && ordered {
		f.handBack(false)
	}
}

// handBack releases all that has not started and, if closing, all that arrives later.
func (f *feed) handBack(closing bool) {
	f.mu.Lock()
	f.closed = f.closed || closing
	var unstarted []*job
	for f.queue.Len() > 0 {
		unstarted = append(unstarted, f.queue.PopFront())
	}
	f.mu.Unlock()
	f.outcomes.release(unstarted)
	f.consumer.lane.signal()
}
