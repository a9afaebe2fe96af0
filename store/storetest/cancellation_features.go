package storetest

import (
	"context"
	"errors"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// featureCuts cuts the methods for expiry, debounce, broadcasts, batches, history and operators.
var featureCuts = []rule{
	cutRule("ExpiringClaim", "Each expired delivery is ended, by it or by a later claim, and none is given out.", func(c *cut) {
		need(c.probe, c.caps.Expiry)
		c.put(append(c.messages(), fleeting(msg(c.name)))...)
		time.Sleep(brief)
		c.do(with(c.subject.Claim, store.ClaimRequest{Token: c.tokens.Add(1), Duration: brief, Wants: []store.Want{want(billing)}}))
		c.deliveredOnce()
	}),

	cutRule("SetDebounces", nilMeansDone, func(c *cut) {
		debouncer, debounces := need(c.probe, c.parts.Debouncer), map[string]store.Debounce{c.name: endless}
		c.setOrders(map[string]store.Order{c.name: store.LatestOnly})
		if !c.do(func(ctx context.Context) error { return debouncer.SetDebounces(ctx, debounces) }) {
			c.setDebounces(debounces)
		}
		c.putOneKey()
		c.takeWant(want(c.name, c.name))
	}),

	cutRule("BroadcastInsertAndRead", "An Insert adds all of its messages to the log or none, and a Read can be repeated.", func(c *cut) {
		r := c.tuneIn()
		c.wholeOrAbsent(c.do(with(c.subject.Insert, store.InsertRequest{Messages: c.messages()})))
		c.doAlone(with(c.parts.Broadcasts.Read, r.ReadRequest))
		r.gets(ids(c.messages())...)
	}),

	cutRule("CompleteAll", "After a rollback every lease is still current.", func(c *cut) {
		completer, ds := need(c.probe, c.caps.BatchCompleter), c.leasedMessages()
		tx := c.begin()
		c.doAlone(func(ctx context.Context) error {
			_, err := completer.CompleteAll(ctx, tx.tx.Tx, each(ds, completion))
			return err
		})
		tx.rollback()
		c.stillWorks()
		c.settleAs(store.Release, ds...)
		c.deliveredOnce()
	}),

	cutRule("Record", nilMeansDone, func(c *cut) {
		history := need(c.probe, c.parts.History)
		c.subscribe(c.name, c.name)
		req := store.RecordRequest{Tallies: tallies{c.name: sample}}
		if c.do(func(ctx context.Context) error { return history.Record(ctx, req) }) {
			same(c.probe, "the sum by the hour", sumOf(c.history(c.name, time.Hour, 2)), sample)
		}
		c.record(0, nil)
	}),

	cutRule("Inspections", "That goes for each read of Inspector and of History.", func(c *cut) {
		in := need(c.probe, c.parts.Inspector)
		c.do(func(ctx context.Context) error {
			_, periodics := in.Periodics(ctx)
			_, processes := in.Processes(ctx)
			err := errors.Join(periodics, processes,
				with(in.Deliveries, store.DeliveriesRequest{Consumer: witness, Limit: 1})(ctx),
				with(in.CountDead, store.DeadFilter{})(ctx),
				with(in.CountSchedules, "")(ctx),
				with(in.Tenants, store.TenantsRequest{Consumer: witness, Limit: 1})(ctx))
			if h := c.parts.History; h != nil {
				err = errors.Join(err, with(h.Read, store.HistoryRequest{Step: time.Minute, Steps: 1})(ctx))
			}
			return err
		})
		c.put(keyed(c.name, c.name))
		sameList(c.probe, "what the next read lists", openIDs(call(c.probe, in.Deliveries, store.DeliveriesRequest{Key: c.name, Limit: 10})), c.name)
	}),

	cutRule("OperatorCancel", nilMeansDone, func(c *cut) {
		cancel, req := need(c.probe, c.parts.Operator).Cancel, store.ActRequest{ID: c.name}
		c.put(append(c.messages(), msg(c.name))...)
		if !c.do(with(cancel, req)) {
			call(c.probe, c.caps.Operator.Cancel, req)
		}
		c.deliveredOnce()
	}),

	cutRule("RunNow", nilMeansDone, func(c *cut) {
		runNow, req := need(c.probe, c.parts.Operator).RunNow, store.ActRequest{ID: c.name}
		c.put(msg(c.name))
		c.settleAs(store.Fail, c.awaitOne(long, c.name))
		if !c.do(with(runNow, req)) {
			call(c.probe, c.caps.Operator.RunNow, req)
		}
		c.complete(c.awaitOne(long, c.name))
	}),

	cutRule("Erase", "A repeat finishes its work, and no delivery outlives its message.", func(c *cut) {
		erase, req := need(c.probe, c.parts.Operator).Erase, store.EraseRequest{Key: c.name, Limit: 10}
		c.put(c.messages()...)
		c.put(keyed(c.name+" first", c.name), keyed(c.name+" second", c.name))
		ok := c.do(with(erase, req))
		left := call(c.probe, c.caps.Operator.Erase, req).Erased
		c.require(!ok || left == 0, "it returned nil, and left %d messages", left)
		c.deliveredOnce()
	}),

	cutRule("Backfill", "Together with its repeat, it makes each delivery once.", func(c *cut) {
		backfill, req := need(c.probe, c.parts.Operator).Backfill, store.BackfillRequest{Consumer: c.name, Limit: 10_000}
		c.subscribe(email, c.name)
		c.put(typed(c.name+" first", c.name), typed(c.name+" second", c.name))
		c.subscribe(c.name, c.name)
		ok := c.do(with(backfill, req))
		left := c.backfill(req)
		c.require(!ok || left == 0, "it returned nil, and left %d messages", left)
		c.takeWant(want(c.name, c.name), c.name+" first", c.name+" second")
	}),
}
