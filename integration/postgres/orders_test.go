package postgres_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// These tests give a consumer its order while other work is under way.

func outcomes(action store.Action, ds ...store.Delivery) (req store.SettleRequest) {
	for _, d := range ds {
		req.Outcomes = append(req.Outcomes, store.Outcome{Lease: d.Lease, Action: action})
	}
	return req
}

// settleDuringLining makes the reader's next claim wait for locks behind a settlement
// that includes a lease with the given token. It returns what that claim got.
func (p pair) settleDuringLining(token int64, req store.SettleRequest) (claimed []store.Delivery) {
	ctx := p.t.Context()
	tx := must(p.pool.Begin(ctx))
	must(tx.Exec(ctx, `SELECT FROM msgflux.deliveries WHERE token = $1 FOR UPDATE`, token))
	errs := make(chan error)
	for i, call := range []func() error{
		func() error { _, err := p.other.Settle(ctx, req); return err },
		func() error { res, err := p.claimOnce(p.reader, 100, 10); claimed = res.Deliveries; return err },
	} {
		go func() { errs <- call() }()
		eventually(p.t, "the call waits for a lock", func() bool {
			return count(p.t, p.pool, `SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'`) > i
		})
	}
	check(p.t, tx.Rollback(ctx))
	check(p.t, <-errs)
	check(p.t, <-errs)
	return claimed
}

func TestAPublishThatWasOpenWhenAnOrderCameJoinsItsLine(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	commit := p.insertOpen("late")
	p.setOrder(store.Ordered)
	must(p.other.Insert(t.Context(), jobs("running")))
	running := p.expect("running")[0]
	commit()
	p.expect()
	p.settle(store.Complete, running)
	p.expect("late")
}

func TestAPublishThatWasOpenWhenAnOrderCameGoesBeforeLaterOnes(t *testing.T) {
	t.Parallel()
	for order, want := range map[store.Order][]string{store.Ordered: {"a", "b"}, store.LatestOnly: {"b"}} {
		p := newPair(t, store.Unordered)
		commit := p.insertOpen("a")
		p.setOrder(order)
		p.expect()
		commit()
		must(p.other.Insert(t.Context(), jobs("b")))
		if ds := must(p.claimOnce(p.reader, 1, 1)).Deliveries; len(ds) > 0 {
			t.Fatalf("under order %d, %s ran before the line was in order", order, ds[0].Message.ID)
		}
		p.expectInTurn(want...)
	}
}

func TestADeliveryThatOutlastsItsSubscriptionIsLinedUp(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	commit := p.insertOpen("a")
	must(p.other.Capabilities().Admin.Unsubscribe(t.Context(), store.UnsubscribeRequest{Consumer: "c", Type: "job"}))
	commit()
	p.setOrder(store.Ordered)
	for token := range int64(5) {
		if len(must(p.claimOnce(p.reader, 1+token, 10)).Deliveries) == 1 {
			return
		}
	}
	t.Error("five claims did not find the delivery")
}

func TestAFailureDuringTheLiningUpKeepsItsPlace(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	must(p.other.Insert(t.Context(), jobs("a")))
	failure := outcomes(store.Fail, must(p.claimOnce(p.other, 1, 1)).Deliveries...)
	failure.Outcomes[0].Delay = time.Hour
	must(p.other.Insert(t.Context(), jobs("b")))
	p.setOrder(store.Ordered)
	if ds := p.settleDuringLining(1, failure); len(ds) > 0 {
		t.Fatalf("%s ran while a waited for its retry", ds[0].Message.ID)
	}
	p.expect()
}

func TestAFailureInTheLastRunOfABacklogKeepsItsPlace(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	const unkeyed = 130 // more than two pages
	for i := range unkeyed {
		must(p.other.Insert(t.Context(), store.InsertRequest{Messages: []store.Message{{ID: fmt.Sprint(i), Type: "job"}}}))
	}
	must(p.other.Insert(t.Context(), jobs("a", "b")))
	held := must(p.claimOnce(p.other, 1, unkeyed+2)).Deliveries
	p.setOrder(store.Ordered)
	must(p.other.Insert(t.Context(), jobs("c")))
	must(p.claimOnce(p.reader, 2, 10))
	must(p.other.Settle(t.Context(), outcomes(store.Complete, held[:unkeyed+1]...)))
	failure := outcomes(store.Fail, held[unkeyed+1])
	failure.Outcomes[0].Delay = time.Hour
	must(p.other.Settle(t.Context(), failure))
	p.expect()
}

func TestTheLiningUpDoesNotDeadlockWithOutcomes(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	must(p.other.Insert(t.Context(), jobs("a", "b", "c")))
	// The tokens fall as the rows rise.
	a, b := must(p.claimOnce(p.other, 2, 1)).Deliveries[0], must(p.claimOnce(p.other, 1, 1)).Deliveries[0]
	p.setOrder(store.Ordered)
	p.settleDuringLining(1, outcomes(store.Release, a, b))
	p.expectInTurn("a", "b", "c")
}

func TestDeliveriesThatVersion1GivesBackOutOfTurnRunInTurn(t *testing.T) {
	t.Parallel()
	for _, order := range []store.Order{store.Ordered, store.LatestOnly} {
		p := newPair(t, store.Unordered)
		must(p.other.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "new"}}}))
		req := jobs("a", "b")
		req.Messages[1].Type = "new" // so that it does not replace the other
		must(p.other.Insert(t.Context(), req))
		p.expect("a", "b")
		p.setOrder(order)
		p.expect()
		// This is what a release does in that version.
		must(p.pool.Exec(t.Context(), `
			UPDATE msgflux.deliveries SET id = -id, state = 0, token = NULL, due = since;
			INSERT INTO msgflux.touched_keys (consumer, keys) SELECT id, '{k}' FROM msgflux.consumers`))
		p.expectInTurn("a", "b")
	}
}
