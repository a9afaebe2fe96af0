package plans_test

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

// An old snapshot keeps every finished run in the indexes. Searches must start past them.
func TestFinishedWorkCostsNothingUnderAnOldSnapshot(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, 20)
	p := db.start()
	p.join()
	p.declare(store.Ordered)
	snapshot := must(db.pool.BeginTx(t.Context(), pgx.TxOptions{IsoLevel: pgx.RepeatableRead}))
	defer func() { check(t, snapshot.Rollback(t.Context())) }()
	must(snapshot.Exec(t.Context(), `SELECT pg_current_xact_id(), count(*) FROM deliveries`))

	const rounds, batch = 30, 20
	for range rounds {
		for range batch {
			p.rounds++ // for new keys
			must(p.Insert(p.ctx, p.messages("event", 1)))
			must(p.Scheduler.Schedule(p.ctx, store.ScheduleRequest{Message: p.messages("job", 1).Messages[0], At: time.Now().Add(-time.Second)}))
			must(p.Scheduler.Promote(p.ctx, store.PromoteRequest{Limit: page}))
		}
		p.settle(store.Complete, p.take("worker", "job", batch)...)
		for _, d := range p.take("ordered", "event", batch) {
			p.settle(store.Complete, d)
		}
	}

	idle := func(p *process) costs {
		db.meter.take()
		for range 2 { // the first claim only finds out that there are keys
			must(p.Claim(p.ctx, claimOf("worker", "job", page)))
			must(p.Claim(p.ctx, claimOf("ordered", "event", page)))
		}
		must(p.Scheduler.Promote(p.ctx, store.PromoteRequest{Limit: page}))
		return db.meter.take()
	}
	fromTheStart := idle(db.start())
	eventually(t, "searches cost far less than one from the start", func() bool {
		now := idle(p)
		for _, name := range []string{"claimSQL", "linesSQL", "promoteSQL"} {
			if got, full := now[name].buffers, fromTheStart[name].buffers; got > 50 || got > full/2 {
				t.Logf("%s takes %.0f buffers, and %.0f from the start", name, got, full)
				return false
			}
		}
		return true
	})
}
