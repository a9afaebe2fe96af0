// Package deque is a double-ended queue on a growing ring.
package deque

// Deque is empty as its zero value, and not safe for concurrent use.
type Deque[T any] struct {
	ring       []T // its length is zero or a power of two
	head, size int
}

// Len returns the number of items.
func (d *Deque[T]) Len() int { return d.size }

// PushBack adds an item at the back.
func (d *Deque[T]) PushBack(item T) {
	d.grow()
	d.ring[d.slot(d.size)] = item
	d.size++
}

// PushFront adds an item at the front.
func (d *Deque[T]) PushFront(item T) {
	d.grow()
	d.head = d.slot(-1)
	d.ring[d.head] = item
	d.size++
}

// PopFront removes the first item, or returns the zero value if there is none.
func (d *Deque[T]) PopFront() (item T) {
	if d.size > 0 {
		item, d.ring[d.head] = d.ring[d.head], item
		d.head = d.slot(1)
		d.size--
	}
	return item
}

// PopBack removes the last item, or returns the zero value if there is none.
func (d *Deque[T]) PopBack() (item T) {
	if d.size > 0 {
		d.size--
		last := d.slot(d.size)
		item, d.ring[last] = d.ring[last], item
	}
	return item
}

func (d *Deque[T]) slot(i int) int { return (d.head + i) & (len(d.ring) - 1) }

func (d *Deque[T]) grow() {
	if d.size < len(d.ring) {
		return
	}
	ring := make([]T, max(8, 2*d.size))
	n := copy(ring, d.ring[d.head:])
	copy(ring[n:], d.ring[:d.head])
	d.ring, d.head = ring, 0
}
