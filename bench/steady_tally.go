package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"
)

// steadyTally follows each message of a steady run from when it is due to its last
// handler call. It forgets a finished message: a heap that grew with the run would
// be collected ever less often, and flatter the later minutes.
type steadyTally struct {
	mu    sync.Mutex
	start time.Time
	// next is the id of the next message, and open has those that a consumer lacks.
	next             int64
	open             map[int64]openMessage
	minutes, windows series

	confirmed, repeated, uninvited, late int64
}

type openMessage struct {
	due time.Time
	// handledBy has a bit for each consumer.
	handledBy uint8
}

const handledByAll = 1<<steadyConsumers - 1

func newSteadyTally(length, window time.Duration) *steadyTally {
	return &steadyTally{
		next: firstID, open: map[int64]openMessage{},
		minutes: newSeries(length, time.Minute), windows: newSeries(length, window),
	}
}

// begin sets the start of the first period, and returns it.
func (t *steadyTally) begin(start time.Time) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	// The consumers' times have no monotonic reading, so none of the others may have.
	t.start = start.Round(0)
	return t.start
}

// expect returns the id for a message that is about to be published.
func (t *steadyTally) expect(due time.Time) int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	id := t.next
	t.next++
	t.open[id] = openMessage{due: due}
	return id
}

// published notes how a publish ended. Nobody is owed a message whose publish failed.
func (t *steadyTally) published(id int64, confirmed bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if confirmed {
		t.confirmed++
	} else {
		delete(t.open, id)
	}
}

// unsent notes a message that was due but had no turn before the end. It counts with
// the lag that it had by then, so that a stall at the very end cannot hide.
func (t *steadyTally) unsent(due time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.late++
	end := t.windows.length
	for range steadyConsumers {
		t.count(end, end-due.Sub(t.start), false)
	}
}

func (t *steadyTally) handlers() []handler {
	handlers := make([]handler, steadyConsumers)
	for consumer := range handlers {
		handlers[consumer] = func(id int64, at time.Time) { t.record(1<<consumer, id, at) }
	}
	return handlers
}

func (t *steadyTally) record(consumer uint8, id int64, at time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	m, open := t.open[id]
	switch {
	case id < firstID || id >= t.next:
		t.uninvited++
	case !open || m.handledBy&consumer != 0:
		t.repeated++
	default:
		m.handledBy |= consumer
		if m.handledBy == handledByAll {
			delete(t.open, id)
		} else {
			t.open[id] = m
		}
		t.count(at.Sub(t.start), at.Sub(m.due), m.handledBy == handledByAll)
	}
}

// count adds a handler call. One that comes after the end adds to the last period's
// lag, but not to its rate.
func (t *steadyTally) count(at, lag time.Duration, finished bool) {
	bucket := lagBucket(lag)
	for _, s := range [...]series{t.minutes, t.windows} {
		p := &s.periods[s.index(at)]
		p.lags[bucket]++
		if finished && at < s.length {
			p.finished++
		}
	}
}

// sized notes the database's size for the window that begins at from, and returns
// that window.
func (t *steadyTally) sized(from time.Duration, bytes int64) period {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, s := range [...]series{t.minutes, t.windows} {
		p := &s.periods[s.index(from)]
		p.bytes = max(p.bytes, bytes)
	}
	return t.windows.period(t.windows.index(from))
}

func (t *steadyTally) backlog() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.open)
}

// awaitRoom waits until fewer than limit messages are unfinished. It returns false
// once ctx has ended.
func (t *steadyTally) awaitRoom(ctx context.Context, limit int) bool {
	for ctx.Err() == nil && t.backlog() >= limit {
		time.Sleep(steadyGather) // no news of the consumers comes sooner
	}
	return ctx.Err() == nil
}

// drain waits, once publishing has stopped, until every consumer has had every
// confirmed message.
func (t *steadyTally) drain(ctx context.Context, patience time.Duration) error {
	ctx, cancel := context.WithTimeoutCause(ctx, drainLimit, errors.New("the consumers were still behind after "+drainLimit.String()))
	defer cancel()
	for left, moved := t.backlog(), time.Now(); left > 0; {
		err := pause(ctx, steadyGather)
		if now := t.backlog(); now < left {
			left, moved = now, time.Now()
		} else if time.Since(moved) > patience {
			err = errors.New("none was handled for " + patience.String())
		}
		if err != nil {
			return fmt.Errorf("%d confirmed messages did not reach every consumer: %w", left, err)
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.uninvited > 0 {
		return fmt.Errorf("%d handler calls were for messages that were never published", t.uninvited)
	}
	return nil
}

// result has the counts, and the periods that were over when publishing stopped.
func (t *steadyTally) result(stopped time.Time) *steadyResult {
	t.mu.Lock()
	defer t.mu.Unlock()
	ran := stopped.Sub(t.start)
	return &steadyResult{
		Confirmed: t.confirmed, Lost: int64(len(t.open)), Repeated: t.repeated, Unsent: t.late,
		Minutes: t.minutes.until(ran), Windows: t.windows.until(ran),
	}
}

// series cuts a run into periods of one step. The last may be shorter.
type series struct {
	length, step time.Duration
	periods      []periodCounts
}

type periodCounts struct {
	finished, bytes int64
	lags            lagCounts
}

func newSeries(length, step time.Duration) series {
	return series{length: length, step: step, periods: make([]periodCounts, (length+step-1)/step)}
}

func (s series) index(at time.Duration) int { return max(0, min(int(at/s.step), len(s.periods)-1)) }

func (s series) period(i int) period {
	counts, from := &s.periods[i], time.Duration(i)*s.step
	to := min(from+s.step, s.length)
	return period{
		From: from.Seconds(), To: to.Seconds(), Rate: float64(counts.finished) / (to - from).Seconds(),
		P99: counts.lags.p99(), Megabytes: float64(counts.bytes) / 1e6,
	}
}

func (s series) until(end time.Duration) []period {
	var periods []period
	for i := range s.periods {
		if p := s.period(i); p.To <= end.Seconds() {
			periods = append(periods, p)
		}
	}
	return periods
}

// lagCounts is a histogram. The first bucket ends at leastLag, each later one ends 1%
// above the one before, and the last lies beyond the longest run.
type lagCounts [2100]uint32

const (
	leastLag  = 100 * time.Microsecond
	lagGrowth = 1.01
)

var logLagGrowth = math.Log(lagGrowth)

func lagBucket(lag time.Duration) int {
	ratio := float64(max(lag, leastLag)) / float64(leastLag)
	return min(int(math.Ceil(math.Log(ratio)/logLagGrowth)), len(lagCounts{})-1)
}

// p99 is in milliseconds. It is the end of a bucket, so it errs upwards by up to 1%.
func (c *lagCounts) p99() float64 {
	var total, seen int64
	for _, n := range c {
		total += int64(n)
	}
	for bucket, n := range c {
		if seen += int64(n); seen > 0 && 100*seen >= 99*total {
			return milliseconds(leastLag) * math.Pow(lagGrowth, float64(bucket))
		}
	}
	return 0
}
