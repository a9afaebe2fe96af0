package store

import (
	"context"
	"time"
)

const (
	// HoldLife is how long a hold stays once its time is up, if nothing renews or lifts
	// it. [Store.Purge] then removes it, so that tenants who have left leave nothing behind.
	HoldLife = 7 * 24 * time.Hour
	// ProbeSearch is how many due deliveries a claim must look through for a probe that
	// has not failed.
	ProbeSearch = 256
)

// Holds stops the claiming of a consumer's deliveries, or of one tenant's, while a
// partner is down.
//
// Until a hold's time is up, [Store.Claim] takes nothing in its scope. After that it
// takes one delivery, the probe, and no other while the probe's lease is current and has
// not run out. When that lease ends and the hold has been neither renewed nor lifted, the
// next claim takes another probe. A probe is the delivery that has been due longest among
// those that are not [Failed], or if there is none, among all. It keeps to the consumer's
// [Share] and pause like any other delivery. The probe of a whole consumer that is
// [Share.Fair] comes from the tenant whose turn it is.
//
// While a whole consumer is held, [Leaser.InsertLeased] declines its offers. Its tenants
// can be held only while it is Fair, and their holds end when it stops being so. All the
// holds of a consumer end with its last subscription.
type Holds interface {
	// Change durably applies the changes in order. It skips one for a consumer that has no
	// subscription, and one for a tenant of a consumer that is not Fair. A repeat at most
	// lengthens a hold.
	Change(ctx context.Context, changes []HoldChange) error

	// Check tells a process which of the work that it has leased should not start. The bus
	// calls it twice a second while it has leases, so it must be cheap, and like
	// [Store.Renew] it must not queue behind the application's use of a shared pool.
	Check(ctx context.Context, req CheckRequest) (CheckResult, error)

	// Tenants lists the holds on one consumer's tenants, by tenant.
	Tenants(ctx context.Context, req HeldTenantsRequest) ([]Hold, error)
}

// Scope is what a hold covers: a whole consumer, or one of its tenants.
type Scope struct {
	Consumer string
	// OfTenant is needed since the empty name is a tenant too.
	OfTenant bool
	Tenant   string
}

// Hold describes one hold. Its times are by the store's clock.
type Hold struct {
	Scope Scope
	// Since is when it was first raised, and Until when the next probe may go.
	Since, Until time.Time
	// Error is that of the latest change that raised or renewed it.
	Error string
}

// HoldChange is one step in the life of a hold.
type HoldChange struct {
	Scope  Scope
	Action HoldAction
	// Probe is the lease of the probe that asks for a [RenewHold] or [LiftHold]. The change
	// is skipped unless that is the hold's latest probe, whether the lease is current or not.
	// A LiftHold with the zero lease is an operator's, and lifts the hold whatever its probe.
	// A [RaiseHold] has the lease of the delivery that failed, whether that is a probe or not.
	Probe Lease
	// For is positive for a [RaiseHold], and otherwise zero.
	For time.Duration
	// Error is as in an [Outcome], and empty for a LiftHold.
	Error string
}

// HoldAction is the kind of a [HoldChange].
type HoldAction int

// The actions. None brings a hold's time forward.
const (
	RaiseHold HoldAction = iota + 1 // it is made if need be, and lasts at least For from now
	RenewHold                       // it lasts at least the For of its latest RaiseHold from now
	LiftHold                        // it is gone
)

// CheckRequest is the argument of [Holds.Check].
type CheckRequest struct {
	// Scopes has no scope twice. Each consumer in it is there as a whole too.
	Scopes []Scope
}

// CheckResult is the answer of [Holds.Check]. Its lists are in any order.
type CheckResult struct {
	// Held lists the request's scopes that have a hold, whether its time is up or not.
	Held []Scope
	// Paused names, once each, the request's consumers that are paused.
	Paused []string
	// Cancelled lists those consumers' leased deliveries that are marked. See [Operator.Cancel].
	Cancelled []DeliveryRef
}

// HeldTenantsRequest is the argument of [Holds.Tenants].
type HeldTenantsRequest struct {
	Consumer string
	// From is the lowest name to list.
	From  string
	Limit int
}
