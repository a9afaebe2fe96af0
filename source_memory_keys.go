package msgflux

import (
	"container/list"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// keyedQueue is the storage of an Ordered or LatestOnly channel. Each key has a
// line, which gives out one job at a time and is forgotten when it is empty.
type keyedQueue struct {
	latestOnly bool
	lines      map[string]*line
	free       list.List // of *line: those with a job to give, longest waiting first
	arrivals   list.List // of *queuedJob: all that wait, oldest first
}

type line struct {
	key     string // empty for the line of a single job without a key
	waiting []*queuedJob
	running bool
	inFree  *list.Element
}

type queuedJob struct {
	job        *job
	line       *line
	inArrivals *list.Element
}

func newKeyedQueue(latestOnly bool) *keyedQueue {
	return &keyedQueue{latestOnly: latestOnly, lines: map[string]*line{}}
}

func (q *keyedQueue) size() int   { return q.arrivals.Len() }
func (q *keyedQueue) ready() bool { return q.free.Len() > 0 }

// outdated returns the place in its line of the job that msg replaces, or -1.
func (q *keyedQueue) outdated(msg *store.Message) int {
	l := q.lines[msg.Key]
	if !q.latestOnly || l == nil {
		return -1
	}
	return slices.IndexFunc(l.waiting, func(w *queuedJob) bool { return w.job.msg.Type == msg.Type })
}

func (q *keyedQueue) replaces(msg *store.Message) bool { return q.outdated(msg) >= 0 }

func (q *keyedQueue) push(j *job) (replaced *job) {
	old := q.outdated(j.msg)
	l := q.lines[j.msg.Key]
	if l == nil {
		l = &line{key: j.msg.Key}
		if l.key != "" {
			q.lines[l.key] = l
		}
	}
	w := &queuedJob{job: j, line: l}
	w.inArrivals = q.arrivals.PushBack(w)
	l.waiting = append(l.waiting, w)
	// The line is never empty in between, so a hot key keeps its turn.
	if old >= 0 {
		return q.remove(l, old)
	}
	q.update(l)
	return nil
}

func (q *keyedQueue) pop() *job {
	if !q.ready() {
		return nil
	}
	l := q.free.Front().Value.(*line)
	l.running = true
	return q.remove(l, 0)
}

func (q *keyedQueue) done(j *job) {
	if l := q.lines[j.msg.Key]; l != nil {
		l.running = false
		q.update(l)
	}
}

func (q *keyedQueue) evictOldest() *job {
	return q.remove(q.arrivals.Front().Value.(*queuedJob).line, 0)
}

func (q *keyedQueue) evictNewest() *job {
	l := q.arrivals.Back().Value.(*queuedJob).line
	return q.remove(l, len(l.waiting)-1)
}

func (q *keyedQueue) remove(l *line, i int) *job {
	w := l.waiting[i]
	if i == 0 {
		l.waiting[0] = nil
		l.waiting = l.waiting[1:]
	} else {
		l.waiting = slices.Delete(l.waiting, i, i+1)
	}
	q.arrivals.Remove(w.inArrivals)
	q.update(l)
	return w.job
}

// update files a line where its state says that it belongs.
func (q *keyedQueue) update(l *line) {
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
