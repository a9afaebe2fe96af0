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
	share     *share // nil without one
	holds     map[store.Scope]*hold

	open  map[int64]*delivery // every unfinished delivery, by Seq
	due   queues[*delivery]   // those neither blocked nor dead, by due time
	lines map[string]*line    // by key
}

// consumer returns the named consumer, which it adds if need be.
func (s *Store) consumer(name string) *consumer {
	if s.consumers[name] == nil {
		s.consumers[name] = &consumer{
			name:  name,
			holds: map[store.Scope]*hold{},
			open:  map[int64]*delivery{},
			due:   queues[*delivery]{},
			lines: map[string]*line{},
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
		if c := s.consumer(sub.Consumer); !s.subscribed(c, sub.Type) {
			s.routes[sub.Type] = append(s.routes[sub.Type], c)
		}
	}
	for typ, subscribers := range s.routes {
		for _, c := range subscribers {
			res.All = append(res.All, store.Subscription{Consumer: c.name, Type: typ})
		}
	}
	return res, nil
}

func (s *Store) subscribed(c *consumer, typ string) bool {
	return slices.Contains(s.routes[typ], c)
}

// typesOf lists the types that c is subscribed to, by name.
func (s *Store) typesOf(c *consumer) []string {
	types := slices.Sorted(maps.Keys(s.routes))
	return slices.DeleteFunc(types, func(typ string) bool { return !s.subscribed(c, typ) })
}
