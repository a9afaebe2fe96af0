package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"
)

// moment is the beginning or the end of a call for a message.
type moment struct {
	id int64
	at time.Time
}

// callLog gathers what senders in child processes report of their calls.
type callLog struct {
	// failing is closed at the first failure.
	failing chan struct{}

	mu sync.Mutex
	calls
}

// calls has the moments at which calls began, and at which they ended either way.
type calls struct{ began, succeeded, failed []moment }

// startSenders runs s in so many child processes. Their successes also go to the tally,
// but for those of the side tenant.
func (t *trial) startSenders(ctx context.Context, s sender, processes int) (*callLog, error) {
	log, record := &callLog{failing: make(chan struct{})}, t.tally.handlers()[0]
	note := func(moments *[]moment, id int64, at time.Time) {
		log.mu.Lock()
		defer log.mu.Unlock()
		*moments = append(*moments, moment{id, at})
	}
	noteFailing := sync.OnceFunc(func() { close(log.failing) })
	handlers := []handler{
		onBegin: func(id int64, at time.Time) { note(&log.began, id, at) },
		onFailure: func(id int64, at time.Time) {
			note(&log.failed, id, at)
			noteFailing()
		},
		onSuccess: func(id int64, at time.Time) {
			if note(&log.succeeded, id, at); id < firstSideID {
				record(id, at)
			}
		},
	}
	for range processes {
		stop, err := startChild(ctx, childSpec{Sender: &s, Target: t.target, Gather: 20 * time.Millisecond}, handlers...)
		if err != nil {
			return nil, err
		}
		t.running.add(stop)
	}
	return log, nil
}

// awaitFailure returns once a call has failed.
func (l *callLog) awaitFailure(ctx context.Context) error {
	select {
	case <-l.failing:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(patience):
		return errors.New("no call met the outage")
	}
}

// take empties the log, and returns what it had in order of time. It is an error if a
// message has succeeded twice. No call may be running.
func (l *callLog) take() (calls, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.calls
	l.calls = calls{}
	for _, moments := range [][]moment{c.began, c.succeeded, c.failed} {
		slices.SortFunc(moments, func(a, b moment) int { return a.at.Compare(b.at) })
	}
	if repeats := len(c.succeeded) - len(firstTimes(c.succeeded)); repeats > 0 {
		return c, fmt.Errorf("%d deliveries were repeated", repeats)
	}
	return c, nil
}

// firstTimes gives each message's first moment in a list that is in order.
func firstTimes(moments []moment) map[int64]time.Time {
	first := map[int64]time.Time{}
	for _, m := range slices.Backward(moments) {
		first[m.id] = m.at
	}
	return first
}

// countBefore counts the moments before t in a list that is in order.
func countBefore(moments []moment, t time.Time) int {
	n, _ := slices.BinarySearchFunc(moments, t, func(m moment, t time.Time) int { return m.at.Compare(t) })
	return n
}

// running returns the average and the greatest number of calls that ran at once between two times.
func (c calls) running(from, to time.Time) (average float64, most int) {
	type step struct {
		at time.Time
		by int
	}
	var steps []step
	for _, m := range c.began {
		steps = append(steps, step{m.at, 1})
	}
	for _, m := range slices.Concat(c.succeeded, c.failed) {
		steps = append(steps, step{m.at, -1})
	}
	steps = append(steps, step{to, 0})
	slices.SortFunc(steps, func(a, b step) int { return cmp.Or(a.at.Compare(b.at), cmp.Compare(a.by, b.by)) })
	var busy time.Duration
	n, since := 0, from
	for _, s := range steps {
		if s.at.After(since) && !s.at.After(to) {
			busy, since, most = busy+time.Duration(n)*s.at.Sub(since), s.at, max(most, n)
		}
		n += s.by
	}
	return float64(busy) / float64(to.Sub(from)), most
}

// worstExcess finds the window of a second or more in which calls pass a rate and its burst
// furthest. It returns the time that the rate needs for the calls that were too many, which
// is negative if there were none.
func (c calls) worstExcess(perSecond float64, burst int) time.Duration {
	worst := time.Duration(math.MinInt64)
	for i, first := range c.began {
		for n, last := range c.began[i:] {
			needed := time.Duration(float64(n+1-burst) * float64(time.Second) / perSecond)
			worst = max(worst, needed-max(last.at.Sub(first.at), time.Second))
		}
	}
	return worst
}
