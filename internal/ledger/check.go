package ledger

import (
	"fmt"
	"slices"
	"strings"
)

// Report sorts what a ledger has recorded.
type Report struct {
	// Confirmed, Unconfirmed and Refused count messages; Handled counts calls.
	Confirmed, Unconfirmed, Refused, Handled int

	// Lost deliveries are owed, and neither handled nor excused. A message is
	// owed once it is confirmed, or once any consumer has handled any part of its
	// publish. While work is going on, these are the ones still to come.
	Lost []Delivery
	// Unexpected deliveries were handled although their message was refused,
	// never begun, or not meant for that consumer.
	Unexpected []Delivery
	// Duplicated deliveries were handled more than once by an at-least-once
	// consumer, and Repeated ones by an at-most-once consumer.
	Duplicated, Repeated []Delivery
	// Overtaken deliveries were handled, be it as a duplicate, after a later
	// message of their key.
	Overtaken []Delivery
}

// Faults says whether a run injected any.
type Faults bool

// The arguments of [Report.Err].
const (
	NoFaults   Faults = false
	WithFaults Faults = true
)

// Err describes the broken promises, or returns nil. Faults excuse duplicates
// and nothing else.
func (r Report) Err(faults Faults) error {
	var broken []string
	list := func(kind string, ds []Delivery) {
		const shown = 10
		if len(ds) > 0 {
			broken = append(broken, fmt.Sprintf("%d %s %v", len(ds), kind, ds[:min(len(ds), shown)]))
		}
	}
	list("lost", r.Lost)
	list("unexpected", r.Unexpected)
	list("repeated despite at-most-once", r.Repeated)
	list("overtaken", r.Overtaken)
	if !faults {
		list("duplicated", r.Duplicated)
	}
	if broken == nil {
		return nil
	}
	return fmt.Errorf("ledger: %s", strings.Join(broken, "; "))
}

func (r Report) String() string {
	return fmt.Sprintf("%d confirmed, %d unconfirmed, %d refused; %d handled, %d lost, %d unexpected, %d duplicated, %d overtaken",
		r.Confirmed, r.Unconfirmed, r.Refused, r.Handled,
		len(r.Lost), len(r.Unexpected), len(r.Duplicated)+len(r.Repeated), len(r.Overtaken))
}

// Check sorts the events so far. It reads all of them.
func (l *Ledger) Check() Report {
	l.mu.Lock()
	defer l.mu.Unlock()
	var r Report
	for _, e := range l.entries {
		switch {
		case e.refused:
			r.Refused++
		case e.confirmed != 0:
			r.Confirmed++
		default:
			r.Unconfirmed++
		}
	}
	committed := l.checkHandled(&r)
	for _, c := range l.consumers {
		lines := l.lines(c)
		for _, e := range l.entries {
			if e.refused || !c.gets(e.Message) {
				continue
			}
			d := Delivery{c.Name, e.ID}
			ln := lines[c.line(e.Message)]
			if h, ok := l.handled[d]; ok {
				if ln.overtakes(e, h.last) {
					r.Overtaken = append(r.Overtaken, d)
				}
				continue
			}
			owed := e.confirmed != 0 || committed[e.begun]
			if owed && !l.excused[d] && (c.Order != LatestOnly || !ln.supersedes(e)) {
				r.Lost = append(r.Lost, d)
			}
		}
	}
	return r
}

// checkHandled sorts the handler calls, and returns the publishes that they
// prove to have been committed.
func (l *Ledger) checkHandled(r *Report) map[int]bool {
	committed := map[int]bool{}
	for _, d := range l.arrivals {
		times := l.handled[d].times
		r.Handled += times
		e := l.byID[d.ID]
		i := slices.IndexFunc(l.consumers, func(c Consumer) bool { return c.Name == d.Consumer })
		if e == nil || e.refused || i < 0 || !l.consumers[i].gets(e.Message) {
			r.Unexpected = append(r.Unexpected, d)
			continue
		}
		committed[e.begun] = true
		switch {
		case times == 1:
		case l.consumers[i].AtMostOnce:
			r.Repeated = append(r.Repeated, d)
		default:
			r.Duplicated = append(r.Duplicated, d)
		}
	}
	return committed
}
