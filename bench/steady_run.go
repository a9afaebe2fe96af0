package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/shirou/gopsutil/v4/disk"
	"golang.org/x/sync/errgroup"
)

const (
	// steadyGather keeps the consumers' reports to a few writes a second, so that the
	// harness takes little CPU. Each call carries its own time, so no lag is added.
	steadyGather = 50 * time.Millisecond
	// drainLimit bounds the wait for the backlog once publishing has stopped.
	drainLimit = 5 * time.Minute
	// leastFreeDisk stops a run before it fills the disk. Nothing can be vacuumed
	// while a snapshot is held, so MsgFlux then needs about 1.5 GB for a million messages.
	leastFreeDisk = 2 << 30
)

const (
	databaseSizeSQL = `SELECT pg_database_size(current_database())`
	upkeepSQL       = `SELECT sum(autovacuum_count)::bigint, sum(n_tup_del)::bigint FROM pg_stat_user_tables`
	snapshotSQL     = `SELECT pg_current_snapshot()::text`
)

// steadyRun publishes in this process to consumers in a child, on a server of its own.
type steadyRun struct {
	steadyCase
	publisher      contestant
	length, window time.Duration
	// patience is how long the consumers may handle nothing, after publishing has
	// stopped, before the rest counts as lost.
	patience time.Duration
	progress io.Writer
}

// measure returns a result, even beside an error, if publishing began.
func (r steadyRun) measure(ctx context.Context) (result *steadyResult, err error) {
	// The limit ends a run whose publishes or consumers hang.
	ctx, cancel := context.WithTimeout(ctx, r.length+drainLimit+2*cleanupLimit)
	defer cancel()
	var running closers
	defer func() {
		cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
		defer cancel()
		if err = errors.Join(err, running.close(cleanup)); err != nil && result != nil {
			result.Failure = err.Error()
		}
	}()
	l, err := openLab(ctx, 1)
	if err != nil {
		return nil, err
	}
	running.add(func(context.Context) error { return l.close() })
	machine, err := describeMachine(ctx, l)
	if err != nil {
		return nil, err
	}
	url, books := l.server.URL(), newSteadyTally(r.length, r.window)
	stop, err := startChild(ctx, childSpec{Contestant: r.Contestant, Target: url, Steady: true, Gather: steadyGather}, books.handlers()...)
	if err != nil {
		return nil, err
	}
	running.add(stop)
	q, err := r.publisher.open(ctx, url)
	if err != nil {
		return nil, err
	}
	running.add(q.close)
	if r.Snapshot {
		release, err := holdSnapshot(ctx, url)
		if err != nil {
			return nil, err
		}
		running.add(release)
	}

	start := books.begin(time.Now())
	load, loadCtx := errgroup.WithContext(ctx)
	load.Go(func() error { return r.watch(loadCtx, l.admin, books, start) })
	load.Go(func() error { return r.publish(loadCtx, q, books, start) })
	err = load.Wait()
	stopped := time.Now()
	err = errors.Join(err, books.drain(ctx, r.patience))
	result = books.result(stopped)
	result.steadyCase, result.Machine = r.steadyCase, machine
	if err != nil {
		return result, err
	}
	return result, l.admin.QueryRow(ctx, upkeepSQL).Scan(&result.Vacuums, &result.RowsDeleted)
}

// publish makes concurrent single publishes until the run's time is up.
func (r steadyRun) publish(ctx context.Context, q queue, books *steadyTally, start time.Time) error {
	publishers, publishCtx := errgroup.WithContext(ctx)
	turns, stop := context.WithDeadline(publishCtx, start.Add(r.length))
	defer stop()
	count, nextTurn := flatOutPublishers, func() (time.Time, bool) {
		room := books.awaitRoom(turns, flatOutBacklog)
		return time.Now(), room
	}
	if r.Mode == paced {
		schedule := make(chan time.Time)
		publishers.Go(func() error { pace(turns, schedule, books, start, r.length); return nil })
		count, nextTurn = pacedPublishers, func() (time.Time, bool) { due, ok := <-schedule; return due, ok }
	}
	for range count {
		publishers.Go(func() error {
			msgs := make([]message, 1)
			for due, ok := nextTurn(); ok; due, ok = nextTurn() {
				id := books.expect(due)
				msgs[0] = newMessage(id, steadySize)
				// Another's failure does not cancel this call, whose outcome would be unknown.
				err := q.publish(ctx, msgs)
				books.published(id, err == nil)
				if err != nil {
					return fmt.Errorf("publish: %w", err)
				}
			}
			return nil
		})
	}
	return publishers.Wait()
}

// pace hands out the time at which each message is due, when that time comes. The
// times are fixed beforehand, so a stall counts against all that it holds up.
func pace(ctx context.Context, schedule chan<- time.Time, books *steadyTally, start time.Time, length time.Duration) {
	defer close(schedule)
	for offset := time.Duration(0); offset < length; offset += time.Second / pacedRate {
		due := start.Add(offset)
		if ctx.Err() == nil {
			time.Sleep(time.Until(due))
			select {
			case schedule <- due:
				continue
			case <-ctx.Done():
			}
		}
		if due.After(time.Now()) {
			return // the run has failed before its end
		}
		books.unsent(due)
	}
}

// watch measures the database at the end of each window.
func (r steadyRun) watch(ctx context.Context, conn *pgx.Conn, books *steadyTally, start time.Time) error {
	for from := time.Duration(0); from < r.length; from += r.window {
		to := min(from+r.window, r.length)
		// By then the window's last handler calls have been reported.
		if err := pause(ctx, time.Until(start.Add(to+2*steadyGather))); err != nil {
			return err
		}
		var size int64
		if err := conn.QueryRow(ctx, databaseSizeSQL).Scan(&size); err != nil {
			return fmt.Errorf("measure the database: %w", err)
		}
		p := books.sized(from, size)
		fmt.Fprintf(r.progress, "%s %v: %s msg/s, p99 %s ms, %s MB\n", r.name(), to, number(p.Rate), number(p.P99), number(p.Megabytes))
		usage, err := disk.UsageWithContext(ctx, os.TempDir())
		if err != nil {
			return fmt.Errorf("measure the free disk space: %w", err)
		}
		if usage.Free < leastFreeDisk {
			return fmt.Errorf("only %d MB are free in %s: set TMPDIR to a larger disk", usage.Free/1e6, os.TempDir())
		}
	}
	return nil
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// holdSnapshot keeps vacuum from removing any row, as a long report or a dump
// does. Release fails unless the same snapshot is still held.
func holdSnapshot(ctx context.Context, url string) (release func(context.Context) error, err error) {
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return nil, err
	}
	var first, last string
	tx, err := conn.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead, AccessMode: pgx.ReadOnly})
	if err == nil {
		err = tx.QueryRow(ctx, snapshotSQL).Scan(&first)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("take a snapshot: %w", err), conn.Close(ctx))
	}
	return func(ctx context.Context) error {
		err := tx.QueryRow(ctx, snapshotSQL).Scan(&last)
		if last != first {
			err = errors.Join(errors.New("the snapshot was not held to the end"), err)
		}
		return errors.Join(err, conn.Close(ctx))
	}, nil
}
