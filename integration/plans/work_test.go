package plans_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// page is the limit of every call that has one. The smallest ballast fills a page.
const page = 50

// process is a store and an application's connection, which keep their cached plans
// from one round of work to the next.
type process struct {
	*database
	*pgstore.Store
	store.Capabilities
	ctx context.Context
	app *pgxpool.Pool
	// unlucky is a second store, for the claim that fails and so loses its connection.
	unlucky *pgstore.Store
}

func (db *database) open() *pgstore.Store {
	st := must(pgstore.New(db.t.Context(), db.meter.pool(db.t, db.url)))
	db.t.Cleanup(func() { check(db.t, st.Close()) })
	return st
}

func (db *database) start() *process {
	st := db.open()
	return &process{database: db, Store: st, Capabilities: st.Capabilities(), ctx: db.t.Context(), app: db.meter.pool(db.t, db.url), unlucky: db.open()}
}

// work makes the same calls every time, and leaves nothing behind. It returns what
// they cost, and requires that every statement ran.
func (p *process) work() costs {
	p.t.Helper()
	p.rounds++
	check(p.t, p.open().Close())
	p.join()
	p.plainDeliveries()
	p.failedClaim()
	p.keyedDeliveries()
	p.schedules()
	p.transactions()
	p.operate()
	p.actions()
	p.figures()
	p.checksBehindCursors()
	p.purge(30 + 1 + 25 + 11 + 3)
	p.fairDeliveries()
	p.changingShares()
	p.purge(24 + 12)
	p.expiringDeliveries()
	p.batches()
	p.purge(21 + 24)
	p.debouncedDeliveries()
	p.broadcasts()
	p.purge(12 + 13)

	measured := p.meter.take()
	for name := range p.meter.statements {
		if _, ran := measured[name]; unmeasured[name] != "" {
			delete(measured, name)
		} else if !ran {
			p.t.Errorf("%s never ran; add a call that uses it to work", name)
		}
	}
	return measured
}

func (p *process) join() {
	subs := []store.Subscription{{Consumer: "worker", Type: "job"}, {Consumer: "ordered", Type: "event"}, {Consumer: "latest", Type: "value"}}
	p.declare(store.Unordered)
	must(p.Subscribe(p.ctx, store.SubscribeRequest{Add: subs}))
	check(p.t, p.Admin.Announce(p.ctx, store.AnnounceRequest{Process: "p", Serves: subs, Duration: time.Hour}))
}

func (p *process) declare(order store.Order) {
	must(p.Fleet.Declare(p.ctx, store.DeclareRequest{Process: "p", Duration: time.Hour, Asks: map[string]store.Terms{
		"worker": {}, "ordered": {Order: order}, "latest": {Order: store.LatestOnly},
	}}))
}

// messages returns n messages, with four keys and three tenants among them.
func (p *process) messages(typ string, n int) (req store.InsertRequest) {
	for i := range n {
		req.Messages = append(req.Messages, store.Message{
			ID: fmt.Sprint(rand.Int64()), Type: typ, Key: fmt.Sprint(p.rounds, typ, i%4), Tenant: fmt.Sprint("tenant ", i%3),
			Payload: make([]byte, p.payload), Nonce: 1,
		})
	}
	return req
}

func claimOf(consumer, typ string, limit int) store.ClaimRequest {
	return store.ClaimRequest{Token: 1 + rand.Int64N(1<<62), Duration: time.Hour, Wants: []store.Want{
		{Consumer: consumer, Types: []string{typ, "never sent"}, Limit: limit, MaxBytes: 1 << 30},
	}}
}

// take claims exactly n deliveries.
func (p *process) take(consumer, typ string, n int) (ds []store.Delivery) {
	p.t.Helper()
	for len(ds) < n {
		res := must(p.Claim(p.ctx, claimOf(consumer, typ, n-len(ds))))
		if ds = append(ds, res.Deliveries...); len(ds) < n && len(res.More) == 0 {
			p.t.Fatalf("%s got %d deliveries, want %d", consumer, len(ds), n)
		}
	}
	return ds
}

func (p *process) settle(action store.Action, ds ...store.Delivery) {
	p.t.Helper()
	var req store.SettleRequest
	for _, d := range ds {
		o := store.Outcome{Lease: d.Lease, Action: action}
		if action == store.Fail || action == store.Bury {
			o.Error, o.Counts = "boom", store.Counts{Attempts: 1, Failures: 1}
		}
		req.Outcomes = append(req.Outcomes, o)
	}
	if stale := must(p.Settle(p.ctx, req)).Stale; len(stale) > 0 {
		p.t.Fatalf("%d leases were stale", len(stale))
	}
}

func (p *process) plainDeliveries() {
	batch := p.messages("job", 20)
	must(p.Insert(p.ctx, batch))
	must(p.Insert(p.ctx, batch))
	for range 10 {
		must(p.Insert(p.ctx, p.messages("job", 1)))
	}
	ds := append(p.take("worker", "job", 5), p.take("worker", "job", 25)...)
	renew := store.RenewRequest{Duration: time.Hour}
	for _, d := range ds {
		renew.Leases = append(renew.Leases, d.Lease)
	}
	must(p.Renew(p.ctx, renew))
	p.settle(store.Release, ds[:10]...)
	p.settle(store.Fail, ds[10:20]...)
	p.settle(store.Bury, ds[20:]...)
	p.settle(store.Complete, p.take("worker", "job", 20)...)

	var refs []store.DeliveryRef
	for _, d := range must(p.Admin.DeadLetters(p.ctx, store.DeadLettersRequest{Filter: store.DeadFilter{Consumer: "worker"}, Limit: page})) {
		refs = append(refs, d.Ref)
	}
	must(p.Admin.Discard(p.ctx, refs[:5]))
	must(p.Admin.Replay(p.ctx, refs[5:]))
	p.settle(store.Complete, p.take("worker", "job", 5)...)
}

// failedClaim leases a delivery and is then kept from reading it.
func (p *process) failedClaim() {
	must(p.Insert(p.ctx, p.messages("job", 1)))
	blocker := must(p.pool.Begin(p.ctx))
	must(blocker.Exec(p.ctx, `LOCK tx_completions`))
	for !p.meter.has("giveBackSQL") {
		ctx, cancel := context.WithCancel(p.ctx)
		failed := make(chan error)
		claim := claimOf("worker", "job", 1)
		claim.Duration = time.Millisecond // in case it is not given back in time
		var began time.Time
		check(p.t, p.pool.QueryRow(p.ctx, `SELECT clock_timestamp()`).Scan(&began))
		go func() { _, err := p.unlucky.Claim(ctx, claim); failed <- err }()
		eventually(p.t, "the claim waits to read", func() (waits bool) {
			check(p.t, p.pool.QueryRow(p.ctx, `
				SELECT count(*) > 0 FROM pg_stat_activity
				WHERE datname = current_database() AND wait_event = 'relation' AND query_start > $1`, began).Scan(&waits))
			return waits
		})
		cancel()
		<-failed
	}
	check(p.t, blocker.Rollback(p.ctx))
	p.settle(store.Complete, p.take("worker", "job", 1)...)
}

func (p *process) keyedDeliveries() {
	late := must(p.app.Begin(p.ctx))
	_, _, err := must(p.Transactions.Bind(p.Tx(late))).Insert(p.ctx, p.messages("event", 1))
	check(p.t, err)
	must(p.Insert(p.ctx, p.messages("event", 12)))
	running := p.take("ordered", "event", 4)
	p.declare(store.Ordered)
	for len(must(p.Claim(p.ctx, claimOf("ordered", "event", page))).More) > 0 {
		continue
	}
	p.settle(store.Complete, running...)
	for range 2 {
		p.settle(store.Complete, p.take("ordered", "event", 4)...)
	}
	check(p.t, late.Commit(p.ctx))
	p.settle(store.Complete, p.take("ordered", "event", 1)...)

	must(p.Insert(p.ctx, p.messages("value", 12)))
	p.settle(store.Complete, p.take("latest", "value", 4)...)
}

func (p *process) schedules() {
	msgs := p.messages("job", 10).Messages
	for _, m := range msgs {
		must(p.Scheduler.Schedule(p.ctx, store.ScheduleRequest{Message: m, At: time.Now().Add(-2 * time.Hour)}))
	}
	must(p.Scheduler.Cancel(p.ctx, msgs[0].ID))
	must(p.Scheduler.Promote(p.ctx, store.PromoteRequest{Limit: page}))

	name := fmt.Sprint("tick ", p.rounds)
	state := must(p.Periodic.Define(p.ctx, store.DefineRequest{Name: name, Spec: "@hourly", Type: "job"}))
	for fire := (store.FireRequest{Name: name, Due: state.Mark.Add(time.Millisecond), Message: p.messages("job", 1).Messages[0]}); !must(p.Periodic.Fire(p.ctx, fire)).Fired; {
		time.Sleep(time.Millisecond)
	}
	p.settle(store.Complete, p.take("worker", "job", 10)...)
}

func (p *process) transactions() {
	held := p.messages("job", 1)
	must(p.Insert(p.ctx, held))
	d := p.take("worker", "job", 1)[0]

	tx := must(p.app.Begin(p.ctx))
	w := must(p.Transactions.Bind(p.Tx(tx)))
	req := p.messages("job", 1)
	req.Messages, req.KeepReceipt = append(req.Messages, held.Messages...), true
	_, receipt, err := w.Insert(p.ctx, req)
	check(p.t, err)
	later := p.messages("job", 1).Messages[0]
	must(w.Schedule(p.ctx, store.ScheduleRequest{Message: later, At: time.Now().Add(time.Hour)}))
	must(w.Cancel(p.ctx, later.ID))
	must(w.Complete(p.ctx, store.CompleteRequest{Lease: store.Lease{Consumer: "worker", Seq: d.Lease.Seq, Token: d.Lease.Token + 1}}))
	must(w.Complete(p.ctx, store.CompleteRequest{Lease: d.Lease}))
	check(p.t, tx.Commit(p.ctx))
	for must(p.Transactions.Fates(p.ctx, []store.Receipt{receipt}))[0] == store.Undecided {
		time.Sleep(time.Millisecond)
	}
	must(p.Settle(p.ctx, store.SettleRequest{Outcomes: []store.Outcome{{Lease: d.Lease, Action: store.Release}}}))
	p.settle(store.Complete, p.take("worker", "job", 1)...)

	must(p.Admin.Find(p.ctx, store.FindRequest{ID: d.Message.ID, Limit: page}))
	must(p.Admin.Find(p.ctx, store.FindRequest{Key: d.Message.Key, Limit: page}))
}

func (p *process) operate() {
	for _, filter := range []store.DeadFilter{{}, {Consumer: "broken"}, {ID: "no such message"}} {
		first := must(p.Admin.DeadLetters(p.ctx, store.DeadLettersRequest{Filter: filter, Limit: page}))
		if len(first) > 0 {
			must(p.Admin.DeadLetters(p.ctx, store.DeadLettersRequest{Filter: filter, After: first[len(first)-1].Ref, Limit: page}))
		}
	}
	must(p.Admin.Schedules(p.ctx, store.SchedulesRequest{Limit: page}))
	must(p.Admin.SetPaused(p.ctx, "worker", false))
	must(p.Admin.Unsubscribe(p.ctx, store.UnsubscribeRequest{Consumer: "latest"}))
}

// checksBehindCursors makes calls until the store has run its background checks.
func (p *process) checksBehindCursors() {
	eventually(p.t, "the checks behind the cursors run", func() bool {
		must(p.Claim(p.ctx, claimOf("worker", "job", page)))
		must(p.Scheduler.Promote(p.ctx, store.PromoteRequest{Limit: page}))
		return p.meter.has("behindClaimsSQL") && p.meter.has("behindPromotionsSQL")
	})
}

func (p *process) purge(published int) {
	p.t.Helper()
	p.exec(`UPDATE purge_walk SET seq = 0, rest_until = '-infinity'`)
	removed, calls := 0, 0
	for res := (store.PurgeResult{More: true}); res.More; calls++ {
		res = must(p.Purge(p.ctx, store.PurgeRequest{Limit: page, Cursor: res.Cursor}))
		removed += res.Removed
	}
	if removed != published || calls > 3 {
		p.t.Errorf("a purge removed %d messages in %d calls, want %d in 3 at most", removed, calls, published)
	}
}
