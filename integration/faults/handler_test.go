//go:build unix

package faults

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/msgflux-go/msgflux"
)

// The consumers. Any other name is a plain at-least-once consumer.
const (
	plain     = "plain"
	latecomer = "latecomer"
	ordered   = "ordered"
	counter   = "counter" // writes to the database, and completes in that transaction
	inMemory  = "memory"  // at-most-once
	hooks     = "hooks"   // calls a partner, on the terms in its service's spec
	cache     = "cache"   // gets broadcasts
	debounced = "debounced"
)

// The times of the consumer debounced.
const quiet, maxWait = 300 * time.Millisecond, time.Second

// task is the one message type. It tells its handler how to behave.
type task struct {
	ID     string
	Key    string        `json:",omitzero"`
	Tenant string        `json:",omitzero"`
	Takes  time.Duration `json:",omitzero"`
	// Held keeps the handler running until the test opens its service's gate.
	Held bool `json:",omitzero"`
	// Deaf makes the handler ignore its context.
	Deaf bool `json:",omitzero"`
	// BreaksPartner makes the call begin the partner's outage, unless that is over.
	BreaksPartner bool `json:",omitzero"`
	// Fails is how many attempts fail.
	Fails   int    `json:",omitzero"`
	Dies    death  `json:",omitzero"`
	Padding []byte `json:",omitzero"`
}

func (task) MessageType() string     { return "task" }
func (t task) MessageKey() string    { return t.Key }
func (t task) MessageTenant() string { return t.Tenant }

// death is the point at which a task has its process killed, the first time that
// it gets there.
type death string

const (
	beforeEffect death = "before its effect"
	beforeCommit death = "between CompleteInTx and the commit"
	afterEffect  death = "after its effect"
	always       death = "every time"
)

var errPlanned = errors.New("planned failure")

func (s *service) register() error {
	var errs []error
	for _, name := range s.Consumers {
		semantics, opts := msgflux.AtLeastOnce, []msgflux.ConsumerOption(nil)
		handle := s.handle
		switch name {
		case inMemory:
			semantics = msgflux.AtMostOnce
		case ordered:
			opts = append(opts, msgflux.Ordered())
		case counter:
			opts = append(opts, msgflux.WithConcurrency(4))
			if s.Batch > 0 {
				errs = append(errs, msgflux.RegisterBatch(s.bus, name, semantics, s.countBatch, append(opts, msgflux.WithBatch(s.Batch, 0))...))
				continue
			}
		case cache:
			semantics = msgflux.Broadcast
			opts = append(opts, msgflux.WithGapHandler(func(context.Context) { s.journal.add(event{Kind: gap}) }))
		case debounced:
			opts = append(opts, msgflux.Debounce(quiet, maxWait))
		case hooks:
			handle, opts = s.callPartner, s.Terms.options()
		}
		errs = append(errs, msgflux.Register(s.bus, name, semantics, func(ctx context.Context, t task) error {
			return handle(ctx, name, t)
		}, opts...))
	}
	if s.Periodic {
		errs = append(errs, msgflux.Every(s.bus, "clock", "@every 1s", func(due time.Time) task {
			t := task{ID: fmt.Sprint(due.Unix())}
			s.journal.add(event{Kind: begun, ID: t.ID})
			return t
		}))
	}
	return errors.Join(errs...)
}

func (s *service) handle(ctx context.Context, consumer string, t task) error {
	if t.Deaf {
		ctx = context.WithoutCancel(ctx)
	}
	if t.Held {
		s.journal.add(event{Kind: started, What: consumer, ID: t.ID})
		s.awaitGate(ctx)
	}
	if err := pause(ctx, t.Takes); err != nil {
		s.journal.add(event{Kind: interrupted, What: consumer, ID: t.ID, Text: context.Cause(ctx).Error()})
		return err
	}
	if d, _ := msgflux.DeliveryFromContext(ctx); d.Attempt <= t.Fails {
		return errPlanned
	}

	s.dieAt(always, t)
	s.dieAt(beforeEffect, t)
	defer s.dieAt(afterEffect, t)
	if consumer == counter {
		return s.count(ctx, t)
	}
	s.journal.add(event{Kind: handled, What: consumer, ID: t.ID})
	return nil
}

// count leaves its record in the database, since a kill could part a line in the
// journal from the commit.
func (s *service) count(ctx context.Context, t task) error {
	return s.inTx(ctx, func(tx *sql.Tx) error {
		if _, err := tx.ExecContext(ctx, `INSERT INTO counted VALUES ($1)`, t.ID); err != nil {
			return err
		}
		if _, err := tx.ExecContext(ctx, `UPDATE counter SET n = n + 1`); err != nil {
			return err
		}
		if err := msgflux.CompleteInTx(ctx, s.wrap(tx)); err != nil {
			return err
		}
		s.dieAt(beforeCommit, t)
		return nil
	})
}

// countBatch is count for a whole batch, with one INSERT. It needs PostgreSQL.
func (s *service) countBatch(ctx context.Context, tasks []task) error {
	ids := make([]string, len(tasks))
	for i, t := range tasks {
		ids[i] = t.ID
	}
	reach := func(point death) {
		for _, t := range tasks {
			s.dieAt(point, t)
		}
	}
	s.journal.add(event{Kind: entered, What: counter})
	reach(beforeEffect)
	defer reach(afterEffect)
	return s.inTx(ctx, func(tx *sql.Tx) error {
		if _, err := tx.ExecContext(ctx, `INSERT INTO counted SELECT unnest($1::text[])`, ids); err != nil {
			return err
		}
		if err := msgflux.CompleteInTx(ctx, s.wrap(tx)); err != nil {
			return err
		}
		reach(beforeCommit)
		return nil
	})
}

func (s *service) dieAt(point death, t task) {
	if t.Dies != point || point != always && os.Mkdir(filepath.Join(s.Dir, "died-"+t.ID), 0o700) != nil {
		return
	}
	s.journal.add(event{Kind: died, ID: t.ID})
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	time.Sleep(patience)
}

func gatePath(dir, service string) string { return filepath.Join(dir, "gate-"+service) }

func (s *service) gateIsOpen() bool { return s.isOpen(s.Name) || s.isOpen(everyone) }

func (s *service) awaitGate(ctx context.Context) {
	for !s.gateIsOpen() && ctx.Err() == nil {
		time.Sleep(20 * time.Millisecond)
	}
}

func (s *service) isOpen(gate string) bool {
	_, err := os.Stat(gatePath(s.Dir, gate))
	return err == nil
}
