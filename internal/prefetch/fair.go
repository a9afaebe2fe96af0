package prefetch

import (
	"cmp"
	"container/heap"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/deque"
)

// A fair consumer has a short horizon. Another tenant's message is fetched only when there is
// room, so it may wait for half of that. The horizon still covers a few claims, or the handlers
// would run out of work during each.
const (
	fairHorizon = 32 * time.Millisecond
	fairClaims  = 3
	// Handlers that are quicker than this spend most of their time waiting for claims, so little
	// stays queued. Their horizon covers twice as many claims, which makes each one larger.
	quickDispatch = time.Millisecond
)

// fairReach is the horizon of a fair consumer whose claims and dispatches take so long.
func fairReach(claim, dispatch time.Duration) time.Duration {
	reach := fairClaims * claim
	if dispatch < quickDispatch {
		reach *= 2
	}
	return min(max(fairHorizon, reach), horizon)
}

// order holds a queue's items. PopFront takes the one to start next, and PopBack one that
// would start late. Both return nil if there is none.
type order interface {
	Len() int
	PushBack(Item)
	PushFront(Item)
	PopFront() Item
	PopBack() Item
}

// fairOrder starts an item of the tenant that has the fewest running in this process, and
// lets equals take turns.
//
// While handlers are quick and most slots are free, a call that is still running has most likely
// just lost its CPU. Passing its tenant over would free nothing for the others, and would scatter
// the tenants' positions in the backlog, which makes claims and outcomes dearer. So calls that
// begin at such a time are counted only once slots get scarce.
type fairOrder struct {
	roomy     func() bool // reports that handlers are quick and most slots are free
	uncounted []*call

	size    int
	turns   int64
	tenants map[string]*tenant // those with an item waiting or running
	waiting tenantHeap
	running map[Item]*call
	calls   callLog
}

type tenant struct {
	name    string
	items   deque.Deque[Item]
	calls   int   // that are running
	running int   // those of them that count
	turn    int64 // when it last went, or began to wait
	index   int   // in the heap, while it has items
}

func newFairOrder(roomy func() bool) *fairOrder {
	return &fairOrder{roomy: roomy, tenants: map[string]*tenant{}, running: map[Item]*call{}}
}

func (o *fairOrder) Len() int            { return o.size }
func (o *fairOrder) PushBack(item Item)  { o.join(item.Tenant()).PushBack(item) }
func (o *fairOrder) PushFront(item Item) { o.join(item.Tenant()).PushFront(item) }

// join returns the items of a tenant that is about to get one more.
func (o *fairOrder) join(name string) *deque.Deque[Item] {
	t := o.tenants[name]
	if t == nil {
		t = &tenant{name: name}
		o.tenants[name] = t
	}
	if o.size++; t.items.Len() == 0 {
		o.turns++
		t.turn = o.turns
		heap.Push(&o.waiting, t)
	}
	return &t.items
}

func (o *fairOrder) PopFront() Item {
	if o.size == 0 {
		return nil
	}
	roomy := o.roomy()
	if !roomy {
		for _, c := range o.uncounted {
			c.counted = true
			c.tenant.running++
			o.review(c.tenant)
		}
		o.uncounted = slices.Delete(o.uncounted, 0, len(o.uncounted))
	}
	t := o.waiting[0]
	item, c := t.items.PopFront(), o.calls.begin(t)
	o.turns++
	t.calls, t.turn, o.running[item] = t.calls+1, o.turns, c
	if c.counted = !roomy; c.counted {
		t.running++
	} else {
		o.uncounted = append(o.uncounted, c)
	}
	o.took(t)
	return item
}

func (o *fairOrder) PopBack() Item {
	if o.size == 0 {
		return nil
	}
	t := o.waiting[len(o.waiting)-1]
	item := t.items.PopBack()
	o.took(t)
	return item
}

// took follows the removal of one of t's items.
func (o *fairOrder) took(t *tenant) {
	if o.size--; t.items.Len() == 0 {
		heap.Remove(&o.waiting, t.index)
	}
	o.review(t)
}

// review moves a tenant to its place, or forgets it if it has nothing left.
func (o *fairOrder) review(t *tenant) {
	if t.items.Len() > 0 {
		heap.Fix(&o.waiting, t.index)
	} else if t.calls == 0 {
		delete(o.tenants, t.name)
	}
}

// ended takes an item that has run. It ignores one that PopFront did not return.
func (o *fairOrder) ended(item Item, now time.Time, slots int) {
	if c := o.running[item]; c != nil {
		delete(o.running, item)
		o.calls.end(c, now, slots)
		if c.tenant.calls--; c.counted {
			c.tenant.running--
		} else {
			o.uncounted = slices.DeleteFunc(o.uncounted, func(other *call) bool { return other == c })
		}
		o.review(c.tenant)
	}
}

// tenantHeap implements [heap.Interface].
type tenantHeap []*tenant

func (h tenantHeap) Len() int { return len(h) }

func (h tenantHeap) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(h[i].running, h[j].running), cmp.Compare(h[i].turn, h[j].turn)) < 0
}

func (h tenantHeap) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *tenantHeap) Push(x any) {
	t := x.(*tenant)
	t.index, *h = len(*h), append(*h, t)
}

func (h *tenantHeap) Pop() any {
	last := len(*h) - 1
	t := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return t
}
