package msgflux_test

import (
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

func ExampleBus_Schedule() {
	type ReminderDue struct{ Order string }
	ctx := context.Background()
	reminded := make(chan string, 1)
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "reminders", msgflux.AtLeastOnce, func(_ context.Context, r ReminderDue) error {
		reminded <- r.Order
		return nil
	}))
	exitOn(bus.Start(ctx))

	due := time.Now().Add(20 * time.Millisecond)
	_, err = bus.Schedule(ctx, ReminderDue{Order: "8812"}, due)
	exitOn(err)

	fmt.Println("reminder for", <-reminded)
	fmt.Println("early:", time.Now().Before(due))
	exitOn(bus.Shutdown(ctx))
	// Output:
	// reminder for 8812
	// early: false
}

// An id made from the order's saves storing the one that Schedule returns.
func ExampleBus_CancelScheduled() {
	type ReminderDue struct{ Order string }
	ctx := context.Background()
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "reminders", msgflux.AtLeastOnce, func(context.Context, ReminderDue) error { return nil }))
	exitOn(bus.Start(ctx))

	_, err = bus.Schedule(ctx, ReminderDue{Order: "8812"}, time.Now().Add(72*time.Hour), msgflux.WithID("remind-8812"))
	exitOn(err)
	stopped, err := bus.CancelScheduled(ctx, "remind-8812")
	exitOn(err)
	fmt.Println("stopped:", stopped)

	stopped, err = bus.CancelScheduled(ctx, "remind-8812")
	exitOn(err)
	fmt.Println("stopped again:", stopped)
	exitOn(bus.Shutdown(ctx))
	// Output:
	// stopped: true
	// stopped again: false
}

func ExampleEvery() {
	type ReportDue struct{ At time.Time }
	type Heartbeat struct{ At time.Time }
	ctx := context.Background()
	beats := make(chan time.Time, 100)
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "reports", msgflux.AtLeastOnce, func(context.Context, ReportDue) error { return nil }))
	exitOn(msgflux.Register(bus, "monitor", msgflux.AtLeastOnce, func(_ context.Context, h Heartbeat) error {
		beats <- h.At
		return nil
	}))

	exitOn(msgflux.Every(bus, "morning-report", "30 6 * * mon-fri", func(due time.Time) ReportDue {
		return ReportDue{At: due}
	}))
	exitOn(msgflux.Every(bus, "heartbeat", "@every 1s", func(due time.Time) Heartbeat {
		return Heartbeat{At: due}
	}))
	exitOn(bus.Start(ctx))

	due := <-beats
	fmt.Println("a heartbeat, early:", time.Now().Before(due))
	exitOn(bus.Shutdown(ctx))
	// Output: a heartbeat, early: false
}
