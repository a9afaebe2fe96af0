package store

import (
	"context"
	"time"
)

// Fleet lets the processes that serve one consumer agree on its order and its
// retention, so that neither depends on which process started last.
type Fleet interface {
	// Declare records what a process asks for, for the given time from now,
	// replacing what that process declared before. In the same atomic and durable
	// step it brings each named consumer's terms in line with all current
	// declarations: the strictest order (see [Order.Stricter]) and the longest
	// retention are put in force. A consumer need not be subscribed yet. A repeat
	// is harmless, and the bus repeats the call for as long as it runs.
	//
	// Terms stay in force until a later Declare names the consumer, even when
	// every declaration has run out. A process that has a current
	// [Admin.Announce] for the consumer, and no declaration, has not said what
	// it needs, so the order is not weakened while it runs.
	//
	// A change of order acts as [Keys.SetOrders] does. A change from [Unordered]
	// also lines up the backlog: the consumer's unfinished deliveries that have
	// keys join their lines by Seq, ahead of later ones. Leases stay current, and
	// nothing else of a key is claimed while any of its deliveries is leased. A
	// dead letter from before the change joins its line when it is replayed. A
	// store may spread this work over the next claims, which then report
	// [ClaimResult.More].
	Declare(ctx context.Context, req DeclareRequest) (DeclareResult, error)
}

// Terms is what a process asks for one of its consumers.
type Terms struct {
	Order Order
	// Retention keeps [Store.Purge] from removing any of the consumer's messages
	// that is younger than this, whatever that call's OlderThan is. For a
	// cancelled schedule, the consumers are those subscribed to its type.
	Retention time.Duration
}

// DeclareRequest is the argument of [Fleet.Declare].
type DeclareRequest struct {
	// Process is the same as in the process's [AnnounceRequest].
	Process string
	// Asks is by consumer name. It is empty when the process stops.
	Asks     map[string]Terms
	Duration time.Duration
}

// DeclareResult is the answer of [Fleet.Declare].
type DeclareResult struct {
	// InForce has an entry for each consumer that the request named.
	InForce map[string]Terms
	// Unserved lists, in any order, the subscriptions of those consumers that
	// have a claimable delivery and no current [Admin.Announce].
	Unserved []Subscription
}

// Stricter returns the order that promises more. From the strictest down they
// are [Ordered], [OrderedPastDead], [LatestOnly] and [Unordered].
func (o Order) Stricter(other Order) Order {
	if o == Unordered || other != Unordered && other < o {
		return other
	}
	return o
}
