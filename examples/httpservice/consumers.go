package main

import (
	"context"
	"errors"
	"log"

	"github.com/msgflux-go/msgflux"
)

// The messages.
type (
	UserSignedUp   struct{ Email string }
	AccountCreated struct{ Email string }
	ReminderDue    struct{ Text string }
)

func register(bus *msgflux.Bus) error {
	createAccount := func(ctx context.Context, u UserSignedUp) error {
		log.Printf("accounts: created %q", u.Email)
		// An id made from this delivery's keeps a redelivery from publishing twice.
		d, _ := msgflux.DeliveryFromContext(ctx)
		return bus.Publish(ctx, AccountCreated(u), msgflux.WithID("account-"+d.ID))
	}
	return errors.Join(
		msgflux.Register(bus, "accounts", msgflux.AtLeastOnce, createAccount),
		msgflux.Register(bus, "welcome", msgflux.AtLeastOnce, welcome),
		msgflux.Register(bus, "reminders", msgflux.AtLeastOnce, remind),
		// The analytics vendor takes 20 calls a second, so a burst fills this channel.
		msgflux.Register(bus, "analytics", msgflux.AtMostOnce, count,
			msgflux.WithRateLimit(20, 1), msgflux.WithChannelCapacity(50)),
	)
}

func welcome(_ context.Context, a AccountCreated) error {
	log.Printf("welcome: mailed %q", a.Email)
	return nil
}

func remind(_ context.Context, r ReminderDue) error {
	log.Printf("reminders: %q", r.Text)
	return nil
}

func count(_ context.Context, u UserSignedUp) error {
	log.Printf("analytics: counted %q", u.Email)
	return nil
}
