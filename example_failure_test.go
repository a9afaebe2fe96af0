package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

func ExampleWithRetry() {
	ctx := context.Background()
	charge := func(ctx context.Context, o OrderPlaced) error {
		if d, _ := msgflux.DeliveryFromContext(ctx); d.Attempt < 3 {
			fmt.Println("attempt", d.Attempt, "failed")
			return errors.New("the gateway timed out")
		}
		fmt.Println("charged", o.ID)
		return nil
	}
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtMostOnce, charge, msgflux.WithRetry(5, time.Millisecond)))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	exitOn(bus.Shutdown(ctx))
	// Output:
	// attempt 1 failed
	// attempt 2 failed
	// charged 8812
}

// When a dispatch has used up its retries, a durable message waits in the store
// and is then delivered again.
func ExampleWithRedelivery() {
	ctx := context.Background()
	charged := make(chan int, 1)
	charge := func(ctx context.Context, _ OrderPlaced) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		if d.Attempt < 3 {
			return errors.New("the gateway timed out")
		}
		charged <- d.Attempt
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, charge,
		msgflux.WithRetry(1, time.Millisecond),          // two calls in each dispatch
		msgflux.WithRedelivery(5, 10*time.Millisecond))) // six dispatches, then a dead letter
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	fmt.Println("charged at attempt", <-charged)
	exitOn(bus.Shutdown(ctx))
	// Output: charged at attempt 3
}

// A permanent error skips the retries. This message is dropped; an at-least-once
// one would become a dead letter.
func ExamplePermanent() {
	ctx := context.Background()
	charge := func(context.Context, OrderPlaced) error {
		return msgflux.Permanent(errors.New("the card was declined"))
	}
	bus, err := msgflux.New(msgflux.WithDropHandler(func(_ context.Context, drop msgflux.Drop) {
		fmt.Printf("%s gave up after %d attempt: %v\n", drop.Consumer, drop.Attempt, drop.Err)
	}))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtMostOnce, charge))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	exitOn(bus.Shutdown(ctx))
	// Output: billing gave up after 1 attempt: the card was declined
}

// RetryAfter spends neither a retry nor a redelivery: this consumer has none.
func ExampleRetryAfter() {
	ctx := context.Background()
	sent := make(chan int, 1)
	callPartner := func(ctx context.Context, _ OrderPlaced) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		if d.Attempt == 1 {
			return msgflux.RetryAfter(100*time.Millisecond, errors.New("429 Too Many Requests"))
		}
		sent <- d.Attempt
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "partner", msgflux.AtLeastOnce, callPartner,
		msgflux.WithRetry(0, time.Second), msgflux.WithRedelivery(0, time.Second)))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	fmt.Println("sent at attempt", <-sent)
	exitOn(bus.Shutdown(ctx))
	// Output: sent at attempt 2
}
