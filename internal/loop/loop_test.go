package loop_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

var errBoom = errors.New("boom")

func TestStoppedGroupStillLetsAFunctionCleanUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, ended := loop.NewGroup(), 0
		run := func(ctx context.Context) { <-ctx.Done(); ended++ }
		g.Go(run)
		g.Stop(t.Context())
		g.Go(run)
		testkit.Equal(t, "functions ended", ended, 2)
	})
}

func TestPokesAreKeptAndCountAsOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, began := loop.NewSignal(), time.Now()
		s.Poke()
		s.Poke()
		s.Wait(t.Context(), time.Hour)
		s.Wait(t.Context(), time.Minute)
		testkit.Equal(t, "time waited", time.Since(began), time.Minute)
	})
}

func TestRepeatEndsAtARejectionOrItsDeadline(t *testing.T) {
	for failure, want := range map[error]time.Duration{store.ErrRejected: 0, errBoom: time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			err := loop.Repeat(t.Context(), began.Add(time.Minute), time.Second, func(context.Context) error { return failure })
			testkit.Equal(t, "error", err, failure)
			testkit.Equal(t, "time taken", time.Since(began), want)
		})
	}
}

func TestOutageLogsOnceAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		o := loop.NewOutage(slog.New(slog.NewTextHandler(&log, nil)), "claim")
		for began := time.Now(); time.Since(began) < 90*time.Second; {
			o.Try(t.Context(), time.Second, func(context.Context) error { return errBoom })
		}
		testkit.Equal(t, "failure", o.Err(), "failing to claim: boom")
		testkit.Equal(t, "wait after a success", o.Note(t.Context(), nil), "0s")
		testkit.Equal(t, "failure after it", o.Err(), nil)
		testkit.Equal(t, "errors and recoveries", []int{strings.Count(log.String(), "ERROR"), strings.Count(log.String(), "works again")}, "[2 1]")
	})
}

func TestUntilFailureGivesTheFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		testkit.Equal(t, "error", loop.UntilFailure(t.Context(), time.Second, func() error { return errBoom },
			func(ctx context.Context) error { <-ctx.Done(); return loop.WhyEnded(ctx) }), errBoom)
	})
}
