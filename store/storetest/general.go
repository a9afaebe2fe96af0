package storetest

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var generalRules = []rule{
	{"Capabilities", "Capabilities gives the same answer every time.", func(p *probe) {
		present := func(c store.Capabilities) []bool {
			return []bool{c.Scheduler != nil, c.Leaser != nil, c.Wakeups != nil, c.Transactions != nil,
				c.Keys != nil, c.Periodic != nil, c.Admin != nil, c.Fleet != nil, c.Sharing != nil, c.Holds != nil,
				c.Expiry != nil, c.Debouncer != nil, c.Broadcasts != nil, c.BatchCompleter != nil,
				c.History != nil, c.Inspector != nil, c.Operator != nil}
		}
		p.subscribe(billing)
		sameList(p, "the capabilities present", present(p.store.Capabilities()), present(p.caps)...)
	}},

	{"EndedContext", "A call returns promptly once its context ends, returns nil only if it took effect, and leaves the store usable.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("m"))
		d := p.takeOne(billing, "m")
		ctx, cancel := context.WithCancel(p.ctx)
		cancel()

		var insertErr, settleErr error
		p.start(func() {
			_, _ = p.store.Subscribe(ctx, store.SubscribeRequest{})
			_, _ = p.store.Claim(ctx, store.ClaimRequest{Token: p.tokens.Add(1), Duration: long, Wants: []store.Want{want(email)}})
			_, _ = p.store.Renew(ctx, store.RenewRequest{Leases: leases(d), Duration: long})
			_, _ = p.store.Purge(ctx, store.PurgeRequest{OlderThan: long, Limit: 1})
			_, insertErr = p.store.Insert(ctx, store.InsertRequest{Messages: []store.Message{msg("late")}})
			_, settleErr = p.store.Settle(ctx, store.SettleRequest{Outcomes: []store.Outcome{outcome(d, store.Complete)}})
		}).wait()

		if insertErr == nil {
			p.stillHeld("late")
		}
		if settleErr == nil {
			p.settleStale(outcome(d, store.Complete))
		}
		p.put(msg("next"))
	}},

	{"MessageIntact", "A store hands back every field of a message as it got it.", func(p *probe) {
		p.subscribe(billing)
		msgs := oddMessages()
		p.put(msgs...)
		for i, d := range p.take(billing, ids(msgs)...) {
			p.intact(d.Message, msgs[i])
		}
	}},

	{"AwkwardIDs", "Ids are compared byte for byte, and ids and keys of up to MaxNameBytes are kept whole.", func(p *probe) {
		p.subscribe(billing)
		msgs := each(awkward, func(name string) store.Message { return keyed(name, name) })
		p.put(msgs[0])
		p.put(msgs[1:]...)
		p.stillHeld(awkward...)
		for i, d := range p.take(billing, awkward...) {
			p.intact(d.Message, msgs[i])
		}
	}},

	{"AwkwardRoutes", "Type and consumer names are compared byte for byte.", func(p *probe) {
		subs := each(awkward, func(name string) store.Subscription { return store.Subscription{Consumer: name, Type: name} })
		sameSet(p, "the subscriptions", call(p, p.store.Subscribe, store.SubscribeRequest{Add: subs}).All, subs...)
		res := p.put(each(awkward, func(name string) store.Message { return typed(name, name) })...)
		sameSet(p, "Waiting", res.Waiting, awkward...)
		var held []store.Delivery
		for _, name := range awkward {
			held = append(held, p.takeWant(want(name, awkward...), name)...)
		}
		sameSet(p, "the leases that Renew called stale", p.renew(long, held...))
		p.complete(held...)

		p.subscribe(billing, awkward[:3]...)
		p.put(typed("a", awkward[0]), typed("b", awkward[1]), typed("c", awkward[2]))
		p.takeWant(want(billing, awkward[0]), "a")
	}},

	{"EverythingAtOnce", "Any call may overlap any other, with nothing lost or completed twice.", everythingAtOnce},
}

// oddMessages has the values that a column or a driver is likely to change.
func oddMessages() []store.Message {
	everyByte := make([]byte, 256)
	for i := range everyByte {
		everyByte[i] = byte(i)
	}
	return []store.Message{
		rich("rich"),
		{ID: "bare", Type: placed},
		{ID: "empty", Type: placed, Headers: []byte{}, Payload: []byte{}, PublishedAt: firstTime, Nonce: math.MinInt64},
		{ID: "binary", Type: shipped, Headers: everyByte, Payload: everyByte, Encoding: 255, PublishedAt: lastTime, Nonce: math.MaxInt64},
		{ID: "big", Type: placed, Payload: bytes.Repeat(everyByte, 4096), PublishedAt: time.Unix(-1, 999999000)},
		{ID: "zoned", Type: placed, Payload: []byte(`{ "b":1, "a":"\u0000" } `), PublishedAt: fromNow(0).In(time.FixedZone("", -34200))},
	}
}

// everythingAtOnce has publishers, workers and a purger share two consumers.
// Every delivery is released once and failed once on its way.
func everythingAtOnce(p *probe) {
	const publishers, rounds, size, workers = 2, 3, 70, 4
	p.subscribe(billing)
	p.subscribe(email)
	var completed sync.Map
	var left, purged atomic.Int64
	left.Store(2 * publishers * rounds * size)

	work := func(wants ...store.Want) bool {
		ds := p.claim(long, wants...).Deliveries
		if len(ds) == 0 {
			return false
		}
		slices.Reverse(ds) // lock order is the store's business
		sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
		p.settle(each(ds, func(d store.Delivery) store.Outcome {
			switch d.Counts.Attempts {
			case 0:
				return outcome(d, store.Release)
			case 1:
				return failFor(d, brief)
			}
			_, again := completed.LoadOrStore(refs(d)[0], true)
			p.require(!again, "%q was delivered to %q after it was completed", d.Message.ID, d.Lease.Consumer)
			left.Add(-1)
			return outcome(d, store.Complete)
		})...)
		return true
	}
	p.together(publishers+workers+1, func(i int) {
		if i < publishers {
			for round := range rounds {
				p.put(batch(fmt.Sprintf("p%d-%d-", i, round), size)...)
			}
			return
		}
		wants := []store.Want{upTo(15*i, billing), upTo(20*i, email)}
		if i%2 == 0 {
			slices.Reverse(wants)
		}
		p.eventually("every delivery to be completed", func() bool {
			if i == publishers+workers {
				purged.Add(int64(p.purgePass(brief, 50)))
			} else {
				for busy := true; busy; {
					busy = work(wants...)
				}
			}
			return left.Load() <= 0
		})
	})
	p.purge(publishers*rounds*size - int(purged.Load()))
}
