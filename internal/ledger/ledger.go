// Package ledger is the one checker behind every fault test. A test tells it
// what was published and what was handled, and it says which messages were
// lost, unexpected, duplicated or out of order.
//
// The order of calls stands for the order of events, so call [Ledger.Begin]
// before publishing, [Ledger.Confirm] after that has returned, and
// [Ledger.Handled] before the handler returns. A ledger remembers every
// message; a long run takes a new one for each round.
package ledger

import (
	"slices"
	"sync"
)

// Consumer is what one consumer was promised.
type Consumer struct {
	Name string
	// Types lists the message types that it gets. Empty means all.
	Types []string
	// AtMostOnce makes a duplicate fail even when faults were injected.
	AtMostOnce bool
	Order      Order
}

func (c Consumer) gets(m Message) bool {
	return len(c.Types) == 0 || slices.Contains(c.Types, m.Type)
}

// Order is what keys mean to a consumer.
type Order int

// The orders.
const (
	Unordered Order = iota
	// Ordered handles all of a key's messages, in publish order.
	Ordered
	// LatestOnly keeps that order among messages of one key and type, and may
	// skip one if it handles another that is not older.
	LatestOnly
)

// Message is one published message.
type Message struct {
	ID   string
	Type string
	// Key is empty where no order is promised, as for a scheduled message.
	Key string
}

// Ledger records events. It is safe for concurrent use.
type Ledger struct {
	consumers []Consumer

	mu       sync.Mutex
	clock    int // counts events, from 1
	entries  []*entry
	byID     map[string]*entry
	handled  map[Delivery]handling
	excused  map[Delivery]bool
	arrivals []Delivery // the keys of handled, oldest first
}

type entry struct {
	Message
	begun     int // shared by the messages of one atomic publish
	position  int // among all entries
	confirmed int // zero if it never was
	refused   bool
}

// before reports whether e must be handled before other, if they share a line.
func (e *entry) before(other *entry) bool {
	if e.begun == other.begun {
		return e.position < other.position
	}
	return e.confirmed != 0 && e.confirmed < other.begun
}

type handling struct{ first, last, times int }

// Delivery names one message for one consumer.
type Delivery struct{ Consumer, ID string }

func (d Delivery) String() string { return d.Consumer + "/" + d.ID }

// New returns an empty ledger for these consumers.
func New(consumers ...Consumer) *Ledger {
	return &Ledger{
		consumers: consumers,
		byID:      map[string]*entry{},
		handled:   map[Delivery]handling{},
		excused:   map[Delivery]bool{},
	}
}

// Begin records that the messages are about to be published, all or none and in
// this order. Until they are confirmed or refused they may be handled, but need
// not be. Beginning an id again stands for a repeat of its publish.
func (l *Ledger) Begin(msgs ...Message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.clock++
	for _, m := range msgs {
		if e := l.byID[m.ID]; e != nil {
			if e.refused {
				e.refused, e.confirmed = false, 0
			}
			continue
		}
		e := &entry{Message: m, begun: l.clock, position: len(l.entries)}
		l.entries = append(l.entries, e)
		l.byID[m.ID] = e
	}
}

// Confirm records that the messages were accepted, and so must be handled. It
// panics on an id that was not begun, as do Refuse and Doubt.
func (l *Ledger) Confirm(ids ...string) {
	l.update(ids, func(e *entry) {
		if e.confirmed == 0 {
			e.confirmed = l.clock
		}
	})
}

// Refuse records that the messages must never be handled: they were turned
// down, rolled back or cancelled.
func (l *Ledger) Refuse(ids ...string) {
	l.update(ids, func(e *entry) { e.refused = true })
}

// Doubt withdraws a confirmation, as after a cancellation whose result is
// unknown.
func (l *Ledger) Doubt(ids ...string) {
	l.update(ids, func(e *entry) { e.confirmed = 0 })
}

func (l *Ledger) update(ids []string, change func(*entry)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.clock++
	for _, id := range ids {
		e := l.byID[id]
		if e == nil {
			panic("ledger: message " + id + " was never begun")
		}
		change(e)
	}
}

// Handled records one successful handler call.
func (l *Ledger) Handled(consumer, id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.clock++
	d := Delivery{consumer, id}
	h := l.handled[d]
	if h.times == 0 {
		h.first = l.clock
		l.arrivals = append(l.arrivals, d)
	}
	h.last = l.clock
	h.times++
	l.handled[d] = h
}

// Excuse records that a consumer need not handle a message, because it is
// accounted for: it is a dead letter, or was dropped as its semantics allow.
func (l *Ledger) Excuse(consumer, id string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.excused[Delivery{consumer, id}] = true
}
