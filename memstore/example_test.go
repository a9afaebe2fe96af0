package memstore_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// These are the calls that a bus makes to deliver one message. An application
// only passes the store to msgflux.WithStore.
func Example() {
	ctx, s := context.Background(), memstore.New()

	billing := store.Subscription{Consumer: "billing", Type: "shop.OrderPlaced"}
	if _, err := s.Subscribe(ctx, store.SubscribeRequest{Add: []store.Subscription{billing}}); err != nil {
		log.Fatal(err)
	}
	order := store.Message{ID: "8812", Type: billing.Type, Payload: []byte(`{"total":42}`)}
	if _, err := s.Insert(ctx, store.InsertRequest{Messages: []store.Message{order}}); err != nil {
		log.Fatal(err)
	}

	want := store.Want{Consumer: billing.Consumer, Types: []string{billing.Type}, Limit: 10, MaxBytes: 1 << 20}
	claimed, err := s.Claim(ctx, store.ClaimRequest{Token: 1, Duration: time.Minute, Wants: []store.Want{want}})
	if err != nil {
		log.Fatal(err)
	}
	d := claimed.Deliveries[0]
	fmt.Printf("%s got %s\n", d.Lease.Consumer, d.Message.Payload)

	// The first outcome ends the lease, so its repeat is stale.
	for range 2 {
		settled, err := s.Settle(ctx, store.SettleRequest{Outcomes: []store.Outcome{{Lease: d.Lease, Action: store.Complete}}})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println("stale:", len(settled.Stale))
	}
	// Output:
	// billing got {"total":42}
	// stale: 0
	// stale: 1
}
