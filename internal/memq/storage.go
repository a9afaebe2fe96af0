package memq

import (
	"container/list"
	"slices"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/store"
)

// entry is one copy of a message. Its zero value stands for none.
type entry[T any] struct {
	msg  *store.Message
	item T
}

// storage holds a channel's entries: first in, first out, or by key.
type storage[T any] interface {
	Size() int
	// Push adds an entry, and returns the one that it replaces, if any.
	Push(entry[T]) (replaced entry[T])
	// Replaces reports whether Push would replace an entry.
	Replaces(*store.Message) bool
	// Ready reports whether Pop would return an entry.
	Ready() bool
	Pop() entry[T]
	// Done is called for a popped entry when it has been handled.
	Done(*store.Message)
	EvictOldest() entry[T]
	EvictNewest() entry[T]
}

type fifoQueue[T any] struct{ entries deque.Deque[entry[T]] }

func (q *fifoQueue[T]) Size() int                    { return q.entries.Len() }
func (q *fifoQueue[T]) Push(e entry[T]) entry[T]     { q.entries.PushBack(e); return entry[T]{} }
func (q *fifoQueue[T]) Replaces(*store.Message) bool { return false }
func (q *fifoQueue[T]) Ready() bool                  { return q.entries.Len() > 0 }
func (q *fifoQueue[T]) Pop() entry[T]                { return q.entries.PopFront() }
func (q *fifoQueue[T]) Done(*store.Message)          {}
func (q *fifoQueue[T]) EvictOldest() entry[T]        { return q.entries.PopFront() }
func (q *fifoQueue[T]) EvictNewest() entry[T]        { return q.entries.PopBack() }

// keyedQueue is the storage of an Ordered or LatestOnly channel. Each key has a
// line, which gives out one entry at a time and is forgotten when it is empty.
type keyedQueue[T any] struct {
	latestOnly bool
	lines      map[string]*line[T]
	free       list.List // of *line: those with an entry to give, longest waiting first
	arrivals   list.List // of *queued: all that wait, oldest first
}

type line[T any] struct {
	key     string // empty for the line of a single entry without a key
	waiting []*queued[T]
	running bool
	inFree  *list.Element
}

type queued[T any] struct {
	entry      entry[T]
	line       *line[T]
	inArrivals *list.Element
}

func newKeyedQueue[T any](latestOnly bool) *keyedQueue[T] {
	return &keyedQueue[T]{latestOnly: latestOnly, lines: map[string]*line[T]{}}
}

func (q *keyedQueue[T]) Size() int   { return q.arrivals.Len() }
func (q *keyedQueue[T]) Ready() bool { return q.free.Len() > 0 }

// outdated returns the place in its line of the entry that msg replaces, or -1.
func (q *keyedQueue[T]) outdated(msg *store.Message) int {
	l := q.lines[msg.Key]
	if !q.latestOnly || l == nil {
		return -1
	}
	return slices.IndexFunc(l.waiting, func(w *queued[T]) bool { return w.entry.msg.Type == msg.Type })
}

func (q *keyedQueue[T]) Replaces(msg *store.Message) bool { return q.outdated(msg) >= 0 }

func (q *keyedQueue[T]) Push(e entry[T]) (replaced entry[T]) {
	old := q.outdated(e.msg)
	l := q.lines[e.msg.Key]
	if l == nil {
		l = &line[T]{key: e.msg.Key}
		if l.key != "" {
			q.lines[l.key] = l
		}
	}
	w := &queued[T]{entry: e, line: l}
	w.inArrivals = q.arrivals.PushBack(w)
	l.waiting = append(l.waiting, w)
	// The line is never empty in between, so a hot key keeps its turn.
	if old >= 0 {
		return q.remove(l, old)
	}
	q.update(l)
	return entry[T]{}
}

func (q *keyedQueue[T]) Pop() entry[T] {
	if !q.Ready() {
		return entry[T]{}
	}
	l := q.free.Front().Value.(*line[T])
	l.running = true
	return q.remove(l, 0)
}

func (q *keyedQueue[T]) Done(msg *store.Message) {
	if l := q.lines[msg.Key]; l != nil {
		l.running = false
		q.update(l)
	}
}

func (q *keyedQueue[T]) EvictOldest() entry[T] {
	return q.remove(q.arrivals.Front().Value.(*queued[T]).line, 0)
}

func (q *keyedQueue[T]) EvictNewest() entry[T] {
	l := q.arrivals.Back().Value.(*queued[T]).line
	return q.remove(l, len(l.waiting)-1)
}

func (q *keyedQueue[T]) remove(l *line[T], i int) entry[T] {
	w := l.waiting[i]
	if i == 0 {
		l.waiting[0] = nil
		l.waiting = l.waiting[1:]
	} else {
		l.waiting = slices.Delete(l.waiting, i, i+1)
	}
	q.arrivals.Remove(w.inArrivals)
	q.update(l)
	return w.entry
}

// update files a line where its state says that it belongs.
func (q *keyedQueue[T]) update(l *line[T]) {
	free := !l.running && len(l.waiting) > 0
	if free && l.inFree == nil {
		l.inFree = q.free.PushBack(l)
	} else if !free && l.inFree != nil {
		q.free.Remove(l.inFree)
		l.inFree = nil
	}
	if !l.running && len(l.waiting) == 0 {
		delete(q.lines, l.key)
	}
}
