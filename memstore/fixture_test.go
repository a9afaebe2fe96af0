package memstore_test

import (
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

const (
	consumer = "billing"
	typ      = "shop.OrderPlaced"
	lease    = 30 * time.Second
)

// fixture is a store with one subscription.
type fixture struct {
	*memstore.Store
	tb     testing.TB
	tokens *int64
}

func newFixture(tb testing.TB) fixture {
	f := fixture{memstore.New(), tb, new(int64)}
	_, err := f.Subscribe(tb.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: consumer, Type: typ}}})
	f.check(err)
	return f
}

func message(id, key string) store.Message { return store.Message{ID: id, Type: typ, Key: key} }

func (f fixture) check(err error) {
	if err != nil {
		f.tb.Helper()
		f.tb.Fatal(err)
	}
}

func (f fixture) order(order store.Order) {
	f.check(f.Capabilities().Keys.SetOrders(f.tb.Context(), map[string]store.Order{consumer: order}))
}

func (f fixture) insert(msgs ...store.Message) {
	_, err := f.Insert(f.tb.Context(), store.InsertRequest{Messages: msgs})
	f.check(err)
}

func (f fixture) claim(limit int) []store.Delivery { return f.claimResult(limit).Deliveries }

func (f fixture) claimResult(limit int) store.ClaimResult {
	*f.tokens++
	res, err := f.Claim(f.tb.Context(), store.ClaimRequest{
		Token: *f.tokens, Duration: lease,
		Wants: []store.Want{{Consumer: consumer, Types: []string{typ}, Limit: limit, MaxBytes: 1 << 20}},
	})
	f.check(err)
	return res
}

func (f fixture) settle(d store.Delivery, action store.Action, delay time.Duration) {
	_, err := f.Settle(f.tb.Context(), store.SettleRequest{Outcomes: []store.Outcome{{Lease: d.Lease, Action: action, Delay: delay}}})
	f.check(err)
}

func (f fixture) purge(olderThan time.Duration) int {
	res, err := f.Purge(f.tb.Context(), store.PurgeRequest{OlderThan: olderThan, Limit: 100})
	f.check(err)
	return res.Removed
}

func (f fixture) find(id string) []store.MessageStatus {
	found, err := f.Capabilities().Admin.Find(f.tb.Context(), store.FindRequest{ID: id, Limit: 1})
	f.check(err)
	return found
}
