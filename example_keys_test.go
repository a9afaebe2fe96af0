package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

// A cancellation waits for the order before it, although that one needs a retry.
func ExampleOrdered() {
	type OrderCancelled struct{ ID string }
	ctx := context.Background()
	steps := make(chan string, 3)
	reserve := func(ctx context.Context, o OrderPlaced) error {
		if d, _ := msgflux.DeliveryFromContext(ctx); d.Attempt == 1 {
			steps <- "could not reserve " + o.ID
			return errors.New("the warehouse is busy")
		}
		steps <- "reserved " + o.ID
		return nil
	}
	release := func(_ context.Context, o OrderCancelled) error {
		steps <- "released " + o.ID
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()), msgflux.WithRetry(3, 10*time.Millisecond))
	exitOn(err)
	exitOn(msgflux.Register(bus, "warehouse", msgflux.AtLeastOnce, reserve, msgflux.Ordered()))
	exitOn(msgflux.Register(bus, "warehouse", msgflux.AtLeastOnce, release, msgflux.Ordered()))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}, msgflux.WithKey("order-8812")))
	exitOn(bus.Publish(ctx, OrderCancelled{ID: "8812"}, msgflux.WithKey("order-8812")))

	for range 3 {
		fmt.Println(<-steps)
	}
	exitOn(bus.Shutdown(ctx))
	// Output:
	// could not reserve 8812
	// reserved 8812
	// released 8812
}

type StockCounted struct {
	SKU  string
	Left int
}

// MessageKey saves passing WithKey to every publish.
func (s StockCounted) MessageKey() string { return s.SKU }

// Of the values that arrive while the handler is busy, only the last runs.
func ExampleLatestOnly() {
	ctx := context.Background()
	running, resume := make(chan struct{}, 5), make(chan struct{})
	show := func(_ context.Context, s StockCounted) error {
		running <- struct{}{}
		<-resume
		fmt.Println(s.SKU, "left:", s.Left)
		return nil
	}
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "storefront", msgflux.AtMostOnce, show, msgflux.LatestOnly()))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, StockCounted{SKU: "teapot", Left: 5}))
	<-running
	for left := 4; left >= 1; left-- {
		exitOn(bus.Publish(ctx, StockCounted{SKU: "teapot", Left: left}))
	}
	close(resume)
	exitOn(bus.Shutdown(ctx))
	// Output:
	// teapot left: 5
	// teapot left: 1
}

// A burst of changes is shown once, when it is over.
func ExampleDebounce() {
	ctx := context.Background()
	show := func(_ context.Context, s StockCounted) error {
		fmt.Println(s.SKU, "left:", s.Left)
		return nil
	}
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "storefront", msgflux.AtMostOnce, show, msgflux.Debounce(5*time.Second, time.Minute)))
	exitOn(bus.Start(ctx))

	for left := 5; left >= 1; left-- {
		exitOn(bus.Publish(ctx, StockCounted{SKU: "teapot", Left: left}))
	}
	exitOn(bus.Shutdown(ctx)) // it runs what is waiting in memory
	// Output: teapot left: 1
}

func ExampleWithTTL() {
	type LoginCode struct{ Phone, Code string }
	ctx := context.Background()
	lifetime := make(chan time.Duration)
	text := func(ctx context.Context, _ LoginCode) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		lifetime <- d.ExpiresAt.Sub(d.DueAt)
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "sms", msgflux.AtLeastOnce, text))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, LoginCode{Phone: "555-0100", Code: "490117"}, msgflux.WithTTL(5*time.Minute)))
	fmt.Println("sent, and good for", <-lifetime)
	exitOn(bus.Shutdown(ctx))
	// Output: sent, and good for 5m0s
}
