package prefetch

import (
	"cmp"
	"container/heap"
	"container/list"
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
type fairOrder struct {
	size    int
	turns   int64
	tenants map[string]*tenant // those with an item waiting or running
	waiting tenantHeap
	running map[Item]*list.Element
	calls   callLog
}

type tenant struct {
	name    string
	items   deque.Deque[Item]
	running int
	turn    int64 // when it last went, or began to wait
	index   int   // in the heap, while it has items
}

func newFairOrder() *fairOrder {
	return &fairOrder{tenants: map[string]*tenant{}, running: map[Item]*list.Element{}}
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
	t := o.waiting[0]
	item := t.items.PopFront()
	o.turns++
	t.running, t.turn = t.running+1, o.turns
	o.running[item] = o.calls.begin(t.name)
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
	} else if t.running == 0 {
		delete(o.tenants, t.name)
	}
}

// ended takes an item that has run. It ignores one that PopFront did not return.
func (o *fairOrder) ended(item Item, now time.Time, slots int) {
	if c := o.running[item]; c != nil {
		delete(o.running, item)
		o.calls.end(c, now, slots)
		t := o.tenants[item.Tenant()]
		t.running--
		o.review(t)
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
