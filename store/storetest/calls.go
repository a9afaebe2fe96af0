package storetest

import (
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// The required methods as cases call them. What holds for every call is checked
// here, so each case checks it too.

// subscribe routes the types, or else placed and shipped, to the consumer.
func (p *probe) subscribe(consumer string, types ...string) {
	p.t.Helper()
	add := each(want(consumer, types...).Types, func(typ string) store.Subscription {
		return store.Subscription{Consumer: consumer, Type: typ}
	})
	call(p, p.store.Subscribe, store.SubscribeRequest{Add: add})
}

func (p *probe) subscriptions() []store.Subscription {
	p.t.Helper()
	return call(p, p.store.Subscribe, store.SubscribeRequest{}).All
}

func (p *probe) insert(msgs ...store.Message) store.InsertResult {
	p.t.Helper()
	res := call(p, p.store.Insert, store.InsertRequest{Messages: msgs})
	same(p, "the number of Placements", len(res.Placements), len(msgs))
	return res
}

// put inserts messages that must all be stored.
func (p *probe) put(msgs ...store.Message) store.InsertResult {
	p.t.Helper()
	res := p.insert(msgs...)
	for i, pl := range res.Placements {
		same(p, fmt.Sprintf("the Status of %q", msgs[i].ID), statusName(pl.Status), stored)
	}
	return res
}

// stillHeld requires that the ids are taken.
func (p *probe) stillHeld(ids ...string) {
	p.t.Helper()
	for i, pl := range p.insert(each(ids, msg)...).Placements {
		p.require(pl.Status == store.Duplicate, "%q is gone: inserting its id again gave %s", ids[i], statusName(pl.Status))
	}
}

// want asks for all of a consumer's deliveries of the types, or else of placed
// and shipped.
func want(consumer string, types ...string) store.Want {
	if len(types) == 0 {
		types = []string{placed, shipped}
	}
	return store.Want{Consumer: consumer, Types: types, Limit: 1000, MaxBytes: 1 << 30}
}

func upTo(limit int, consumer string) store.Want {
	w := want(consumer)
	w.Limit = limit
	return w
}

// claim makes one call.
func (p *probe) claim(lease time.Duration, wants ...store.Want) store.ClaimResult {
	p.t.Helper()
	var token int64
	var res store.ClaimResult
	p.succeeds("Store.Claim", func() (err error) {
		token = p.tokens.Add(1)
		res, err = p.store.Claim(p.ctx, store.ClaimRequest{Token: token, Duration: lease, Wants: wants})
		return err
	})

	seen, taken := map[store.Lease]bool{}, map[string]int{}
	for _, d := range res.Deliveries {
		id, consumer := d.Message.ID, d.Lease.Consumer
		i := slices.IndexFunc(wants, func(w store.Want) bool { return w.Consumer == consumer })
		p.require(i >= 0, "Claim gave %q for consumer %q, which was not asked for", id, consumer)
		p.require(slices.Contains(wants[i].Types, d.Message.Type), "Claim gave %q of type %q, which was not asked for", id, d.Message.Type)
		p.require(d.Lease.Token == token, "the lease of %q has token %d, not the request's %d", id, d.Lease.Token, token)
		p.require(!seen[d.Lease], "one Claim gave Seq %d (%q) twice", d.Lease.Seq, id)
		seen[d.Lease] = true
		if !d.Joins {
			taken[consumer]++
		}
		p.require(taken[consumer] <= wants[i].Limit, "Claim gave %q more than its Limit of %d", consumer, wants[i].Limit)
	}
	wanted := each(wants, func(w store.Want) string { return w.Consumer })
	p.checkGates(res, wanted)
	p.checkBatches(res, wants)
	p.countExpired(res, wanted)
	extra := without(res.More, wanted)
	p.require(len(extra) == 0, "More has %q, repeated or not asked for", extra)
	return res
}

// next claims until it gets something or More is absent, since a store may spend
// a claim on its own bookkeeping.
func (p *probe) next(w store.Want) store.ClaimResult {
	p.t.Helper()
	return p.nextFor(long, w)
}

func (p *probe) nextFor(lease time.Duration, w store.Want) store.ClaimResult {
	p.t.Helper()
	for range 1000 {
		if res := p.claim(lease, w); len(res.Deliveries) > 0 || len(res.More) == 0 {
			return res
		}
	}
	p.failf("a thousand claims in a row reported More and gave nothing")
	return store.ClaimResult{}
}

// drain claims, with long leases, until More is absent.
func (p *probe) drain(w store.Want) []store.Delivery {
	p.t.Helper()
	var all []store.Delivery
	seen := map[int64]bool{}
	for {
		res := p.next(w)
		for _, d := range res.Deliveries {
			p.require(!seen[d.Lease.Seq], "%q was claimed again while it was leased", d.Message.ID)
			seen[d.Lease.Seq] = true
		}
		all = append(all, res.Deliveries...)
		if len(res.More) == 0 {
			return all
		}
	}
}

// take requires exactly these messages to be claimable for the consumer, and
// returns them, with long leases, in the order given.
func (p *probe) take(consumer string, ids ...string) []store.Delivery {
	p.t.Helper()
	return p.takeWant(want(consumer), ids...)
}

func (p *probe) takeWant(w store.Want, ids ...string) []store.Delivery {
	p.t.Helper()
	ds := p.drain(w)
	got := deliveredIDs(ds)
	sameSet(p, fmt.Sprintf("what %q could claim", w.Consumer), got, ids...)
	return each(ids, func(id string) store.Delivery { return ds[slices.Index(got, id)] })
}

func (p *probe) takeOne(consumer, id string) store.Delivery {
	p.t.Helper()
	return p.take(consumer, id)[0]
}

// leaseApart inserts messages and leases each for billing under a token of its own,
// so that renewing one lease changes no other.
func (p *probe) leaseApart(ids ...string) []store.Delivery {
	p.t.Helper()
	return each(ids, func(id string) store.Delivery {
		p.put(keyed(id, id))
		return p.takeOne(billing, id)
	})
}

func (p *probe) nothingFor(consumer string) {
	p.t.Helper()
	p.take(consumer)
}

// await polls until it has claimed these messages and no other, and returns the
// current lease of each, in the order given.
func (p *probe) await(lease time.Duration, consumer string, ids ...string) []store.Delivery {
	p.t.Helper()
	got := map[string]store.Delivery{}
	p.eventually(fmt.Sprintf("%s to become claimable", show(ids)), func() bool {
		p.t.Helper()
		for _, d := range p.claim(lease, want(consumer)).Deliveries {
			p.require(slices.Contains(ids, d.Message.ID), "%q was claimed, when only %s should be", d.Message.ID, show(ids))
			got[d.Message.ID] = d
		}
		return len(got) == len(ids)
	})
	return each(ids, func(id string) store.Delivery { return got[id] })
}

// awaitOne awaits one message for billing.
func (p *probe) awaitOne(lease time.Duration, id string) store.Delivery {
	p.t.Helper()
	return p.await(lease, billing, id)[0]
}

// renew returns the stale leases.
func (p *probe) renew(lease time.Duration, ds ...store.Delivery) []store.Lease {
	p.t.Helper()
	return call(p, p.store.Renew, store.RenewRequest{Leases: leases(ds...), Duration: lease}).Stale
}

// outcome is the action as the bus would send it after one handler call. A Fail
// waits long.
func outcome(d store.Delivery, action store.Action) store.Outcome {
	o := store.Outcome{Lease: d.Lease, Action: action, Counts: d.Counts}
	o.Counts.Attempts++
	if action == store.Fail || action == store.Bury {
		o.Counts.Failures++
		o.Error = "it broke"
	}
	if action == store.Fail {
		o.Delay = long
	}
	return o
}

func failFor(d store.Delivery, delay time.Duration) store.Outcome {
	o := outcome(d, store.Fail)
	o.Delay = delay
	return o
}

func because(o store.Outcome, cause string) store.Outcome {
	o.Error = cause
	return o
}

// trySettle returns the stale leases.
func (p *probe) trySettle(outcomes ...store.Outcome) []store.Lease {
	p.t.Helper()
	return call(p, p.store.Settle, store.SettleRequest{Outcomes: outcomes}).Stale
}

// settle applies outcomes whose leases must be current.
func (p *probe) settle(outcomes ...store.Outcome) {
	p.t.Helper()
	sameSet(p, "the leases that Settle called stale", p.trySettle(outcomes...))
}

// settleStale sends outcomes whose leases must not be current.
func (p *probe) settleStale(outcomes ...store.Outcome) {
	p.t.Helper()
	all := each(outcomes, func(o store.Outcome) store.Lease { return o.Lease })
	sameSet(p, "the leases that Settle called stale", p.trySettle(outcomes...), all...)
}

func (p *probe) settleAs(action store.Action, ds ...store.Delivery) {
	p.t.Helper()
	if len(ds) > 0 {
		p.settle(each(ds, func(d store.Delivery) store.Outcome { return outcome(d, action) })...)
	}
}

func (p *probe) complete(ds ...store.Delivery) {
	p.t.Helper()
	p.settleAs(store.Complete, ds...)
}

// run requires billing's messages to be claimable one at a time, in this order,
// and completes each.
func (p *probe) run(ids ...string) {
	p.t.Helper()
	for _, id := range ids {
		p.complete(p.takeOne(billing, id))
	}
	p.nothingFor(billing)
}

// runAll completes whatever billing can claim until nothing is left, and returns
// the ids in the order of their claims.
func (p *probe) runAll() []string {
	p.t.Helper()
	var ran []string
	for ds := p.drain(want(billing)); len(ds) > 0; ds = p.drain(want(billing)) {
		ran = append(ran, deliveredIDs(ds)...)
		p.complete(ds...)
	}
	return ran
}

// purgePass makes one whole pass, and returns how many messages it removed.
func (p *probe) purgePass(olderThan time.Duration, limit int) int {
	p.t.Helper()
	req, removed := store.PurgeRequest{OlderThan: olderThan, Limit: limit}, 0
	for range 1000 {
		res := call(p, p.store.Purge, req)
		p.require(res.Removed <= limit, "one Purge removed %d messages, with a Limit of %d", res.Removed, limit)
		removed += res.Removed
		if !res.More {
			return removed
		}
		req.Cursor = res.Cursor
	}
	p.failf("Purge still reported More after a thousand calls")
	return 0
}

// purge removes all that is finished, which must be n messages.
func (p *probe) purge(n int) {
	p.t.Helper()
	outlast()
	same(p, "the number of messages that Purge removed", p.purgePass(brief, 1000), n)
}
