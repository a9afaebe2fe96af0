package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
)

// NoWait turns a full channel into an error, for an HTTP handler to answer with 503.
func ExampleNoWait() {
	ctx := context.Background()
	running, resume := make(chan struct{}, 2), make(chan struct{})
	stalled := func(context.Context, OrderPlaced) error {
		running <- struct{}{}
		<-resume
		return nil
	}
	bus, err := msgflux.New()
	exitOn(err)
	exitOn(msgflux.Register(bus, "analytics", msgflux.AtMostOnce, stalled,
		msgflux.WithConcurrency(1), msgflux.WithChannelCapacity(1)))
	exitOn(bus.Start(ctx))
	exitOn(bus.Publish(ctx, OrderPlaced{ID: "1"}))
	<-running
	exitOn(bus.Publish(ctx, OrderPlaced{ID: "2"})) // fills the channel

	err = bus.Publish(ctx, OrderPlaced{ID: "3"}, msgflux.NoWait())
	if errors.Is(err, msgflux.ErrFull) {
		fmt.Println("503 Service Unavailable")
	}

	close(resume)
	exitOn(bus.Shutdown(ctx))
	// Output: 503 Service Unavailable
}

// Message 1 stalls its handler, 2 and 3 fill the channel, and then 4 arrives.
func ExampleWhenFull() {
	type Reading struct{ N int }
	ctx := context.Background()
	for _, mode := range []msgflux.FullMode{msgflux.DropOldest, msgflux.DropNewest, msgflux.DropWrite} {
		var handled []int
		running, resume := make(chan struct{}, 4), make(chan struct{})
		plot := func(_ context.Context, r Reading) error {
			running <- struct{}{}
			<-resume
			handled = append(handled, r.N)
			return nil
		}
		bus, err := msgflux.New()
		exitOn(err)
		exitOn(msgflux.Register(bus, "chart", msgflux.AtMostOnce, plot,
			msgflux.WithConcurrency(1),
			msgflux.WithChannelCapacity(2),
			msgflux.WhenFull(mode),
			msgflux.WithDropHandler(func(_ context.Context, drop msgflux.Drop) {
				fmt.Printf("dropped %s (%s), ", drop.Payload, drop.Reason)
			})))
		exitOn(bus.Start(ctx))

		exitOn(bus.Publish(ctx, Reading{N: 1}))
		<-running
		for n := 2; n <= 4; n++ {
			exitOn(bus.Publish(ctx, Reading{N: n}))
		}
		close(resume)
		exitOn(bus.Shutdown(ctx))
		fmt.Println("handled", handled)
	}
	// Output:
	// dropped {"N":2} (full), handled [1 3 4]
	// dropped {"N":3} (full), handled [1 2 4]
	// dropped {"N":4} (full), handled [1 2 3]
}

func ExampleWithRateLimit() {
	ctx := context.Background()
	callPartner := func(context.Context, OrderPlaced) error { return nil }
	bus, err := msgflux.New()
	exitOn(err)
	// 50 calls a second, one at a time: 20 ms apart.
	exitOn(msgflux.Register(bus, "partner", msgflux.AtMostOnce, callPartner, msgflux.WithRateLimit(50, 1)))
	exitOn(bus.Start(ctx))

	began := time.Now()
	exitOn(msgflux.PublishBatch(ctx, bus, make([]OrderPlaced, 6)))
	exitOn(bus.Shutdown(ctx))
	fmt.Println("six calls took 100 ms or more:", time.Since(began) >= 100*time.Millisecond)
	// Output: six calls took 100 ms or more: true
}
