package memstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type fleet struct{ *Store }

// declaration is what one process last asked for, by consumer name.
type declaration struct {
	asks  map[string]store.Terms
	until time.Time
}

func (d declaration) current(now time.Time) bool { return now.Before(d.until) }

func (s fleet) Declare(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
	var res store.DeclareResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	s.declarations[req.Process] = declaration{asks: maps.Clone(req.Asks), until: now.Add(req.Duration)}
	res.InForce = map[string]store.Terms{}
	for name, asked := range req.Asks {
		c := s.consumer(name)
		terms := s.agree(c, asked, now)
		c.retention = terms.Retention
		s.setOrder(c, terms.Order, now)
		res.InForce[name] = terms
		res.Unserved = append(res.Unserved, s.unserved(c, now)...)
	}
	return res, nil
}

// agree raises terms to what any running process needs for c.
func (s fleet) agree(c *consumer, terms store.Terms, now time.Time) store.Terms {
	for _, d := range s.declarations {
		if d.current(now) {
			terms.Order = terms.Order.Stricter(d.asks[c.name].Order)
			terms.Retention = max(terms.Retention, d.asks[c.name].Retention)
		}
	}
	for process, a := range s.announcements {
		serves := slices.ContainsFunc(a.serves, func(sub store.Subscription) bool { return sub.Consumer == c.name })
		if serves && a.current(now) && !s.declarations[process].current(now) {
			terms.Order = terms.Order.Stricter(c.order) // it may rely on the order that is in force
		}
	}
	return terms
}

// unserved lists c's subscriptions that have work and no process to do it.
func (s fleet) unserved(c *consumer, now time.Time) []store.Subscription {
	var subs []store.Subscription
	due := c.longestDue(now)
	for _, typ := range s.routes.typesOf(c) {
		sub := store.Subscription{Consumer: c.name, Type: typ}
		if _, hasWork := due[typ]; hasWork && !c.paused && s.serving(sub, now) == 0 {
			subs = append(subs, sub)
		}
	}
	return subs
}
