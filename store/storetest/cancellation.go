package storetest

import (
	"context"
	"errors"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

const (
	nilMeansDone = "If it returns nil, it has taken effect."
	allOrNone    = "It stores all of its messages with their deliveries, or nothing."
)

var cancellationRules = []rule{
	{"RarePoints", "A context that ends at a point which few calls reach leaves the store working for every process.", cutAtRarePoints},

	cutRule("Subscribe", nilMeansDone, func(c *cut) {
		s := sub(c.name, c.name)
		ok := c.do(with(c.subject.Subscribe, store.SubscribeRequest{Add: []store.Subscription{s}}))
		c.require(!ok || slices.Contains(c.subscriptions(), s), "it returned nil, and the subscription is missing")
		c.subscribe(c.name, c.name)
		sameSet(c.probe, "Waiting", c.put(typed(c.name, c.name)).Waiting, c.name)
	}),

	cutRule("Insert", allOrNone, func(c *cut) {
		c.wholeOrAbsent(c.do(with(c.subject.Insert, store.InsertRequest{Messages: c.messages()})))
	}),

	cutRule("InsertLeased", allOrNone, func(c *cut) {
		c.wholeOrAbsent(c.do(with(need(c.probe, c.parts.Leaser).InsertLeased, store.LeasedInsertRequest{
			InsertRequest: store.InsertRequest{Messages: c.messages()},
			Token:         c.tokens.Add(1), Duration: brief, Offers: []store.Offer{offerAll(billing, 2)},
		})))
	}),

	cutRule("Claim", "Whatever it leased comes back when the lease lapses.", func(c *cut) {
		c.put(c.messages()...)
		c.do(with(c.subject.Claim, store.ClaimRequest{Token: c.tokens.Add(1), Duration: brief, Wants: []store.Want{want(billing)}}))
		c.deliveredOnce()
	}),

	cutRule("SharedClaim", "Whatever it leased comes back when the lease lapses, and so does its place.", func(c *cut) {
		c.setShare(store.Share{Fair: true, Tenant: store.Limit{Concurrency: len(c.messages()), PerSecond: 1e6, Burst: 100}})
		c.put(c.messages()...)
		c.do(with(c.subject.Claim, store.ClaimRequest{Token: c.tokens.Add(1), Duration: brief, Wants: []store.Want{want(billing)}}))
		c.deliveredOnce()
	}),

	cutRule("SetShares", nilMeansDone, func(c *cut) {
		sharing := need(c.probe, c.parts.Sharing)
		c.subscribe(c.name, c.name)
		ok := c.do(func(ctx context.Context) error { return sharing.SetShares(ctx, map[string]store.Share{c.name: fair}) })
		c.require(!ok || len(c.next(want(c.name, c.name)).Gates) == 1, "it returned nil, and a claim has no gate")
		c.setShares(map[string]store.Share{c.name: oneApart})
	}),

	cutRule("Spend", nilMeansDone, func(c *cut) {
		c.setShare(store.Share{Fair: true, Tenant: store.Limit{PerSecond: hourly, Burst: 1}})
		req := store.SpendRequest{Consumer: billing, Tenant: c.name}
		ok := c.do(with(c.parts.Sharing.Spend, req))
		wait := call(c.probe, c.caps.Sharing.Spend, req).Wait
		c.require(!ok || wait > 0, "it returned nil, and the only token was still there")
	}),

	cutRule("Change", nilMeansDone, func(c *cut) {
		holds := need(c.probe, c.parts.Holds)
		if c.do(func(ctx context.Context) error { return holds.Change(ctx, []store.HoldChange{raising(wholly, long)}) }) {
			c.isHeld(wholly, true)
		}
		c.change(lifting(wholly, operator))
	}),

	cutRule("Renew", "The leases stay current.", func(c *cut) {
		ds := c.leasedMessages()
		c.do(with(c.subject.Renew, store.RenewRequest{Leases: leases(ds...), Duration: long}))
		c.complete(ds...)
	}),

	cutRule("Settle", "Each outcome is applied whole or not at all.", func(c *cut) {
		ds := c.leasedMessages()
		outcomes := []store.Outcome{outcome(ds[0], store.Complete), outcome(ds[1], store.Bury), failFor(ds[2], brief)}
		ok := c.do(with(c.subject.Settle, store.SettleRequest{Outcomes: outcomes}))
		stale := c.trySettle(outcomes...)
		c.require(!ok || len(stale) == len(ds), "it returned nil, yet its repeat found leases that were still current")
		failed := c.awaitOne(long, ds[2].Message.ID)
		same(c.probe, "the Counts of the failed delivery", failed.Counts, outcomes[2].Counts)
		c.complete(failed)
		if c.caps.Admin != nil {
			sameList(c.probe, "the errors of the dead letter", errorTexts(c.deliveryStatus(ds[1].Message.ID)), outcomes[1].Error)
		}
	}),

	cutRule("Purge", "A later pass removes what it left.", func(c *cut) {
		c.complete(c.leasedMessages()...)
		outlast()
		c.do(with(c.subject.Purge, store.PurgeRequest{OlderThan: brief, Limit: 100}))
		left := c.messages()
		c.eventually("the finished messages to be purged", func() bool {
			c.purgePass(brief, 100)
			placements := c.insert(left...).Placements
			left = slices.DeleteFunc(slices.Clone(left), func(m store.Message) bool {
				return placements[slices.Index(ids(left), m.ID)].Status == store.Stored
			})
			return len(left) == 0
		})
		c.deliveredOnce()
	}),

	cutRule("Schedule", nilMeansDone, func(c *cut) {
		m := withNonce(msg(c.name), 5)
		ok := c.do(with(need(c.probe, c.parts.Scheduler).Schedule, store.ScheduleRequest{Message: m, At: firstTime}))
		if c.insert(m).Placements[0].Status == store.Stored {
			c.require(!ok, "it returned nil, and the id is free")
		}
		c.promoteUntilClaimed(c.name)
	}),

	cutRule("Cancel", "The schedule is either cancelled or delivered.", func(c *cut) {
		s := need(c.probe, c.caps.Scheduler)
		c.schedule(s, msg(c.name), firstTime)
		ok := c.do(with(c.parts.Scheduler.Cancel, c.name))
		c.eventually("the schedule to be cancelled or promoted", func() bool {
			call(c.probe, s.Promote, store.PromoteRequest{Limit: 10})
			holder := c.insert(withNonce(msg(c.name), 7)).Placements[0]
			same(c.probe, "the Status of an insert of its id", statusName(holder.Status), duplicate)
			if holder.Seq != 0 {
				c.require(!ok, "it returned nil, and the schedule was promoted")
				c.complete(c.awaitOne(long, c.name))
			}
			return holder.Seq != 0 || holder.HolderCancelled
		})
		c.nothingFor(billing)
	}),

	cutRule("Promote", "Each schedule is delivered once.", func(c *cut) {
		for _, m := range c.messages() {
			c.schedule(need(c.probe, c.caps.Scheduler), m, firstTime)
		}
		c.do(with(c.parts.Scheduler.Promote, store.PromoteRequest{Limit: 10}))
		c.promoteUntilClaimed(ids(c.messages())...)
	}),

	cutRule("Define", "The name can be defined afterwards.", func(c *cut) {
		c.do(with(need(c.probe, c.parts.Periodic).Define, store.DefineRequest{Name: c.name, Spec: everySecond}))
		c.about("the Mark", c.define(c.name, everySecond).Mark, 0)
	}),

	cutRule("Fire", "It moves the mark and inserts the message, or does neither.", func(c *cut) {
		req := store.FireRequest{Name: c.name, Due: c.occurrences(c.name, 1)[0], Message: msg(c.name)}
		ok := c.do(with(c.parts.Periodic.Fire, req))
		req.Message = msg(c.name + " again")
		if call(c.probe, c.caps.Periodic.Fire, req).Fired {
			c.require(!ok, "it returned nil, and the occurrence could be fired again")
			c.run(req.Message.ID)
		} else {
			c.run(c.name)
		}
	}),

	cutRule("SetOrders", nilMeansDone, func(c *cut) {
		keys, orders := need(c.probe, c.parts.Keys), map[string]store.Order{c.name: store.Ordered}
		if !c.do(func(ctx context.Context) error { return keys.SetOrders(ctx, orders) }) {
			c.setOrders(orders)
		}
		c.putOneKey()
		c.runsInOrder()
	}),

	cutRule("Declare", "An order that it put in force has the backlog lined up.", func(c *cut) {
		need(c.probe, c.caps.Keys)
		c.putOneKey()
		req := store.DeclareRequest{Process: c.name, Asks: asks{c.name: {Order: store.Ordered}}, Duration: long}
		if !c.do(with(need(c.probe, c.parts.Fleet).Declare, req)) {
			c.declare(req.Process, long, req.Asks)
		}
		c.runsInOrder()
	}),

	cutRule("Replay", "Each dead letter is replayed whole or not at all.", func(c *cut) {
		dead := c.buriedMessages()
		ok := c.do(with(c.parts.Admin.Replay, dead))
		left := call(c.probe, c.caps.Admin.Replay, dead)
		c.require(!ok || left == 0, "it returned nil, and left %d dead letters", left)
		c.deliveredOnce()
	}),

	cutRule("Discard", "Each dead letter is discarded whole or not at all.", func(c *cut) {
		dead := c.buriedMessages()
		ok := c.do(with(c.parts.Admin.Discard, dead))
		left := call(c.probe, c.caps.Admin.Discard, dead)
		c.require(!ok || left == 0, "it returned nil, and left %d dead letters", left)
		c.allDiscarded(ids(c.messages())...)
	}),

	cutRule("SetPaused", "A pause that Consumers shows is in effect.", func(c *cut) {
		a := need(c.probe, c.parts.Admin)
		c.subscribe(c.name, c.name)
		ok := c.do(func(ctx context.Context) error {
			_, err := a.SetPaused(ctx, c.name, true)
			return err
		})
		paused := c.consumers()[c.name].Paused
		c.require(paused || !ok, "it returned nil, and the consumer is not paused")
		if paused {
			c.put(typed(c.name, c.name))
			c.takeWant(want(c.name, c.name))
		}
	}),

	cutRule("Unsubscribe", "A repeat finishes its work.", func(c *cut) {
		a, req := need(c.probe, c.caps.Admin), store.UnsubscribeRequest{Consumer: c.name}
		c.subscribe(c.name, c.name)
		c.put(typed(c.name, c.name))
		c.do(with(c.parts.Admin.Unsubscribe, req))
		c.eventually("the consumer to be gone", func() bool {
			more := call(c.probe, a.Unsubscribe, req).More
			_, listed := c.consumers()[c.name]
			return !more && !listed
		})
		c.allDiscarded(c.name)
		sameList(c.probe, "the status of a later message", statuses(c.insert(typed(c.name+" later", c.name)).Placements), unrouted)
	}),

	cutRule("Announce", nilMeansDone, func(c *cut) {
		a := need(c.probe, c.parts.Admin)
		c.subscribe(c.name, c.name)
		req := store.AnnounceRequest{Process: c.name, Serves: []store.Subscription{sub(c.name, c.name)}, Duration: long}
		if c.do(func(ctx context.Context) error { return a.Announce(ctx, req) }) {
			sameList(c.probe, "the consumer's Types", c.consumers()[c.name].Types, store.TypeStatus{Name: c.name, Processes: 1})
		}
	}),

	cutRule("Reads", "That goes for the read of subscriptions and for each read of Admin.", func(c *cut) {
		reads := []func(context.Context) error{with(c.subject.Subscribe, store.SubscribeRequest{})}
		if a := c.parts.Admin; a != nil {
			reads = append(reads,
				func(ctx context.Context) error { _, err := a.Consumers(ctx); return err },
				with(a.Find, store.FindRequest{ID: c.name, Limit: 1}),
				with(a.DeadLetters, store.DeadLettersRequest{Limit: 1}),
				with(a.DeadGroups, store.DeadGroupsRequest{Limit: 1}),
				with(a.Schedules, store.SchedulesRequest{Limit: 1}))
		}
		c.do(func(ctx context.Context) (err error) {
			for _, read := range reads {
				err = errors.Join(err, read(ctx))
			}
			return err
		})
		c.subscribe(c.name, c.name)
		all := call(c.probe, c.subject.Subscribe, store.SubscribeRequest{}).All
		c.require(slices.Contains(all, sub(c.name, c.name)), "the next read misses a subscription that was made before it")
	}),

	cutRule("Wakeups", "That goes for Notify and for Listen.", func(c *cut) {
		w := need(c.probe, c.parts.Wakeups)
		c.do(func(ctx context.Context) error {
			err := w.Notify(ctx, []string{billing})
			ctx, listening := context.WithCancel(ctx)
			defer listening()
			return errors.Join(err, w.Listen(ctx, func([]string) { listening() }))
		})
		c.noError("the next Notify", w.Notify(c.ctx, []string{billing}))
	}),

	cutRule("Fates", "It can be asked again.", func(c *cut) {
		tx := c.begin()
		_, receipt := tx.insert(msg(c.name))
		tx.commit()
		c.do(with(c.parts.Transactions.Fates, []store.Receipt{receipt}))
		c.awaitFates([]store.Receipt{receipt}, store.Committed)
	}),

	cutRule("TxWriter", "After a rollback nothing of the transaction is left.", func(c *cut) {
		need(c.probe, c.caps.Transactions)
		msgs := c.messages()
		c.put(msgs[0])
		d := c.awaitOne(long, msgs[0].ID)
		tx := c.begin()
		c.doAlone(func(ctx context.Context) error {
			_, _, err := tx.Insert(ctx, store.InsertRequest{Messages: msgs[1:2]})
			if err == nil {
				_, err = tx.Complete(ctx, store.CompleteRequest{Lease: d.Lease})
			}
			if err == nil && c.caps.Scheduler != nil {
				_, err = tx.Schedule(ctx, store.ScheduleRequest{Message: msgs[2], At: lastTime})
				if err == nil {
					_, err = tx.Cancel(ctx, msgs[2].ID)
				}
			}
			return err
		})
		tx.rollback()
		c.stillWorks()
		c.put(msgs[1:]...)
		c.settleAs(store.Release, d)
		c.deliveredOnce()
	}),
}

// wholeOrAbsent repeats an insert of the cut's messages, which returned nil if ok.
func (c *cut) wholeOrAbsent(ok bool) {
	c.t.Helper()
	repeat := slices.Compact(statuses(c.insert(c.messages()...).Placements))
	c.require(len(repeat) == 1, "its repeat found only some of its messages: %q", repeat)
	c.require(!ok || repeat[0] == duplicate, "it returned nil, yet its repeat gave %s", repeat[0])
	c.deliveredOnce()
}

// promoteUntilClaimed requires that billing gets these messages once each, and completes them.
func (c *cut) promoteUntilClaimed(ids ...string) {
	c.t.Helper()
	var ran []string
	c.eventually(show(ids)+" to be promoted", func() bool {
		call(c.probe, c.caps.Scheduler.Promote, store.PromoteRequest{Limit: 10})
		ran = append(ran, c.runAll()...)
		return len(ran) >= len(ids)
	})
	sameSet(c.probe, "what was delivered", ran, ids...)
}

// putOneKey gives a consumer of the cut's own two messages of one key.
func (c *cut) putOneKey() {
	c.t.Helper()
	c.subscribe(c.name, c.name)
	c.put(withKey(typed(c.name+" first", c.name), "k"), withKey(typed(c.name+" second", c.name), "k"))
}

// runsInOrder requires the messages of putOneKey to be claimed one at a time.
func (c *cut) runsInOrder() {
	c.t.Helper()
	for _, id := range []string{c.name + " first", c.name + " second"} {
		var ds []store.Delivery
		c.eventually(id+" to become claimable", func() bool {
			ds = c.drain(want(c.name, c.name))
			return len(ds) > 0
		})
		sameList(c.probe, "what could be claimed", deliveredIDs(ds), id)
		c.complete(ds...)
	}
}

func (c *cut) buriedMessages() []store.DeliveryRef {
	c.t.Helper()
	need(c.probe, c.caps.Admin)
	ds := c.leasedMessages()
	c.settleAs(store.Bury, ds...)
	return refs(ds...)
}

// allDiscarded waits until the only delivery of each message shows as discarded.
func (c *cut) allDiscarded(ids ...string) {
	c.t.Helper()
	for _, id := range ids {
		c.eventually(id+" to be discarded", func() bool {
			ds := c.findOne(id).Deliveries
			return len(ds) == 1 && ds[0].State == store.Discarded
		})
	}
}
