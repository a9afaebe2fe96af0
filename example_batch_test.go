package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/msgflux-go/msgflux"
)

func ExampleRegisterBatch() {
	ctx := context.Background()
	index := func(_ context.Context, orders []OrderPlaced) error {
		failed := msgflux.BatchErrors{}
		for i, o := range orders {
			if o.ID == "" {
				failed[i] = msgflux.Permanent(errors.New("the order has no id"))
			}
		}
		fmt.Println("indexed", len(orders)-len(failed), "of", len(orders))
		return failed
	}
	bus, err := msgflux.New(msgflux.WithLogger(slog.New(slog.DiscardHandler)))
	exitOn(err)
	exitOn(msgflux.RegisterBatch(bus, "search", msgflux.AtMostOnce, index, msgflux.WithBatch(500, time.Second)))
	exitOn(bus.Start(ctx))

	exitOn(msgflux.PublishBatch(ctx, bus, []OrderPlaced{{ID: "8812"}, {ID: ""}, {ID: "8814"}}))
	exitOn(bus.Shutdown(ctx))
	// Output: indexed 2 of 3
}
