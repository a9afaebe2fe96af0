package memq

import (
	"container/list"
	"slices"
	"time"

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
	// Hurry ends every wait for a key to go quiet, and DueBy reports whether one ends by t.
	Hurry()
	DueBy(t time.Time) bool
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
func (q *fifoQueue[T]) Hurry()                       {}
func (q *fifoQueue[T]) DueBy(time.Time) bool         { return false }

// keyedQueue is the storage of an Ordered or LatestOnly channel. Each key has a
// line, which gives out one entry at a time and is forgotten when it is empty.
type keyedQueue[T any] struct {
	latestOnly bool
	debounce   store.Debounce
	change     func(func()) // runs a timer's work under the lock
	lines      map[string]*line[T]
	free       list.List // of *line: those with an entry to give, longest waiting first
	arrivals   list.List // of *queued: all that wait, oldest first
}

type line[T any] struct {
	key     string // empty for the line of a single entry without a key
	waiting []*queued[T]
	running bool
	inFree  *list.Element
	// While the key is not yet quiet, the timer runs until due.
	timer *time.Timer
	due   time.Time
}

type queued[T any] struct {
	entry      entry[T]
	line       *line[T]
	inArrivals *list.Element
	since      time.Time // under a debounce, when it or the first that it replaces came
}

func newKeyedQueue[T any](latestOnly bool, debounce store.Debounce, change func(func())) *keyedQueue[T] {
	return &keyedQueue[T]{latestOnly: latestOnly, debounce: debounce, change: change, lines: map[string]*line[T]{}}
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
	if q.debounce.Quiet > 0 && l.key != "" {
		if w.since = time.Now(); old >= 0 {
			w.since = l.waiting[old].since
		}
		q.awaitQuiet(l)
	}
	// The line is never empty in between, so a hot key keeps its turn.
	if old >= 0 {
		return q.remove(l, old)
	}
	q.update(l)
	return entry[T]{}
}

// awaitQuiet keeps back a line that has just got an entry.
func (q *keyedQueue[T]) awaitQuiet(l *line[T]) {
	first := slices.MinFunc(l.waiting, func(a, b *queued[T]) int { return a.since.Compare(b.since) })
	wait := min(q.debounce.Quiet, q.debounce.MaxWait-time.Since(first.since))
	if l.stopTimer(); wait <= 0 {
		return
	}
	l.due = time.Now().Add(wait)
	l.timer = time.AfterFunc(wait, func() {
		q.change(func() {
			if l.timer != nil && !l.due.After(time.Now()) { // or else it was stopped too late
				l.timer = nil
				q.update(l)
			}
		})
	})
}

func (l *line[T]) stopTimer() {
	if l.timer != nil {
		l.timer.Stop()
		l.timer = nil
	}
}

func (q *keyedQueue[T]) Hurry() {
	q.debounce = store.Debounce{}
	for e := q.arrivals.Front(); e != nil; e = e.Next() {
		l := e.Value.(*queued[T]).line
		l.stopTimer()
		q.update(l)
	}
}

func (q *keyedQueue[T]) DueBy(t time.Time) bool {
	for _, l := range q.lines {
		if l.timer != nil && !l.due.After(t) {
			return true
		}
	}
	return false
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
	if len(l.waiting) == 0 {
		l.stopTimer()
	}
	free := !l.running && len(l.waiting) > 0 && l.timer == nil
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
