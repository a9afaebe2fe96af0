package main

import (
	"context"
	"errors"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

// TestSteadyRuns shows that each contestant gets every message to both consumers, and
// that the file adds up. It says nothing about speed.
func TestSteadyRuns(t *testing.T) {
	for _, c := range []steadyCase{{labelFlux, paced, true}, {labelFlux, flatOut, false}, {labelRiver, flatOut, true}, {labelWatermill, paced, false}} {
		t.Run(c.name(), func(t *testing.T) {
			t.Parallel()
			out := t.TempDir()
			args := []string{"-contestant", strings.ToLower(c.Contestant), "-mode", c.Mode, "-duration", "1s", "-out", out}
			if c.Snapshot {
				args = append(args, "-snapshot")
			}
			requireServer(t, steadyCommand(t.Context(), args, io.Discard))
			results, err := readSteadyResults([]string{filepath.Join(out, c.name()+".json")})
			if err != nil {
				t.Fatal(err)
			}
			r := results[c]
			if r == nil || len(r.Windows) != 1 || len(r.Minutes) != 1 {
				t.Fatalf("the file holds %+v, want one window and one minute of %+v", r, c)
			}
			if r.Confirmed == 0 || r.Lost != 0 || r.Repeated != 0 || r.Failure != "" {
				t.Errorf("want confirmed messages, each handled once: %+v", r)
			}
			if c.Mode == paced && r.Confirmed+r.Unsent != pacedRate {
				t.Errorf("%d confirmed and %d unsent, want %d together", r.Confirmed, r.Unsent, pacedRate)
			}
			if w := r.Windows[0]; w.Rate > float64(r.Confirmed) || w.P99 <= 0 || w.Megabytes < 1 {
				t.Errorf("the window of %d messages is %+v", r.Confirmed, w)
			}
		})
	}
}

// faulty answers the publish of one message with a result of its own, and stores nothing.
type faulty struct {
	contestant
	answer error
}

func (f faulty) open(ctx context.Context, target string, handlers ...handler) (queue, error) {
	q, err := f.contestant.open(ctx, target, handlers...)
	if err != nil {
		return nil, err
	}
	return &splitQueue{closers{q.close}, func(ctx context.Context, msgs []message) error {
		if msgs[0].ID == firstID {
			return f.answer
		}
		return q.publish(ctx, msgs)
	}}, nil
}

func TestSteadyNoticesFaults(t *testing.T) {
	for name, tc := range map[string]struct {
		answer  error
		failure string
		lost    int64
	}{
		"a lost message":   {nil, "1 confirmed messages did not reach every consumer", 1},
		"a failed publish": {errors.New("no room"), "publish: no room", 0},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := steadyCase{Contestant: labelFlux, Mode: paced}
			r, err := steadyRun{
				steadyCase: c, publisher: faulty{steadyContestants[labelFlux].contestant, tc.answer},
				length: time.Second, window: time.Second, patience: 5 * time.Second, progress: io.Discard,
			}.measure(t.Context())
			if r == nil {
				requireServer(t, err)
				t.Fatal("the run gave neither a result nor an error")
			}
			wantError(t, err, tc.failure)
			if r.Lost != tc.lost || !strings.Contains(r.Failure, tc.failure) {
				t.Errorf("the result has %d lost and the failure %q", r.Lost, r.Failure)
			}
			wantError(t, steadyResults{c: r}.writeReport(io.Discard), "the run msgflux-paced failed")
		})
	}
}

func TestHeldSnapshotStopsVacuum(t *testing.T) {
	t.Parallel()
	l, err := openLab(t.Context(), 1)
	requireServer(t, err)
	defer l.close()
	exec := func(statements ...string) {
		t.Helper()
		for _, sql := range statements {
			if _, err := l.admin.Exec(t.Context(), sql, pgx.QueryExecModeSimpleProtocol); err != nil {
				t.Fatal(err)
			}
		}
	}
	exec("CREATE TABLE numbers AS SELECT generate_series(1, 100)")
	release, err := holdSnapshot(t.Context(), l.server.URL())
	if err != nil {
		t.Fatal(err)
	}
	exec("DELETE FROM numbers", "VACUUM numbers")
	var size int64
	if err := l.admin.QueryRow(t.Context(), "SELECT pg_relation_size('numbers')").Scan(&size); err != nil || size == 0 {
		t.Errorf("vacuum left %d bytes, want the deleted rows kept; error: %v", size, err)
	}
	exec("SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE state = 'idle in transaction'")
	wantError(t, release(t.Context()), "not held to the end")
}

func TestSteadyFlags(t *testing.T) {
	for args, want := range map[string]string{
		"-contestant kafka": "must be msgflux, river or watermill",
		"-mode fast":        "must be paced or flat-out",
		"-duration 0s":      "-duration",
		"-duration 25h":     "-duration",
		"river":             "unexpected argument",
	} {
		wantError(t, steadyCommand(t.Context(), strings.Fields(args), io.Discard), want)
	}
}
