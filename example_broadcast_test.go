package msgflux_test

import (
	"context"
	"fmt"
	"sync"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

type PriceChanged struct{ Product string }

// Three buses on one store stand for three replicas, each with a cache of its own.
func ExampleWithGapHandler() {
	ctx, st := context.Background(), memstore.New()
	var forgotten sync.WaitGroup
	var bus *msgflux.Bus
	for range 3 {
		var cache sync.Map
		forget := func(_ context.Context, p PriceChanged) error {
			cache.Delete(p.Product)
			fmt.Println("forgot", p.Product)
			forgotten.Done()
			return nil
		}
		var err error
		bus, err = msgflux.New(msgflux.WithStore(st))
		exitOn(err)
		exitOn(msgflux.Register(bus, "prices-cache", msgflux.Broadcast, forget,
			msgflux.WithGapHandler(func(context.Context) { cache.Clear() })))
		exitOn(bus.Start(ctx))
		defer func(bus *msgflux.Bus) { exitOn(bus.Shutdown(ctx)) }(bus)
	}

	forgotten.Add(3)
	exitOn(bus.Publish(ctx, PriceChanged{"tea"}))
	forgotten.Wait()
	// Output:
	// forgot tea
	// forgot tea
	// forgot tea
}
