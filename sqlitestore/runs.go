package sqlitestore

import "iter"

// runs cuts items into the longest stretches in which each follows the one
// before. The messages of a batch have consecutive numbers and mostly share their
// fate, and one statement over a range costs far less than one for each row.
func runs[T any](items []T, follows func(before, next T) bool) iter.Seq[[]T] {
	return func(yield func([]T) bool) {
		for start, end := 0, 1; start < len(items); end++ {
			if end < len(items) && follows(items[end-1], items[end]) {
				continue
			}
			if !yield(items[start:end]) {
				return
			}
			start = end
		}
	}
}
