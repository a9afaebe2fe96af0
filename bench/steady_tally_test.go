package main

import (
	"context"
	"math"
	"testing"
	"testing/synctest"
	"time"
)

func wantLag(t *testing.T, what string, got float64, want time.Duration) {
	t.Helper()
	if ms := milliseconds(want); got < ms || got > ms*lagGrowth {
		t.Errorf("%s: the p99 is %v ms, want %v or up to 1%% more", what, got, want)
	}
}

func TestLagPercentile(t *testing.T) {
	for _, slow := range []time.Duration{3 * time.Millisecond, 251 * time.Millisecond, longestSteady} {
		var lags lagCounts
		lags[lagBucket(-time.Second)]++ // the clock was set back
		lags[lagBucket(time.Millisecond)] += 98
		lags[lagBucket(slow)]++
		wantLag(t, "one slow call in 100", lags.p99(), time.Millisecond)
		lags[lagBucket(slow)]++
		wantLag(t, "two slow calls in 101", lags.p99(), slow)
	}
}

func TestSteadyPeriods(t *testing.T) {
	books := newSteadyTally(150*time.Second, 30*time.Second)
	start, consumers := books.begin(time.Now()), books.handlers()
	send := func(count int, due, first, second time.Duration) {
		for range count {
			id := books.expect(start.Add(due * time.Second))
			books.published(id, true)
			consumers[1](id, start.Add(first*time.Second))
			consumers[0](id, start.Add(second*time.Second))
		}
	}
	send(60, 10, 11, 12)
	send(120, 58, 59, 63)   // finished in the second minute
	send(90, 125, 126, 127) // in the last period, which is half a minute
	send(30, 149, 149, 158) // finished after the end
	for i, megabytes := range []int64{1, 4, 3, 2, 5} {
		books.sized(time.Duration(i)*30*time.Second, megabytes*1e6)
	}

	r := books.result(start.Add(151 * time.Second))
	if r.Confirmed != 300 || len(r.Minutes) != 3 || len(r.Windows) != 5 {
		t.Fatalf("got %+v", r)
	}
	for i, want := range []period{{0, 60, 1, 2000, 4}, {60, 120, 2, 5000, 3}, {120, 150, 3, 9000, 5}} {
		got := r.Minutes[i]
		wantLag(t, "a minute", got.P99, time.Duration(want.P99)*time.Millisecond)
		if got.P99 = want.P99; got != want {
			t.Errorf("minute %d is %+v, want %+v", i, got, want)
		}
	}
	if got, want := r.Windows[3], (period{From: 90, To: 120, Megabytes: 2}); got != want {
		t.Errorf("the window without calls is %+v, want %+v", got, want)
	}
	if got := r.meanRate(); math.Abs(got-270.0/150) > 1e-9 {
		t.Errorf("the mean rate is %v, want 270 messages in 150 s", got)
	}
	if early := books.result(start.Add(100 * time.Second)); len(early.Minutes) != 1 || len(early.Windows) != 3 {
		t.Errorf("a run that stopped after 100 s has %d minutes and %d windows", len(early.Minutes), len(early.Windows))
	}
}

func TestSteadyTallyChecksEachConsumer(t *testing.T) {
	type call struct{ consumer, id int }
	for name, tc := range map[string]struct {
		calls          []call
		lost, repeated int64
		failure        string
	}{
		"both":              {calls: []call{{0, 0}, {1, 0}}},
		"again afterwards":  {calls: []call{{0, 0}, {1, 0}, {1, 0}}, repeated: 1},
		"neither":           {lost: 1, failure: "did not reach"},
		"one of them twice": {calls: []call{{0, 0}, {0, 0}}, lost: 1, repeated: 1, failure: "did not reach"},
		"never published":   {calls: []call{{0, 0}, {1, 0}, {1, 1}}, failure: "never published"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				books := newSteadyTally(time.Minute, time.Minute)
				books.published(books.expect(books.begin(time.Now())), true)
				for _, c := range tc.calls {
					books.handlers()[c.consumer](firstID+int64(c.id), time.Now())
				}
				wantError(t, books.drain(t.Context(), time.Second), tc.failure)
				if r := books.result(time.Now()); r.Lost != tc.lost || r.Repeated != tc.repeated {
					t.Errorf("%d lost and %d repeated, want %d and %d", r.Lost, r.Repeated, tc.lost, tc.repeated)
				}
			})
		})
	}
}

// publishFor runs the publishers for ten seconds. Each call takes as long as took
// says, and then handlers get the message.
func publishFor(t *testing.T, mode string, took func(sinceStart time.Duration) time.Duration, handled bool) *steadyResult {
	t.Helper()
	run := steadyRun{steadyCase: steadyCase{Mode: mode}, length: 10 * time.Second}
	books := newSteadyTally(run.length, time.Second)
	start, consumers := books.begin(time.Now()), books.handlers()
	if !handled {
		consumers = nil
	}
	q := &splitQueue{publishFunc: func(_ context.Context, msgs []message) error {
		time.Sleep(took(time.Since(start)))
		for _, h := range consumers {
			h(msgs[0].ID, time.Now())
		}
		return nil
	}}
	if err := run.publish(t.Context(), q, books, start); err != nil {
		t.Fatal(err)
	}
	return books.result(time.Now())
}

// stall makes calls take 2 ms, and none end between from and to.
func stall(from, to time.Duration) func(time.Duration) time.Duration {
	return func(now time.Duration) time.Duration {
		if now >= from && now < to {
			return to - now
		}
		return 2 * time.Millisecond
	}
}

func TestPacedLagCountsFromWhenDue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := publishFor(t, paced, stall(2*time.Second, 5*time.Second), true)
		if r.Confirmed != 10*pacedRate || r.Windows[1].Rate != pacedRate || r.Windows[3].Rate != 0 {
			t.Errorf("want every message sent, at the pace except in the stall: %+v", r)
		}
		wantLag(t, "before the stall", r.Windows[1].P99, 2*time.Millisecond)
		// Of the 20,000 messages, the 201st slowest was due 0.1 s into the stall.
		wantLag(t, "the whole run", r.Minutes[0].P99, 2900*time.Millisecond)
	})
}

func TestPacedCountsWhatItCouldNotSend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := publishFor(t, paced, stall(7*time.Second, 10*time.Second+time.Millisecond), true)
		if want := int64(3*pacedRate - pacedPublishers); r.Unsent != want || r.Confirmed+r.Unsent != 10*pacedRate {
			t.Errorf("%d confirmed and %d unsent, want %d unsent", r.Confirmed, r.Unsent, want)
		}
		wantLag(t, "the whole run", r.Minutes[0].P99, 2901*time.Millisecond)
	})
}

func TestFlatOutBoundsTheBacklog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := publishFor(t, flatOut, stall(0, 0), false)
		if r.Confirmed < flatOutBacklog || r.Confirmed >= flatOutBacklog+flatOutPublishers {
			t.Errorf("%d were published to consumers that handle none, want %d", r.Confirmed, flatOutBacklog)
		}
	})
}
