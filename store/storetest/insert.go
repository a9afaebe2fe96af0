package storetest

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var subscribeRules = []rule{
	{"ReturnsAll", "Subscribe adds subscriptions, ignores those that exist, and returns all that the store holds.", func(p *probe) {
		a, b, c := sub(billing, placed), sub(billing, shipped), sub(email, placed)
		add := func(subs ...store.Subscription) []store.Subscription {
			return call(p, p.store.Subscribe, store.SubscribeRequest{Add: subs}).All
		}
		sameSet(p, "the subscriptions of an empty store", add())
		sameSet(p, "the subscriptions", add(a, b), a, b)
		sameSet(p, "the subscriptions after a repeat", add(b, c), a, b, c)
		sameSet(p, "the subscriptions when none is added", add(), a, b, c)
		p.put(typed("m", shipped))
		p.take(billing, "m")
	}},

	{"OnlyLaterMessages", "A subscription receives every message inserted after it, and none from before.", func(p *probe) {
		p.subscribe(billing)
		p.put(msg("before"))
		p.subscribe(email)
		p.put(msg("after"))
		p.take(billing, "before", "after")
		p.take(email, "after")
	}},

	{"Concurrent", "Overlapping Subscribe calls lose nothing, and an insert begun after one returns reaches its consumer.", func(p *probe) {
		all := []store.Subscription{sub(billing, placed), {}, {}, {}, {}, {}, {}}
		p.together(len(all)-1, func(i int) {
			own := sub(fmt.Sprint("consumer ", i), placed)
			all[i+1] = own
			call(p, p.store.Subscribe, store.SubscribeRequest{Add: []store.Subscription{own, all[0]}})
			waiting := p.put(msg(own.Consumer)).Waiting
			p.require(slices.Contains(waiting, own.Consumer), "an insert after %q subscribed reached only %q", own.Consumer, waiting)
		})
		sameSet(p, "the subscriptions", p.subscriptions(), all...)
	}},
}

func sub(consumer, typ string) store.Subscription {
	return store.Subscription{Consumer: consumer, Type: typ}
}

var insertRules = []rule{
	{"FanOut", "Insert makes one delivery for each subscriber of each message's type, and Waiting names those consumers once each.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email, shipped)
		p.subscribe("idle", unheard)
		sameSet(p, "Waiting", p.put(msg("lone")).Waiting, billing)

		msgs, forEmail := batch("m", large), []string{}
		for i := 0; i < large; i += 3 {
			msgs[i].Type = shipped
			forEmail = append(forEmail, msgs[i].ID)
		}
		res := p.put(msgs...)
		sameSet(p, "Waiting", res.Waiting, billing, email)
		for i, d := range p.take(billing, append(ids(msgs), "lone")...)[:large] {
			p.intact(d.Message, msgs[i])
			same(p, "the Seq in the lease of "+d.Message.ID, d.Lease.Seq, res.Placements[i].Seq)
		}
		p.take(email, forEmail...)
	}},

	{"Unrouted", "A message whose type has no subscription is skipped as Unrouted, with Seq zero. Its id stays free and the others are stored.", func(p *probe) {
		res := p.insert(msg("first"))
		sameList(p, "Placements", res.Placements, store.Placement{Status: store.Unrouted})
		sameSet(p, "Waiting", res.Waiting)

		p.subscribe(billing)
		res = p.insert(msg("a"), typed("b", unheard), msg("c"))
		sameList(p, "the statuses", statuses(res.Placements), stored, unrouted, stored)
		same(p, "the unrouted Placement", res.Placements[1], store.Placement{Status: store.Unrouted})
		p.subscribe(billing, unheard)
		p.takeWant(want(billing, placed, unheard), "a", "c")
		p.put(msg("first"), msg("b"))
	}},

	{"Duplicate", "A message whose id is held is skipped as Duplicate, with the holder's Seq, type and nonce, and changes nothing.", func(p *probe) {
		p.subscribe(billing)
		original := rich("m")
		first := p.put(original).Placements[0]
		same(p, "the stored Placement", first, store.Placement{Status: store.Stored, Seq: first.Seq})
		p.subscribe(email)

		repeat := func() {
			res := p.insert(withNonce(typed("m", shipped), 7))
			sameList(p, "Placements", each(res.Placements, withoutHolder),
				store.Placement{Status: store.Duplicate, Seq: first.Seq, HolderType: placed, HolderNonce: original.Nonce})
			sameSet(p, "Waiting", res.Waiting)
		}
		repeat()
		d := p.takeOne(billing, "m")
		p.intact(d.Message, original)
		p.complete(d)
		repeat()
		p.nothingFor(billing)
		p.nothingFor(email)
	}},

	{"DuplicatesAmongNew", "Skipped messages do not affect the others in their batch, and Placements keeps the request's order.", func(p *probe) {
		p.subscribe(billing)
		msgs, expected, fresh := p.patchyBatch()
		res := p.insert(msgs...)
		sameList(p, "the statuses", statuses(res.Placements), expected...)
		for _, d := range p.take(billing, fresh...) {
			i := slices.Index(ids(msgs), d.Message.ID)
			p.intact(d.Message, msgs[i])
			same(p, "the Seq in the lease of "+d.Message.ID, d.Lease.Seq, res.Placements[i].Seq)
		}
	}},

	{"FieldsStayApart", "Each message of a batch keeps its own fields, whether they are empty or the same as its neighbours'.", func(p *probe) {
		p.subscribe(billing)
		full := msg("full")
		full.Key, full.Nonce, full.Encoding = "key", 7, 1
		bare := store.Message{Type: full.Type, PublishedAt: full.PublishedAt.Add(time.Second)}
		for round, msgs := range [][]store.Message{{full, bare, full}, {bare, full, bare}, {full, full}, {bare, bare}} {
			for i := range msgs {
				msgs[i].ID = fmt.Sprint(round, "-", i)
			}
			p.put(msgs...)
			for _, d := range p.take(billing, ids(msgs)...) {
				p.intact(d.Message, msgs[slices.Index(ids(msgs), d.Message.ID)])
			}
		}
	}},

	{"SeqRises", "Seq is positive, rises within a request and from one insert to the next, and is not reused after a purge.", func(p *probe) {
		p.subscribe(billing)
		var last int64
		rise := func(msgs ...store.Message) {
			for i, pl := range p.put(msgs...).Placements {
				p.require(pl.Seq > last, "%q got Seq %d after Seq %d", msgs[i].ID, pl.Seq, last)
				last = pl.Seq
			}
		}
		rise(msg("z"), typed("y", shipped), msg("x"))
		rise(batch("m", large)...)
		rise(msg("a"))
		p.complete(p.drain(want(billing))...)
		p.purge(large + 4)
		rise(msg("a"))
	}},

	{"AllOrNothing", "Insert stores all of its messages or none, also when it is cut short.", func(p *probe) {
		p.subscribe(billing)
		var all []string
		for _, looks := range []int64{1, 2, 4, 7, 12, 20} {
			msgs := batch(fmt.Sprintf("cut%d-", looks), 70)
			var seen atomic.Int64
			ctx, cancel := newFuse(p.ctx, func() bool { return seen.Add(1) > looks })
			_, err := p.store.Insert(ctx, store.InsertRequest{Messages: msgs})
			cancel()

			repeat := slices.Compact(statuses(p.insert(msgs...).Placements))
			p.require(len(repeat) == 1, "after an insert that returned %v, its repeat found only some of its messages: %q", err, repeat)
			p.require(err != nil || repeat[0] == duplicate, "an insert returned nil, yet its repeat gave %s", repeat[0])
			all = append(all, ids(msgs)...)
		}
		p.take(billing, all...)
	}},

	{"AppearsAtOnce", "No claim sees part of an insert.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		msgs := batch("m", 2*large)
		inserting := p.start(func() { p.put(msgs...) })
		p.eventually("the first delivery", func() bool { return len(p.claim(long, upTo(1, billing)).Deliveries) > 0 })
		p.take(email, ids(msgs)...)
		inserting.wait()
	}},

	{"SameIDsAtOnce", "Of overlapping inserts of one id, exactly one stores it, and the others are told of that holder.", func(p *probe) {
		p.subscribe(billing)
		const rivals = 4
		shared := batch("m", 40)
		results := make([][]store.Placement, rivals)
		p.together(rivals, func(i int) {
			results[i] = p.insert(each(shared, func(m store.Message) store.Message { return withNonce(m, int64(i+1)) })...).Placements
		})
		for j, d := range p.take(billing, ids(shared)...) {
			for i := range rivals {
				expected := store.Placement{Status: store.Duplicate, Seq: d.Lease.Seq, HolderType: placed, HolderNonce: d.Message.Nonce}
				if d.Message.Nonce == int64(i+1) {
					expected = store.Placement{Status: store.Stored, Seq: d.Lease.Seq}
				}
				same(p, fmt.Sprintf("rival %d's Placement of %q", i+1, d.Message.ID), withoutHolder(results[i][j]), expected)
			}
		}
	}},
}

// patchyBatch returns a large batch with duplicates and unrouted messages strewn
// through it, each one's status, and the ids of those to be stored. billing has
// already completed the duplicates' holders.
func (p *probe) patchyBatch() (msgs []store.Message, expected, fresh []string) {
	p.t.Helper()
	msgs = batch("m", large)
	var held []store.Message
	for i, m := range msgs {
		switch {
		case i%7 == 0 || i == 64 || i == large-1:
			held, expected = append(held, m), append(expected, duplicate)
		case i%11 == 0:
			msgs[i].Type, expected = unheard, append(expected, unrouted)
		default:
			fresh, expected = append(fresh, m.ID), append(expected, stored)
		}
	}
	p.put(held...)
	p.complete(p.take(billing, ids(held)...)...)
	return msgs, expected, fresh
}
