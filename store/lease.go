package store

import "time"

// Lease is one process's hold on one delivery. It is current from the claim
// that gave it until the delivery is settled, claimed again or removed; time
// alone does not end it. A write under a lease that is not current changes
// nothing and is reported stale.
type Lease struct {
	Consumer string
	// Seq is the message's [Placement.Seq].
	Seq int64
	// Token is that of the request that took the lease.
	Token int64
}

// Counts is what a store remembers about the tries of one delivery. All start
// at zero.
type Counts struct {
	// Attempts is the number of handler calls.
	Attempts int
	// Failures is the number of dispatches charged against the redelivery limit.
	Failures int
	// Lapses is the number of leases that ran out and were taken over.
	Lapses int
}

// ClaimRequest is the argument of [Store.Claim].
type ClaimRequest struct {
	// Token goes into every lease that this claim takes. It is positive, and
	// the bus never uses one twice.
	Token int64
	// Duration is how long the leases last.
	Duration time.Duration
	// Wants has at most one entry for each consumer.
	Wants []Want
}

// Want asks for one consumer's deliveries.
type Want struct {
	Consumer string
	// Types lists the message types to claim. Others are left untouched.
	Types []string
	// Limit is the most deliveries to claim, at least 1.
	Limit int
	// MaxBytes, at least 1, bounds memory: no delivery is added once the
	// payloads taken for this consumer have reached it. The first is therefore
	// always taken. A store may stop earlier if it reports [ClaimResult.More].
	MaxBytes int
	// Batch, if it is above 1, is how many deliveries one handler call takes. It is set only
	// for a consumer that has a [Share], and a store may ignore it for any other.
	//
	// The claim then takes batches. A batch is as many due deliveries of one type as it can
	// hold, and under [Share.Fair] of one tenant. It counts once: for Limit, for a turn, for a token,
	// and as running. It is running for as long as its first delivery is. A probe is a batch of one.
	Batch int
}

// ClaimResult is the answer of [Store.Claim].
type ClaimResult struct {
	// Deliveries lists each consumer's deliveries in the order to run them.
	Deliveries []Delivery
	// More names the consumers for which a limit of the [Want] ended the claim, so
	// that another may find more. For any other, nothing claimable was left, apart
	// from what an overlapping call had locked.
	More []string
	// Gates has an entry for each wanted consumer that has a [Share] or a [Debounce], or is
	// held as a whole, unless it is paused.
	Gates []Gate
	// Expired counts, by consumer, the deliveries that the claim ended. See [Expiry].
	Expired map[string]int
}

// Delivery is a claimed message.
type Delivery struct {
	Lease   Lease
	Message Message
	Counts  Counts
	// These say that it is the probe of the hold on its consumer, or on its tenant.
	ProbesConsumer, ProbesTenant bool
	// Joins says that it is in the batch of the delivery before it. See [Want.Batch].
	Joins bool
	// ExpiresIn is the time that it has left, or zero if it never expires. See [Expiry].
	ExpiresIn time.Duration
	// Waited is how long it had been due when it was claimed, on a store with [History].
	Waited time.Duration
}

// RenewRequest is the argument of [Store.Renew].
type RenewRequest struct {
	Leases   []Lease
	Duration time.Duration
}

// SettleRequest is the argument of [Store.Settle].
type SettleRequest struct {
	// Outcomes has at most one entry for each lease.
	Outcomes []Outcome
}

// Outcome is what became of one leased delivery.
type Outcome struct {
	Lease  Lease
	Action Action
	// Counts replaces the stored counts.
	Counts Counts
	// Delay is the wait before a [Fail] is due again.
	Delay time.Duration
	// Error is the cause of a [Fail] or a [Bury], and empty otherwise, except that an
	// [Expire] may have the error of its last call. It is valid UTF-8 without NUL.
	Error string
}

// Action is the kind of an [Outcome].
type Action int

// The actions.
const (
	Complete Action = iota + 1 // it is finished
	Fail                       // it is due again after the delay
	Bury                       // it is a dead letter: kept, and never claimed
	Release                    // it is due again at once, ahead of deliveries that were made after it
	Keep                       // only its counts change; the lease goes on
	Expire                     // it is finished as [Expired]; only for a store with [Expiry]
)

// FencedResult is the answer of [Store.Renew] and [Store.Settle].
type FencedResult struct {
	// Stale lists the request's leases that were not current, in any order.
	Stale []Lease
}
