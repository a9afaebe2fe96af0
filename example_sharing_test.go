package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

type Webhook struct {
	Customer string
	Event    int
}

func (w Webhook) MessageTenant() string { return w.Customer }

// One customer's backlog does not delay another customer.
func ExampleFair() {
	ctx := context.Background()
	var sent sync.WaitGroup
	send := func(_ context.Context, w Webhook) error {
		fmt.Println(w.Customer, w.Event)
		sent.Done()
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "webhooks", msgflux.AtLeastOnce, send,
		msgflux.Fair(), msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 1})))
	exitOn(bus.Start(ctx))

	sent.Add(4)
	exitOn(msgflux.PublishBatch(ctx, bus, []Webhook{{"acme", 1}, {"acme", 2}, {"acme", 3}, {"globex", 1}}))
	sent.Wait()
	exitOn(bus.Shutdown(ctx))
	// Output:
	// acme 1
	// globex 1
	// acme 2
	// acme 3
}

func ExampleWithTenantLimit() {
	ctx := context.Background()
	tenants := make(chan string)
	send := func(ctx context.Context, _ OrderPlaced) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		tenants <- d.Tenant
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()))
	exitOn(err)
	exitOn(msgflux.Register(bus, "webhooks", msgflux.AtLeastOnce, send,
		msgflux.WithTenantLimit(msgflux.Limit{Concurrency: 4, PerSecond: 10}), // each customer
		msgflux.WithSharedLimit(msgflux.Limit{Concurrency: 100}),              // all of them together
		msgflux.WithBreaker(5, 30*time.Second)))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}, msgflux.WithTenant("acme")))
	fmt.Println("sent for", <-tenants)
	exitOn(bus.Shutdown(ctx))
	// Output: sent for acme
}

// The partner is down for five calls. No message is given up, although each may fail only once.
func ExampleWithBreaker() {
	ctx := context.Background()
	var calls atomic.Int64
	var sent sync.WaitGroup
	send := func(context.Context, Webhook) error {
		if calls.Add(1) <= 5 {
			return errors.New("connection refused")
		}
		sent.Done()
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
	exitOn(err)
	exitOn(msgflux.Register(bus, "webhooks", msgflux.AtLeastOnce, send,
		msgflux.WithBreaker(2, 100*time.Millisecond), msgflux.WithConcurrency(1),
		msgflux.WithRetry(0, 0), msgflux.WithRedelivery(1, time.Millisecond)))
	exitOn(bus.Start(ctx))

	sent.Add(20)
	exitOn(msgflux.PublishBatch(ctx, bus, make([]Webhook, 20)))
	sent.Wait()
	fmt.Println("20 sent in", calls.Load(), "calls")
	exitOn(bus.Shutdown(ctx))
	// Output: 20 sent in 25 calls
}

// A handler that knows how long its partner will be away says so.
func ExampleUnavailable() {
	ctx := context.Background()
	sent := make(chan int)
	var maintenance atomic.Bool
	maintenance.Store(true)
	send := func(ctx context.Context, _ Webhook) error {
		if maintenance.Swap(false) {
			return msgflux.Unavailable(100*time.Millisecond, errors.New("503 Service Unavailable"))
		}
		d, _ := msgflux.DeliveryFromContext(ctx)
		sent <- d.Attempt
		return nil
	}
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
	exitOn(err)
	exitOn(msgflux.Register(bus, "webhooks", msgflux.AtLeastOnce, send))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, Webhook{"acme", 1}))
	fmt.Println("sent at attempt", <-sent)
	exitOn(bus.Shutdown(ctx))
	// Output: sent at attempt 1
}
