package storetest

import (
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var keyRules = []rule{
	{"OneAtATime", "A key's deliveries are claimed one at a time by Seq, across types and inserts, and also after its line was empty.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("z", "k"), withKey(typed("y", shipped), "k"), keyed("x", "k"))
		d := p.takeOne(billing, "z")
		p.put(withKey(typed("w", shipped), "k"))
		p.nothingFor(billing)
		p.complete(d)
		p.run("y", "x", "w")
		p.purge(4)
		p.put(keyed("v", "k"), keyed("u", "k"))
		p.run("v", "u")
	}},

	{"LargeInsert", "The deliveries of one large insert line up by key in the request's order.", func(p *probe) {
		p.subscribeIn(store.OrderedPastDead)
		const keys = 25
		msgs := batch("m", large)
		for i := range msgs {
			msgs[i].Key, msgs[i].Type = fmt.Sprint(i%keys), []string{shipped, placed}[i%2]
		}
		p.put(msgs...)
		for firsts := range slices.Chunk(msgs, keys) {
			p.complete(p.takeWant(upTo(10, billing), ids(firsts)...)...)
		}
		p.purge(large)
	}},

	{"StaysFirst", "The first in line stays first through failures, releases and lapses.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		p.awaitOne(brief, "k1")
		p.settleAs(store.Release, p.awaitOne(long, "k1"))
		p.settle(failFor(p.takeOne(billing, "k1"), brief))
		d := p.awaitOne(long, "k1")
		p.settleAs(store.Keep, d)
		p.nothingFor(billing)
		p.settleAs(store.Fail, d)
		p.settleStale(outcome(d, store.Complete))
		p.nothingFor(billing)
		p.purge(0)
	}},

	{"OthersFlow", "A blocked key holds back no other key, no message without a key, and no other consumer.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.subscribe(email)
		p.subscribe("audit")
		p.setOrders(map[string]store.Order{"audit": store.Ordered})
		blocked := keyedBatch("k", 2*large)
		p.put(blocked...)
		p.settleAs(store.Fail, p.takeOne(billing, blocked[0].ID))
		p.put(keyed("other", "j"), msg("a"), msg("b"))
		p.takeWant(upTo(2, billing), "other", "a", "b")
		p.take(email, append(ids(blocked), "other", "a", "b")...)
		p.complete(p.take("audit", blocked[0].ID, "other", "a", "b")...)
		p.take("audit", blocked[1].ID)
		p.nothingFor(billing)
	}},

	{"AwkwardKeys", "Keys are compared byte for byte.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		var rounds [2][]store.Message
		for i := range rounds {
			for j, key := range awkward {
				rounds[i] = append(rounds[i], keyed(fmt.Sprint(i, "-", j), key))
			}
			p.put(rounds[i]...)
		}
		p.complete(p.take(billing, ids(rounds[0])...)...)
		p.take(billing, ids(rounds[1])...)
	}},

	{"UnlistedTypeHoldsTheLine", "A process that does not ask for the type of the first in line cannot claim what is behind it.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(withKey(typed("k1", shipped), "k"), keyed("k2", "k"))
		p.takeWant(want(billing, placed))
		p.run("k1", "k2")
	}},

	{"DeadLetterHolds", "Under Ordered a dead letter stays first in line, until it is replayed or discarded.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("k1", "k"), keyed("j1", "j"), keyed("k2", "k"))
		ds := p.take(billing, "k1", "j1")
		p.settleAs(store.Bury, ds...)
		p.put(keyed("j2", "j"))
		p.nothingFor(billing)
		if a := p.caps.Admin; a != nil {
			same(p, "the number replayed", call(p, a.Replay, refs(ds[0])), 1)
			p.run("k1", "k2")
			same(p, "the number discarded", call(p, a.Discard, refs(ds[1])), 1)
			p.run("j2")
		}
	}},

	{"PastDead", "Under OrderedPastDead a dead letter leaves the line. Replayed, it goes behind the first and ahead of any other with a higher Seq.", func(p *probe) {
		p.subscribeIn(store.OrderedPastDead)
		p.put(each([]string{"k1", "k2", "k3", "k4", "k5"}, func(id string) store.Message { return keyed(id, "k") })...)
		var dead []store.Delivery
		for _, id := range []string{"k1", "k2", "k3"} {
			dead = append(dead, p.takeOne(billing, id))
			p.settleAs(store.Bury, dead[len(dead)-1])
		}
		first := p.takeOne(billing, "k4")
		if a := p.caps.Admin; a != nil {
			call(p, a.Replay, refs(dead[1]))
			call(p, a.Replay, refs(dead[0]))
			call(p, a.Discard, refs(dead[2]))
			p.nothingFor(billing)
			p.settleAs(store.Release, first)
			p.run("k4", "k1", "k2", "k5")
		}
	}},

	{"ReplayIntoAnEmptyLine", "Dead letters of one key that are replayed together run one at a time, by Seq.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribeIn(store.OrderedPastDead)
		p.put(keyed("k1", "k"), keyed("k2", "k"))
		k1 := p.takeOne(billing, "k1")
		p.settleAs(store.Bury, k1)
		k2 := p.takeOne(billing, "k2")
		p.settleAs(store.Bury, k2)
		same(p, "the number replayed", call(p, a.Replay, refs(k2, k1)), 2)
		p.run("k1", "k2")
	}},

	{"ChangeOfOrder", "An order applies to deliveries made from then on, and those that an earlier order holds back still all run. A dead letter holds its key only while the order is Ordered.", func(p *probe) {
		need(p, p.caps.Keys)
		p.subscribe(billing)
		p.put(keyed("j1", "j"), keyed("j2", "j"))
		for range 2 {
			p.setOrders(map[string]store.Order{billing: store.Ordered})
		}
		sameList(p, "what ran of the backlog", p.runAll(), "j1", "j2") // lined up or not

		p.put(keyed("k1", "k"), keyed("k2", "k"), keyed("k3", "k"))
		first := p.takeOne(billing, "k1")
		p.setOrders(map[string]store.Order{billing: store.Unordered})
		p.put(keyed("i1", "i"), keyed("i2", "i"))
		p.complete(first)
		var ran []string
		for ds := p.drain(want(billing)); len(ds) > 0; ds = p.drain(want(billing)) {
			got := deliveredIDs(ds)
			p.require(slices.Contains(got, "i1") == slices.Contains(got, "i2"), "Unordered still lines up a key: a claim gave %q", got)
			ran = append(ran, got...)
			p.complete(ds...)
		}
		sameSet(p, "what ran after the change to Unordered", ran, "k2", "k3", "i1", "i2")

		for _, order := range []store.Order{store.OrderedPastDead, store.LatestOnly, store.Unordered} {
			id := func(name string) string { return fmt.Sprint(name, " ", int(order)) }
			behind := func(key string) store.Message { return withKey(typed(id(key+"2"), shipped), id(key)) }
			p.setOrders(map[string]store.Order{billing: store.Ordered})
			p.put(keyed(id("a1"), id("a")), keyed(id("b1"), id("b")), behind("a"), behind("b"))
			ds := p.take(billing, id("a1"), id("b1"))
			p.settleAs(store.Bury, ds[0])
			p.setOrders(map[string]store.Order{billing: store.Ordered}) // a repeat frees nothing
			p.nothingFor(billing)

			p.setOrders(map[string]store.Order{billing: order})
			p.run(id("a2"))
			p.settleAs(store.Bury, ds[1])
			p.run(id("b2"))
			if a := p.caps.Admin; a != nil {
				same(p, "the number replayed", call(p, a.Replay, refs(ds...)), 2)
				p.complete(p.take(billing, id("a1"), id("b1"))...)
			}
		}

		p.setOrders(map[string]store.Order{billing: store.OrderedPastDead})
		p.put(keyed("h1", "h"), keyed("h2", "h"))
		first = p.takeOne(billing, "h1")
		p.setOrders(map[string]store.Order{billing: store.Ordered})
		p.settleAs(store.Bury, first)
		p.nothingFor(billing)
	}},

	{"ScheduleJoinsWhenDue", "A scheduled message joins its key's line when it is promoted.", func(p *probe) {
		s := need(p, p.caps.Scheduler)
		p.subscribeIn(store.Ordered)
		p.schedule(s, keyed("scheduled", "k"), firstTime)
		p.schedule(s, keyed("distant", "k"), lastTime)
		p.put(keyed("before", "k"))
		p.promote(1)
		p.put(keyed("after", "k"))
		p.run("before", "scheduled", "after")
	}},

	{"TransactionKeepsCallOrder", "The inserts of a transaction join their key's line in call order, behind what was there.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.put(keyed("z", "k"))
		tx := p.begin()
		tx.insert(withKey(typed("y", shipped), "k"))
		tx.insert(keyed("x", "k"))
		tx.commit()
		p.put(keyed("w", "k"))
		p.run("z", "y", "x", "w")
	}},

	{"LateCommit", "The first in line stays first when a lower Seq commits late.", func(p *probe) {
		p.needManyWriters()
		p.subscribeIn(store.Ordered)
		tx := p.begin()
		tx.insert(keyed("late", "k"))
		p.put(keyed("first", "k"), keyed("last", "k"))
		d := p.takeOne(billing, "first")
		tx.commit()
		p.nothingFor(billing)
		p.settle(failFor(d, brief))
		p.complete(p.awaitOne(long, "first"))
		p.run("late", "last")
	}},

	{"Concurrent", "However inserts, claims and outcomes overlap, each key's deliveries all run, one at a time, in order.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		for key, ran := range p.raceKeys() {
			same(p, "the number of messages that ran for key "+key, len(ran), perKey)
		}
	}},
}

var latestRules = []rule{
	{"Collapses", "Under LatestOnly only the newest of a key's waiting deliveries runs. The others end as Superseded.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		burst := keyedBatch("k", large)
		p.put(keyed("only", "j"), msg("a"), msg("b"))
		p.put(burst[:large-1]...)
		p.put(burst[large-1])
		p.complete(p.take(billing, burst[large-1].ID, "only", "a", "b")...)
		p.nothingFor(billing)
		if p.caps.Admin != nil {
			same(p, "the State of an older one", p.deliveryStatus(burst[70].ID).State, store.Superseded)
		}
		p.purge(large + 3)
	}},

	{"OnlyItsOwnType", "A delivery is replaced only by one of its own type and consumer. What remains of a key runs one at a time, by Seq.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		p.subscribe(email)
		p.put(keyed("old", "k"), withKey(typed("other type", shipped), "k"), keyed("new", "k"))
		p.run("other type", "new")
		p.take(email, "old", "other type", "new")
	}},

	{"SparesTheLeased", "A leased delivery is not replaced. The newest runs after it.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		p.put(keyed("v1", "k"))
		d := p.takeOne(billing, "v1")
		for _, id := range []string{"v2", "v3"} {
			p.put(keyed(id, "k"))
			p.nothingFor(billing)
		}
		p.complete(d)
		p.run("v3")
	}},

	{"ReplacesTheUnsuccessful", "A failed, dead or released delivery gives way at once to a newer one, whether that came before or after the outcome.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		for i, action := range []store.Action{store.Fail, store.Bury, store.Release} {
			id := func(name string) string { return fmt.Sprint(name, " ", i) }
			p.put(keyed(id("j old"), id("j")), keyed(id("k old"), id("k")))
			old := p.take(billing, id("j old"), id("k old"))
			p.put(keyed(id("j new"), id("j")))
			p.nothingFor(billing)
			p.settleAs(action, old...)
			p.put(keyed(id("k new"), id("k")))
			newer := p.take(billing, id("j new"), id("k new"))
			same(p, "the Counts of a newer delivery", newer[1].Counts, store.Counts{})
			p.complete(newer...)
			p.nothingFor(billing)
			p.purge(4)
		}
	}},

	{"DeadLetters", "The last value stays a dead letter, out of the line. A replay never runs an older value beside or after a newer one.", func(p *probe) {
		a := need(p, p.caps.Admin)
		p.subscribeIn(store.LatestOnly)
		p.put(keyed("v1", "k"), withKey(typed("other type", shipped), "k"))
		d := p.takeOne(billing, "v1")
		p.settleAs(store.Bury, d)
		p.run("other type")
		same(p, "the number replayed", call(p, a.Replay, refs(d)), 1)
		p.settleAs(store.Bury, p.takeOne(billing, "v1"))

		p.put(keyed("v2", "k"))
		call(p, a.Replay, refs(d))
		p.run("v2")
		same(p, "the number replayed after the newer one ran", call(p, a.Replay, refs(d)), 0)
	}},

	{"HotKeyKeepsItsPlace", "The newer delivery is due no later than the one it replaced, so a hot key does not starve itself.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		p.put(keyed("v1", "hot"))
		outlast()
		p.put(keyed("quiet", "quiet"))
		outlast()
		p.put(keyed("v2", "hot"))
		sameList(p, "the order of claims", deliveredIDs(p.drain(upTo(1, billing))), "v2", "quiet")
	}},

	{"Concurrent", "However inserts, claims and outcomes overlap, a key's last value runs, and an older one never runs after a newer one.", func(p *probe) {
		p.subscribeIn(store.LatestOnly)
		p.raceKeys()
	}},
}

func (p *probe) setOrders(orders map[string]store.Order) {
	p.t.Helper()
	p.succeeds("Keys.SetOrders", func() error { return need(p, p.caps.Keys).SetOrders(p.ctx, orders) })
}

// subscribeIn subscribes billing under an order, which it sets first.
func (p *probe) subscribeIn(order store.Order) {
	p.t.Helper()
	p.setOrders(map[string]store.Order{billing: order})
	p.subscribe(billing)
}

const perKey = 15

// raceKeys has each of a few keys published to and worked on at once, until its
// last message is completed. The lines keep running empty, which is when a store
// can miss an arrival. It requires that no key runs twice at once or goes back,
// and returns the Seqs completed for each.
func (p *probe) raceKeys() map[string][]int64 {
	p.t.Helper()
	const keys, workers = 3, 3
	var mu sync.Mutex
	ran, running, latest, finished := map[string][]int64{}, map[string]bool{}, map[string]int64{}, 0

	begin := func(d store.Delivery) {
		mu.Lock()
		defer mu.Unlock()
		key := d.Message.Key
		p.require(!running[key], "%q was claimed while another of its key was leased", d.Message.ID)
		p.require(d.Lease.Seq >= latest[key], "%q was claimed after a later message of its key", d.Message.ID)
		p.require(!slices.Contains(ran[key], d.Lease.Seq), "%q was claimed after it was completed", d.Message.ID)
		running[key], latest[key] = true, d.Lease.Seq
	}
	end := func(d store.Delivery) store.Outcome {
		mu.Lock()
		defer mu.Unlock()
		key := d.Message.Key
		running[key] = false
		if d.Counts.Attempts == 0 && d.Message.Nonce%4 == 0 {
			return failFor(d, time.Microsecond)
		}
		ran[key] = append(ran[key], d.Lease.Seq)
		if d.Message.Nonce == perKey {
			finished++
		}
		return outcome(d, store.Complete)
	}
	p.together(keys+workers, func(i int) {
		if i < keys {
			for n, m := range keyedBatch(fmt.Sprint("key", i), perKey) {
				p.put(withNonce(m, int64(n+1)))
			}
			return
		}
		p.eventually("the last message of every key to run", func() bool {
			for ds := p.next(upTo(2, billing)).Deliveries; len(ds) > 0; ds = p.next(upTo(2, billing)).Deliveries {
				for _, d := range ds {
					begin(d)
				}
				sameSet(p, "the leases that Renew called stale", p.renew(long, ds...))
				p.settle(each(ds, end)...)
			}
			mu.Lock()
			defer mu.Unlock()
			return finished == keys
		})
	})
	p.nothingFor(billing)
	p.purge(keys * perKey)
	return ran
}
