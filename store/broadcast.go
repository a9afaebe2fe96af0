package store

import (
	"context"
	"time"
)

// BroadcastLife is how long a store keeps a broadcast for its readers, however short the
// retention of messages is. [Store.Purge] removes those that are older.
const BroadcastLife = 10 * time.Minute

// Broadcasts gives a message to every process that is reading. A store that has it takes
// [SubscribeRequest.AddBroadcast].
//
// A broadcast subscription makes no deliveries. It only has its type's messages added to
// one log, once each, in the step that inserts, promotes or fires them. Every rule that
// asks whether a type has a subscription counts these too, so such a message is [Stored],
// holds its id, and is finished if it has no delivery. The subscribed consumers are named in
// the Waiting of that step's result. [Admin.Unsubscribe] ends a broadcast subscription like
// any other. Pauses, orders, shares and holds mean nothing to it.
//
// Each reader keeps its own cursor, and the store records nothing about it. So one that has
// gone leaves nothing behind.
type Broadcasts interface {
	// Read returns broadcasts that were committed since a cursor was given out. A reader that
	// always passes on the latest cursor gets each one exactly once, also one whose transaction
	// commits after later ones. Of two broadcasts, one that was committed before the other was
	// inserted comes first, and those of one insert come in its order. Read writes nothing, waits
	// for no writer, and costs the same however long the log is. A repeat is harmless.
	Read(ctx context.Context, req ReadRequest) (ReadResult, error)
}

// ReadRequest is the argument of [Broadcasts.Read].
type ReadRequest struct {
	// Cursor is empty for a new reader, which gets no broadcasts and a cursor for the present.
	Cursor string
	// Types, Limit and MaxBytes are as in a [Want]. The cursor moves past broadcasts of
	// other types, which count for neither limit.
	Types           []string
	Limit, MaxBytes int
}

// ReadResult is the answer of [Broadcasts.Read].
type ReadResult struct {
	Broadcasts []Broadcast
	// Cursor is not empty. Its content is the store's own.
	Cursor string
	// More says that a limit ended the read.
	More bool
	// Gap says that broadcasts may have been missed, since the cursor is older than
	// [BroadcastLife] or the database has been restored. The new cursor does not say so again.
	Gap bool
}

// Broadcast is a message from the log.
type Broadcast struct {
	Message Message
	// ExpiresIn is as in a [Delivery], and negative for a message that has expired.
	ExpiresIn time.Duration
}
