package prefetch

import (
	"container/list"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
)

const (
	// A call is long beside another if it takes this many times as long, and at least longCall.
	longFactor = 4
	longCall   = 50 * time.Millisecond
	// longMemory bridges the time from the end of long calls until the next ones have grown long.
	longMemory = 2 * longCall
)

// callLog finds out when a fair consumer's tenants are uneven: some have long calls in an
// eighth of its slots, while another has short ones.
//
// The store takes a tenant's leases for what it has running. Leases that are fetched ahead, or
// whose outcomes wait to be written, would make the tenant with short calls look busy. The others
// would then get its slots too. So an uneven consumer holds no more leases than it has slots.
type callLog struct {
	calls       list.List // of *call, oldest first
	ended       deque.Deque[*call]
	unevenUntil time.Time
}

// call is one that is running, or a long one that has just ended.
type call struct {
	tenant       *tenant
	began, ended time.Time
	element      *list.Element
	counted      bool // see fairOrder
}

func (l *callLog) begin(t *tenant) *call {
	c := &call{tenant: t, began: time.Now()}
	c.element = l.calls.PushBack(c)
	return c
}

func (l *callLog) end(c *call, now time.Time, slots int) {
	took := now.Sub(c.began)
	if c.ended = now; took < longCall {
		l.calls.Remove(c.element)
	} else {
		l.ended.PushBack(c)
	}
	l.forget(now.Add(-longMemory))

	long := 0
	for e, left := l.calls.Front(), slots/2+1; e != nil && left > 0; e, left = e.Next(), left-1 {
		other := e.Value.(*call)
		if now.Sub(other.began) < max(longCall, longFactor*took) {
			return
		}
		if other.tenant.name != c.tenant.name {
			long++
		}
		if 8*long >= slots {
			l.unevenUntil = now.Add(longMemory + took)
			return
		}
	}
}

// forget drops the calls that ended before t.
func (l *callLog) forget(t time.Time) {
	for c := l.ended.PopFront(); c != nil; c = l.ended.PopFront() {
		if !c.ended.Before(t) {
			l.ended.PushFront(c)
			return
		}
		l.calls.Remove(c.element)
	}
}
