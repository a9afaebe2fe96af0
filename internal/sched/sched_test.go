package sched_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/sched"
	"github.com/msgflux-go/msgflux/internal/testkit"
)

var errStop = errors.New("stop")

// journal is a list of events.
type journal struct {
	mu     sync.Mutex
	events []string
}

func (j *journal) add(event string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.events = append(j.events, event)
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return strings.Join(j.events, " ")
}

type task struct {
	seat    sched.Seat
	log     *journal
	name    string
	call    func(*task)
	repeats int
	ended   time.Time
}

func (t *task) Call() {
	t.seat.Calling.Store(true)
	defer t.seat.Calling.Store(false)
	if t.call != nil {
		t.call(t)
	}
}

func (t *task) Again() (time.Duration, bool)  { t.repeats--; return time.Minute, t.repeats >= 0 }
func (t *task) Finish()                       { t.log.add(t.name) }
func (t *task) Interrupt(error)               { t.log.add("interrupted:" + t.name) }
func (t *task) Seat() *sched.Seat             { return &t.seat }
func (t *task) Cancel(error)                  {}
func (t *task) EndedBefore(at time.Time) bool { return !t.ended.IsZero() && t.ended.Before(at) }
func (t *task) InterruptOnDrain() bool        { return t.name == "yields" }

type source []*task

func (s *source) Ready() bool { return len(*s) > 0 }

func (s *source) Take() (sched.Task, bool) {
	if !s.Ready() {
		return nil, false
	}
	t := (*s)[0]
	*s = (*s)[1:]
	return t, s.Ready()
}

// run gives each list of tasks a lane in a scheduler with one slot.
func run(t *testing.T, lanes ...source) (*sched.Scheduler, *journal) {
	log := new(journal)
	s := sched.New(sched.Config{
		Slots: 1, MaxSleeping: 10, AbandonAfter: 5 * time.Second, MaxAbandoned: 1,
		Abandon: func(t sched.Task) { log.add("abandoned:" + t.(*task).name) },
	})
	t.Cleanup(func() { s.Stop(errStop) })
	for _, tasks := range lanes {
		for _, t := range tasks {
			t.log = log
		}
		s.AddLane(&tasks, 1, nil).Signal()
		synctest.Wait()
	}
	return s, log
}

func busy(*task) { time.Sleep(time.Second) }

func TestLanesTakeTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, log := run(t, source{{name: "a1", call: busy}, {name: "a2"}, {name: "a3"}}, source{{name: "b1"}, {name: "b2"}})
		testkit.Equal(t, "free slots", s.Free(), 0)
		testkit.Pass(time.Minute)
		testkit.Equal(t, "order", log, "a1 b1 a2 b2 a3")
		testkit.Equal(t, "idle", s.Idle(), true)
	})
}

func TestSleepersHoldNoSlotAndYieldToADrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, log := run(t, source{{name: "yields", repeats: 1}, {name: "stays", repeats: 1}, {name: "exits", call: func(*task) { runtime.Goexit() }}})
		s.Drain(errStop)
		s.AwaitIdle(t.Context())
		testkit.Equal(t, "order", log, "exits interrupted:yields stays")
	})
}

func TestAbandonedCallsAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stuck := make(chan struct{})
		deaf := func(name string) *task { return &task{name: name, ended: time.Now(), call: func(*task) { <-stuck }} }
		_, log := run(t, source{deaf("a"), deaf("b"), {name: "c"}}, source{{name: "other"}})
		testkit.Pass(time.Minute)
		testkit.Equal(t, "while they hang", log, "abandoned:a other abandoned:b")
		close(stuck)
		synctest.Wait()
		testkit.Equal(t, "once they return", log, "abandoned:a other abandoned:b c")
	})
}

func TestTakeBackEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lender := &task{name: "lender", call: func(self *task) {
			ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
			defer cancel()
			self.seat.Lend()
			time.Sleep(time.Second)
			self.seat.TakeBack(ctx)
		}}
		s, log := run(t, source{lender, {name: "next"}}, source{{name: "borrower", call: func(*task) { time.Sleep(time.Minute) }}})
		testkit.Pass(2 * time.Second)
		testkit.Equal(t, "at the deadline", log, "lender")
		testkit.Pass(time.Minute)
		testkit.Equal(t, "in the end", log, "lender borrower next")
		testkit.Equal(t, "free slots", s.Free(), 1)
	})
}
