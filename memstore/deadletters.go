package memstore

import (
	"cmp"
	"context"
	"iter"
	"strings"

	"github.com/msgflux-go/msgflux/store"
)

func (s admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	found := newPage(req.Limit, compareDeliveries)
	for d := range s.deadLetters(req.Filter) {
		if compareRefs(d.ref(), req.After) > 0 {
			found.add(d)
		}
	}
	var letters []store.DeadLetter
	for _, d := range found.sorted() {
		letters = append(letters, store.DeadLetter{
			Ref: d.ref(),
			ID:  d.message.ID, Type: d.message.Type, Key: d.message.Key,
			Attempts: d.counts.Attempts,
			Failure:  d.lastFailure(),
		})
	}
	return letters, nil
}

func (s admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	type alike struct{ consumer, typ, cause string }
	type group struct {
		store.DeadGroup
		shown int64 // the Seq of the letter whose error it shows, which is the lowest
	}
	groups := map[alike]*group{}
	for d, cause := range s.deadLetters(req.Filter) {
		key, last := alike{d.consumer.name, d.message.Type, cause}, d.lastFailure()
		g := groups[key]
		if g == nil {
			g = &group{DeadGroup: store.DeadGroup{Consumer: key.consumer, Type: key.typ, Cause: cause, First: last.At}}
			groups[key] = g
		}
		if g.Count == 0 || d.message.seq < g.shown {
			g.Error, g.shown = last.Error, d.message.seq
		}
		g.Count++
		g.First, g.Last = earlier(g.First, last.At), later(g.Last, last.At)
	}

	largest := newPage(req.Limit, func(a, b *group) int {
		return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.shown, b.shown), cmp.Compare(a.Consumer, b.Consumer))
	})
	for _, g := range groups {
		largest.add(g)
	}
	var listed []store.DeadGroup
	for _, g := range largest.sorted() {
		listed = append(listed, g.DeadGroup)
	}
	return listed, nil
}

func (s inspector) CountDead(ctx context.Context, filter store.DeadFilter) (store.Count, error) {
	var count store.Count
	if err := s.lock(ctx); err != nil {
		return count, err
	}
	defer s.mu.Unlock()

	for range s.deadLetters(filter) {
		count.N++
	}
	return count, nil
}

// deadLetters yields those that match, each with its cause, in no particular order.
func (s *Store) deadLetters(f store.DeadFilter) iter.Seq2[*delivery, string] {
	return func(yield func(*delivery, string) bool) {
		for name, c := range s.consumers {
			if !selects(f.Consumer, name) {
				continue
			}
			for d, cause := range c.dead {
				if selects(f.Cause, cause) && matches(f, d) && !yield(d, cause) {
					return
				}
			}
		}
	}
}

// matches applies the parts of a filter that are about d's message and its last error.
func matches(f store.DeadFilter, d *delivery) bool {
	last := d.lastFailure()
	return selects(f.ID, d.message.ID) && selects(f.Type, d.message.Type) &&
		strings.Contains(last.Error, f.ErrorContains) && within(last.At, f.Since, f.Until)
}
