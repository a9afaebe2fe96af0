package memstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// consumer holds one consumer's settings and unfinished deliveries.
type consumer struct {
	name      string
	order     store.Order
	retention time.Duration
	paused    bool
	debounce  store.Debounce
	share     *share // nil without one
	holds     map[store.Scope]*hold

	open  map[int64]*delivery // every unfinished delivery, by Seq
	due   queues[*delivery]   // those neither blocked nor dead, by due time
	lines map[string]*line    // by key

	dead   map[*delivery]string // those of open that are dead letters, with their causes
	marked map[*delivery]bool   // those of open that were cancelled or erased while they ran
}

// consumer returns the named consumer, which it adds if need be.
func (s *Store) consumer(name string) *consumer {
	if s.consumers[name] == nil {
		s.consumers[name] = &consumer{
			name:   name,
			holds:  map[store.Scope]*hold{},
			open:   map[int64]*delivery{},
			due:    queues[*delivery]{},
			lines:  map[string]*line{},
			dead:   map[*delivery]string{},
			marked: map[*delivery]bool{},
		}
	}
	return s.consumers[name]
}

// Subscribe implements [store.Store].
func (s *Store) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	var res store.SubscribeResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()

	for _, sub := range req.Add {
		s.routes.add(s.consumer(sub.Consumer), sub.Type)
	}
	for _, sub := range req.AddBroadcast {
		s.broadcastRoutes.add(s.consumer(sub.Consumer), sub.Type)
	}
	res.All, res.Broadcast = s.routes.all(), s.broadcastRoutes.all()
	return res, nil
}

// routes holds the subscribers of each type that has any.
type routes map[string][]*consumer

func (r routes) has(c *consumer, typ string) bool { return slices.Contains(r[typ], c) }

func (r routes) add(c *consumer, typ string) {
	if !r.has(c, typ) {
		r[typ] = append(r[typ], c)
	}
}

// remove ends c's subscription to one type, or to all if only is empty. It returns how
// many it ended.
func (r routes) remove(c *consumer, only string) int {
	ended := 0
	for _, typ := range r.typesOf(c) {
		if !selects(only, typ) {
			continue
		}
		r[typ] = slices.DeleteFunc(r[typ], func(other *consumer) bool { return other == c })
		if len(r[typ]) == 0 {
			delete(r, typ)
		}
		ended++
	}
	return ended
}

func (r routes) all() []store.Subscription {
	var all []store.Subscription
	for typ, subscribers := range r {
		for _, c := range subscribers {
			all = append(all, store.Subscription{Consumer: c.name, Type: typ})
		}
	}
	return all
}

// typesOf lists the types that c is subscribed to, by name.
func (r routes) typesOf(c *consumer) []string {
	types := slices.Sorted(maps.Keys(r))
	return slices.DeleteFunc(types, func(typ string) bool { return !r.has(c, typ) })
}
