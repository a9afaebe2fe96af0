package admin_test

import (
	"context"
	"fmt"
	"log"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// shopStore stands for the store of a shop whose billing has given up two orders.
func shopStore() store.Store {
	st := seed.Store{Store: memstore.New()}
	st.Route("billing", "shop.OrderPlaced")
	st.Dead("billing", "payment provider: timeout", seed.Message("m1", "shop.OrderPlaced", "order-8812", `{"total":8450}`))
	st.Dead("billing", "card declined", seed.Message("m2", "shop.OrderPlaced", "order-8813", `{"total":990}`))
	return st
}

func ExampleClient_Replay() {
	ctx, st := context.Background(), shopStore()

	client, err := admin.New(st)
	if err != nil {
		log.Fatal(err)
	}
	filter := admin.DeadFilter{Consumer: "billing", ErrorContains: "timeout"}
	replayed, err := client.Replay(ctx, filter, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(replayed, "replayed")
	// Output: 1 replayed
}

func ExampleClient_Find() {
	client, err := admin.New(shopStore())
	if err != nil {
		log.Fatal(err)
	}
	msgs, _, err := client.Find(context.Background(), admin.Query{Key: "order-8812"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s %s\n", msgs[0].Type, msgs[0].Payload)
	for _, d := range msgs[0].Deliveries {
		fmt.Println(d.Consumer, "is", d.State, "after", d.Errors[0].Error)
	}
	// Output:
	// shop.OrderPlaced {"total":8450}
	// billing is dead after payment provider: timeout
}

func ExampleClient_DeadLetters() {
	client, err := admin.New(shopStore())
	if err != nil {
		log.Fatal(err)
	}
	for page := (admin.Page{Limit: 1}); ; {
		letters, next, err := client.DeadLetters(context.Background(), admin.DeadFilter{Consumer: "billing"}, page)
		if err != nil {
			log.Fatal(err)
		}
		for _, letter := range letters {
			fmt.Println(letter.Key, letter.Failure.Error)
		}
		if next == "" {
			break
		}
		page.Cursor = next
	}
	// Output:
	// order-8812 payment provider: timeout
	// order-8813 card declined
}

func ExampleClient_ResumeTenant() {
	ctx, st := context.Background(), shopStore()
	if err := holdTenants(st, "acme", "globex"); err != nil { // as if their banks were down
		log.Fatal(err)
	}

	client, err := admin.New(st)
	if err != nil {
		log.Fatal(err)
	}
	// Acme says that its bank is back, so there is no need to wait for the next probe.
	if err := client.ResumeTenant(ctx, "billing", "acme"); err != nil {
		log.Fatal(err)
	}
	holds, _, err := client.HeldTenants(ctx, "billing", "", admin.Page{})
	if err != nil {
		log.Fatal(err)
	}
	for _, h := range holds {
		fmt.Println(h.Scope.Tenant, "is still held:", h.Error)
	}
	// Output: globex is still held: 503 Service Unavailable
}

func ExampleClient_Overview() {
	client, err := admin.New(shopStore())
	if err != nil {
		log.Fatal(err)
	}
	overview, err := client.Overview(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	for _, consumer := range overview.Consumers {
		fmt.Println(consumer.Name, consumer.Troubles)
	}
	// Output: billing [dying unserved]
}

func ExampleClient_Erase() {
	client, err := admin.New(shopStore())
	if err != nil {
		log.Fatal(err)
	}
	erased, err := client.Erase(context.Background(), admin.EraseRequest{Key: "order-8812"}, nil)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(erased, "erased")
	// Output: 1 erased
}

func ExampleClient_Cancel() {
	ctx, st := context.Background(), seed.Store{Store: shopStore()}
	st.Publish(seed.Message("m3", "shop.OrderPlaced", "order-8814", `{"total":120}`))

	client, err := admin.New(st)
	if err != nil {
		log.Fatal(err)
	}
	if err := client.Cancel(ctx, "m3", "billing"); err != nil {
		log.Fatal(err)
	}
	fmt.Println(client.RunNow(ctx, "m3", "billing"))
	// Output: admin: nothing to do: message "m3" has already ended as cancelled for "billing"
}

func ExampleClient_Backfill() {
	ctx, st := context.Background(), seed.Store{Store: shopStore()}
	st.Route("search-index", "shop.OrderPlaced") // as its first Start does

	client, err := admin.New(st)
	if err != nil {
		log.Fatal(err)
	}
	queued, next, err := client.Backfill(ctx, admin.BackfillRequest{Consumer: "search-index"}, nil)
	if err != nil {
		log.Fatalf("%v; to continue, set the request's Cursor to %q", err, next)
	}
	fmt.Println(queued, "queued")
	// Output: 2 queued
}
