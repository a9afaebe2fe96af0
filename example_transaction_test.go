package msgflux_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

// A message is delivered only if its transaction commits. With a database the
// transaction is your own, wrapped by the store: InTx(st.Tx(tx)).
func ExampleInTx() {
	ctx := context.Background()
	st := memstore.New()
	charged := make(chan string, 2)
	bus, err := msgflux.New(msgflux.WithStore(st))
	exitOn(err)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(_ context.Context, o OrderPlaced) error {
		charged <- o.ID
		return nil
	}))
	exitOn(bus.Start(ctx))

	tx := st.Begin()
	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8811"}, msgflux.InTx(tx)))
	exitOn(tx.Rollback())

	tx = st.Begin()
	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}, msgflux.InTx(tx)))
	exitOn(tx.Commit())

	fmt.Println("charged", <-charged)
	exitOn(bus.Shutdown(ctx))
	fmt.Println("others charged:", len(charged))
	// Output:
	// charged 8812
	// others charged: 0
}

// The handler's first try fails before its commit, so only the second publishes.
func ExampleCompleteInTx() {
	type OrderPaid struct{ Attempt int }
	ctx := context.Background()
	st := memstore.New()
	bus, err := msgflux.New(msgflux.WithStore(st), msgflux.WithRedelivery(3, time.Millisecond))
	exitOn(err)

	charge := func(ctx context.Context, _ OrderPlaced) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		tx := st.Begin()
		defer func() { _ = tx.Rollback() }()
		if err := bus.Publish(ctx, OrderPaid{Attempt: d.Attempt}, msgflux.InTx(tx)); err != nil {
			return err
		}
		if err := msgflux.CompleteInTx(ctx, tx); err != nil {
			return err
		}
		if d.Attempt == 1 {
			return errors.New("the connection broke")
		}
		return tx.Commit()
	}
	paid := make(chan OrderPaid, 2)
	exitOn(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, charge))
	exitOn(msgflux.Register(bus, "shipping", msgflux.AtLeastOnce, func(_ context.Context, p OrderPaid) error {
		paid <- p
		return nil
	}))
	exitOn(bus.Start(ctx))

	exitOn(bus.Publish(ctx, OrderPlaced{ID: "8812"}))
	fmt.Println("paid by attempt", (<-paid).Attempt)
	exitOn(bus.Shutdown(ctx))
	// Output: paid by attempt 2
}
