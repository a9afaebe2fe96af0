package storetest

import (
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

var leaserRules = []rule{
	{"LeasesTheOffers", "InsertLeased leases the offered deliveries and no others. Waiting names only consumers that got an unleased one.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email)
		p.subscribe("absent")
		msgs := batch("m", large)
		var some []int
		var rest []string
		for i := range msgs {
			if i%5 == 0 {
				msgs[i].Type = shipped
			}
			if i%3 == 0 {
				rest = append(rest, msgs[i].ID)
			} else {
				some = append(some, i)
			}
		}
		res, held := p.insertLeased(long, msgs, offerAll(billing, large), store.Offer{Consumer: email, Messages: some})
		p.leased(res, offerAll(billing, large), store.Offer{Consumer: email, Messages: some})
		sameSet(p, "Waiting", res.Waiting, email, "absent")
		p.nothingFor(billing)
		held = slices.Concat(held, p.take(email, rest...), p.take("absent", ids(msgs)...))
		sameSet(p, "the leases that Renew called stale", p.renew(long, held...))
		p.complete(held...)
		p.purge(large)
	}},

	{"Lapses", "A lease taken at insert lapses and is fenced like any other.", func(p *probe) {
		p.subscribe(billing)
		var held []store.Delivery
		p.notBefore("the lease", func(lease time.Duration) {
			_, held = p.insertLeased(lease, []store.Message{msg("m")}, offerAll(billing, 1))
		})
		same(p, "the number of leases taken", len(held), 1)
		p.settleStale(outcome(held[0], store.Complete))

		p.insertLeased(brief, []store.Message{rich("n")}, offerAll(billing, 1))
		d := p.awaitOne(long, "n")
		p.intact(d.Message, rich("n"))
		same(p, "Counts", d.Counts, store.Counts{Lapses: 1})
	}},

	{"ReleasedKeepsItsPlace", "A delivery that was leased at insert and then released is due ahead of those that were made after it.", func(p *probe) {
		p.subscribe(billing)
		_, held := p.insertLeased(long, []store.Message{msg("released")}, offerAll(billing, 1))
		outlast()
		p.put(msg("later"))
		outlast()
		p.settleAs(store.Release, held...)
		sameList(p, "the order of claims", deliveredIDs(p.drain(upTo(1, billing))), "released", "later")
	}},

	{"DeclinesSkippedMessages", "InsertLeased declines the offer of a duplicate or unrouted message, and leases the others under their own Seq.", func(p *probe) {
		p.subscribe(billing)
		msgs, expected, fresh := p.patchyBatch()
		res, held := p.insertLeased(long, msgs, offerAll(billing, large))
		sameList(p, "the statuses", statuses(res.Placements), expected...)
		sameList(p, "the messages leased", deliveredIDs(held), fresh...)
		sameSet(p, "Waiting", res.Waiting)
		p.nothingFor(billing)

		p.complete(held[:50]...)
		p.settleAs(store.Release, held[50:]...)
		res, _ = p.insertLeased(long, msgs, offerAll(billing, large))
		p.leased(res)
		for i, d := range p.take(billing, fresh[50:]...) {
			p.intact(d.Message, held[50+i].Message)
		}
	}},

	{"DeclinesUnsubscribed", "InsertLeased declines an offer for a consumer that is not subscribed to the message's type.", func(p *probe) {
		p.subscribe(billing)
		p.subscribe(email, shipped)
		res, _ := p.insertLeased(brief, []store.Message{msg("a"), typed("b", shipped)}, offerAll(email, 2), offerAll("stranger", 2))
		p.leased(res, store.Offer{Consumer: email, Messages: []int{1}})
		sameSet(p, "Waiting", res.Waiting, billing)
		outlast()
		p.take(email, "b")
		p.nothingFor("stranger")
	}},

	{"DeclinesPaused", "InsertLeased declines an offer for a paused consumer, whose delivery waits instead.", func(p *probe) {
		need(p, p.caps.Admin)
		p.subscribe(billing)
		p.subscribe(email)
		p.setPaused(true, true)
		res, _ := p.insertLeased(long, []store.Message{msg("m")}, offerAll(billing, 1), offerAll(email, 1))
		p.leased(res, offerAll(email, 1))
		p.setPaused(false, true)
		p.take(billing, "m")
	}},

	{"DeclinesOrdered", "InsertLeased declines the offer of a delivery that has a key and a consumer with an Order, and no other.", func(p *probe) {
		p.subscribeIn(store.Ordered)
		p.subscribe(email)
		res, _ := p.insertLeased(long, []store.Message{keyed("k1", "k"), msg("plain"), keyed("k2", "k")}, offerAll(billing, 3), offerAll(email, 3))
		p.leased(res, store.Offer{Consumer: billing, Messages: []int{1}}, offerAll(email, 3))
		sameSet(p, "Waiting", res.Waiting, billing)
		p.run("k1", "k2")
	}},
}

func offerAll(consumer string, n int) store.Offer {
	offer := store.Offer{Consumer: consumer}
	for i := range n {
		offer.Messages = append(offer.Messages, i)
	}
	return offer
}

// insertLeased also returns the deliveries that the result says were leased.
func (p *probe) insertLeased(lease time.Duration, msgs []store.Message, offers ...store.Offer) (store.LeasedInsertResult, []store.Delivery) {
	p.t.Helper()
	token := p.tokens.Add(1)
	res := call(p, need(p, p.caps.Leaser).InsertLeased, store.LeasedInsertRequest{
		InsertRequest: store.InsertRequest{Messages: msgs}, Token: token, Duration: lease, Offers: offers,
	})
	same(p, "the number of Placements", len(res.Placements), len(msgs))
	extra := without(offered(res.Leased), offered(offers))
	p.require(len(extra) == 0, "Leased has %s, repeated or not offered", show(extra))

	var held []store.Delivery
	for _, offer := range res.Leased {
		p.require(slices.IsSorted(offer.Messages), "the indexes leased for %q do not rise: %s", offer.Consumer, show(offer.Messages))
		for _, i := range offer.Messages {
			l := store.Lease{Consumer: offer.Consumer, Seq: res.Placements[i].Seq, Token: token}
			held = append(held, store.Delivery{Lease: l, Message: msgs[i]})
		}
	}
	return res, held
}

func (p *probe) leased(res store.LeasedInsertResult, expected ...store.Offer) {
	p.t.Helper()
	sameSet(p, "Leased", offered(res.Leased), offered(expected)...)
}

func offered(offers []store.Offer) []string {
	var all []string
	for _, offer := range offers {
		for _, i := range offer.Messages {
			all = append(all, fmt.Sprintf("%s[%d]", offer.Consumer, i))
		}
	}
	return all
}
