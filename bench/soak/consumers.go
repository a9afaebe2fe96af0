package main

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/ledger"
)

// event is published, and goes to every consumer.
type event struct {
	ID    string
	Round int
	Key   string
	// Failures is how many handler calls fail before one succeeds.
	Failures int
}

func (e event) MessageKey() string { return e.Key }

// reminder is scheduled, and goes to the plain consumer.
type reminder event

// The ledger's names for the types and the consumers.
const (
	eventType    = "event"
	reminderType = "reminder"

	plain    = "plain"
	ordered  = "ordered"
	latest   = "latest"
	inMemory = "in-memory"
)

var promises = []ledger.Consumer{
	{Name: plain},
	{Name: ordered, Types: []string{eventType}, Order: ledger.Ordered},
	{Name: latest, Types: []string{eventType}, Order: ledger.LatestOnly},
	{Name: inMemory, Types: []string{eventType}, AtMostOnce: true},
}

// books passes what the consumers do to the ledger of the current round.
type books struct {
	current atomic.Pointer[round]
	// late counts deliveries whose round has been checked. All that it was owed
	// had come, so these are duplicates or were never confirmed.
	late atomic.Int64
}

func (b *books) register(bus *msgflux.Bus) error {
	remind := func(ctx context.Context, r reminder) error { return b.handle(ctx, event(r)) }
	return errors.Join(
		msgflux.Register(bus, plain, msgflux.AtLeastOnce, b.handle),
		msgflux.Register(bus, plain, msgflux.AtLeastOnce, remind),
		msgflux.Register(bus, ordered, msgflux.AtLeastOnce, b.handle, msgflux.Ordered()),
		msgflux.Register(bus, latest, msgflux.AtLeastOnce, b.handle, msgflux.LatestOnly()),
		msgflux.Register(bus, inMemory, msgflux.AtMostOnce, b.handle, msgflux.WithDropHandler(b.dropped)),
	)
}

func (b *books) handle(ctx context.Context, e event) error {
	select {
	case <-time.After(rand.N(4 * time.Millisecond)):
	case <-ctx.Done():
	}
	d, _ := msgflux.DeliveryFromContext(ctx)
	switch r := b.current.Load(); {
	case ctx.Err() != nil: // order is not promised to a handler that outlives its lease
		return ctx.Err()
	case d.Attempt == 2 && e.Failures > 2:
		panic("panics on purpose")
	case d.Attempt <= e.Failures:
		return errors.New("fails on purpose")
	case r == nil || r.number != e.Round:
		b.late.Add(1)
	default:
		r.ledger.Handled(d.Consumer, e.ID)
	}
	return nil
}

// dropped excuses a loss that the bus has reported. A silent one stays a loss.
func (b *books) dropped(_ context.Context, drop msgflux.Drop) {
	var e event
	if r := b.current.Load(); r != nil && json.Unmarshal(drop.Payload, &e) == nil {
		r.ledger.Excuse(drop.Consumer, e.ID)
	}
}
