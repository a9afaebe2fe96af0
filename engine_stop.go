package msgflux

import (
	"context"
	"fmt"
	"time"
)

// This file ends what the engine runs: single handlers that will not return, and
// everything at Shutdown.

const (
	// abandonAfter is how long a handler may go on after its context has ended.
	abandonAfter = 5 * time.Second
	// maxAbandoned bounds a consumer's abandoned calls. Further ones keep their
	// place in its concurrency, so it slows to a stop while others go on.
	maxAbandoned = 100
)

var errAbandoned = fmt.Errorf("msgflux: the handler was abandoned: it was still running %v after its context ended", abandonAfter)

// watch makes sure that the watchdog will look at the running handlers.
func (e *engine) watch() {
	if e.watchdog == nil {
		e.watchdog = time.AfterFunc(time.Second, e.patrol)
	}
}

func (e *engine) patrol() {
	cutoff := time.Now().Add(-abandonAfter)
	e.mu.Lock()
	e.watchdog = nil
	overdue := e.detach(func(j *job) bool {
		if !e.stopped {
			e.watch()
		}
		return j.calling.Load() && j.ctx.endedBefore(cutoff)
	})
	e.rouse()
	e.mu.Unlock()

	for _, j := range overdue {
		e.log.Error("msgflux: abandoned a handler that ignores its context", j.logArgs()...)
		r := failure(errAbandoned)
		if cause := j.ctx.interruption(); cause != nil {
			r = r.interrupted(cause)
		}
		e.dismiss(j, r)
	}
}

// detach takes the chosen jobs from their workers, and frees their slots.
func (e *engine) detach(choose func(*job) bool) (jobs []*job) {
	for w := range e.workers {
		j := w.job.Load()
		if j == nil || !choose(j) || !w.job.CompareAndSwap(j, nil) {
			continue
		}
		j.calling.Store(false)
		if w.stuck = j.lane().abandoned.Add(1) > maxAbandoned; w.stuck {
			e.freeSlot(j)
		} else {
			e.vacate(j)
		}
		delete(e.workers, w)
		jobs = append(jobs, j)
	}
	return jobs
}

// lateReturn accounts for an abandoned handler that has returned after all.
func (e *engine) lateReturn(w *worker, j *job) {
	e.mu.Lock()
	defer e.mu.Unlock()
	j.lane().abandoned.Add(-1)
	if w.stuck {
		e.vacate(j)
	}
}

// dismiss finishes a job that no worker has.
func (e *engine) dismiss(j *job, r result) {
	j.finish(r)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.active--
	e.offer(j.lane())
	e.rouse()
	e.noteIdle()
}

// drain ends the waits that Shutdown should not sit through.
func (e *engine) drain(lanes []*lane) {
	e.mu.Lock()
	e.draining = true
	yielding := e.takeSleepers(lanes, (*job).yieldsAtShutdown)
	e.noteIdle()
	e.mu.Unlock()
	for _, j := range yielding {
		e.dismiss(j, j.last.interrupted(ErrClosed))
	}
}

// takeSleepers removes the chosen jobs from among those between two calls.
func (e *engine) takeSleepers(lanes []*lane, choose func(*job) bool) (jobs []*job) {
	for j, timer := range e.sleepers {
		if choose(j) {
			timer.Stop()
			delete(e.sleepers, j)
			jobs = append(jobs, j)
		}
	}
	for _, l := range lanes {
		for range l.due.Len() {
			if j := l.due.PopFront(); choose(j) {
				jobs = append(jobs, j)
			} else {
				l.due.PushBack(j)
			}
		}
	}
	for _, j := range jobs {
		j.lane().sleeping--
	}
	return jobs
}

func (e *engine) idleLocked() bool {
	return e.active == 0 && e.turns.Len() == 0 && len(e.throttled) == 0
}

func (e *engine) noteIdle() {
	if e.draining && e.idleLocked() {
		e.quiet.poke()
	}
}

// idle reports whether no job is under way or ready to start.
func (e *engine) idle() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.idleLocked()
}

// stop starts no further job and cancels those that are running. It returns the
// jobs that were waiting for a retry, for the caller to dismiss.
func (e *engine) stop(lanes []*lane) []*job {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopped = true
	for w := range e.workers {
		if j := w.job.Load(); j != nil {
			j.ctx.cancel(ErrClosed)
		}
	}
	for _, timer := range e.throttled {
		timer.Stop()
	}
	if e.watchdog != nil {
		e.watchdog.Stop()
	}
	e.work.Broadcast()
	e.slotFreed.Broadcast()
	return e.takeSleepers(lanes, func(*job) bool { return true })
}

// join waits, after stop, for the workers to end. It returns the jobs whose
// handlers had not returned when ctx ended.
func (e *engine) join(ctx context.Context) []*job {
	e.exited.until(ctx, func() bool {
		e.mu.Lock()
		defer e.mu.Unlock()
		return len(e.workers) == 0
	})
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.detach(func(j *job) bool { return j.calling.Load() })
}
