package msgflux

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/internal/spin"
)

// maxSleeping bounds one consumer's jobs that wait for a retry. Past it, the
// consumer starts no new job until one of them has ended.
const maxSleeping = 1024

// source supplies one consumer's jobs: a channel in memory, or a feed from the store.
type source interface {
	// take returns the next job, or nil, and whether another is ready. It runs
	// under the engine's lock, so it must not block or call the engine.
	take() (j *job, more bool)
	// waiting reports whether a job is ready, under the same rules.
	waiting() bool
	// finish is called once for each job taken, without the engine's lock.
	finish(j *job, r result)
}

// lane is the engine's view of one consumer.
type lane struct {
	engine *engine
	source source
	limit  int
	rate   *rateGate // nil without a rate limit

	// The engine's lock guards writes; feeds and gauges read without it.
	running   atomic.Int64
	abandoned atomic.Int64

	queued   bool // it is in engine.turns
	sleeping int  // jobs between two calls, those in due included
	due      deque.Deque[*job]
}

// capacity estimates how many more jobs the lane could start now.
func (l *lane) capacity() int {
	free := l.limit - int(l.running.Load())
	if l.rate != nil {
		free = min(free, l.rate.allowance())
	}
	return free
}

// signal tells the engine that the lane's source may have a job.
func (l *lane) signal() {
	l.engine.mu.Lock()
	defer l.engine.mu.Unlock()
	l.engine.offer(l)
	l.engine.rouse()
}

// engine runs handlers.
//
// A handler call needs one of the bus's slots and one of its lane's. Lanes that
// may have work wait in one queue, and a worker takes one job from the first and
// sends it to the back, so consumers get free slots in turn. A job that waits
// for a retry holds neither a slot nor a worker.
//
// Workers are woken one at a time, each waking the next if work is left. Short
// handlers are thus served by the few workers that are already running.
type engine struct {
	log *slog.Logger

	mu        spin.Mutex
	turns     deque.Deque[*lane]
	free      int // slots
	returning int // handlers waiting to take back the slot that they lent
	active    int // jobs taken and not finished
	throttled map[*lane]*time.Timer
	sleepers  map[*job]*time.Timer
	workers   map[*worker]struct{}
	parked    int
	waking    bool // a worker has been woken or started, and has not looked yet
	draining  bool
	stopped   bool
	watchdog  *time.Timer // set while workers have jobs

	work, slotFreed sync.Cond
	quiet           wakeSignal // poked when the engine falls idle
	exited          wakeSignal // poked when a worker ends
}

type worker struct {
	// job is set during a handler call. Whoever clears it finishes the job: the
	// worker, or the watchdog if the call does not return.
	job atomic.Pointer[job]
	// stuck is set when its call was abandoned but keeps its place in the lane.
	stuck bool
}

func newEngine(slots int, log *slog.Logger) *engine {
	e := &engine{
		log: log, free: slots, quiet: newWakeSignal(), exited: newWakeSignal(),
		throttled: map[*lane]*time.Timer{}, sleepers: map[*job]*time.Timer{}, workers: map[*worker]struct{}{},
	}
	e.work.L, e.slotFreed.L = &e.mu, &e.mu
	return e
}

func (e *engine) offer(l *lane) {
	if !l.queued && int(l.running.Load()) < l.limit {
		l.queued = true
		e.turns.PushBack(l)
	}
}

func (e *engine) runnable() bool { return !e.stopped && e.free > e.returning && e.turns.Len() > 0 }

func (e *engine) rouse() {
	if e.waking || !e.runnable() {
		return
	}
	e.waking = true
	if e.parked > 0 {
		e.parked--
		e.work.Signal()
		return
	}
	w := new(worker)
	e.workers[w] = struct{}{}
	go e.serve(w)
}

// next gives a slot to a job of the first lane that has one.
func (e *engine) next() *job {
	for e.runnable() {
		l := e.turns.PopFront()
		l.queued = false
		if l.rate != nil && e.throttle(l) {
			continue
		}
		j, more := l.due.PopFront(), true
		if j != nil {
			l.sleeping--
		} else if l.sleeping < maxSleeping {
			if j, more = l.source.take(); j != nil {
				e.active++
			}
		}
		if j == nil {
			continue
		}
		if l.rate != nil {
			l.rate.spend()
		}
		e.free--
		l.running.Add(1)
		j.hasSlot = true
		if more {
			e.offer(l)
		}
		return j
	}
	return nil
}

func (e *engine) serve(w *worker) {
	e.mu.Lock()
	e.waking = false
	for !e.stopped {
		j := e.next()
		if j == nil {
			e.noteIdle()
			e.parked++
			e.work.Wait()
			e.waking = false
			continue
		}
		w.job.Store(j)
		e.watch()
		e.rouse()
		e.mu.Unlock()
		if !e.run(w, j) {
			e.mu.Lock()
			break
		}
	}
	e.retire(w)
	e.mu.Unlock()
}

// run makes one handler call and deals with its result. It returns with the lock
// held, unless it reports false: the job was taken from this worker meanwhile.
func (e *engine) run(w *worker, j *job) bool {
	exiting := true
	defer func() {
		if exiting {
			if !e.afterCall(w, j, j.judge(failure(errHandlerExited))) {
				e.mu.Lock()
			}
			e.retire(w)
			e.mu.Unlock()
		}
	}()
	r := j.call()
	exiting = false
	return e.afterCall(w, j, r)
}

func (e *engine) afterCall(w *worker, j *job, r result) bool {
	if !w.job.CompareAndSwap(j, nil) {
		e.lateReturn(w, j)
		return false
	}
	if r.verdict == retrying {
		e.mu.Lock()
		if over := e.stopped || e.draining && j.yieldsAtShutdown(); !over {
			e.vacate(j)
			e.sleep(j, r.delay)
			return true
		}
		e.mu.Unlock()
		r = j.last.interrupted(ErrClosed)
	}
	j.finish(r)
	e.mu.Lock()
	e.vacate(j)
	e.active--
	return true
}

func (e *engine) retire(w *worker) {
	delete(e.workers, w)
	e.exited.poke()
	e.rouse()
	e.noteIdle()
}

// vacate gives back both of a job's slots.
func (e *engine) vacate(j *job) {
	e.freeSlot(j)
	l := j.lane()
	l.running.Add(-1)
	e.offer(l)
}

func (e *engine) freeSlot(j *job) {
	if j.hasSlot {
		e.free++
	}
	j.hasSlot, j.lent = false, false
	if e.returning > 0 {
		e.slotFreed.Broadcast()
	}
}

func (e *engine) sleep(j *job, d time.Duration) {
	l := j.lane()
	l.sleeping++
	e.sleepers[j] = time.AfterFunc(d, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.sleepers[j] != nil {
			delete(e.sleepers, j)
			l.due.PushBack(j)
			e.offer(l)
			e.rouse()
		}
	})
}

// lend gives a handler's slot to others while it waits for room in a channel,
// since the handler that would make room may need that very slot.
func (e *engine) lend(j *job) {
	e.mu.Lock()
	defer e.mu.Unlock()
	j.lenders++
	if j.hasSlot {
		e.freeSlot(j)
		j.lent = true
		e.rouse()
	}
}

// reclaim undoes lend. It waits for a slot, ahead of jobs that have not started.
func (e *engine) reclaim(j *job) {
	e.mu.Lock()
	defer e.mu.Unlock()
	j.lenders--
	e.returning++
	for j.lent && j.lenders == 0 && e.free <= 0 && !e.stopped {
		e.slotFreed.Wait()
	}
	e.returning--
	if j.lent && j.lenders == 0 {
		e.free--
		j.hasSlot, j.lent = true, false
	}
	e.rouse()
}
