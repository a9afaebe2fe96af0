package main

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestTally(t *testing.T) {
	// Each call is a consumer and an offset from the first id. The wave has
	// offsets 1 and 2; 0 was in the wave before.
	all := [][2]int{{0, 1}, {0, 2}, {1, 2}, {1, 1}}
	for _, tc := range []struct {
		name              string
		calls             [][2]int
		waitErr, checkErr string
	}{
		{"all once", all, "", ""},
		{"one consumer misses one", all[:3], "the first with id 1000000001", "1 deliveries missing"},
		{"a repeat makes up the count", append(all[:3:3], all[0]), "1 of 4", "1 deliveries missing, 1 repeated"},
		{"a repeat from the wave before", append(all[:4:4], [2]int{0, 0}), "", "1 repeated"},
		{"ids never published", append(all[:4:4], [2]int{0, 3}, [2]int{0, -1}), "", "2 never published"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				tally := newTally(2)
				handlers := tally.handlers()
				tally.expect(1)
				for _, h := range handlers {
					h(firstID, time.Now())
				}
				w := tally.expect(2)
				for _, call := range tc.calls {
					handlers[call[0]](firstID+int64(call[1]), time.Now())
				}
				wantError(t, w.wait(t.Context()), tc.waitErr)
				wantError(t, tally.verify(), tc.checkErr)
			})
		})
	}
}

// repeating hands every message to its handler twice.
type repeating struct{ bareChannel }

func (r repeating) open(ctx context.Context, target string, handlers ...handler) (queue, error) {
	return r.bareChannel.open(ctx, target, func(id int64, at time.Time) {
		handlers[0](id, at)
		handlers[0](id, at)
	})
}

func TestFaultyContestantGetsNoFigures(t *testing.T) {
	w := workload{name: "w", metrics: []metric{rate}, entrants: []entrant{
		{label: "sound", ground: inMemory, measure: single.endToEnd().on(bareChannel{})},
		{label: "faulty", ground: inMemory, measure: single.endToEnd().on(repeating{})},
	}}
	var progress strings.Builder
	o, err := (&lab{scale: 0.001}).compete(t.Context(), w, 2, &progress)
	wantError(t, err, "w, faulty: 0 deliveries missing")
	if len(o.trials["sound"]) != 2 || len(o.trials["faulty"]) != 0 {
		t.Errorf("got the trials %v\n%s", o.trials, &progress)
	}
}

// wantError wants no error if text is empty.
func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("got the error %v, want %q", err, text)
	}
}
