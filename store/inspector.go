package store

import (
	"context"
	"time"
)

// ExactUpTo is the size up to which an [Inspector]'s counts are exact. A larger one may be an
// estimate, which says so.
const ExactUpTo = 100_000

// Inspector lists more of a store than [Admin] does. Its reads never hold up delivery, and each
// answers within a second beside a million waiting deliveries and a million dead letters.
//
// A store that has it has Admin too. It groups dead letters by [Cause], honours [FindRequest.Before]
// and [DeadFilter.Cause], and gives the fields that say "with Inspector". It records a cause when the
// delivery dies. [Store.Purge] gives one to dead letters that have none, a batch at a time, and until
// then such a dead letter's cause is its last error.
type Inspector interface {
	// Deliveries lists unfinished deliveries, dead letters included, by rising Seq. Those of one
	// message come in an order that is the store's own, but stable.
	Deliveries(ctx context.Context, req DeliveriesRequest) ([]OpenDelivery, error)

	// CountDead counts the matching dead letters.
	CountDead(ctx context.Context, filter DeadFilter) (Count, error)

	// CountSchedules counts the waiting schedules of a type, or of all if that is empty.
	CountSchedules(ctx context.Context, messageType string) (Count, error)

	// Tenants lists those with the most deliveries that are pending, blocked or failed, most first.
	// It does so whether the consumer is [Share.Fair] or not.
	Tenants(ctx context.Context, req TenantsRequest) ([]TenantBacklog, error)

	// Periodics lists the names that [Periodic.Define] has recorded, by name.
	Periodics(ctx context.Context) ([]PeriodicStatus, error)

	// Processes lists the current announcements, by process.
	Processes(ctx context.Context) ([]Process, error)
}

// Count is a number of things.
type Count struct {
	N         int64
	Estimated bool
}

// DeliveriesRequest is the argument of [Inspector.Deliveries]. Consumer or Key is set, or both.
type DeliveriesRequest struct {
	Consumer, Key string
	// State is an unfinished state, or empty for all of those.
	State State
	// After is the last entry of the page before, or zero.
	After DeliveryRef
	Limit int
}

// OpenDelivery is a delivery that is not finished.
type OpenDelivery struct {
	Ref                   DeliveryRef
	ID, Type, Key, Tenant string
	PublishedAt           time.Time
	State                 State
	Attempts              int
	// Due is when a [Failed] delivery is tried again, and otherwise zero.
	Due time.Time
	// Failure is its last error, or zero.
	Failure Failure
}

// TenantsRequest is the argument of [Inspector.Tenants].
type TenantsRequest struct {
	Consumer string
	Limit    int
}

// TenantBacklog is what one tenant has waiting.
type TenantBacklog struct {
	Tenant  string
	Waiting Count
}

// PeriodicStatus describes a periodic message.
type PeriodicStatus struct {
	Name, Spec string
	PeriodicState
	// Fired is the Due of the latest [Periodic.Fire] that moved the mark, or zero if none is known.
	Fired time.Time
}

// Process is what a live process has announced.
type Process struct {
	Name string
	// Serves is by consumer, and then by type.
	Serves []Subscription
	// Until is when the announcement runs out.
	Until time.Time
}
