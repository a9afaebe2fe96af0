package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
)

const (
	// maxInFlight bounds the operations at once. During an outage they wait, and
	// those that fall due meanwhile are skipped.
	maxInFlight    = 64
	operationLimit = 15 * time.Second
	busyKeys       = 200
)

// load starts operations at a fixed rate, and returns when the last has ended.
// An operation's error is no failure: it leaves its messages unconfirmed.
func (r *round) load(ctx context.Context, f *fleet, length time.Duration, rate int) error {
	var inFlight errgroup.Group
	inFlight.SetLimit(maxInFlight)
	start := time.Now()
	for due := start; due.Sub(start) < length && ctx.Err() == nil; due = due.Add(time.Second / time.Duration(rate)) {
		time.Sleep(time.Until(due))
		inFlight.TryGo(func() error {
			limited, cancel := context.WithTimeout(ctx, operationLimit)
			defer cancel()
			r.operate(limited, f.anyReplica())
			return ctx.Err()
		})
	}
	return inFlight.Wait()
}

func (r *round) operate(ctx context.Context, on *replica) {
	switch percent := rand.N(100); {
	case percent < 70:
		events := r.begin(eventType, "single", 1)
		r.conclude(events, on.bus.Publish(ctx, events[0]))
	case percent < 75:
		events := r.begin(eventType, "batch", 20)
		r.conclude(events, msgflux.PublishBatch(ctx, on.bus, events))
	case percent < 88:
		r.transact(ctx, on, percent < 85)
	default:
		r.schedule(ctx, on, percent < 94)
	}
}

func (r *round) transact(ctx context.Context, on *replica, commit bool) {
	tx, err := on.pool.Begin(ctx)
	if err != nil {
		return
	}
	defer func() { _ = tx.Rollback(ctx) }() // if this fails, so has the connection
	events := r.begin(eventType, "tx", 2)
	for _, e := range events {
		if on.bus.Publish(ctx, e, msgflux.InTx(on.store.Tx(tx))) != nil {
			commit = false
			break
		}
	}
	if commit {
		r.conclude(events, tx.Commit(ctx))
	} else {
		r.ledger.Refuse(ids(events)...)
	}
}

// schedule sets a reminder so close that a cancellation often races with it.
func (r *round) schedule(ctx context.Context, on *replica, cancel bool) {
	events := r.begin(reminderType, "schedule", 1)
	id, err := on.bus.Schedule(ctx, reminder(events[0]), time.Now().Add(rand.N(200*time.Millisecond)))
	r.conclude(events, err)
	if err != nil || !cancel {
		return
	}
	time.Sleep(rand.N(100 * time.Millisecond))
	if stopped, err := on.bus.CancelScheduled(ctx, id); err != nil {
		r.ledger.Doubt(events[0].ID)
	} else if stopped {
		r.ledger.Refuse(events[0].ID)
	}
}

// begin makes the messages of one publish, and tells the ledger. Their ids say how
// they were sent, for whoever reads a failure.
func (r *round) begin(typ, how string, n int) []event {
	events, entries := make([]event, n), make([]ledger.Message, n)
	for i := range events {
		e := event{ID: fmt.Sprintf("%s-%d.%d", how, r.number, r.made.Add(1)), Round: r.number}
		switch percent := rand.N(100); {
		case typ == reminderType || percent < 10:
		case percent < 30:
			e.Key = e.ID // a key that is used once must leave nothing behind
		default:
			e.Key = strconv.Itoa(rand.N(busyKeys))
		}
		if rand.N(100) < 3 {
			e.Failures = 1 + rand.N(4) // one is cured by a retry, more by a redelivery
		}
		events[i], entries[i] = e, ledger.Message{ID: e.ID, Type: typ, Key: e.Key}
	}
	r.ledger.Begin(entries...)
	return events
}

// conclude records how a publish ended. One that failed may be stored all the
// same, but its copies in memory are not owed.
func (r *round) conclude(events []event, err error) {
	if err == nil {
		r.ledger.Confirm(ids(events)...)
		return
	}
	for _, e := range events {
		r.ledger.Excuse(inMemory, e.ID)
	}
}

func ids(events []event) []string {
	ids := make([]string, len(events))
	for i, e := range events {
		ids[i] = e.ID
	}
	return ids
}
