//go:build unix

package faults

import (
	"context"
	"os"
	"time"

	"github.com/msgflux-go/msgflux"
)

const (
	// unlucky is the tenant for which the partner has an outage.
	unlucky  = "unlucky"
	cooldown = 250 * time.Millisecond
)

// These gates steer the partner, in all processes.
const (
	outageBegun = "outage-begun"
	outageOver  = "outage-over"
	// hangOnce makes the next call in the outage hang. That call closes the gate.
	hangOnce = "hang-once"
)

// terms says how the consumer hooks shares out its work, and what it does in an outage.
type terms struct {
	// Slots is how many calls one process may run at once.
	Slots             int
	Fair              bool
	Shared, PerTenant msgflux.Limit
	// BreakAfter is the breaker's number of failures, or zero for no breaker.
	BreakAfter int
	// Holds is what a handler asks to have held when it meets the outage.
	Holds scope
}

type scope string

const (
	wholeConsumer scope = "the consumer"
	oneTenant     scope = "the tenant"
)

func (t terms) options() []msgflux.ConsumerOption {
	opts := []msgflux.ConsumerOption{msgflux.WithConcurrency(t.Slots)}
	if t.Fair {
		opts = append(opts, msgflux.Fair())
	}
	if t.Shared != (msgflux.Limit{}) {
		opts = append(opts, msgflux.WithSharedLimit(t.Shared))
	}
	if t.PerTenant != (msgflux.Limit{}) {
		opts = append(opts, msgflux.WithTenantLimit(t.PerTenant))
	}
	if t.BreakAfter > 0 {
		opts = append(opts, msgflux.WithBreaker(t.BreakAfter, cooldown))
	}
	return opts
}

// callPartner is the handler of the consumer hooks. Both ends of a call are entered in the
// journal from within it, so calls that overlap there have really run at once.
func (s *service) callPartner(ctx context.Context, consumer string, t task) error {
	s.journal.add(event{Kind: entered, ID: t.ID, Text: t.Tenant})
	defer s.journal.add(event{Kind: left, ID: t.ID, Text: t.Tenant})
	if t.Tenant != unlucky || s.isOpen(outageOver) || !t.BreaksPartner && !s.isOpen(outageBegun) {
		return s.handle(ctx, consumer, t)
	}

	if err := os.WriteFile(gatePath(s.Dir, outageBegun), nil, 0o600); err != nil {
		panic(err)
	}
	s.journal.add(event{Kind: refused, ID: t.ID})
	if os.Remove(gatePath(s.Dir, hangOnce)) == nil {
		s.journal.add(event{Kind: started, What: consumer, ID: t.ID})
		<-ctx.Done()
	}
	switch s.Terms.Holds {
	case wholeConsumer:
		return msgflux.Unavailable(cooldown, errPlanned)
	case oneTenant:
		return msgflux.TenantUnavailable(cooldown, errPlanned)
	default:
		return errPlanned
	}
}

// mostAtOnce returns the most calls to the partner that have run at once, for the tenant or,
// if that is empty, for all. A call that a kill cut off lasts until its process's last event.
func (r *rig) mostAtOnce(tenant string) (most int) {
	r.find(event{})
	lastEvent := map[string]int{}
	for i, e := range r.events {
		lastEvent[e.Who] = i
	}
	running, byProcess := 0, map[string]int{}
	for i, e := range r.events {
		if e.matches(event{Kind: entered, Text: tenant}) {
			running++
			byProcess[e.Who]++
		} else if e.matches(event{Kind: left, Text: tenant}) {
			running--
			byProcess[e.Who]--
		}
		if most = max(most, running); i == lastEvent[e.Who] {
			running -= byProcess[e.Who]
		}
	}
	return most
}
