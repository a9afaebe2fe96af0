package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

type OrderPlaced struct{ ID string }

// exitOn stands in for a program's own error handling.
func exitOn(err error) {
	if err != nil {
		log.Panic(err)
	}
}

// Every consumer of a type gets a copy, each under its own guarantee.
func Example() {
	ctx := context.Background()
	charged, counted := make(chan string, 1), make(chan string, 1)
	charge := func(_ context.Context, o OrderPlaced) error { charged <- o.ID; return nil }
	count := func(_ context.Context, o OrderPlaced) error { counted <- o.ID; return nil }

	st := memstore.New() // in production, pgstore.Open or sqlitestore.Open
	bus, err := msgflux.New(msgflux.WithStore(st))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, charge))
	exitOn(msgflux.Register(bus, "analytics", msgflux.AtMostOnce, count))
	exitOn(bus.Start(ctx))
	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))

	fmt.Println("charged", <-charged)
	fmt.Println("counted", <-counted)
	exitOn(bus.Shutdown(ctx))
	// Output:
	// charged 8812
	// counted 8812
}

// An at-most-once consumer needs no store.
func ExampleRegister_atMostOnce() {
	ctx := context.Background()
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "analytics", msgflux.AtMostOnce, func(_ context.Context, o OrderPlaced) error {
		fmt.Println("counted", o.ID)
		return nil
	}))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	exitOn(bus.Shutdown(ctx)) // drains the channel
	// Output: counted 8812
}

// An at-least-once consumer gets what was published while it was not running,
// even by a process that has none of its code.
func ExampleRegister_atLeastOnce() {
	ctx := context.Background()
	st := memstore.New()
	charged := make(chan string, 1)
	startWorker := func() *msgflux.Bus {
		bus, err := msgflux.New(msgflux.WithStore(st))
		exitOn(err)
		exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(_ context.Context, o OrderPlaced) error {
			charged <- o.ID
			return nil
		}))
		exitOn(bus.Start(ctx))
		return bus
	}
	exitOn(startWorker().Shutdown(ctx)) // its subscription stays in the store

	api, err := msgflux.New(msgflux.WithStore(st))
	exitOn(err)
	exitOn(api.Start(ctx))
	exitOn(api.Publish(ctx, OrderPlaced{ID: "8812"}))
	exitOn(api.Shutdown(ctx))

	worker := startWorker()
	fmt.Println("charged", <-charged)
	exitOn(worker.Shutdown(ctx))
	// Output: charged 8812
}

// A handler publishes the next event with its own context, which continues the
// trace and works even while the bus shuts down.
func ExampleBus_Publish_chaining() {
	type OrderPaid struct{ ID string }
	ctx := context.Background()
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtMostOnce, func(ctx context.Context, o OrderPlaced) error {
		fmt.Println("charged", o.ID)
		return bus.Publish(ctx, OrderPaid(o))
	}))
	exitOn(msgflux.Register(bus, "shipping", msgflux.AtMostOnce, func(_ context.Context, o OrderPaid) error {
		fmt.Println("shipped", o.ID)
		return nil
	}))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	exitOn(bus.Shutdown(ctx))
	// Output:
	// charged 8812
	// shipped 8812
}

func ExamplePublishBatch() {
	ctx := context.Background()
	charged := make(chan string, 3)
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(_ context.Context, o OrderPlaced) error {
		charged <- o.ID
		return nil
	}))
	exitOn(bus.Start(ctx))

	orders := []OrderPlaced{{ID: "1"}, {ID: "2"}, {ID: "3"}}
	exitOn(msgflux.PublishBatch(ctx, bus, orders)) // one commit: all three or none

	for range orders {
		fmt.Println("charged", <-charged)
	}
	exitOn(bus.Shutdown(ctx))
	// Unordered output:
	// charged 1
	// charged 2
	// charged 3
}

// With an id of the caller's, a publish is safe to repeat.
func ExampleWithID() {
	type OrderRefunded struct{ ID string }
	ctx := context.Background()
	handled := make(chan string, 3)
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(_ context.Context, o OrderPlaced) error {
		handled <- o.ID
		return nil
	}, msgflux.WithConcurrency(1)))
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(context.Context, OrderRefunded) error { return nil }))
	exitOn(bus.Start(ctx))

	for _, id := range []string{"8812", "8812", "8813"} {
		exitOn(bus.Publish(ctx, OrderPlaced{ID: id}, msgflux.WithID("placed-"+id)))
	}
	fmt.Println("charged", <-handled, "and", <-handled)

	err = bus.Publish(ctx, OrderRefunded{ID: "8812"}, msgflux.WithID("placed-8812"))
	fmt.Println("refused for another type:", errors.Is(err, msgflux.ErrDuplicate))
	exitOn(bus.Shutdown(ctx))
	// Output:
	// charged 8812 and 8813
	// refused for another type: true
}

func ExampleDeliveryFromContext() {
	ctx := context.Background()
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtMostOnce, func(ctx context.Context, _ OrderPlaced) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		fmt.Printf("%s got %s, attempt %d, for tenant %s\n", d.Consumer, d.ID, d.Attempt, d.Headers["tenant"])
		return nil
	}))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}, msgflux.WithID("placed-8812"), msgflux.WithHeader("tenant", "acme")))
	exitOn(bus.Shutdown(ctx))
	// Output: billing got placed-8812, attempt 1, for tenant acme
}

type InvoiceIssued struct{ Number int }

// MessageType fixes the stored name, so the Go type can be renamed or moved.
func (InvoiceIssued) MessageType() string { return "billing.invoice-issued" }

// A MessageType method chooses the name under which a type is stored.
func Example_messageType() {
	ctx := context.Background()
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "archive", msgflux.AtMostOnce, func(ctx context.Context, _ InvoiceIssued) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		fmt.Println(d.Type)
		return nil
	}))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, InvoiceIssued{Number: 7}))
	exitOn(bus.Shutdown(ctx))
	// Output: billing.invoice-issued
}
