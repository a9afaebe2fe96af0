package sched

import (
	"context"
	"time"
)

// This file ends tasks from outside: single calls that will not return, and all of
// them when the scheduler stops.

// armWatchdog makes sure that the watchdog will look at the running calls.
func (s *Scheduler) armWatchdog() {
	if s.watchdog == nil {
		s.watchdog = time.AfterFunc(time.Second, s.abandonOverdue)
	}
}

func (s *Scheduler) abandonOverdue() {
	cutoff := time.Now().Add(-s.cfg.AbandonAfter)
	s.mu.Lock()
	s.watchdog = nil
	overdue := s.detach(func(t Task) bool {
		if !s.stopped {
			s.armWatchdog()
		}
		return t.EndedBefore(cutoff)
	})
	s.wakeWorker()
	s.mu.Unlock()
	s.dismiss(overdue, s.cfg.Abandon)
}

// detach takes the chosen tasks from workers that are in a call, and frees their slots.
func (s *Scheduler) detach(choose func(Task) bool) (tasks []Task) {
	for w := range s.workers {
		seat := w.seat.Load()
		if seat == nil || !choose(w.task) || !seat.Calling.Load() || !w.seat.CompareAndSwap(seat, nil) {
			continue
		}
		seat.Calling.Store(false)
		if w.keepsPlace = int(seat.lane.abandoned.Add(1)) > s.cfg.MaxAbandoned; w.keepsPlace {
			s.freeSlot(seat)
		} else {
			s.vacate(seat)
		}
		delete(s.workers, w)
		tasks = append(tasks, w.task)
	}
	return tasks
}

// dismiss ends tasks that no worker has.
func (s *Scheduler) dismiss(tasks []Task, end func(Task)) {
	for _, t := range tasks {
		end(t)
		s.mu.Lock()
		s.active--
		s.enqueue(t.Seat().lane)
		s.wakeWorker()
		s.noteIdle()
		s.mu.Unlock()
	}
}

// Drain interrupts, now and from now on, the tasks that are between two calls and
// whose InterruptOnDrain says so. All others go on.
func (s *Scheduler) Drain(cause error) {
	s.mu.Lock()
	s.draining = cause
	s.mu.Unlock()
	s.Interrupt(cause, Task.InterruptOnDrain)
}

// Interrupt ends the chosen tasks among those that are between two calls. choose is called
// under the scheduler's lock.
func (s *Scheduler) Interrupt(cause error, choose func(Task) bool) {
	s.mu.Lock()
	tasks := s.takeSleepers(choose)
	s.noteIdle()
	s.mu.Unlock()
	s.dismiss(tasks, func(t Task) { t.Interrupt(cause) })
}

// takeSleepers removes the chosen tasks from among those between two calls.
func (s *Scheduler) takeSleepers(choose func(Task) bool) (tasks []Task) {
	for t, timer := range s.sleepers {
		if choose(t) {
			timer.Stop()
			delete(s.sleepers, t)
			tasks = append(tasks, t)
		}
	}
	for _, l := range s.lanes {
		for range l.due.Len() {
			if t := l.due.PopFront(); choose(t) {
				tasks = append(tasks, t)
			} else {
				l.due.PushBack(t)
			}
		}
	}
	for _, t := range tasks {
		t.Seat().lane.sleeping.Add(-1)
	}
	return tasks
}

func (s *Scheduler) idle() bool { return s.active == 0 && s.turns.Len() == 0 && len(s.throttled) == 0 }

func (s *Scheduler) noteIdle() {
	if s.draining != nil && s.idle() {
		s.quiet.Poke()
	}
}

// Idle reports whether no task is under way or ready to start.
func (s *Scheduler) Idle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.idle()
}

// AwaitIdle waits for a drain to run out of work, and reports false if ctx ends first.
func (s *Scheduler) AwaitIdle(ctx context.Context) bool { return s.quiet.Until(ctx, s.Idle) }

// Stop starts no further call and cancels those that are running. It returns the
// tasks that were between two calls, for the caller to interrupt.
func (s *Scheduler) Stop(cause error) []Task {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped, s.draining = true, cause
	for w := range s.workers {
		if w.seat.Load() != nil {
			w.task.Cancel(cause)
		}
	}
	for _, timer := range s.throttled {
		timer.Stop()
	}
	if s.watchdog != nil {
		s.watchdog.Stop()
	}
	s.work.Broadcast()
	s.slotFreed.Broadcast()
	return s.takeSleepers(func(Task) bool { return true })
}

// Join waits, after Stop, for the workers to end. It returns the tasks whose calls
// had not returned when ctx ended.
func (s *Scheduler) Join(ctx context.Context) []Task {
	s.exited.Until(ctx, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return len(s.workers) == 0
	})
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.detach(func(Task) bool { return true })
}
