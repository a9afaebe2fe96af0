package plans_test

import (
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// actions cancels, hastens, backfills and erases deliveries in every state.
func (p *process) actions() {
	p.t.Helper()
	req := p.messages("hook", 12)
	for i := range req.Messages {
		// Each leaves two dead rows, which the purge's walk may have to step over. These fit on one page.
		req.Messages[i].Payload = nil
	}
	placed := must(p.Insert(p.ctx, req)).Placements
	ds := p.take("fair", "hook", 6)
	p.settle(store.Fail, ds[0])
	p.settle(store.Bury, ds[1])
	must(p.Operator.RunNow(p.ctx, store.ActRequest{ID: ds[0].Message.ID}))
	for _, m := range req.Messages {
		must(p.Operator.Cancel(p.ctx, store.ActRequest{ID: m.ID}))
	}
	if marked := must(p.Holds.Check(p.ctx, store.CheckRequest{Scopes: []store.Scope{{Consumer: "fair"}}})).Cancelled; len(marked) != 4 {
		p.t.Fatalf("%d deliveries are marked, want 4", len(marked))
	}
	p.settle(store.Release, ds[2], ds[3])
	p.settle(store.Complete, ds[4], ds[5])

	must(p.Operator.Backfill(p.ctx, store.BackfillRequest{Consumer: "fair", Type: "none", Limit: 1}))
	own := store.BackfillCursor{After: placed[0].Seq - 1, Last: placed[len(placed)-1].Seq}
	if res := must(p.Operator.Backfill(p.ctx, store.BackfillRequest{Consumer: "fair", Cursor: own, Limit: page})); res.Queued != 11 {
		p.t.Fatalf("Backfill answered %+v, want 11 queued", res)
	}
	running := p.take("fair", "hook", 2)
	must(p.Inspector.Deliveries(p.ctx, store.DeliveriesRequest{Consumer: "fair", After: store.DeliveryRef{Seq: own.After + 1}, Limit: page}))
	must(p.Inspector.Deliveries(p.ctx, store.DeliveriesRequest{Key: req.Messages[0].Key, Limit: page}))
	must(p.Admin.Find(p.ctx, store.FindRequest{Key: req.Messages[0].Key, Before: own.Last, Limit: page}))

	// As if a replica of schema version 1 had buried it.
	p.exec(`UPDATE history SET cause_at = NULL WHERE ending = 'dead' AND type = 'hook'`)
	must(p.Purge(p.ctx, store.PurgeRequest{OlderThan: time.Hour, Limit: page}))

	must(p.Operator.Erase(p.ctx, store.EraseRequest{ID: req.Messages[0].ID, Limit: page}))
	for _, m := range req.Messages[:4] {
		must(p.Operator.Erase(p.ctx, store.EraseRequest{Key: m.Key, Limit: page}))
	}
	p.settle(store.Complete, running...)
}

func (p *process) figures() {
	p.exec(`DELETE FROM counted_minutes`)
	check(p.t, p.History.Record(p.ctx, store.RecordRequest{Tallies: map[string]store.Tally{"worker": {Completed: 1}}}))
	must(p.History.Read(p.ctx, store.HistoryRequest{Step: time.Minute, Steps: 1}))
	must(p.Inspector.Periodics(p.ctx))
	must(p.Inspector.Processes(p.ctx))
}
