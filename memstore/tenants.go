package memstore

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/turns"
)

// tenant is one tenant of a Fair consumer. It has due queues of its own.
//
// A claim looks only at the share's ready queues, so a tenant that is idle, held or at
// its limit costs it nothing. Whatever changes a tenant calls [share.touch]. The next
// claim then reviews the tenant, which puts it in the queues where it now belongs.
type tenant struct {
	name string
	usage
	due      queues[*delivery]
	lastTurn int64

	touched bool                    // it is among the share's touched tenants
	places  []*turns.Place[*tenant] // in the share's ready queues
	entry   *entry[*tenant]         // in the share's reviews, or among its idle tenants
}

// touch returns the named tenant, which it adds if need be, and has it reviewed
// before the next delivery is chosen.
func (sh *share) touch(name string) *tenant {
	t := sh.tenants[name]
	if t == nil {
		// New tenants go before all that have had a turn, in the order of their arrival.
		sh.clock++
		t = &tenant{name: name, due: queues[*delivery]{}, lastTurn: math.MinInt64 + sh.clock}
		sh.tenants[name] = t
	}
	if !t.touched {
		t.touched = true
		sh.touched = append(sh.touched, t)
	}
	return t
}

// review makes t ready for each type of which it may be given a delivery now. It sets
// the next review for when time alone could make it ready for another.
func (c *consumer) review(t *tenant, now time.Time) {
	sh := c.share
	for _, p := range t.places {
		p.Remove()
	}
	t.entry.remove()
	t.touched, t.places, t.entry = false, nil, nil
	if t.full(sh.Tenant) {
		return // the end of a lease will touch it
	}

	allowed := now.Add(max(t.bucket.UntilToken(sh.Tenant, now), c.untilProbe(c.tenantHold(t.name), now)))
	for typ, q := range t.due {
		first := q.first()
		if first == nil {
			continue
		}
		if at := later(first.at, allowed); !at.After(now) {
			sh.makeReady(t, typ)
		} else if t.entry == nil || at.Before(t.entry.at) {
			t.entry.remove()
			t.entry = sh.reviews.push(t, at, 0)
		}
	}
	if t.places == nil && t.entry == nil {
		// To forget it before its bucket is full would give it a new burst.
		t.entry = sh.idle.push(t, now.Add(t.bucket.UntilFull(sh.Tenant, now)), 0)
	}
}

func (sh *share) makeReady(t *tenant, typ string) {
	if sh.ready[typ] == nil {
		sh.ready[typ] = &turns.Queue[*tenant]{}
	}
	t.places = append(t.places, sh.ready[typ].Add(t, turns.Standing{Running: t.running, LastTurn: t.lastTurn}))
}

// whoseTurn returns the tenant that is given the next delivery of these types, or nil.
func (sh *share) whoseTurn(types []string) *tenant {
	var first *turns.Place[*tenant]
	for _, typ := range types {
		if p := sh.ready[typ].First(); p != nil && (first == nil || p.Standing.Before(first.Standing)) {
			first = p
		}
	}
	if first == nil {
		return nil
	}
	return first.Tenant
}

// forgetIdleTenants is Purge's part in keeping a share small.
func (c *consumer) forgetIdleTenants(now time.Time) {
	if !c.fair() {
		return
	}
	c.catchUp(now)
	for e := c.share.idle.firstBy(now); e != nil; e = c.share.idle.firstBy(now) {
		e.remove()
		delete(c.share.tenants, e.value.name)
	}
}

// dueQueues lists c's own due queues and those of all its tenants.
func (c *consumer) dueQueues() []*queue[*delivery] {
	all := slices.Collect(maps.Values(c.due))
	if c.fair() {
		for _, t := range c.share.tenants {
			all = slices.AppendSeq(all, maps.Values(t.due))
		}
	}
	return all
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func earlier(a, b time.Time) time.Time {
	if a.Before(b) {
		return a
	}
	return b
}
