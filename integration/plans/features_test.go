package plans_test

import (
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

func (p *process) subscribe(consumer, typ string) {
	must(p.Subscribe(p.ctx, store.SubscribeRequest{Add: []store.Subscription{{Consumer: consumer, Type: typ}}}))
}

// expire inserts n messages that expire at once and one that lives, and claims past them.
func (p *process) expire(n int) {
	p.t.Helper()
	req := p.messages("code", n+1)
	for i := range req.Messages {
		req.Messages[i].TTL = time.Microsecond
	}
	req.Messages[n].TTL = time.Hour
	must(p.Insert(p.ctx, req))
	p.settle(store.Complete, p.take("worker", "code", 1)...)
}

func (p *process) expiringDeliveries() {
	p.subscribe("worker", "code")
	p.expire(20)
}

// batches claims by turn and by due time. It completes each claim in a transaction, and
// tries that twice, so that the second has something to undo.
func (p *process) batches() {
	for _, share := range []store.Share{{Fair: true}, {Consumer: fairShare.Consumer}} {
		check(p.t, p.Sharing.SetShares(p.ctx, map[string]store.Share{"fickle": share}))
		must(p.Insert(p.ctx, p.messages("call", 12)))
		var reqs []store.CompleteRequest
		var outcomes []store.Outcome
		for len(reqs) < 12 {
			claim := claimOf("fickle", "call", page)
			claim.Wants[0].Batch = 3
			for _, d := range must(p.Claim(p.ctx, claim)).Deliveries {
				reqs = append(reqs, store.CompleteRequest{Lease: d.Lease})
				outcomes = append(outcomes, store.Outcome{Lease: d.Lease, Action: store.Fail, Counts: store.Counts{Failures: 1}})
			}
		}
		check(p.t, pgx.BeginFunc(p.ctx, p.app, func(tx pgx.Tx) error {
			for _, some := range [][]store.CompleteRequest{reqs[:1], reqs, reqs[1:]} {
				must(p.BatchCompleter.CompleteAll(p.ctx, p.Tx(tx), some))
			}
			return nil
		}))
		if stale := must(p.Settle(p.ctx, store.SettleRequest{Outcomes: outcomes})).Stale; len(stale) != 12 {
			p.t.Fatalf("%d of 12 completed deliveries were stale", len(stale))
		}
	}
}

func (p *process) debouncedDeliveries() {
	p.subscribe("latest", "value")
	check(p.t, p.Debouncer.SetDebounces(p.ctx, map[string]store.Debounce{"latest": {Quiet: time.Microsecond, MaxWait: time.Second}}))
	must(p.Insert(p.ctx, p.messages("value", 12)))
	p.settle(store.Complete, p.take("latest", "value", 4)...)
}

// listen returns a function that reads n broadcasts, in small pages.
func (p *process) listen() func(n int) {
	must(p.Subscribe(p.ctx, store.SubscribeRequest{AddBroadcast: []store.Subscription{{Consumer: "cache", Type: "news"}}}))
	req := store.ReadRequest{Types: []string{"news", "never sent"}, Limit: 5, MaxBytes: 1 << 30}
	read := func(n int) {
		p.t.Helper()
		for res := (store.ReadResult{More: true}); res.More; {
			res = must(p.Broadcasts.Read(p.ctx, req))
			req.Cursor, n = res.Cursor, n-len(res.Broadcasts)
		}
		if n != 0 {
			p.t.Fatalf("a reader got %d broadcasts too few", n)
		}
	}
	read(0)
	return read
}

func (p *process) broadcasts() {
	read := p.listen()
	p.noteTheLog()
	late := must(p.app.Begin(p.ctx))
	_, _, err := must(p.Transactions.Bind(p.Tx(late))).Insert(p.ctx, p.messages("news", 1))
	check(p.t, err)
	must(p.Insert(p.ctx, p.messages("news", 11)))
	read(11)
	check(p.t, late.Commit(p.ctx))
	must(p.Scheduler.Schedule(p.ctx, store.ScheduleRequest{Message: p.messages("news", 1).Messages[0], At: time.Now().Add(-time.Hour)}))
	must(p.Scheduler.Promote(p.ctx, store.PromoteRequest{Limit: page}))
	read(2)
	p.exec(`UPDATE broadcast_purge SET high = pg_snapshot_xmax(pg_current_snapshot()), at = now() - interval '1 hour'`)
}

// noteTheLog makes the next purge of the log start after the ballast.
func (p *process) noteTheLog() {
	p.exec(`DELETE FROM broadcast_purge;
		INSERT INTO broadcast_purge (low, high, at, database)
		SELECT pg_current_xact_id(), pg_current_xact_id(), now(), current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time())`)
}

func TestExpiredRunsAndOldBroadcastsCostNothingUnderAnOldSnapshot(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, 20)
	p := db.start()
	p.subscribe("worker", "code")
	read := p.listen()
	p.noteTheLog()
	round := func() costs {
		db.meter.take()
		p.expire(1)
		must(p.Insert(p.ctx, p.messages("news", 5)))
		read(5)
		p.exec(`UPDATE broadcast_purge SET high = pg_snapshot_xmax(pg_current_snapshot()), at = now() - interval '1 hour'`)
		must(p.Purge(p.ctx, store.PurgeRequest{OlderThan: time.Hour, Limit: page}))
		p.noteTheLog()
		return db.meter.take()
	}
	round()
	base := round()

	snapshot := must(db.pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead}))
	defer func() { check(t, snapshot.Rollback(t.Context())) }()
	must(snapshot.Exec(t.Context(), `SELECT count(*) FROM deliveries`))
	db.add(large, ballast["broadcasts that have been read"]+`;
		INSERT INTO deliveries (seq, mask, consumer, due, since, size, state, type, expires) SELECT seq, 1, WORKER, now(), now(), 1, 0, 'code', now() FROM new`)
	db.exec(`DELETE FROM broadcasts; DELETE FROM deliveries`)
	read(0)
	eventually(t, "the dead rows cost nothing", func() bool {
		now := round()
		return !slices.ContainsFunc([]string{"expireSQL", "readLogSQL", "purgeLogSQL"}, func(name string) bool {
			got, want := now[name].buffers, base[name].buffers
			t.Logf("%s takes %.0f buffers, against %.0f", name, got, want)
			return got == 0 || got > 2*want+30
		})
	})
}

// The statements within the SQL function are measured together.
func TestTheSQLFunctionCostsTheSameWithPlansCachedOnEmptyTables(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, 20)
	p := db.start()
	p.subscribe("worker", "news")
	p.listen()
	db.exec(`VACUUM ANALYZE`)
	conn := must(pgx.Connect(t.Context(), db.url))
	defer func() { check(t, conn.Close(t.Context())) }()
	measure := func() (buffers float64) {
		for range 3 { // the last round reads no catalogs
			var reports []struct{ Plan planNode }
			check(t, conn.QueryRow(t.Context(), `
				EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON)
				SELECT msgflux.publish('news', '1', opts::jsonb) FROM unnest(ARRAY['{}', '{"id": "again"}', '{"at": "2001-01-01T00:00:00Z"}']) opts`).Scan(&reports))
			buffers = reports[0].Plan.Hit + reports[0].Plan.Read
		}
		return buffers
	}
	base := measure()
	db.add(large, ballast["another consumer's backlog"], ballast["broadcasts that have been read"])
	if got := measure(); base == 0 || got > 2*base+30 {
		t.Errorf("three calls took %.0f buffers with full tables, and %.0f with empty ones", got, base)
	}
}
