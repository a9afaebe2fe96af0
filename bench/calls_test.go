package main

import (
	"testing"
	"time"
)

// moments makes one for each time, in milliseconds, with ids from zero.
func moments(times ...int64) (all []moment) {
	for i, ms := range times {
		all = append(all, moment{int64(i), time.UnixMilli(ms)})
	}
	return all
}

func TestCallsRunning(t *testing.T) {
	// The third call begins as the first ends, and the last has not ended.
	c := calls{began: moments(0, 10, 20, 80), succeeded: moments(20, 40), failed: moments(30)}
	for _, want := range []struct {
		from, to int64
		average  float64
		most     int
	}{{0, 100, 0.8, 2}, {15, 25, 2, 2}, {30, 50, 0.5, 1}, {40, 80, 0, 0}} {
		average, most := c.running(time.UnixMilli(want.from), time.UnixMilli(want.to))
		if average != want.average || most != want.most {
			t.Errorf("got an average of %v and at most %d, want %+v", average, most, want)
		}
	}
}

func TestCallsWorstExcess(t *testing.T) {
	for name, c := range map[string]struct {
		began []moment
		want  time.Duration
	}{
		"even":                        {moments(0, 500, 1000, 1500, 2000), 0},
		"bunched within a second":     {moments(0, 1, 2, 1500), 0},
		"one too many in a second":    {moments(0, 5000, 5001, 5002, 5003), 500 * time.Millisecond},
		"a little fast for some time": {moments(0, 490, 980, 1470, 1960), 40 * time.Millisecond},
	} {
		if got := (calls{began: c.began}).worstExcess(2, 1); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestCallLogRefusesARepeat(t *testing.T) {
	log := callLog{calls: calls{succeeded: append(moments(1, 2), moments(3)...)}}
	_, err := log.take()
	wantError(t, err, "1 deliveries were repeated")
}
