package memstore

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type holds struct{ *Store }

// hold is a [store.Hold], with what its probes need.
type hold struct {
	store.Hold
	length   time.Duration // the For of the latest RaiseHold
	probe    store.Lease   // the latest, or zero before the first
	errorSeq int64         // of the message that its error came from, or zero
}

// ownHold returns the hold on the whole of c, or nil.
func (c *consumer) ownHold() *hold {
	if len(c.holds) == 0 { // the usual case, and asked several times for each delivery
		return nil
	}
	return c.holds[store.Scope{Consumer: c.name}]
}

// tenantHold returns the hold on one of c's tenants, or nil.
func (c *consumer) tenantHold(tenant string) *hold {
	return c.holds[store.Scope{Consumer: c.name, OfTenant: true, Tenant: tenant}]
}

func (s holds) Change(ctx context.Context, changes []store.HoldChange) error {
	for _, change := range changes {
		if change.Action < store.RaiseHold || change.Action > store.LiftHold {
			return fmt.Errorf("memstore: unknown hold action %d: %w", change.Action, store.ErrRejected)
		}
	}
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()
	now := time.Now()

	for _, change := range changes {
		c := s.consumers[change.Scope.Consumer]
		if len(s.routes.typesOf(c)) > 0 && (!change.Scope.OfTenant || c.fair()) {
			c.changeHold(change, now)
		}
	}
	return nil
}

func (c *consumer) changeHold(change store.HoldChange, now time.Time) {
	h := c.holds[change.Scope]
	byOperator := change.Probe == store.Lease{}
	byProbe := !byOperator && h != nil && h.probe == change.Probe

	switch {
	case change.Action == store.RaiseHold:
		if h == nil {
			h = &hold{Hold: store.Hold{Scope: change.Scope, Since: now}}
			c.holds[change.Scope] = h
		}
		h.length = change.For
	case change.Action == store.RenewHold && byProbe:
	case change.Action == store.LiftHold && (byProbe || byOperator):
		c.lift(change.Scope)
		return
	default:
		return
	}
	h.Until = later(h.Until, now.Add(h.length))
	h.Error, h.errorSeq = change.Error, change.Probe.Seq
	if c.open[h.errorSeq].erased() {
		h.Error = store.ErasedError
	}
	c.touchScope(change.Scope)
}

func (c *consumer) lift(scope store.Scope) {
	delete(c.holds, scope)
	c.touchScope(scope)
}

// touchScope has a tenant reviewed after a change to its hold.
func (c *consumer) touchScope(scope store.Scope) {
	if scope.OfTenant {
		c.share.touch(scope.Tenant)
	}
}

// liftForgotten is Purge's part in ending holds.
func (c *consumer) liftForgotten(now time.Time) {
	for scope, h := range c.holds {
		if now.Sub(h.Until) >= store.HoldLife {
			c.lift(scope)
		}
	}
}

// untilProbe returns for how long h lets nothing through: until its time is up, and the
// lease of its probe has run out. For a nil hold that is zero.
func (c *consumer) untilProbe(h *hold, now time.Time) time.Duration {
	if h == nil {
		return 0
	}
	opens := h.Until
	if d := c.open[h.probe.Seq]; d.leasedBy(h.probe.Token) {
		opens = later(opens, d.due)
	}
	return max(0, opens.Sub(now))
}

// chooseProbe returns the longest-due delivery that has not failed. If the first
// [store.ProbeSearch] all have, it returns the first of them, and nil if none is due.
func chooseProbe(due queues[*delivery], types []string, now time.Time) *delivery {
	var failed []*entry[*delivery]
	defer func() {
		for _, e := range failed {
			e.value.entry = due.of(e.value.message.Type).push(e.value, e.at, e.tie)
		}
	}()
	for e := due.firstBy(now, types); e != nil && len(failed) < store.ProbeSearch; e = due.firstBy(now, types) {
		if e.value.state != store.Failed {
			return e.value
		}
		e.remove() // to see the one behind it
		failed = append(failed, e)
	}
	if len(failed) == 0 {
		return nil
	}
	return failed[0].value
}

func (s holds) Check(ctx context.Context, req store.CheckRequest) (store.CheckResult, error) {
	var res store.CheckResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()

	for _, scope := range req.Scopes {
		c := s.consumers[scope.Consumer]
		if c == nil {
			continue
		}
		if c.holds[scope] != nil {
			res.Held = append(res.Held, scope)
		}
		if scope.OfTenant {
			continue
		}
		if c.paused {
			res.Paused = append(res.Paused, c.name)
		}
		for _, d := range slices.SortedFunc(maps.Keys(c.marked), compareDeliveries) {
			res.Cancelled = append(res.Cancelled, d.ref())
		}
	}
	return res, nil
}

func (s holds) Tenants(ctx context.Context, req store.HeldTenantsRequest) ([]store.Hold, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	c := s.consumers[req.Consumer]
	if c == nil {
		return nil, nil
	}
	held := newPage(req.Limit, func(a, b store.Hold) int { return cmp.Compare(a.Scope.Tenant, b.Scope.Tenant) })
	for scope, h := range c.holds {
		if scope.OfTenant && scope.Tenant >= req.From {
			held.add(h.Hold)
		}
	}
	return held.sorted(), nil
}
