package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

// Order is what a customer buys. Card is the payment provider's token.
type Order struct{ ID, Item, Card string }

// MessageKey lets an operator find all of an order's messages by its id.
func (o Order) MessageKey() string { return o.ID }

// The messages.
type (
	OrderPlaced    struct{ Order }
	OrderPaid      struct{ Order }
	ReviewReminder struct{ Order }
)

var errDeclined = errors.New("the card was declined")

// gateway charges a card. It charges once for each order, however often it is asked.
type gateway func(ctx context.Context, o Order) error

// orderBook is the shop's own table.
type orderBook interface {
	// save writes an order's status and runs also, in one transaction.
	save(ctx context.Context, o Order, status string, also func(store.Tx) error) error
}

type shop struct {
	bus         *msgflux.Bus
	orders      orderBook
	charge      gateway
	report      func(orderID, event string) // stands in for mail and statistics
	remindAfter time.Duration
}

func (s *shop) register() error {
	return errors.Join(
		msgflux.Register(s.bus, "analytics", msgflux.AtMostOnce, s.count),
		msgflux.Register(s.bus, "billing", msgflux.AtLeastOnce, s.bill),
		msgflux.Register(s.bus, "shipping", msgflux.AtLeastOnce, s.ship),
		msgflux.Register(s.bus, "reminders", msgflux.AtLeastOnce, s.remind),
	)
}

// place commits the order and its message together, or neither.
func (s *shop) place(ctx context.Context, o Order) error {
	return s.orders.save(ctx, o, "placed", func(tx store.Tx) error {
		return s.bus.Publish(ctx, OrderPlaced{o}, msgflux.InTx(tx))
	})
}

func (s *shop) count(_ context.Context, m OrderPlaced) error {
	s.report(m.ID, "analytics counted it")
	return nil
}

func (s *shop) bill(ctx context.Context, m OrderPlaced) error {
	if err := s.charge(ctx, m.Order); errors.Is(err, errDeclined) {
		return msgflux.Permanent(err)
	} else if err != nil {
		s.report(m.ID, fmt.Sprintf("billing failed: %v", err))
		return err
	}
	s.report(m.ID, "billing charged the card")
	// With an id, a second delivery of OrderPlaced publishes nothing new.
	return s.bus.Publish(ctx, OrderPaid(m), msgflux.WithID("paid-"+m.ID))
}

// ship commits the new status, the reminder and its own completion together, so
// they happen exactly once.
func (s *shop) ship(ctx context.Context, m OrderPaid) error {
	err := s.orders.save(ctx, m.Order, "shipped", func(tx store.Tx) error {
		due := time.Now().Add(s.remindAfter)
		if _, err := s.bus.Schedule(ctx, ReviewReminder(m), due, msgflux.WithID("remind-"+m.ID), msgflux.InTx(tx)); err != nil {
			return err
		}
		return msgflux.CompleteInTx(ctx, tx)
	})
	if err == nil {
		s.report(m.ID, "shipping sent it and set a reminder")
	}
	return err
}

func (s *shop) remind(_ context.Context, m ReviewReminder) error {
	s.report(m.ID, "reminders asked for a review")
	return nil
}

// reviewed cancels an order's reminder, and reports whether one was waiting.
func (s *shop) reviewed(ctx context.Context, orderID string) (bool, error) {
	return s.bus.CancelScheduled(ctx, "remind-"+orderID)
}
