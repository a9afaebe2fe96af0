package storetest

import (
	"fmt"
	"strings"

	"github.com/msgflux-go/msgflux/store"
)

var longestError = strings.Repeat("\u00e9", store.MaxErrorBytes/2)

// tally is the counts of a [store.ConsumerStatus].
type tally struct{ Pending, Blocked, Processing, Failed, Dead int64 }

func tallyOf(c store.ConsumerStatus) tally {
	return tally{c.Pending, c.Blocked, c.Processing, c.Failed, c.Dead}
}

func (p *probe) consumers() map[string]store.ConsumerStatus {
	p.t.Helper()
	all, err := p.caps.Admin.Consumers(p.ctx)
	p.noError("Consumers", err)
	byName := map[string]store.ConsumerStatus{}
	for _, c := range all {
		byName[c.Name] = c
	}
	return byName
}

func (p *probe) findID(id string, expected int) []store.MessageStatus {
	p.t.Helper()
	found := call(p, p.caps.Admin.Find, store.FindRequest{ID: id, Limit: 10})
	same(p, fmt.Sprintf("the number of messages found with id %q", id), len(found), expected)
	return found
}

func (p *probe) findOne(id string) store.MessageStatus {
	p.t.Helper()
	return p.findID(id, 1)[0]
}

func (p *probe) notFound(id string) {
	p.t.Helper()
	p.findID(id, 0)
}

// deliveryStatus is where billing stands with a message.
func (p *probe) deliveryStatus(id string) store.DeliveryStatus {
	p.t.Helper()
	for _, d := range p.findOne(id).Deliveries {
		if d.Consumer == billing {
			return d
		}
	}
	p.failf("Find shows no delivery of %q to %q", id, billing)
	return store.DeliveryStatus{}
}

// shownAs requires that billing's deliveries of the messages have a state. It asks
// nothing of a store without Admin.
func (p *probe) shownAs(state store.State, ids ...string) {
	p.t.Helper()
	if p.caps.Admin == nil {
		return
	}
	for _, id := range ids {
		same(p, fmt.Sprintf("the State of %q", id), p.deliveryStatus(id).State, state)
	}
}

func errorTexts(d store.DeliveryStatus) []string {
	return each(d.Errors, func(f store.Failure) string { return f.Error })
}

// setPaused pauses or resumes billing.
func (p *probe) setPaused(paused, expected bool) {
	p.t.Helper()
	known, err := p.caps.Admin.SetPaused(p.ctx, billing, paused)
	p.noError("SetPaused", err)
	same(p, fmt.Sprintf("the answer to SetPaused(%t)", paused), known, expected)
}

// unsubscribe repeats the call while More is set, and checks the totals.
func (p *probe) unsubscribe(consumer, typ string, ended, discarded int) {
	p.t.Helper()
	total := store.UnsubscribeResult{More: true}
	for total.More {
		res := call(p, p.caps.Admin.Unsubscribe, store.UnsubscribeRequest{Consumer: consumer, Type: typ})
		total = store.UnsubscribeResult{Ended: total.Ended + res.Ended, Discarded: total.Discarded + res.Discarded, More: res.More}
	}
	same(p, "the sum of the results of Unsubscribe", total, store.UnsubscribeResult{Ended: ended, Discarded: discarded})
}

// pages gathers a listing, given how to fetch the page after an entry.
func pages[T any](p *probe, limit int, after func(last T) []T) []T {
	p.t.Helper()
	var all []T
	var last T
	for range 100 {
		page := after(last)
		p.require(len(page) <= limit, "a page has %d entries, with a Limit of %d", len(page), limit)
		all = append(all, page...)
		if len(page) < limit {
			return all
		}
		last = page[len(page)-1]
	}
	p.failf("the pages never end")
	return nil
}
