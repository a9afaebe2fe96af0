package starve

import (
	"slices"
	"testing"
	"time"
)

func TestRetry(t *testing.T) {
	failsUnder := func(enough time.Duration) func(testing.TB) {
		return func(t testing.TB) {
			if Lease(t, time.Second) < enough {
				t.Fatal("the lease lapsed")
			}
		}
	}
	for name, c := range map[string]struct {
		test   func(testing.TB)
		stall  time.Duration
		leases []time.Duration // in seconds
		fails  bool
	}{
		"a pass stands":                           {failsUnder(0), time.Hour, []time.Duration{1}, false},
		"a failure without a stall stands":        {failsUnder(2 * time.Second), tolerance, []time.Duration{1}, true},
		"a starved failure is tried again":        {failsUnder(4 * time.Second), time.Second, []time.Duration{1, 2, 4}, false},
		"a lease that outlasts the stall is fair": {failsUnder(time.Hour), 2 * tolerance, []time.Duration{1, 2}, true},
		"the last attempt stands":                 {failsUnder(time.Hour), time.Hour, []time.Duration{1, 2, 4, 8, 16}, true},
		"a failure in a cleanup counts":           {func(t testing.TB) { t.Cleanup(t.FailNow) }, 0, []time.Duration{1}, true},
		"a final failure is never excused":        {func(t testing.TB) { Final(t).Error("lost"); t.Fail() }, time.Hour, []time.Duration{1}, true},
	} {
		t.Run(name, func(t *testing.T) {
			var leases []time.Duration
			cleaned := 0
			outer := &attempt{TB: t} // it takes the verdict in t's place
			outer.run(func(outer testing.TB) {
				retry(outer, func(a testing.TB) {
					leases = append(leases, Lease(a, 1))
					a.Cleanup(func() {
						if a.Context().Err() != nil {
							cleaned++
						}
					})
					c.test(a)
				}, func(testing.TB) func() time.Duration { return func() time.Duration { return c.stall } })
			})
			if outer.Failed() != c.fails || !slices.Equal(leases, c.leases) || cleaned != len(leases) {
				t.Errorf("failed: %t, with leases of %d and %d cleanups; want %t and %d", outer.Failed(), leases, cleaned, c.fails, c.leases)
			}
		})
	}
}
