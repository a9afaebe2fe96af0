package msgfluxtest

import (
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// scheduleHorizon is short, so that a test can stop a second before a schedule
	// is due and see that nothing has happened.
	scheduleHorizon = 100 * time.Millisecond
	// The looks at the bus slow down from the first gap to the second.
	minGap, maxGap = time.Millisecond, 50 * time.Millisecond
	// maxListed bounds the lines of one failure message.
	maxListed = 10
)

// RunUntilIdle blocks until every message so far, and every message that those
// cause, has been handled, dropped or given up. It waits through retries, for batches
// to fill, for redeliveries and debounced messages due within [Harness.Horizon], and for
// schedules due within 100 ms. A batch whose wait is longer than Horizon runs with what it has.
//
// It does not wait for later ones, for the next occurrence of Every, for a paused
// consumer, for a hold whose time is not up, for a transaction that the test has left
// open, or for messages in line behind a later redelivery or a dead letter.
//
// At [Harness.Timeout] or [Harness.MaxMessages] it fails the test, and says what
// was still going on. A fake clock moves on while it waits, usually by some
// 20 ms.
func (h *Harness) RunUntilIdle() {
	h.t.Helper()
	if err := h.Bus.Health(context.Background()); err != nil {
		h.t.Fatalf("msgfluxtest: RunUntilIdle needs a running bus, between Start and Shutdown: %v", err)
	}
	h.check(h.awaitIdle())
}

func (h *Harness) awaitIdle() error {
	began := time.Now()
	_, before := h.spy.counters()
	for {
		// Pausing first lets all that is due at this instant of a fake clock begin.
		if !h.spy.pause(min(max(time.Since(began)/20, minGap), maxGap), before, h.MaxMessages) {
			return fmt.Errorf("the bus is not idle after %d messages (Harness.MaxMessages); do handlers publish in a circle?%s",
				h.MaxMessages, h.spy.lastPublished())
		}
		work, err := h.spy.unfinished(h.Horizon)
		if err != nil || len(work) == 0 {
			return err
		}
		if time.Since(began) >= h.Timeout {
			return fmt.Errorf("the bus is not idle after %v (Harness.Timeout; raise it if a limit or a long wait needs more):%s%s", h.Timeout, list(work), h.spy.lastPublished())
		}
	}
}

// pause waits for d. It reports false as soon as there are more than limit messages
// beyond those before.
func (s *spy) pause(d time.Duration, before, limit int) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	for {
		if _, messages := s.counters(); messages-before > limit {
			return false
		}
		select {
		case <-timer.C:
			return true
		case <-s.arrived:
		}
	}
}

// unfinished describes the work to wait for, and returns nothing only if the bus
// is idle.
//
// The bus and the store cannot be read at one moment, and work passes between
// them. So the bus is read on both sides of the store, and no message may have
// taken a step from the first read to the last.
func (s *spy) unfinished(horizon time.Duration) ([]string, error) {
	before, _ := s.counters()
	busy := s.bus.Busy(horizon)
	work, err := s.storedWork(context.Background(), horizon)
	if busy || s.bus.Busy(horizon) {
		work = append(work, "a handler is running or waits for a retry or its rate limit, or a publish waits for room")
	}
	if after, _ := s.counters(); after != before && len(work) == 0 {
		work = append(work, "messages are still moving")
	}
	return work, err
}

// storedWork also does the polling, which the bus itself does only hourly.
func (s *spy) storedWork(ctx context.Context, horizon time.Duration) ([]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	promoted, err := s.caps.Scheduler.Promote(ctx, store.PromoteRequest{Limit: math.MaxInt})
	if err != nil {
		return nil, err
	}
	s.count(promoted.Promoted)

	consumers, err := s.caps.Admin.Consumers(ctx)
	if err != nil {
		return nil, err
	}
	var work, due []string
	paused, onHold := map[string]bool{}, map[string]bool{}
	for _, c := range consumers {
		held := s.held[c.Name]
		left := time.Until(held.until)
		isHeld := held.activity == s.activity && ((c.Hold != nil || c.HeldTenants > 0) && left > 0 || c.Debounce.Quiet > 0 && left > horizon)
		if paused[c.Name], onHold[c.Name] = c.Paused, isHeld; c.Paused {
			c.OldestDue = 0
		}
		if c.Paused || isHeld {
			c.Pending = 0
		}
		if c.Pending+c.Processing > 0 {
			work = append(work, fmt.Sprintf("consumer %q has %d in progress and %d pending", c.Name, c.Processing, c.Pending))
		}
		if c.Pending > 0 || c.OldestDue > 0 {
			due = append(due, c.Name)
		}
	}
	if len(due) > 0 {
		if err := s.caps.Wakeups.Notify(ctx, due); err != nil {
			return nil, err
		}
	}

	for ref, id := range s.failed {
		d, err := s.delivery(ctx, id, ref.Consumer)
		if err != nil {
			return nil, err
		}
		wait := time.Until(d.Due)
		if d.State == store.Failed && !paused[ref.Consumer] && wait <= horizon && (wait > 0 || !onHold[ref.Consumer]) {
			work = append(work, fmt.Sprintf("consumer %q will get %q again; attempt %d failed with %q",
				ref.Consumer, id, d.Attempts, d.Errors[len(d.Errors)-1].Error))
		}
	}

	// Schedules come last, since a handler's commit may add one as it completes.
	schedules, err := s.caps.Admin.Schedules(ctx, store.SchedulesRequest{Limit: 1})
	if len(schedules) > 0 && time.Until(schedules[0].At) <= scheduleHorizon {
		work = append(work, fmt.Sprintf("the scheduled %s %q is coming due", schedules[0].Type, schedules[0].ID))
	}
	return work, err
}

// delivery returns the zero value for one that the store no longer has.
func (s *spy) delivery(ctx context.Context, id, consumer string) (store.DeliveryStatus, error) {
	found, err := s.caps.Admin.Find(ctx, store.FindRequest{ID: id, Limit: 1})
	for _, m := range found {
		for _, d := range m.Deliveries {
			if d.Consumer == consumer {
				return d, nil
			}
		}
	}
	return store.DeliveryStatus{}, err
}

func (s *spy) lastPublished() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.published) == 0 {
		return ""
	}
	var types []string
	for _, msg := range s.published[max(0, len(s.published)-maxListed):] {
		types = append(types, msg.Type)
	}
	return "\nlast published: " + strings.Join(types, ", ")
}

func list(lines []string) string {
	text := "\n  - " + strings.Join(lines[:min(len(lines), maxListed)], "\n  - ")
	if len(lines) > maxListed {
		text += fmt.Sprintf("\n  - and %d more", len(lines)-maxListed)
	}
	return text
}
