// Quickstart publishes messages to a consumer in memory. It needs no store.
//
//	go run ./examples/quickstart
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/msgflux-go/msgflux"
)

// UserSignedUp is a message: any value that encoding/json round-trips.
type UserSignedUp struct{ Email string }

func welcome(_ context.Context, user UserSignedUp) error {
	fmt.Println("welcome,", user.Email)
	return nil
}

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	bus, err := msgflux.New()
	if err != nil {
		return err
	}
	if err := msgflux.Register(bus, "welcome", msgflux.AtMostOnce, welcome); err != nil {
		return err
	}
	if err := bus.Start(ctx); err != nil {
		return err
	}
	if err := bus.Publish(ctx, UserSignedUp{Email: "ada@example.com"}); err != nil {
		return err
	}
	return bus.Shutdown(ctx) // waits until the message has been handled
}
