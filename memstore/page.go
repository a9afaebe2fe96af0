package memstore

import "slices"

// page keeps the lowest of the values that are added to it, up to a limit. With it, a scan
// finds one page of a long list without building and sorting the whole list.
type page[T any] struct {
	limit   int
	compare func(a, b T) int
	kept    []T
	full    bool // kept starts with limit values, in order
}

func newPage[T any](limit int, compare func(a, b T) int) *page[T] {
	return &page[T]{limit: limit, compare: compare}
}

// wants reports whether value may belong on the page, going by what has been added so far.
func (p *page[T]) wants(value T) bool {
	return p.limit > 0 && (!p.full || p.compare(value, p.kept[p.limit-1]) < 0)
}

func (p *page[T]) add(value T) {
	if !p.wants(value) {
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
