package memstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// A debounced delivery stands in its line like any other. It differs only in the due
// time that it gets when it is first, which each later message of its key puts off.

type debouncer struct{ *Store }

// debounce is what a delivery waits for before its first lease.
type debounce struct {
	store.Debounce           // the consumer's, when the delivery was made
	since          time.Time // when the earliest message that it stands for was inserted
}

func (s debouncer) SetDebounces(ctx context.Context, debounces map[string]store.Debounce) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()

	for name, to := range debounces {
		s.consumer(name).debounce = to
	}
	return nil
}

func (c *consumer) debounced() bool { return c.debounce != store.Debounce{} }

// waitingSince returns when the earliest was inserted of d and those that it has replaced.
func (d *delivery) waitingSince() time.Time {
	if d.debounce != nil {
		return d.debounce.since
	}
	return d.message.at
}

// inheritWait has d count its MaxWait from where the delivery that it replaces did.
func (d *delivery) inheritWait(replaced *delivery) {
	if d.debounce != nil && replaced.neverLeased() {
		d.debounce.since = earlier(d.debounce.since, replaced.waitingSince())
	}
}

// whenQuiet returns the due time of the first in l. That is due, unless its debounce
// asks for a later one.
func (l *line) whenQuiet(due time.Time) time.Time {
	wait := l.first.debounce
	if wait == nil {
		return due
	}
	earliest := wait.since
	for _, d := range l.newest { // any other that has never been leased has been replaced
		if d.neverLeased() {
			earliest = earlier(earliest, d.waitingSince())
		}
	}
	return later(due, earlier(l.lastArrival.Add(wait.Quiet), earliest.Add(wait.MaxWait)))
}

// putOff gives the first in l a new due time, after another message of its key has come.
func (l *line) putOff() {
	if d := l.first; d != nil && d.debounce != nil {
		d.await(store.Pending, l.whenQuiet(d.due))
	}
}
