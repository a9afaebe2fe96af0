// Package store is the contract between a msgflux bus and its database.
//
// A [Store] has six required methods. Everything else is an optional
// capability, handed out by [Store.Capabilities]. Package memstore is the
// reference to read. Package storetest checks the rules stated here, except
// those that a test cannot see: durability, the connection that Renew needs,
// speed under a large backlog, and what happens only after minutes or days.
//
// # Rules for every method
//
//   - Any call may overlap any other, from many goroutines and processes.
//   - The caller retries; a store does not. After an error the call may or may
//     not have taken effect, unless the error wraps [ErrRejected]. Each method
//     says what a repeated call does. A deadlock that the database reports is an
//     error like any other.
//   - A call returns promptly once its context ends.
//   - The store's clock decides leases, delays and retention, which is why they
//     travel as durations. If several machines share the database, that is the
//     database's clock, and never time.Now.
//   - Ids, keys, tenants, types and consumer names are compared and sorted byte
//     for byte. They are valid UTF-8 without NUL and at most [MaxNameBytes] long.
//   - A list of messages, wants, types, leases, outcomes, receipts, refs, changes
//     or scopes in a request is never empty, so it is safe in an SQL IN. Any other
//     list or map may be. A list that a store makes itself may be empty too, such
//     as the types that have a subscription.
//   - In a result, an empty list or map may be nil.
//   - Neither side changes a slice after passing it to the other.
//
// A store holds no policy. How often to retry, when to give up and whom to
// wake are the bus's decisions.
package store

import (
	"context"
	"errors"
	"time"
)

// Limits that the bus enforces, for sizing columns.
const (
	// MaxNameBytes bounds an id, a key, a tenant, a type name and a consumer name.
	MaxNameBytes = 255
	// MaxErrorBytes bounds [Outcome.Error].
	MaxErrorBytes = 4096
)

// ErrRejected marks an error after which nothing has changed and the same call
// would fail again: a missing table or permission, a closed store. Wrapping it
// is optional; it spares a publisher ten seconds of retries.
var ErrRejected = errors.New("rejected by the store")

// Store keeps messages and their deliveries. A delivery is one message on its
// way to one consumer.
type Store interface {
	// Subscribe durably adds the request's subscriptions, then returns all that
	// the store holds. Adding one that exists changes nothing, not even a pause,
	// so a repeat is harmless. A subscription receives only messages inserted after it.
	//
	// With nothing to add it is a plain read of committed state, which the bus
	// makes often and also while its caller has a transaction open: it must not
	// wait for a writer.
	Subscribe(ctx context.Context, req SubscribeRequest) (SubscribeResult, error)

	// Insert stores the messages, each with one delivery for every consumer
	// that is subscribed to its type when the call begins. It stores all of
	// them or none, and returns nil only when they would survive a power cut.
	//
	// A message whose type has no subscription is skipped as [Unrouted]. Any
	// other whose id the store holds is skipped as [Duplicate], which makes a repeat
	// harmless. Neither is an error, and neither affects the other messages.
	// The holder of a duplicate must be as durable, on return, as a message that
	// this call had written. The same goes for every other durable call that finds
	// its work already done.
	Insert(ctx context.Context, req InsertRequest) (InsertResult, error)

	// Claim leases deliveries that are due, those that have been due longest
	// first. A delivery is due when it is new or released, when its delay has
	// passed, or when its lease has lapsed; taking over a lapsed lease adds one
	// to [Counts.Lapses]. Claim changes no other count. A [Share] or a [Hold]
	// changes which deliveries it takes.
	//
	// Overlapping claims never get the same delivery. The bus does not repeat
	// a claim: leases whose reply was lost lapse.
	Claim(ctx context.Context, req ClaimRequest) (ClaimResult, error)

	// Renew makes each lease last for the request's duration from now. A lease
	// that has lapsed but was not taken over is renewed like any other. A store
	// may also extend other leases that carry the same token. It may skip a
	// delivery that an open [TxWriter.Complete] has locked, if no claim can take that
	// meanwhile. A repeat is harmless.
	//
	// Renewal keeps running handlers alive, so it must not queue behind the
	// application's use of a shared connection pool.
	Renew(ctx context.Context, req RenewRequest) (FencedResult, error)

	// Settle records what became of leased deliveries. Each outcome is applied
	// whole or not at all. Every action but [Keep] ends the lease, so a repeat
	// is reported stale and changes nothing.
	//
	// Settle need not be durable on return: losing an outcome to a power cut
	// only delivers a message again.
	Settle(ctx context.Context, req SettleRequest) (FencedResult, error)

	// Purge removes finished messages that were inserted, promoted or cancelled
	// at least OlderThan ago, with all that is recorded about them, and frees
	// their ids. A message is finished when it is a cancelled schedule, or when
	// none of its deliveries is waiting, leased or dead. A store with [Fleet] also
	// keeps what [Terms.Retention] asks it to keep. A repeat is harmless.
	//
	// Purge also clears what a capability keeps for a fixed time, such as receipts
	// after [ReceiptLife]. OlderThan does not apply to those, and Removed does not
	// count them.
	Purge(ctx context.Context, req PurgeRequest) (PurgeResult, error)

	// Capabilities returns the optional parts that this store has. It does no
	// I/O and gives the same answer every time.
	Capabilities() Capabilities
}

// Message is a published value. A store hands back every field as it got it,
// except that an empty slice may come back nil and the reverse.
type Message struct {
	ID   string
	Type string
	// Key is empty for a message without one.
	Key string
	// Tenant is empty for a message without one, and always on a store without [Sharing].
	Tenant string
	// Headers, Payload and Encoding are opaque to the store.
	Headers  []byte
	Payload  []byte
	Encoding uint8
	// PublishedAt is the publisher's clock, in whole microseconds. It is for
	// people and handlers to read, and decides nothing.
	PublishedAt time.Time
	// Nonce is zero when the bus made the ID, which can then be taken only by an
	// earlier try of the same call. With an ID that the user chose it is random,
	// so that the bus can tell its own repeat from a duplicate.
	Nonce int64
	// TTL is how long the message is of use once it is due, in whole microseconds, or zero
	// for ever. It is always zero on a store without [Expiry].
	TTL time.Duration
	// DueAt is the one field that a store with [Expiry] sets itself, whatever it is given. It is
	// a schedule's At, an occurrence's Due, or for any other message that has a TTL, the time of
	// its insert. For the rest it is zero.
	DueAt time.Time
}

// Subscription routes one type of message to one consumer.
type Subscription struct {
	Consumer string
	Type     string
}

// SubscribeRequest is the argument of [Store.Subscribe].
type SubscribeRequest struct {
	Add []Subscription
	// AddBroadcast is set only for a store with [Broadcasts]. Its subscriptions are apart from
	// those of Add, even where the names are the same.
	AddBroadcast []Subscription
}

// SubscribeResult is the answer of [Store.Subscribe].
type SubscribeResult struct {
	// All leaves out the broadcast subscriptions. Both lists are in no particular order.
	All, Broadcast []Subscription
}

// InsertRequest is the argument of [Store.Insert].
type InsertRequest struct {
	// Messages is not empty, and no two have the same ID.
	Messages []Message
	// KeepReceipt is set only for [TxWriter.Insert], when copies in memory wait for
	// the commit. See [Transactions.Fates].
	KeepReceipt bool
}

// InsertResult is the answer of [Store.Insert].
type InsertResult struct {
	// Placements has one entry for each message, in the request's order.
	Placements []Placement
	// Waiting names, once each, the consumers that got an unleased delivery.
	Waiting []string
}

// Placement says what a store did with one message. For a schedule, see
// [ScheduleWriter.Schedule].
type Placement struct {
	Status Status
	// Seq is the store's number for the message that holds the id: positive,
	// never reused, and rising within a request and from one finished insert to
	// the next. It may have gaps. It is zero for an unrouted message and for a
	// schedule that has not been promoted.
	Seq int64
	// These describe the message that already held the id, for a [Duplicate] only.
	HolderType      string
	HolderNonce     int64
	HolderCancelled bool // it is a cancelled schedule
	// Holder has at least the Key, Tenant, Payload and Encoding of that message, when an
	// insert's message has a Nonce that differs from HolderNonce. The bus compares
	// them to tell a true repeat from another message under the same id. If a store
	// leaves it nil, the bus has to take any message of the same type for a repeat.
	Holder *Message
}

// Status is the kind of a [Placement].
type Status int

// The statuses.
const (
	Stored    Status = iota + 1 // the message was written
	Duplicate                   // its id was taken; nothing changed
	Unrouted                    // its type has no subscription; nothing changed
)

// PurgeRequest is the argument of [Store.Purge].
type PurgeRequest struct {
	OlderThan time.Duration
	// Limit is the most messages that one call may remove.
	Limit int
	// Cursor is zero for the first call of a pass, and then the last result's.
	Cursor int64
}

// PurgeResult is the answer of [Store.Purge].
type PurgeResult struct {
	Removed int
	// More asks for another call in this pass.
	More bool
	// Cursor lets that call skip old messages that had to stay. Its meaning is
	// the store's own, and a store may leave it zero.
	Cursor int64
}
