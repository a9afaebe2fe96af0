package memstore_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

func TestTimesAreExactUnderSynctest(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		after := func(what string, d time.Duration, happened func() bool) {
			t.Helper()
			time.Sleep(d - time.Nanosecond)
			if happened() {
				t.Fatalf("%s came early", what)
			}
			time.Sleep(time.Nanosecond)
			if !happened() {
				t.Fatalf("%s did not come on time", what)
			}
		}
		var claimed []store.Delivery
		claim := func() bool {
			claimed = f.claim(1)
			return len(claimed) > 0
		}

		const threeDays = 72 * time.Hour
		scheduler := f.Capabilities().Scheduler
		_, err := scheduler.Schedule(t.Context(), store.ScheduleRequest{Message: message("m", ""), At: time.Now().Add(threeDays)})
		f.check(err)
		after("the promotion", threeDays, func() bool {
			_, err := scheduler.Promote(t.Context(), store.PromoteRequest{Limit: 1})
			f.check(err)
			return claim()
		})
		after("the lapse", lease, claim)
		f.settle(claimed[0], store.Fail, time.Hour)
		after("the redelivery", time.Hour, claim)
		f.settle(claimed[0], store.Complete, 0)
		after("the purge", time.Minute, func() bool { return f.purge(lease+time.Hour+time.Minute) > 0 })
	})
}

func TestListenBlocksDurablyAndLosesNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		wakeups := f.Capabilities().Wakeups
		ctx, cancel := context.WithCancel(t.Context())
		var heard [][]string
		ended := make(chan error)
		go func() { ended <- wakeups.Listen(ctx, func(names []string) { heard = append(heard, names) }) }()
		synctest.Wait()
		for _, names := range [][]string{{"a", "b"}, nil, {"c"}} {
			f.check(wakeups.Notify(ctx, names))
			synctest.Wait()
		}
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			t.Errorf("Listen returned %v, want the context's error", err)
		}
		if want := [][]string{nil, {"a", "b"}, nil, {"c"}}; !slices.EqualFunc(heard, want, slices.Equal) {
			t.Errorf("heard %q, want %q", heard, want)
		}
	})
}
