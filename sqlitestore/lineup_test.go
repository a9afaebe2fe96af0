package sqlitestore_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Orders come and go over deliveries in every state. Under an order no key may be
// claimed while it is leased, and in the end nothing may be stuck in a line.
func TestChangesOfOrderStrandNothing(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	caps := st.Capabilities()
	seeds := uint64(60)
	if testing.Short() {
		seeds = 10
	}
	for seed := range seeds {
		random := rand.New(rand.NewPCG(seed, 0))
		order, published := store.Unordered, 0
		var held []store.Delivery
		take := func(limit int) {
			for _, d := range claim(t, st, limit) {
				held = slices.DeleteFunc(held, func(h store.Delivery) bool { return h.Lease.Seq == d.Lease.Seq })
				if order != store.Unordered && slices.ContainsFunc(held, func(h store.Delivery) bool { return h.Message.Key == d.Message.Key }) {
					t.Fatalf("seed %d: %s was claimed while its key was leased", seed, d.Message.ID)
				}
				held = append(held, d)
			}
		}
		// A dead letter from a time without an order lines up when it is replayed.
		replay := func(limit int) {
			for _, dead := range must(t, caps.Admin.DeadLetters, store.DeadLettersRequest{Limit: limit}) {
				must(t, caps.Admin.Replay, []store.DeliveryRef{dead.Ref})
			}
		}
		declare := func() {
			must(t, caps.Fleet.Declare, store.DeclareRequest{Process: "p", Duration: time.Hour, Asks: map[string]store.Terms{consumer: {Order: order}}})
		}
		declare()
		for range 60 {
			switch n := random.IntN(12); {
			case n < 2:
				must(t, st.Insert, batch(3, func(int) string { return fmt.Sprint(random.IntN(2)) }))
				published += 3
			case n < 4:
				take(1 + random.IntN(4))
			case n < 5:
				replay(1)
			case n < 6:
				order = store.Order(random.IntN(4) * random.IntN(2))
				declare()
			case len(held) > 0:
				i := random.IntN(len(held))
				if n == 6 { // the lease lapses
					must(t, st.Renew, store.RenewRequest{Leases: []store.Lease{held[i].Lease}, Duration: -time.Second})
				} else {
					settle(t, st, store.Action(1+random.IntN(4)), 1, held[i:i+1])
				}
				held = slices.Delete(held, i, i+1)
			}
		}
		replay(published + 1)
		for take(100); len(held) > 0; take(100) {
			settle(t, st, store.Complete, 1, held)
			held = nil
		}
		if removed := purgeAll(t, st, 0); removed != published {
			t.Fatalf("seed %d: %d of %d messages finished", seed, removed, published)
		}
	}
}

func TestAFirstFromAnEarlierOrderWaitsForALatecomersLease(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	setOrder := func(order store.Order) {
		check(t, st.Capabilities().Keys.SetOrders(t.Context(), map[string]store.Order{consumer: order}))
	}
	for _, order := range []store.Order{store.Ordered, store.Unordered} {
		setOrder(order)
		must(t, st.Insert, batch(1, func(int) string { return "key" }))
	}
	held := claim(t, st, 2)
	setOrder(store.Ordered)
	settle(t, st, store.Fail, 1, held[:1])
	wantIDs(t, claim(t, st, 2))
	settle(t, st, store.Release, 0, held[1:])
	wantIDs(t, claim(t, st, 2), held[0].Message.ID)
}
