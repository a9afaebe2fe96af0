package human

import (
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Condition sums up a consumer in a word. The words appear in the command's
// JSON, and never change.
type Condition string

// The conditions, most pressing first.
const (
	Unsubscribed Condition = "unsubscribed" // only leftover deliveries keep it listed
	Paused       Condition = "paused"
	Unserved     Condition = "unserved" // no live process handles one of its types
	Held         Condition = "held"     // as a whole, and not just some of its tenants
	Behind       Condition = "behind"   // a message has been due for a minute
	OK           Condition = "ok"
)

// ConditionOf returns the most pressing condition that holds.
func ConditionOf(c store.ConsumerStatus) Condition {
	switch {
	case len(c.Types) == 0:
		return Unsubscribed
	case c.Paused:
		return Paused
	case len(UnservedTypes(c)) > 0:
		return Unserved
	case c.Hold != nil:
		return Held
	case c.OldestDue >= time.Minute:
		return Behind
	}
	return OK
}

// UnservedTypes lists the consumer's types that no live process handles.
func UnservedTypes(c store.ConsumerStatus) []string {
	var names []string
	for _, t := range c.Types {
		if t.Processes == 0 {
			names = append(names, t.Name)
		}
	}
	return names
}

// Processes is how many live processes serve the consumer's best-served type.
func Processes(c store.ConsumerStatus) (most int) {
	for _, t := range c.Types {
		most = max(most, t.Processes)
	}
	return most
}

// Backlog counts the deliveries that wait to run, now or later.
func Backlog(c store.ConsumerStatus) int64 { return c.Pending + c.Blocked + c.Failed }

// Order names what keys mean to a consumer, in words that never change either.
func Order(o store.Order) string {
	switch o {
	case store.Unordered:
		return "unordered"
	case store.Ordered:
		return "ordered"
	case store.OrderedPastDead:
		return "ordered-past-dead"
	case store.LatestOnly:
		return "latest-only"
	}
	return "unknown"
}

// State names a delivery's state for reading. A failed delivery is one that will
// be tried again, which is what an operator needs to hear.
func State(s store.State) string {
	switch s {
	case store.Failed:
		return "retrying"
	case store.Processing:
		return "running"
	}
	return Line(string(s))
}
