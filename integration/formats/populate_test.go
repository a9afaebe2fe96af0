package formats_test

import (
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/store"
)

// ages outlasts this test.
const ages = 250 * 365 * 24 * time.Hour

var (
	filler    = strings.Repeat("squeeze me ", 1000)
	farFuture = time.Date(9000, time.January, 1, 0, 0, 0, 0, time.UTC)
)

// author fills a store. A real bus writes the messages; it has no consumers, so
// that the author can play their part and leave each delivery where it likes.
type author struct {
	t *testing.T
	database
	caps  store.Capabilities
	bus   *msgflux.Bus
	token int64
}

func populate(t *testing.T, d database) {
	ctx := t.Context()
	a := &author{t: t, database: d, caps: d.store.Capabilities()}
	_, err := a.caps.Fleet.Declare(ctx, store.DeclareRequest{Process: "author", Duration: time.Minute, Asks: map[string]store.Terms{
		"ordered": {Order: store.Ordered}, "latest": {Order: store.LatestOnly}, "plain": {Retention: ages},
	}})
	check(t, err)
	_, err = a.caps.Periodic.Define(ctx, store.DefineRequest{Name: "owned", Spec: "never", Type: "tick"})
	check(t, err)
	a.subscribe("plain", "parcel")
	a.subscribe("plain", "tick")
	a.subscribe("ordered", "step")
	a.subscribe("latest", "level")
	a.subscribe("paused", "note")
	a.bus, err = msgflux.New(msgflux.WithStore(d.store))
	check(t, err)
	check(t, defineYearly(a.bus))
	startBus(t, a.bus)

	a.tried()
	a.keyed()
	a.untried()
	a.scheduled()
	_, err = a.caps.Admin.SetPaused(ctx, "paused", true)
	check(t, err)
	a.publish(note{Label: "paused"}, "paused")
	check(t, a.bus.Shutdown(ctx))
}

func (a *author) tried() {
	ctx := a.t.Context()
	a.publish(parcel{Label: "leased"}, "leased")
	a.claim("plain", "parcel", ages)

	for _, id := range []string{"completed", "completed-late", "completed-in-tx", "lapsed", "failed-due", "failed-later", "dead", "discarded"} {
		a.publish(parcel{Label: id}, id)
	}
	leases := a.claim("plain", "parcel", time.Minute)
	once, often := store.Counts{Attempts: 1}, store.Counts{Attempts: 4, Failures: 1}
	a.settle(
		store.Outcome{Lease: leases["completed"], Action: store.Complete, Counts: once},
		store.Outcome{Lease: leases["completed-late"], Action: store.Complete, Counts: often},
		store.Outcome{Lease: leases["failed-due"], Action: store.Fail, Counts: often, Delay: time.Minute, Error: "try again"},
		store.Outcome{Lease: leases["failed-later"], Action: store.Fail, Counts: often, Delay: ages, Error: "not for ages"},
		store.Outcome{Lease: leases["dead"], Action: store.Bury, Counts: often, Error: "it's « broken »"},
		store.Outcome{Lease: leases["discarded"], Action: store.Bury, Counts: often, Error: "hopeless"},
	)
	_, err := a.caps.Admin.Discard(ctx, []store.DeliveryRef{{Seq: leases["discarded"].Seq, Consumer: "plain"}})
	check(a.t, err)

	// No outcome follows, as if the process had died straight after this commit.
	a.inTx(func(tx store.Tx) {
		w, err := a.caps.Transactions.Bind(tx)
		check(a.t, err)
		_, err = w.Complete(ctx, store.CompleteRequest{Lease: leases["completed-in-tx"], Counts: once})
		check(a.t, err)
	})
}

func (a *author) keyed() {
	for _, id := range []string{"a1", "b1", "a2", "b2", "b3"} {
		a.publish(step{Label: id}, id, msgflux.WithKey(id[:1]))
	}
	leases, counts := a.claim("ordered", "step", time.Minute), store.Counts{Attempts: 1, Failures: 1}
	a.settle(
		store.Outcome{Lease: leases["a1"], Action: store.Bury, Counts: counts, Error: "holds its key"},
		store.Outcome{Lease: leases["b1"], Action: store.Fail, Counts: counts, Delay: time.Minute, Error: "try again"},
	)

	for _, id := range []string{"superseded", "newest"} {
		a.publish(level{Label: id}, id, msgflux.WithKey("sku"))
	}
	a.settle(store.Outcome{Lease: a.claim("latest", "level", time.Minute)["newest"], Action: store.Release})
}

func (a *author) untried() {
	a.publish(parcel{Label: "pending"}, "pending")
	a.publish(parcel{Label: "compressed", Filler: filler}, "compressed")
	a.publish(parcel{Label: "headers"}, "headers", msgflux.WithHeader("tenant", "café"), msgflux.WithKey("clé"))
	a.inTx(func(tx store.Tx) { a.publish(parcel{Label: "published-in-tx"}, "published-in-tx", msgflux.InTx(tx)) })
	check(a.t, msgflux.PublishBatch(a.t.Context(), a.bus, []parcel{{Label: "batch-1"}, {Label: "batch-2"}, {Label: "batch-3"}}))

	a.subscribe("second", "parcel")
	a.publish(parcel{Label: "half-done"}, "half-done")
	a.settle(store.Outcome{Lease: a.claim("second", "parcel", time.Minute)["half-done"], Action: store.Complete, Counts: store.Counts{Attempts: 1}})
}

func (a *author) scheduled() {
	soon := time.Now().Add(time.Hour)
	for id, at := range map[string]time.Time{"scheduled-due": soon, "cancelled": soon, "scheduled-later": farFuture} {
		_, err := a.bus.Schedule(a.t.Context(), parcel{Label: id}, at, msgflux.WithID(id))
		check(a.t, err)
	}
	_, err := a.bus.CancelScheduled(a.t.Context(), "cancelled")
	check(a.t, err)
}

func (a *author) subscribe(consumer, msgType string) {
	_, err := a.store.Subscribe(a.t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: consumer, Type: msgType}}})
	check(a.t, err)
}

func (a *author) publish(msg any, id string, opts ...msgflux.PublishOption) {
	check(a.t, a.bus.Publish(a.t.Context(), msg, append(opts, msgflux.WithID(id))...))
}

// claim leases all that a consumer has due, by message id.
func (a *author) claim(consumer, msgType string, d time.Duration) map[string]store.Lease {
	a.token++
	res, err := a.store.Claim(a.t.Context(), store.ClaimRequest{
		Token: a.token, Duration: d, Wants: []store.Want{{Consumer: consumer, Types: []string{msgType}, Limit: 100, MaxBytes: 1 << 20}},
	})
	check(a.t, err)
	leases := map[string]store.Lease{}
	for _, d := range res.Deliveries {
		leases[d.Message.ID] = d.Lease
	}
	return leases
}

func (a *author) settle(outcomes ...store.Outcome) {
	res, err := a.store.Settle(a.t.Context(), store.SettleRequest{Outcomes: outcomes})
	if err != nil || len(res.Stale) > 0 {
		a.t.Fatalf("settle: stale %v, error %v", res.Stale, err)
	}
}

func (a *author) inTx(work func(store.Tx)) {
	tx, err := a.db.Begin()
	check(a.t, err)
	defer func() { _ = tx.Rollback() }()
	work(a.wrap(tx))
	check(a.t, tx.Commit())
}
