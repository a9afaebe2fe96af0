// Package batch puts jobs together for a handler that takes many messages at once.
//
// Jobs of one route and tenant fill a group. A group is sealed when it is full, or when its
// first job has waited long enough, and is then given out once. A collector also keeps the later
// parts of batches that have been split, which run before any new batch.
//
// Its lock may be taken under the scheduler's, and nothing is called while it is held, apart from
// the function that is given to [Collector.Seal].
package batch

import (
	"container/list"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/internal/dispatch"
)

// Collector is one consumer's. It is safe for concurrent use.
type Collector struct {
	max    int
	wait   time.Duration
	ripe   func()
	signal func()

	mu      sync.Mutex
	open    map[key]*group
	oldest  list.List // of *group: the open ones
	sealed  deque.Deque[*group]
	resumed deque.Deque[*dispatch.Job]
	timer   *time.Timer // set while it runs for the oldest group
	closed  error
}

type key struct {
	route  *dispatch.Route
	tenant string
}

type group struct {
	key
	jobs  []*dispatch.Job
	bytes int
	due   time.Time
	place *list.Element // in oldest
}

// New returns a collector of batches of up to size jobs. ripe is called when a group has waited
// long enough, and signal when a part has been resumed.
func New(size int, wait time.Duration, ripe, signal func()) *Collector {
	return &Collector{max: size, wait: wait, ripe: ripe, signal: signal, open: map[key]*group{}}
}

// Add puts a job in its group, and reports whether a sealed group is waiting.
func (c *Collector) Add(j *dispatch.Job, tenant string) (sealed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	k, size := key{j.Route, tenant}, j.Size()
	if g := c.open[k]; g != nil && g.bytes+size > dispatch.MaxBatchBytes {
		c.seal(g)
	}
	g := c.open[k]
	if g == nil {
		g = &group{key: k, due: time.Now().Add(c.wait)}
		c.open[k], g.place = g, c.oldest.PushBack(g)
	}
	if g.jobs, g.bytes = append(g.jobs, j), g.bytes+size; len(g.jobs) == c.max {
		c.seal(g)
	}
	return c.sealed.Len() > 0
}

func (c *Collector) seal(g *group) {
	delete(c.open, g.key)
	c.oldest.Remove(g.place)
	c.sealed.PushBack(g)
}

// Next returns the jobs of a sealed group, or nil. It must be called after Add.
func (c *Collector) Next() []*dispatch.Job {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.oldest.Len() > 0 {
		g := c.oldest.Front().Value.(*group)
		if left := time.Until(g.due); left > 0 && c.wait > 0 {
			if c.timer == nil {
				c.timer = time.AfterFunc(left, c.ring)
			}
			break
		}
		c.seal(g)
	}
	if g := c.sealed.PopFront(); g != nil {
		return g.jobs
	}
	return nil
}

func (c *Collector) ring() {
	c.mu.Lock()
	c.timer = nil
	c.mu.Unlock()
	c.ripe()
}

// Seal ends the wait of the groups whose first job is chosen.
func (c *Collector) Seal(choose func(*dispatch.Job) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for e := c.oldest.Front(); e != nil; {
		g := e.Value.(*group)
		if e = e.Next(); choose(g.jobs[0]) {
			c.seal(g)
		}
	}
}

// Flush ends the wait of every group.
func (c *Collector) Flush() {
	c.Seal(func(*dispatch.Job) bool { return true })
	c.ripe()
}

// Hurry ends every wait, now and from now on.
func (c *Collector) Hurry() {
	c.mu.Lock()
	if c.wait = 0; c.timer != nil {
		c.timer.Stop()
	}
	c.mu.Unlock()
	c.ripe()
}

// Ready reports whether a sealed group or a resumed part is waiting.
func (c *Collector) Ready() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sealed.Len()+c.resumed.Len() > 0
}

// Filling reports whether a group is open.
func (c *Collector) Filling() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.open) > 0
}

// Resume is for [dispatch.Batch.Resume].
func (c *Collector) Resume(part *dispatch.Job) {
	c.mu.Lock()
	closed := c.closed
	if closed == nil {
		c.resumed.PushBack(part)
	}
	c.mu.Unlock()
	if closed != nil {
		part.Interrupt(closed)
	} else {
		c.signal()
	}
}

// Resumed returns a part that should run, or nil.
func (c *Collector) Resumed() *dispatch.Job {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.resumed.PopFront()
}

// Close interrupts the parts that wait, now and from now on. It returns the jobs that are in no
// batch yet.
func (c *Collector) Close(cause error) (left []*dispatch.Job) {
	c.Hurry()
	c.mu.Lock()
	c.closed = cause
	c.mu.Unlock()
	for part := c.Resumed(); part != nil; part = c.Resumed() {
		part.Interrupt(cause)
	}
	for jobs := c.Next(); jobs != nil; jobs = c.Next() {
		left = append(left, jobs...)
	}
	return left
}
