package store

import (
	"context"
	"time"
)

// KeptErrors is how many of a delivery's latest errors a store with [Admin]
// keeps.
const KeptErrors = 5

// Admin lets operators look into a store and repair it. Its reads never hold up
// delivery. Package admin builds filters, paging and progress on top of it.
type Admin interface {
	// Announce records that a process serves these subscriptions for the
	// given time from now, replacing what that process announced before.
	// [Store.Purge] removes announcements that have run out.
	Announce(ctx context.Context, req AnnounceRequest) error

	// Consumers describes every consumer that has a subscription or an
	// unfinished delivery, by name. The bus's gauges come from it, so it must
	// not queue behind the application's use of a shared connection pool.
	Consumers(ctx context.Context) ([]ConsumerStatus, error)

	// Find returns the messages with an id or a key, scheduled ones included:
	// first those not yet promoted, then by falling Seq.
	Find(ctx context.Context, req FindRequest) ([]MessageStatus, error)

	// DeadLetters lists matching dead letters by rising Seq. Those of one
	// message come in an order that is the store's own, but stable.
	DeadLetters(ctx context.Context, req DeadLettersRequest) ([]DeadLetter, error)

	// DeadGroups counts matching dead letters by consumer, type and last error,
	// largest group first. With [Inspector], the cause takes the place of the error.
	DeadGroups(ctx context.Context, req DeadGroupsRequest) ([]DeadGroup, error)

	// Replay makes dead letters due again, with Failures and Lapses at zero and
	// their attempts and errors kept; those of one key run by Seq. It returns how many it changed; a ref
	// that is not a dead letter is skipped, so a repeat is harmless.
	Replay(ctx context.Context, refs []DeliveryRef) (int, error)

	// Discard ends dead letters as [Discarded], which moves their keys' lines
	// on. It counts and skips as Replay does.
	Discard(ctx context.Context, refs []DeliveryRef) (int, error)

	// Schedules lists waiting schedules by due time, then id.
	Schedules(ctx context.Context, req SchedulesRequest) ([]Schedule, error)

	// SetPaused stops or resumes the leasing of a consumer's deliveries, which
	// go on being inserted. Current leases are unaffected. It reports false for
	// a consumer that has no subscription.
	SetPaused(ctx context.Context, consumer string, paused bool) (bool, error)

	// Unsubscribe ends subscriptions and ends their unfinished deliveries as
	// [Discarded], a batch at a time; the caller repeats it while More is set.
	// A consumer that loses its last subscription is no longer paused.
	Unsubscribe(ctx context.Context, req UnsubscribeRequest) (UnsubscribeResult, error)
}

// State is where a delivery stands.
type State string

// The states. Those from Completed on are finished.
const (
	Pending      State = "pending"    // due, or its lease has lapsed
	Blocked      State = "blocked"    // in line behind its key; may show as pending until the next claim
	Processing   State = "processing" // leased
	Failed       State = "failed"     // waiting to be delivered again, whether due yet or not
	DeadLettered State = "dead"
	Completed    State = "completed"
	Discarded    State = "discarded"  // by an operator
	Superseded   State = "superseded" // by a newer message, under LatestOnly
	Expired      State = "expired"    // its TTL ran out
	Cancelled    State = "cancelled"  // by an operator
)

// AnnounceRequest is the argument of [Admin.Announce].
type AnnounceRequest struct {
	Process string
	// Serves is empty when the process stops.
	Serves   []Subscription
	Duration time.Duration
}

// ConsumerStatus describes one consumer.
type ConsumerStatus struct {
	Name string
	// Types lists its subscriptions, by name.
	Types  []TypeStatus
	Order  Order
	Paused bool
	// The number of its deliveries in each unfinished state.
	Pending, Blocked, Processing, Failed, Dead int64
	// OldestDue is how long the longest-due delivery has been due, or zero if
	// none is. One that a limit or a hold keeps back counts too.
	OldestDue time.Duration
	// Oldest is, with [Inspector], the time since the oldest delivery was made that is neither
	// finished nor dead, or zero if there is none. A replay or a backfill may count as making it.
	Oldest time.Duration
	// KeysHeld is, with [Inspector], the number of dead letters that hold their keys.
	KeysHeld int64
	// Share is the one in force, on a store with [Sharing].
	Share Share
	// Debounce is the one that is recorded, on a store with [Debouncer].
	Debounce Debounce
	// Hold is the hold on the whole consumer, or nil. HeldTenants counts those on its tenants.
	Hold        *Hold
	HeldTenants int64
}

// TypeStatus describes one subscription.
type TypeStatus struct {
	Name string
	// Processes is how many have a current announcement for it.
	Processes int
	// Broadcast marks a broadcast subscription. It comes after an ordinary one of the same name.
	Broadcast bool
}

// FindRequest is the argument of [Admin.Find]. Exactly one of ID and Key is set.
type FindRequest struct {
	ID  string
	Key string
	// Before, if set, leaves out the schedules and every message whose Seq is not below it.
	// It is set only for a store with [Inspector].
	Before int64
	Limit  int
}

// MessageStatus is a message and what has happened to it.
type MessageStatus struct {
	Message Message
	// Seq is zero for a schedule that has not been promoted.
	Seq int64
	// ScheduledFor is the due time of a waiting schedule, and otherwise zero.
	ScheduledFor time.Time
	// Cancelled is set for a cancelled schedule.
	Cancelled bool
	// Deliveries has one entry for each consumer, finished or not, by name.
	Deliveries []DeliveryStatus
}

// DeliveryStatus is where one consumer stands with one message.
type DeliveryStatus struct {
	Consumer string
	State    State
	// Attempts is the stored [Counts.Attempts]. For a completed delivery it is
	// at least 1.
	Attempts int
	// Due is when a [Failed] delivery is tried again, and otherwise zero.
	Due time.Time
	// Errors holds the last [KeptErrors], oldest first.
	Errors []Failure
}

// Failure is the [Outcome.Error] of one dispatch, timed by the store's clock.
type Failure struct {
	At    time.Time
	Error string
}

// DeliveryRef names one delivery.
type DeliveryRef struct {
	Seq      int64
	Consumer string
}

// DeadFilter selects dead letters. Every field that is set must match, so the
// zero value selects all.
type DeadFilter struct {
	ID       string
	Consumer string
	Type     string
	// ErrorContains is literal text, matched in the last error with its case.
	ErrorContains string
	// Cause is matched whole. It is set only for a store with [Inspector].
	Cause string
	// Since (inclusive) and Until (exclusive) bound the time of death.
	Since, Until time.Time
}

// DeadLettersRequest is the argument of [Admin.DeadLetters].
type DeadLettersRequest struct {
	Filter DeadFilter
	// After is the last entry of the page before, or zero.
	After DeliveryRef
	Limit int
}

// DeadLetter is a delivery that was given up.
type DeadLetter struct {
	Ref           DeliveryRef
	ID, Type, Key string
	Attempts      int
	// Failure is the last error and the time of death.
	Failure Failure
}

// DeadGroupsRequest is the argument of [Admin.DeadGroups].
type DeadGroupsRequest struct {
	Filter DeadFilter
	Limit  int
}

// DeadGroup counts dead letters that failed alike.
type DeadGroup struct {
	// With [Inspector], Error is the last error of any one of them, and Cause is set.
	Consumer, Type, Error, Cause string
	Count                        int64
	// Estimated may be set with Inspector, if more than [ExactUpTo] dead letters match the filter.
	Estimated bool
	// First and Last are the earliest and latest time of death.
	First, Last time.Time
}

// SchedulesRequest is the argument of [Admin.Schedules].
type SchedulesRequest struct {
	// Type, if set, selects one message type.
	Type string
	// AfterAt and AfterID are those of the last entry of the page before.
	// AfterID is empty for the first page.
	AfterAt time.Time
	AfterID string
	Limit   int
}

// Schedule is a waiting scheduled message.
type Schedule struct {
	ID, Type, Key string
	At            time.Time
}

// UnsubscribeRequest is the argument of [Admin.Unsubscribe].
type UnsubscribeRequest struct {
	Consumer string
	// Type selects one subscription; empty, all of the consumer's.
	Type string
}

// UnsubscribeResult is the answer of [Admin.Unsubscribe].
type UnsubscribeResult struct {
	// Ended is the number of subscriptions that this call removed. An ordinary and a
	// broadcast subscription to one type count as two.
	Ended int
	// Discarded is the number of deliveries that this call ended.
	Discarded int
	More      bool
}
