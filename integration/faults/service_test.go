//go:build unix

package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux"
)

const (
	// longLease cannot lapse within a test, however busy the machine is. Only
	// with such a lease may a test count on having no duplicates. A test that uses the
	// rig's shortLease runs under starve.Retry.
	longLease = 10 * time.Minute
	// patience bounds every wait for something that must happen.
	patience = 90 * time.Second
)

// spec describes a service. It travels to a worker process as JSON.
type spec struct {
	Name  string
	Dir   string // holds the journal and the gates
	Store location

	Consumers    []string
	Lease        time.Duration // longLease if zero
	Redeliveries *int          // plenty if nil
	EagerPurge   bool
	Periodic     bool
	Terms        terms // for the consumer hooks
	Batch        int   // if set, the consumer counter takes batches of up to this size

	// Load is what a worker process publishes once it has started.
	Load load
	// SmallDisk makes a worker's writes fail when a file would pass diskSize, until
	// it gets SIGUSR1.
	SmallDisk bool
}

// service is a bus with its store, in a worker process or in the test's own.
type service struct {
	spec
	database
	journal journal
	spy     *spy
	bus     *msgflux.Bus
	lastID  atomic.Int64
}

func journalPath(dir string) string { return filepath.Join(dir, "journal") }

func startService(ctx context.Context, sp spec, extra ...msgflux.Option) (*service, error) {
	file, err := os.OpenFile(journalPath(sp.Dir), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return nil, err
	}
	s := &service{spec: sp, journal: journal{sp.Name, file}}
	s.journal.add(event{Kind: opening})
	if s.database, err = sp.Store.open(ctx); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	s.spy = &spy{Store: s.store, journal: s.journal}

	opts := []msgflux.Option{
		msgflux.WithStore(s.spy), msgflux.WithLogger(slog.New(logHandler{slog.DiscardHandler, s.journal})),
		msgflux.WithLease(cmp.Or(sp.Lease, longLease)), msgflux.WithPollInterval(200 * time.Millisecond),
		msgflux.WithRetry(1, 5*time.Millisecond), msgflux.WithRedelivery(*cmp.Or(sp.Redeliveries, new(1000)), 10*time.Millisecond),
	}
	if sp.EagerPurge {
		opts = append(opts, msgflux.WithPurge(0, 30*time.Millisecond))
	}
	if s.bus, err = msgflux.New(append(opts, extra...)...); err != nil {
		return nil, err
	}
	if err = s.register(); err == nil {
		err = s.bus.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.stop())
	}
	s.journal.add(event{Kind: ready})
	return s, nil
}

func (s *service) stop() error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return errors.Join(s.bus.Shutdown(ctx), s.close(), s.journal.file.Close())
}

// publish enters the task and the result in the journal.
func (s *service) publish(ctx context.Context, t task, opts ...msgflux.PublishOption) error {
	return s.record(t, func() error { return s.bus.Publish(ctx, t, opts...) })
}

func (s *service) record(t task, send func() error) error {
	s.journal.add(event{Kind: begun, ID: t.ID, Text: t.Key})
	err := send()
	if err != nil {
		s.journal.add(event{Kind: errored, ID: t.ID, Text: err.Error()})
	} else {
		s.journal.add(event{Kind: confirmed, ID: t.ID})
	}
	return err
}

// load is a stream of tasks from concurrent publishers.
type load struct {
	Publishers int
	// Each is how many tasks each of them publishes, or zero for no end.
	Each  int
	Pause time.Duration // between two tasks of one publisher
	// Task is the model for all. If it has a key, each publisher has one of its own.
	Task task
	// OneKey gives all publishers the model's key instead.
	OneKey bool
	// Gated keeps the publishers waiting until the test opens the service's gate.
	Gated bool
}

// trickle goes on for ever, and leaves CPU for other tests.
var trickle = load{Publishers: 4, Pause: 50 * time.Millisecond, Task: task{Key: "k", Takes: 5 * time.Millisecond}}

// run publishes the load, until ctx ends. Publishes under way are seen through.
func (s *service) run(ctx context.Context, l load) {
	if l.Gated {
		s.awaitGate(ctx)
	}
	var publishers sync.WaitGroup
	for p := range l.Publishers {
		publishers.Go(func() {
			t := l.Task
			if t.Key != "" && !l.OneKey {
				t.Key = fmt.Sprint(s.Name, "-", t.Key, p)
			}
			for i := 0; (i < l.Each || l.Each == 0) && pause(ctx, l.Pause) == nil; i++ {
				t.ID = fmt.Sprint(s.Name, "-", s.lastID.Add(1))
				_ = s.publish(context.Background(), t) // the journal has the result
			}
		})
	}
	publishers.Wait()
}

// runInBackground returns a function that ends the load.
func (s *service) runInBackground(ctx context.Context, l load) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { s.run(ctx, l) })
	return func() {
		cancel()
		running.Wait()
	}
}

func pause(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
