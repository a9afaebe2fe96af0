package gate

import (
	"context"
	"errors"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

// tokenLife is how soon a call must follow its token. Calls that start late would crowd
// those after them. With the store's own margins, this keeps any excess to 50 ms' worth.
const tokenLife = 50*time.Millisecond - store.RateSlack - store.SpendLead

var errUnpaid = errors.New("msgflux: no token of the shared rate could be had")

// Pass is one delivery's way through its consumer's gate. Any goroutine may call Stopped.
// The other methods are for whoever is running or settling the delivery.
type Pass struct {
	gate  *Gate
	msg   *store.Message
	lease *store.Lease
	epoch uint64
	token time.Time // when the next call may start; zero if it has not been paid for

	probesConsumer, probesTenant bool
	// slept says that the job has given up its slot to wait for the token.
	slept bool
	// raised is the hold that the job has asked for, until that is stored.
	raised dispatch.Hold
}

// Init prepares the pass of a delivery that a request has leased.
func (p *Pass) Init(g *Gate, r Request, d *store.Delivery, msg *store.Message, lease *store.Lease) {
	*p = Pass{gate: g, msg: msg, lease: lease, epoch: r.epoch, token: r.token, probesConsumer: d.ProbesConsumer, probesTenant: d.ProbesTenant}
}

// Stopped reports whether the delivery should start no further call.
func (p *Pass) Stopped() bool { return p.gate.stopped(p) }

// Probing reports whether the delivery is the probe of a hold.
func (p *Pass) Probing() bool { return p.probesConsumer || p.probesTenant }

// Admit is [dispatch.Leased.Admit].
func (p *Pass) Admit() (wait time.Duration, err error) {
	if p.Stopped() {
		return 0, dispatch.ErrHeld
	}
	if share := p.gate.Share(); share.Consumer.PerSecond == 0 && share.Tenant.PerSecond == 0 {
		return 0, nil
	}
	if !p.token.IsZero() && time.Since(p.token) <= tokenLife {
		p.token, p.slept = time.Time{}, false
		return 0, nil
	}

	k := p.gate.keeper
	sent := time.Now()
	var res store.SpendResult
	if !k.spending.Try(k.cfg.Stopping, loop.StoreTimeout, func(ctx context.Context) (err error) {
		res, err = k.cfg.Sharing.Spend(ctx, store.SpendRequest{Consumer: p.gate.name, Tenant: p.msg.Tenant})
		return err
	}) {
		return 0, errUnpaid
	}
	if p.token = (time.Time{}); res.Unpaid {
		return max(res.Wait-time.Since(sent), 1), nil
	}
	p.token = granted(&k.spendTime, sent).Add(res.Wait)
	if wait = time.Until(p.token); wait < -tokenLife {
		return time.Nanosecond, nil // the reply was held up, so the token is too old to use
	}
	if wait > 0 && !p.slept {
		p.slept = true
		return wait, nil
	}
	// The last token grew old while the job waited for a slot. That could go on for ever,
	// so this time the job keeps its slot.
	if wait > 0 && !loop.Sleep(k.cfg.Stopping, wait) {
		return 0, errUnpaid
	}
	if p.token, p.slept = (time.Time{}), false; p.Stopped() {
		return 0, dispatch.ErrHeld
	}
	return 0, nil
}

// Judge is [dispatch.Leased.Judge].
func (p *Pass) Judge(r dispatch.Result) dispatch.Result {
	g := p.gate
	fair := g.Share().Fair
	switch {
	case g.keeper.cfg.Holds == nil:
	case r.Verdict == dispatch.Postponed && (r.Hold == dispatch.HoldConsumer || r.Hold == dispatch.HoldTenant && fair):
		r.Verdict = dispatch.Held
	case r.Verdict != dispatch.Failed:
	case p.Probing() || p.Stopped():
		r.Verdict = dispatch.Held
	case g.breaker != nil && g.breaker.fail(p.streak(fair), p.lease.Seq):
		r.Verdict, r.Hold, r.Delay = dispatch.Held, dispatch.HoldConsumer, g.breaker.cooldown
		if fair {
			r.Hold = dispatch.HoldTenant
		}
	}
	return r
}

// streak names the calls that the breaker counts together.
func (p *Pass) streak(fair bool) string {
	if fair {
		return p.msg.Tenant
	}
	return ""
}

func (p *Pass) scope(hold dispatch.Hold) store.Scope {
	if hold == dispatch.HoldTenant {
		return p.gate.tenant(p.msg.Tenant)
	}
	return p.gate.whole()
}

// Conclude takes the result of the dispatch, and returns what the store must be told about
// holds. If one is raised, its scope is stopped in this process from now on.
func (p *Pass) Conclude(r dispatch.Result) (changes []store.HoldChange) {
	g, verdict := p.gate, store.HoldChange{Probe: *p.lease}
	switch {
	case r.Verdict == dispatch.Succeeded:
		if verdict.Action = store.LiftHold; g.breaker != nil {
			g.breaker.succeed(p.streak(g.Share().Fair))
		}
	case r.Verdict == dispatch.Held && r.Hold != dispatch.NoHold:
		// This says nothing about a hold on the other scope, whose probe passes its turn.
		p.raised = r.Hold
		g.noteHold(p.scope(r.Hold), 0, 1)
		return []store.HoldChange{{Scope: p.scope(r.Hold), Action: store.RaiseHold, Probe: *p.lease, For: r.Delay}}
	case r.Verdict == dispatch.Held, r.Verdict == dispatch.Postponed:
		verdict.Action = store.RenewHold
	default:
		return nil
	}
	if p.probesConsumer {
		verdict.Scope = p.scope(dispatch.HoldConsumer)
		changes = append(changes, verdict)
	}
	if p.probesTenant {
		verdict.Scope = p.scope(dispatch.HoldTenant)
		changes = append(changes, verdict)
	}
	return changes
}

// Buried must be called when the delivery is given up.
func (p *Pass) Buried() {
	if g := p.gate; g.breaker != nil {
		g.breaker.bury(p.streak(g.Share().Fair), p.lease.Seq)
	}
}

// Settled must be called when the delivery's outcome has been stored or given up. It reports
// whether the delivery raised a hold.
func (p *Pass) Settled() (raised bool) {
	if raised = p.raised != dispatch.NoHold; raised {
		// From here on the store refuses claims, but one may be under way.
		p.gate.noteHold(p.scope(p.raised), p.gate.keeper.epoch.Add(1), -1)
	}
	return raised
}
