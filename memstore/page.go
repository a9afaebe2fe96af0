package memstore

import "slices"

// page keeps the lowest of the values that are added to it, up to a limit. A scan can so
// find one page of a long list without building and sorting all of it.
type page[T any] struct {
	limit   int
	compare func(a, b T) int
	kept    []T
	full    bool // kept starts with limit values, in order
}

func newPage[T any](limit int, compare func(a, b T) int) *page[T] {
	return &page[T]{limit: limit, compare: compare}
}

func (p *page[T]) add(value T) {
	if p.limit <= 0 || p.full && p.compare(value, p.kept[p.limit-1]) >= 0 {
		return
	}
	if p.kept = append(p.kept, value); len(p.kept)/2 >= p.limit {
		p.kept, p.full = p.sorted(), true
	}
}

// sorted returns the page, lowest first.
func (p *page[T]) sorted() []T {
	slices.SortFunc(p.kept, p.compare)
	return p.kept[:max(0, min(p.limit, len(p.kept)))]
}
