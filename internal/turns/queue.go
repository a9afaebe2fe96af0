package turns

import "container/heap"

// Standing is what decides when a tenant has its turn.
type Standing struct {
	// Running counts its running deliveries, with those that the present claim has taken.
	Running int
	// LastTurn is any number that rises from one turn to the next, such as a counter.
	// A tenant that has had no turn needs a lower one than all that have.
	LastTurn int64
}

// Before reports whether s goes first: it has fewer running, or as many and an earlier turn.
func (s Standing) Before(other Standing) bool {
	if s.Running != other.Running {
		return s.Running < other.Running
	}
	return s.LastTurn < other.LastTurn
}

// Queue orders tenants by their standing. The zero Queue is empty.
//
// A claim takes one delivery from the [Queue.First] tenant and removes its place. If that
// tenant may have another, the claim adds it again with its new standing.
type Queue[T any] struct {
	places places[T]
}

// Place is a tenant's place in a [Queue]. Its standing must not be changed while it is there.
type Place[T any] struct {
	Tenant   T
	Standing Standing

	queue *Queue[T] // nil once removed
	index int
}

// Add puts a tenant in the queue, in logarithmic time.
func (q *Queue[T]) Add(tenant T, s Standing) *Place[T] {
	p := &Place[T]{Tenant: tenant, Standing: s, queue: q}
	heap.Push(&q.places, p)
	return p
}

// First returns the place of the tenant whose turn it is, or nil if q is empty or nil.
func (q *Queue[T]) First() *Place[T] {
	if q == nil || len(q.places) == 0 {
		return nil
	}
	return q.places[0]
}

// Remove takes p out of its queue, in logarithmic time. A repeat does nothing.
func (p *Place[T]) Remove() {
	if p.queue != nil {
		heap.Remove(&p.queue.places, p.index)
		p.queue = nil
	}
}

// places implements [heap.Interface].
type places[T any] []*Place[T]

func (ps places[T]) Len() int           { return len(ps) }
func (ps places[T]) Less(i, j int) bool { return ps[i].Standing.Before(ps[j].Standing) }

func (ps places[T]) Swap(i, j int) {
	ps[i], ps[j] = ps[j], ps[i]
	ps[i].index, ps[j].index = i, j
}

func (ps *places[T]) Push(x any) {
	p := x.(*Place[T])
	p.index = len(*ps)
	*ps = append(*ps, p)
}

func (ps *places[T]) Pop() any {
	last := len(*ps) - 1
	p := (*ps)[last]
	(*ps)[last] = nil
	*ps = (*ps)[:last]
	return p
}
