package memstore

import (
	"cmp"
	"container/heap"
	"math"
	"time"
)

// queue is a priority queue by time, then by number. Any entry can be removed
// in logarithmic time, which keeps every hot call free of scans.
type queue[T any] struct {
	entries entries[T]
}

// entry is a value's place in a queue.
type entry[T any] struct {
	value T
	at    time.Time
	tie   int64
	queue *queue[T] // nil once removed
	index int
}

func (q *queue[T]) push(value T, at time.Time, tie int64) *entry[T] {
	e := &entry[T]{value: value, at: at, tie: tie, queue: q}
	heap.Push(&q.entries, e)
	return e
}

// first returns the earliest entry, or nil if there is none.
func (q *queue[T]) first() *entry[T] {
	if q == nil || len(q.entries) == 0 {
		return nil
	}
	return q.entries[0]
}

// firstBy returns the earliest entry if its time is not after t, or else nil.
func (q *queue[T]) firstBy(t time.Time) *entry[T] {
	if e := q.first(); e != nil && !e.at.After(t) {
		return e
	}
	return nil
}

// remove takes e out of its queue, if it is in one.
func (e *entry[T]) remove() {
	if e != nil && e.queue != nil {
		heap.Remove(&e.queue.entries, e.index)
		e.queue = nil
	}
}

func (e *entry[T]) before(other *entry[T]) bool {
	if e.at.Equal(other.at) {
		return e.tie < other.tie
	}
	return e.at.Before(other.at)
}

// compare is before, in the form that sorting needs.
func (e *entry[T]) compare(other *entry[T]) int {
	return cmp.Or(e.at.Compare(other.at), cmp.Compare(e.tie, other.tie))
}

// queues has a queue for each message type, so that a backlog of one type is
// never in the way of a search for another.
type queues[T any] map[string]*queue[T]

func (qs queues[T]) of(typ string) *queue[T] {
	if qs[typ] == nil {
		qs[typ] = &queue[T]{}
	}
	return qs[typ]
}

// firstBy is [queue.firstBy] over the queues of several types.
func (qs queues[T]) firstBy(t time.Time, types []string) *entry[T] {
	var first *entry[T]
	for _, typ := range types {
		if e := qs[typ].firstBy(t); e != nil && (first == nil || e.before(first)) {
			first = e
		}
	}
	return first
}

// untilFirst returns the time until the earliest entry of these types, or zero if there is none.
func (qs queues[T]) untilFirst(now time.Time, types []string) time.Duration {
	if e := qs.firstBy(now.Add(math.MaxInt64), types); e != nil {
		return e.at.Sub(now)
	}
	return 0
}

// entries implements [heap.Interface].
type entries[T any] []*entry[T]

func (h entries[T]) Len() int           { return len(h) }
func (h entries[T]) Less(i, j int) bool { return h[i].before(h[j]) }

func (h entries[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *entries[T]) Push(x any) {
	e := x.(*entry[T])
	e.index = len(*h)
	*h = append(*h, e)
}

func (h *entries[T]) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last] = nil
	*h = (*h)[:last]
	return e
}
