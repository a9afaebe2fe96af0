package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"time"
)

const (
	// trialLimit bounds one trial, and cleanupLimit the clearing up after it.
	trialLimit   = 15 * time.Minute
	cleanupLimit = time.Minute
)

// trial is one run of one entrant, on storage of its own.
type trial struct {
	*lab
	// target is what a contestant opens.
	target string
	// proxy is set on a ground that has one.
	proxy   *proxy
	tally   *tally
	running closers
	storage closers
}

// measure is the body of a trial.
type measure func(context.Context, *trial) (figures, error)

// ground gives a trial its target.
type ground func(context.Context, *trial) error

func inMemory(context.Context, *trial) error { return nil }

func onSQLite(_ context.Context, t *trial) error {
	dir, err := t.tempDir()
	t.target = filepath.Join(dir, "bench.db")
	return err
}

// tempDir makes a directory that is removed after the trial.
func (t *trial) tempDir() (string, error) {
	dir, err := os.MkdirTemp("", "msgflux-bench-")
	if err == nil {
		t.storage.add(func(context.Context) error { return os.RemoveAll(dir) })
	}
	return dir, err
}

func onPostgres(ctx context.Context, t *trial) error { return t.useDatabase(ctx, t.server.Addr()) }

// behindProxy is PostgreSQL with delay added to each round trip.
func behindProxy(delay time.Duration) ground {
	return func(ctx context.Context, t *trial) (err error) {
		if t.proxy, err = startProxy(ctx, t.server.Addr(), delay); err != nil {
			return err
		}
		t.storage.add(t.proxy.close)
		return t.useDatabase(ctx, t.proxy.listener.Addr().String())
	}
}

func (t *trial) useDatabase(ctx context.Context, addr string) error {
	name, err := t.createDatabase(ctx)
	if err != nil {
		return err
	}
	t.storage.add(func(ctx context.Context) error { return t.dropDatabase(ctx, name) })
	t.target = databaseURL(addr, name)
	return nil
}

// try runs an entrant once. Its figures count only if every message was handled
// exactly once.
func (l *lab) try(ctx context.Context, e entrant) (result figures, err error) {
	runtime.GC()
	ctx, cancel := context.WithTimeout(ctx, trialLimit)
	defer cancel()
	t := &trial{lab: l, tally: newTally(max(1, e.consumers))}
	if err = e.ground(ctx, t); err == nil {
		result, err = e.measure(ctx, t)
	}
	cleanup, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanupLimit)
	defer cancel()
	if err := errors.Join(err, t.running.close(cleanup), t.storage.close(cleanup)); err != nil {
		return nil, err
	}
	return result, t.tally.verify()
}

// open starts a contestant, which runs until t.running is closed.
func (t *trial) open(ctx context.Context, c contestant, handlers ...handler) (publishFunc, error) {
	q, err := c.open(ctx, t.target, handlers...)
	if err != nil {
		return nil, err
	}
	t.running.add(q.close)
	return q.publish, nil
}

// openFlux is open for a workload that needs the bus itself.
func (t *trial) openFlux(ctx context.Context, f flux, handlers ...handler) (*fluxQueue, error) {
	q, err := f.start(ctx, t.target, handlers...)
	if err != nil {
		return nil, err
	}
	t.running.add(q.close)
	return q, nil
}

// drive is a way of putting load on a running contestant and measuring it.
type drive func(context.Context, *trial, publishFunc) (figures, error)

// on makes the usual trial: start c with the tally's handlers, then drive it.
func (d drive) on(c contestant) measure {
	return func(ctx context.Context, t *trial) (figures, error) {
		publish, err := t.open(ctx, c, t.tally.handlers()...)
		if err != nil {
			return nil, err
		}
		return d(ctx, t, publish)
	}
}
