package sqlitestore

import (
	"slices"
	"time"
)

const (
	// insertUnlined makes a run of deliveries, which are leased if ?6 is a token.
	insertUnlined = `
		INSERT OR FAIL INTO msgflux_deliveries (seq, consumer, route, state, due, token, ordering)
		SELECT value, ?3, ?4, iif(?6, ` + leased + `, ` + pending + `), ?5, nullif(?6, 0), 0
		FROM generate_series(?1, ?2)`
)

// router makes the deliveries of one call. Those outside a line are written by
// finish.
type router struct {
	s       *session
	types   map[string]fanOut
	unlined map[int64][]newDelivery // by consumer
	waiting []string
}

type newDelivery struct{ seq, route, due, token int64 }

func newRouter(s *session) *router {
	return &router{s: s, types: map[string]fanOut{}, unlined: map[int64][]newDelivery{}}
}

func (r *router) fanOut(messageType string) fanOut {
	f, ok := r.types[messageType]
	if !ok {
		f = loadFanOut(r.s, messageType)
		r.types[messageType] = f
	}
	return f
}

func (r *router) deliver(to route, seq int64, key string) {
	if to.linesUp(key) {
		joinLine(r.s, to, seq, key)
	} else {
		r.unlined[to.consumer] = append(r.unlined[to.consumer], newDelivery{seq, to.id, r.s.now, 0})
	}
	r.wake(to.name)
}

// broadcast adds a stored message to the log, if its type has readers.
func (r *router) broadcast(to fanOut, seq int64) {
	if len(to.readers) == 0 {
		return
	}
	r.s.exec(insertBroadcast, seq)
	if len(to.routes) == 0 { // it is finished, and no trigger will say so
		r.s.exec(`INSERT INTO msgflux_purgeable (consumers, stored_at, seq) VALUES (?, ?, ?)`, to.consumers, r.s.now, seq)
	}
	for _, name := range to.readers {
		r.wake(name)
	}
}

func (r *router) wake(consumer string) {
	if !slices.Contains(r.waiting, consumer) {
		r.waiting = append(r.waiting, consumer)
	}
}

func (r *router) lease(to route, seq, token int64, d time.Duration) {
	r.unlined[to.consumer] = append(r.unlined[to.consumer], newDelivery{seq, to.id, r.s.after(d), token})
}

// finish returns the consumers that got an unleased delivery or a broadcast.
func (r *router) finish() []string {
	alike := func(a, b newDelivery) bool { return b == newDelivery{a.seq + 1, a.route, a.due, a.token} }
	for consumer, deliveries := range r.unlined {
		for run := range runs(deliveries, alike) {
			d := run[0]
			r.s.exec(insertUnlined, d.seq, run[len(run)-1].seq, consumer, d.route, d.due, d.token)
		}
	}
	return r.waiting
}
