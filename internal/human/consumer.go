package human

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

// Condition says in a word how a consumer is doing. It is an [admin.Trouble] or one of the
// constants. The words appear in the command's JSON, and never change.
type Condition string

// The conditions that are no trouble.
const (
	Unsubscribed Condition = "unsubscribed" // only leftover deliveries keep it listed
	Paused       Condition = "paused"
	OK           Condition = "ok"
)

// Conditions returns all that hold, and at least one.
func Conditions(h admin.Health) []Condition {
	var all []Condition
	for _, trouble := range h.Troubles {
		if trouble == admin.Unserved && len(h.Types) == 0 {
			all = append(all, Unsubscribed)
		} else {
			all = append(all, Condition(trouble))
		}
	}
	if h.Paused {
		all = append(all, Paused)
	}
	if len(all) == 0 {
		return []Condition{OK}
	}
	return all
}

// ConditionOf picks one condition for scripts. They compare it with these five words, so
// no other may hide one of those.
func ConditionOf(h admin.Health) Condition {
	all := Conditions(h)
	for _, c := range []Condition{Unsubscribed, Paused, Condition(admin.Unserved), Condition(admin.Held), Condition(admin.Behind)} {
		if slices.Contains(all, c) {
			return c
		}
	}
	return all[0]
}

// Reason gives the figures behind one of a consumer's troubles.
func Reason(h admin.Health, trouble admin.Trouble) string {
	switch trouble {
	case admin.Dying:
		return Number(h.Deaths) + " given up in 5 minutes"
	case admin.Failing:
		if h.Failures == 0 {
			return Number(h.Failed) + " retrying"
		}
		return fmt.Sprintf("%s of %s tries failed in 5 minutes", Number(h.Failures), Number(h.Failures+h.Completions+h.Deaths))
	case admin.Unserved:
		if len(h.Types) == 0 {
			return "it has work left and no subscription"
		}
		return "no live process handles " + Line(strings.Join(h.UnservedTypes, ", "))
	case admin.Held:
		return "it waits for a partner that is down"
	case admin.Blocked:
		return Count(h.KeysHeld, "key") + " stuck behind a dead letter"
	}
	return "a message has been due for " + Duration(h.OldestDue)
}

// Outlook says when a consumer's backlog will be clear, or why it will not.
func Outlook(h admin.Health) string {
	// A few messages that have only just come say nothing about the pace.
	const prompt = 2 * time.Second
	switch {
	case Backlog(h.ConsumerStatus) == 0:
		return "clear"
	case h.Failed == 0 && h.KeysHeld == 0 && h.OldestDue < prompt && !h.Paused && len(h.Troubles) == 0:
		return "keeping up"
	case h.Flow.ClearIn > 0:
		return "clear in " + Duration(h.Flow.ClearIn)
	case h.Flow.Growth > 0:
		return "growing by " + Rate(h.Flow.Growth)
	case h.Flow.Growth < 0:
		return "stopped"
	case h.Flow.Known:
		return "not shrinking"
	}
	return "no trend yet"
}

// Rate writes a number of things a second, as in "1,200/s", or "3/min" if they are few.
func Rate(perSecond float64) string {
	switch {
	case perSecond >= 9.95:
		return Number(int64(perSecond+0.5)) + "/s"
	case perSecond >= 0.995:
		return fmt.Sprintf("%.2g/s", perSecond)
	case perSecond > 0:
		return fmt.Sprintf("%.2g/min", max(perSecond*60, 0.1))
	}
	return "0/s"
}

// Debounce writes a consumer's debounce. It is empty if there is none.
func Debounce(d store.Debounce) string {
	if d == (store.Debounce{}) {
		return ""
	}
	return fmt.Sprintf("runs once a key is quiet for %s, or after %s at most", Span(d.Quiet), Span(d.MaxWait))
}

// Types writes a consumer's subscriptions.
func Types(c store.ConsumerStatus) string {
	names := make([]string, len(c.Types))
	for i, t := range c.Types {
		if names[i] = Line(t.Name); t.Broadcast {
			names[i] += " (broadcast)"
		}
	}
	return cmp.Or(strings.Join(names, ", "), "no subscription")
}

// Durable reports whether a consumer has a subscription that makes deliveries. Only such
// a one can be paused or backfilled.
func Durable(c store.ConsumerStatus) bool {
	return slices.ContainsFunc(c.Types, func(t store.TypeStatus) bool { return !t.Broadcast })
}

// Serves writes what a process handles, one consumer to an entry.
func Serves(p store.Process) []string {
	var entries []string
	for i, sub := range p.Serves {
		if i > 0 && p.Serves[i-1].Consumer == sub.Consumer {
			entries[len(entries)-1] += ", " + Line(sub.Type)
		} else {
			entries = append(entries, Line(sub.Consumer+": "+sub.Type))
		}
	}
	return entries
}

// BackfillWarning says what a backfill means under a consumer's order. It is empty if
// there is nothing to say.
func BackfillWarning(o store.Order) string {
	switch o {
	case store.Ordered, store.OrderedPastDead:
		return "This consumer is ordered, and an old message may run after a newer one with its key."
	case store.LatestOnly:
		return "This consumer takes only the latest, so it gets just the newest message of each key."
	}
	return ""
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

// ParseState reads the name of an unfinished state, as [State] or the store writes it.
// "waiting" is pending too.
func ParseState(text string) (store.State, error) {
	for _, s := range []store.State{store.Pending, store.Processing, store.Failed, store.Blocked, store.DeadLettered} {
		if text == string(s) || text == State(s) || text == "waiting" && s == store.Pending {
			return s, nil
		}
	}
	return "", errors.New("a state is waiting, running, retrying, blocked or dead")
}

// InState counts a consumer's deliveries in an unfinished state, or in all if that is empty.
func InState(c store.ConsumerStatus, s store.State) int64 {
	return map[store.State]int64{
		store.Pending: c.Pending, store.Blocked: c.Blocked, store.Processing: c.Processing, store.Failed: c.Failed, store.DeadLettered: c.Dead,
		"": Backlog(c) + c.Processing + c.Dead,
	}[s]
}
