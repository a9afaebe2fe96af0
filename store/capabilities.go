package store

import (
	"context"
	"time"
)

// Capabilities holds a store's optional parts; a nil field is one that it
// lacks. A store that wraps another returns the inner store's value, replacing
// the parts that it wants to see. New behaviour arrives as a new field here,
// never as a method on an existing interface.
type Capabilities struct {
	Scheduler      Scheduler
	Leaser         Leaser
	Wakeups        Wakeups
	Transactions   Transactions
	Keys           Keys
	Periodic       Periodic
	Admin          Admin
	Fleet          Fleet
	Sharing        Sharing
	Holds          Holds
	Expiry         Expiry
	Debouncer      Debouncer
	Broadcasts     Broadcasts
	BatchCompleter BatchCompleter
	History        History
	Inspector      Inspector
	Operator       Operator
}

// Scheduler keeps messages until they are due. Scheduled and inserted messages
// share one space of ids.
type Scheduler interface {
	ScheduleWriter

	// Promote turns due schedules into inserted messages, earliest first, with
	// deliveries for the subscriptions of this moment and Seqs in that order. Those
	// that one process scheduled for the same instant go in the order in which it
	// scheduled them, also across calls. Promote takes none before its time by the
	// store's clock, and leaves one whose type has no subscription waiting. For
	// each schedule exactly one of Promote and Cancel wins. A repeat is harmless.
	Promote(ctx context.Context, req PromoteRequest) (PromoteResult, error)
}

// ScheduleWriter is the part of a [Scheduler] that a transaction has too.
type ScheduleWriter interface {
	// Schedule durably stores a message for later. It replaces a waiting
	// schedule of the same id and type. It replaces a cancelled one too, unless
	// that has the same type and Nonce: a repeat must not undo a cancellation.
	// Any holder of the id that stays makes it a [Duplicate]. It does not look at
	// subscriptions.
	//
	// When it writes the schedule, new or in the place of another, the answer is
	// Placement{Status: Stored} with every other field zero. A Duplicate has the
	// holder's Seq, HolderType, HolderNonce and HolderCancelled, as for an insert,
	// and needs no Holder. The answer is never [Unrouted].
	Schedule(ctx context.Context, req ScheduleRequest) (Placement, error)

	// Cancel durably stops a waiting schedule, and reports whether this call
	// did so. The id stays held until it is purged. The bus does not repeat it.
	Cancel(ctx context.Context, id string) (bool, error)
}

// ScheduleRequest is the argument of [ScheduleWriter.Schedule].
type ScheduleRequest struct {
	Message Message
	// At is in whole microseconds, within the years 1 to 9999.
	At time.Time
}

// PromoteRequest is the argument of [Scheduler.Promote].
type PromoteRequest struct {
	Limit int
}

// PromoteResult is the answer of [Scheduler.Promote].
type PromoteResult struct {
	Promoted int
	// Waiting names, once each, the consumers that got a delivery.
	Waiting []string
	// Next is the time until the earliest schedule that was not yet due, or
	// zero if there is none. A store may report less, but not zero and not more.
	Next time.Duration
}

// Leaser is the fast path: the publishing process takes deliveries as it
// inserts them, and so needs no claim.
type Leaser interface {
	// InsertLeased is [Store.Insert], except that it leases the offered
	// deliveries in the same step. It declines an offer when the message was not
	// stored, the consumer is not subscribed, is paused, is held or has a [Share],
	// or the delivery is subject to an [Order].
	InsertLeased(ctx context.Context, req LeasedInsertRequest) (LeasedInsertResult, error)
}

// LeasedInsertRequest is the argument of [Leaser.InsertLeased].
type LeasedInsertRequest struct {
	InsertRequest
	// Token and Duration are as in a [ClaimRequest].
	Token    int64
	Duration time.Duration
	// Offers has at most one entry for each consumer.
	Offers []Offer
}

// Offer names deliveries of an insert.
type Offer struct {
	Consumer string
	// Messages holds rising indexes into [InsertRequest.Messages].
	Messages []int
}

// LeasedInsertResult is the answer of [Leaser.InsertLeased].
type LeasedInsertResult struct {
	InsertResult
	// Leased is the part of the offers that the store took up.
	Leased []Offer
}

// Wakeups tells other processes that there is work, so that they need not wait
// for their next poll. It is a hint: one may be lost, late or needless.
type Wakeups interface {
	// Notify wakes the listeners in all processes, this one included. The bus
	// calls it after the work has been committed, and does not repeat it.
	Notify(ctx context.Context, consumers []string) error

	// Listen calls wake, from one goroutine, until ctx ends or the connection
	// fails, and returns the cause; the bus then calls it again. An empty list
	// means every consumer. Listen makes one such call as soon as it is
	// listening, since work may have arrived before. wake does not block.
	Listen(ctx context.Context, wake func(consumers []string)) error
}

// Keys makes a store honour message keys.
type Keys interface {
	// SetOrders durably records each named consumer's order, which applies to
	// deliveries made from then on. A store may line up older ones too, as
	// [Fleet.Declare] does; the bus calls that method instead where the store has
	// it. The consumer need not be subscribed yet.
	// Deliveries that an earlier order holds back must still all run. A repeat
	// is harmless.
	//
	// Dead letters go by the present order, whenever their deliveries were made:
	// a change frees the keys that they hold, and one that dies in a line holds
	// its key only if the order is then [Ordered].
	SetOrders(ctx context.Context, orders map[string]Order) error
}

// Order is what keys mean to one consumer. Under every order but [Unordered],
// the deliveries of one key, of whatever type, form a line by Seq. Only the
// first in line can be claimed, and it stays first through failures, releases
// and lapses, also when a lower Seq commits late. Messages without a key are
// unaffected.
//
// A power cut must not undo the completion of a delivery once the next in its
// line has been claimed.
type Order int

// The orders. Stores keep these numbers, so they never change.
const (
	// Unordered ignores keys. It is the default.
	Unordered Order = 0
	// Ordered keeps a dead letter first in line until it is replayed or
	// discarded.
	Ordered Order = 1
	// OrderedPastDead takes a dead letter out of the line. When replayed it
	// goes behind the one that is first, ahead of any other with a higher Seq.
	OrderedPastDead Order = 2
	// LatestOnly is OrderedPastDead, except that a delivery that is not leased
	// (a failed or dead one too) ends as [Superseded] when its key has a newer
	// one of the same type. The newer one is due no later than the one that it
	// replaced. A store may put off replacing until the consumer's next claim.
	LatestOnly Order = 3
)

// Periodic lets replicas agree on which occurrences of a periodic message have
// been published. For each name a store keeps a spec and a mark in time.
type Periodic interface {
	// Define records the spec of a name. If the name is new or its spec differs,
	// the mark moves forward to now. A repeat is harmless.
	//
	// A name belongs to the first non-empty Type that defines it. A request with
	// another non-empty Type changes nothing, and learns the owner from
	// [PeriodicState.Type]. If a store ignores types, two message types that use
	// one name share its mark.
	Define(ctx context.Context, req DefineRequest) (PeriodicState, error)

	// Fire inserts the message and moves the mark to Due, in one durable step,
	// provided that the name is defined, Due is after the mark and Due is not
	// after now. Otherwise it changes nothing, so a repeat is harmless. The mark
	// moves even if the message is unrouted.
	Fire(ctx context.Context, req FireRequest) (FireResult, error)
}

// DefineRequest is the argument of [Periodic.Define].
type DefineRequest struct {
	Name string
	// Spec is opaque, and at most [MaxNameBytes] long.
	Spec string
	// Type is the message type that is published under the name.
	Type string
}

// PeriodicState is a name's mark and the store's clock, after a call.
type PeriodicState struct {
	// Mark is zero for a name that is not defined.
	Mark time.Time
	Now  time.Time
	// Type is the one that the name belongs to. [Periodic.Fire] may leave it empty.
	Type string
}

// FireRequest is the argument of [Periodic.Fire].
type FireRequest struct {
	Name string
	// Due is in whole milliseconds.
	Due     time.Time
	Message Message
}

// FireResult is the answer of [Periodic.Fire].
type FireResult struct {
	PeriodicState
	// Fired reports whether this call moved the mark.
	Fired bool
	// Waiting names, once each, the consumers that got a delivery.
	Waiting []string
}
