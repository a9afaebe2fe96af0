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
	ended       deque.Deque[*list.Element]
	unevenUntil time.Time
}

// call is one that is running, or a long one that has just ended.
type call struct {
	tenant       string
	began, ended time.Time
}

func (l *callLog) begin(tenant string) *list.Element {
	return l.calls.PushBack(&call{tenant: tenant, began: time.Now()})
}

func (l *callLog) end(e *list.Element, now time.Time, slots int) {
	c := e.Value.(*call)
	took := now.Sub(c.began)
	if c.ended = now; took < longCall {
		l.calls.Remove(e)
	} else {
		l.ended.PushBack(e)
	}
	l.forget(now.Add(-longMemory))

	long := 0
	for e, left := l.calls.Front(), slots/2+1; e != nil && left > 0; e, left = e.Next(), left-1 {
		other := e.Value.(*call)
		if now.Sub(other.began) < max(longCall, longFactor*took) {
			return
		}
		if other.tenant != c.tenant {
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
	for e := l.ended.PopFront(); e != nil; e = l.ended.PopFront() {
		if !e.Value.(*call).ended.Before(t) {
			l.ended.PushFront(e)
			return
		}
		l.calls.Remove(e)
	}
}
