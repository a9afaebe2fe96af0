package store

import (
	"context"
	"time"
)

// RateSlack lets a rate's bucket hold this much time's worth of tokens beyond its
// burst. Without it, whatever accrued between two claims would be lost.
const RateSlack = 20 * time.Millisecond

// SpendLead is how long before a tenant's token a retry may reserve it, ahead of claims.
const SpendLead = 5 * time.Millisecond

// Sharing makes [Store.Claim] share a consumer's work between tenants, and keep to
// limits that span all processes. A store that has it also keeps [Message.Tenant].
type Sharing interface {
	// SetShares durably records each named consumer's share, replacing the one before.
	// The zero Share removes it, and any other keeps the tokens of the buckets. It applies from the next claim, also to the backlog.
	// The consumer need not be subscribed yet. Setting the share that is in force
	// changes nothing, and refills no bucket, so a repeat is harmless.
	//
	// While a consumer has a share, [Leaser.InsertLeased] declines its offers. Leases
	// that were taken before it had one need not count against a limit. Nor need those
	// that were taken before it was Fair count as their tenants'.
	SetShares(ctx context.Context, shares map[string]Share) error

	// Spend takes one token from the consumer's bucket and one from the tenant's, for a
	// handler call that no claim has paid for. It takes them even from an empty bucket,
	// which then goes into debt, and returns the time until both debts are paid off.
	// With no rate in force it returns zero. A repeat only wastes tokens.
	//
	// Under both rates, one token would wait for the other, and calls would then crowd. So if
	// the tenant's token is further off than the consumer's by more than [SpendLead], Spend takes
	// neither, and says when it is SpendLead away. Otherwise it takes the tenant's as of the time
	// when the consumer's is there.
	Spend(ctx context.Context, req SpendRequest) (SpendResult, error)
}

// Share is how one consumer's deliveries are given out. A delivery counts as running
// while its lease is current and has not run out. One that a limit keeps back stays as
// it is, and no count of it changes.
type Share struct {
	// Fair makes tenants take turns. Each delivery of a claim goes to the tenant that
	// has the fewest running, counting those that this claim has taken, among the
	// tenants that have one due and within their limit. Of equals, the one whose last
	// turn is longest ago goes first. A tenant's own deliveries go by due time.
	// Messages without a tenant form the tenant "".
	//
	// A tenant that has had no turn goes before its equals that have. A store may forget
	// the last turn of a tenant with nothing waiting or running. It may also treat the
	// turns of one claim as simultaneous.
	//
	// A claim must cost no more for tenants that are idle, held or waiting for a token.
	// A store may sort a backlog of over 100 deliveries by tenant over several claims, which
	// then report [ClaimResult.More]. A message inserted after that backlog must not wait for it.
	Fair bool
	// Consumer limits all of the consumer's deliveries together.
	Consumer Limit
	// Tenant limits each tenant's. It is set only together with Fair.
	Tenant Limit
}

// Limited reports whether the share has either limit.
func (s Share) Limited() bool { return s.Consumer != Limit{} || s.Tenant != Limit{} }

// Limit bounds what claims give out, over all processes.
type Limit struct {
	// Concurrency is the most that may be running. Zero is no limit.
	Concurrency int
	// PerSecond is the rate at which a bucket gains tokens, and zero is no limit. A claim
	// takes one whole token for each delivery. A bucket starts with Burst tokens or with
	// [Limit.Capacity], and never holds more than the latter. Only time refills it, so a store
	// may forget an idle tenant's bucket only once that is full.
	PerSecond float64
	// Burst is at least 1 with a rate, and otherwise zero.
	Burst int
}

// Capacity returns the most tokens that the limit's bucket holds.
func (l Limit) Capacity() float64 { return float64(l.Burst) + l.PerSecond*RateSlack.Seconds() }

// SpendRequest is the argument of [Sharing.Spend].
type SpendRequest struct {
	Consumer, Tenant string
}

// SpendResult is the answer of [Sharing.Spend].
type SpendResult struct {
	Wait time.Duration
	// Unpaid says that no token was taken, so that the call must ask again after the wait.
	Unpaid bool
}

// Gate is what a claim reports of a consumer that has a [Share] or a [Hold].
type Gate struct {
	Consumer string
	// Share is the one in force.
	Share Share
	// Next is the time until a token, the end of a hold, or a lease that runs out lets
	// through something that this claim had to keep back. A store may report less, but not
	// zero and not more. If nothing was kept back, it may be zero or any positive time.
	// It is always zero if [ClaimResult.More] names the consumer.
	Next time.Duration
}
