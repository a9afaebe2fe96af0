// Package sched shares a fixed number of slots among lanes of tasks. On a bus, a lane
// is a consumer, a task is one dispatch, and a call is one call of its handler.
//
// A call needs one of the scheduler's slots and one of its lane's. Lanes that may
// have work wait in one queue. A worker takes one task from the first and sends that
// lane to the back, so lanes get free slots in turn. A task that waits between two
// calls holds neither a slot nor a worker. Workers are woken one at a time, each
// waking the next if work is left, so a few of them serve all short tasks.
//
// Every task that is taken from a source is ended exactly once: by its Finish, by its
// Interrupt, by [Config.Abandon], or by whoever gets it from Stop or Join.
//
// The scheduler owns its workers and timers, and Stop ends them. It holds its lock
// while it calls a [Source], a [Limiter], and the methods of [Task] that say so. Those
// must not block or call the scheduler.
package sched

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/spin"
)

// Task is work that takes one call or several.
type Task interface {
	// Call does the work once. It may end its goroutine, or never return.
	Call()
	// Again says after each call whether another is wanted, and after what wait.
	Again() (wait time.Duration, again bool)
	// Finish ends a task that wants no further call.
	Finish()
	// Interrupt ends a task that wants a further call and will not get it.
	Interrupt(cause error)

	// The rest are called under the scheduler's lock.

	Seat() *Seat
	// Cancel asks a running call to return.
	Cancel(cause error)
	// EndedBefore reports whether the call was cancelled, or timed out, before t.
	EndedBefore(t time.Time) bool
	// InterruptOnDrain reports whether a drain should interrupt the task's wait between calls.
	InterruptOnDrain() bool
}

// Source supplies one lane's tasks.
type Source interface {
	// Take returns the next task, or nil, and whether another is ready.
	Take() (t Task, more bool)
	// Ready reports whether Take would return a task.
	Ready() bool
}

// Limiter paces one lane's calls.
type Limiter interface {
	// Wait returns the time until a call is allowed. Spend counts one, and Refund takes that back.
	Wait() time.Duration
	Spend()
	Refund()
	// Allowance is how many calls are allowed now. It is called from any goroutine.
	Allowance() int
}

// Config holds a scheduler's limits.
type Config struct {
	Slots int
	// MaxSleeping bounds a lane's tasks that wait between calls. Past it, the lane
	// takes no new task until one of them has ended.
	MaxSleeping int
	// A call that runs on for AbandonAfter once it has been cancelled or has timed out
	// loses its slot, and Abandon must end its task. Past MaxAbandoned such calls,
	// each keeps its place in the lane, so that lane slows to a stop and others go on.
	AbandonAfter time.Duration
	MaxAbandoned int
	Abandon      func(Task)
}

// Scheduler is safe for concurrent use.
type Scheduler struct {
	cfg  Config
	free atomic.Int64 // slots; written under mu, and below zero if a TakeBack could not wait

	mu        spin.Mutex
	lanes     []*Lane
	turns     deque.Deque[*Lane]
	returning int // calls waiting to take back the slot that they lent
	active    int // tasks taken and not ended
	throttled map[*Lane]*time.Timer
	sleepers  map[Task]*time.Timer
	workers   map[*worker]struct{}
	parked    int
	waking    bool  // a worker has been woken or started, and has not looked yet
	draining  error // the cause given to Drain or Stop
	stopped   bool
	watchdog  *time.Timer // set while workers have tasks

	work, slotFreed sync.Cond
	quiet           loop.Signal // poked when a draining scheduler falls idle
	exited          loop.Signal // poked when a worker ends
}

type worker struct {
	task Task // its latest
	// seat is the task's, during a call. Whoever clears it ends the task: the worker,
	// or the watchdog if the call does not return.
	seat atomic.Pointer[Seat]
	// keepsPlace is set when its call was abandoned but keeps its place in the lane.
	keepsPlace bool
}

// New starts no goroutine until a lane is signalled.
func New(cfg Config) *Scheduler {
	s := &Scheduler{
		cfg: cfg, quiet: loop.NewSignal(), exited: loop.NewSignal(),
		throttled: map[*Lane]*time.Timer{}, sleepers: map[Task]*time.Timer{}, workers: map[*worker]struct{}{},
	}
	s.free.Store(int64(cfg.Slots))
	s.work.L, s.slotFreed.L = &s.mu, &s.mu
	return s
}

// Free returns the number of free slots. It takes no lock.
func (s *Scheduler) Free() int { return max(0, int(s.free.Load())) }

// Lane is one source's share of a scheduler. Only Signal takes a lock.
type Lane struct {
	scheduler *Scheduler
	source    Source
	limit     int
	limiter   Limiter

	running, abandoned atomic.Int64
	sleeping           atomic.Int64 // tasks between two calls, those in due included
	queued             bool         // it is in Scheduler.turns
	due                deque.Deque[Task]
}

// AddLane adds a lane that makes at most limit calls at once. limiter may be nil.
func (s *Scheduler) AddLane(source Source, limit int, limiter Limiter) *Lane {
	l := &Lane{scheduler: s, source: source, limit: limit, limiter: limiter}
	s.lanes = append(s.lanes, l)
	return l
}

// Limit returns the most calls that the lane makes at once.
func (l *Lane) Limit() int { return l.limit }

// Running returns the number of calls under way.
func (l *Lane) Running() int { return int(l.running.Load()) }

// Sleeping returns the number of tasks that wait between two calls.
func (l *Lane) Sleeping() int { return int(l.sleeping.Load()) }

// Abandoned returns the number of abandoned calls that have not returned.
func (l *Lane) Abandoned() int { return int(l.abandoned.Load()) }

// Startable estimates how many new tasks the lane would start now, given free slots.
func (l *Lane) Startable() int {
	switch n := l.limit - l.Running(); {
	case l.sleepersFull():
		return 0
	case l.limiter != nil:
		return min(n, l.limiter.Allowance())
	default:
		return n
	}
}

func (l *Lane) sleepersFull() bool { return l.Sleeping() >= l.scheduler.cfg.MaxSleeping }

// Signal says that the lane's source may have a task.
func (l *Lane) Signal() {
	l.scheduler.mu.Lock()
	defer l.scheduler.mu.Unlock()
	l.scheduler.enqueue(l)
	l.scheduler.wakeWorker()
}

// enqueue gives a lane a place in the queue for slots, if it could use one.
func (s *Scheduler) enqueue(l *Lane) {
	if !l.queued && l.Running() < l.limit {
		l.queued = true
		s.turns.PushBack(l)
	}
}

func (s *Scheduler) runnable() bool { return !s.stopped && s.Free() > s.returning && s.turns.Len() > 0 }

// wakeWorker wakes or starts one worker, if there is something for it to do.
func (s *Scheduler) wakeWorker() {
	if s.waking || !s.runnable() {
		return
	}
	s.waking = true
	if s.parked > 0 {
		s.parked--
		s.work.Signal()
		return
	}
	w := new(worker)
	s.workers[w] = struct{}{}
	go s.serve(w)
}

// next gives a slot to a task of the first lane that has one.
func (s *Scheduler) next() (Task, *Seat) {
	for s.runnable() {
		l := s.turns.PopFront()
		l.queued = false
		if l.limiter != nil && s.throttle(l) {
			continue
		}
		t, more := l.due.PopFront(), true
		if t != nil {
			l.sleeping.Add(-1)
		} else if !l.sleepersFull() {
			if t, more = l.source.Take(); t != nil {
				t.Seat().lane = l
				s.active++
			}
		}
		if t == nil {
			continue
		}
		if l.limiter != nil {
			l.limiter.Spend()
		}
		s.free.Add(-1)
		l.running.Add(1)
		seat := t.Seat()
		seat.hasSlot = true
		if more {
			s.enqueue(l)
		}
		return t, seat
	}
	return nil, nil
}

// throttle reports whether the lane must wait for its limiter. If so, and it has
// work, a timer queues it again when the wait is over.
func (s *Scheduler) throttle(l *Lane) bool {
	d := l.limiter.Wait()
	switch {
	case d <= 0:
		return false
	case l.due.Len() == 0 && !l.source.Ready():
		s.unthrottle(l)
	case s.throttled[l] == nil:
		s.throttled[l] = time.AfterFunc(d, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.throttled, l)
			s.enqueue(l)
			s.wakeWorker()
			s.noteIdle()
		})
	}
	return true
}

func (s *Scheduler) unthrottle(l *Lane) {
	if timer := s.throttled[l]; timer != nil {
		timer.Stop()
		delete(s.throttled, l)
	}
}

func (s *Scheduler) serve(w *worker) {
	s.mu.Lock()
	s.waking = false
	for !s.stopped {
		t, seat := s.next()
		if w.task = t; t == nil {
			s.noteIdle()
			s.parked++
			s.work.Wait()
			s.waking = false
			continue
		}
		w.seat.Store(seat)
		s.armWatchdog()
		s.wakeWorker()
		s.mu.Unlock()
		if !s.run(w, t, seat) {
			break
		}
	}
	s.retire(w)
}

// run makes one call. Like afterCall, it returns with the lock held.
func (s *Scheduler) run(w *worker, t Task, seat *Seat) bool {
	exiting := true
	defer func() {
		if exiting { // the call has ended this goroutine
			s.afterCall(w, t, seat)
			s.retire(w)
		}
	}()
	t.Call()
	exiting = false
	return s.afterCall(w, t, seat)
}

// afterCall ends the task or puts it to sleep, and returns with the lock held. It
// reports false if the task was abandoned meanwhile, and the worker written off.
func (s *Scheduler) afterCall(w *worker, t Task, seat *Seat) bool {
	if !w.seat.CompareAndSwap(seat, nil) {
		s.mu.Lock()
		seat.lane.abandoned.Add(-1)
		if w.keepsPlace {
			s.vacate(seat)
		}
		return false
	}
	if wait, again := t.Again(); again {
		s.mu.Lock()
		cause := s.draining
		if !s.stopped && (cause == nil || !t.InterruptOnDrain()) {
			s.vacate(seat)
			s.sleep(t, wait)
			return true
		}
		s.mu.Unlock()
		t.Interrupt(cause)
	} else {
		t.Finish()
	}
	s.mu.Lock()
	s.vacate(seat)
	s.active--
	return true
}

// retire forgets a worker, and releases the lock.
func (s *Scheduler) retire(w *worker) {
	defer s.mu.Unlock()
	delete(s.workers, w)
	s.exited.Poke()
	s.wakeWorker()
	s.noteIdle()
}

// vacate gives back both the scheduler's slot and the lane's.
func (s *Scheduler) vacate(seat *Seat) {
	if l := seat.lane; l.limiter != nil && seat.Skipped {
		l.limiter.Refund()
		s.unthrottle(l)
	}
	s.freeSlot(seat)
	seat.lane.running.Add(-1)
	s.enqueue(seat.lane)
}

func (s *Scheduler) freeSlot(seat *Seat) {
	if seat.hasSlot {
		s.free.Add(1)
	}
	seat.hasSlot, seat.lent = false, false
	if s.returning > 0 {
		s.slotFreed.Broadcast()
	}
}

func (s *Scheduler) sleep(t Task, d time.Duration) {
	l := t.Seat().lane
	l.sleeping.Add(1)
	s.sleepers[t] = time.AfterFunc(d, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.sleepers[t] != nil {
			delete(s.sleepers, t)
			l.due.PushBack(t)
			s.enqueue(l)
			s.wakeWorker()
		}
	})
}

// Seat records a task's lane and whether it has a slot. The task carries it, to save
// an allocation. Its zero value is ready for use.
type Seat struct {
	// Calling is set by the task while its call runs code that may never return. The
	// scheduler clears it when it abandons the call.
	Calling atomic.Bool
	// Skipped is set by the task if its call did no work, and so does not count for a [Limiter].
	Skipped bool

	lane          *Lane
	lenders       int32
	hasSlot, lent bool
}

// CallingIn reports whether the task's call is running under s.
func (seat *Seat) CallingIn(s *Scheduler) bool {
	return seat.Calling.Load() && seat.lane.scheduler == s
}

// Lend gives a running call's slot to other tasks, while it waits for one of them.
func (seat *Seat) Lend() {
	s := seat.lane.scheduler
	s.mu.Lock()
	defer s.mu.Unlock()
	seat.lenders++
	if seat.hasSlot {
		s.freeSlot(seat)
		seat.lent = true
		s.wakeWorker()
	}
}

// TakeBack undoes Lend. It waits for a slot, ahead of tasks that have not started. If
// ctx ends first it takes a slot too many, and nothing starts until that is made up.
func (seat *Seat) TakeBack(ctx context.Context) {
	s := seat.lane.scheduler
	s.mu.Lock()
	defer s.mu.Unlock()
	seat.lenders--
	s.returning++
	for seat.lent && seat.lenders == 0 && s.Free() == 0 && !s.stopped && ctx.Err() == nil {
		stop := context.AfterFunc(ctx, func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.slotFreed.Broadcast()
		})
		s.slotFreed.Wait()
		stop()
	}
	s.returning--
	if seat.lent && seat.lenders == 0 {
		s.free.Add(-1)
		seat.hasSlot, seat.lent = true, false
	}
	s.wakeWorker()
}
