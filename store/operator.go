package store

import (
	"context"
	"time"
)

// ErasedError takes the place of a hold's error that came from a message which has been erased.
const ErasedError = "(erased)"

// Operator acts on single messages, and gives retained ones out again. Its writes are durable. A
// store that has it has [Holds] too, and gives [CheckResult.Cancelled].
type Operator interface {
	// Cancel ends a message's deliveries that are pending, blocked or failed as [Cancelled], which
	// moves their keys' lines on. It leaves finished ones, dead letters and schedules alone.
	//
	// One whose lease is current and has not run out is only marked, and [Holds.Check] reports it
	// from then on. Its lease can still be renewed, kept and completed. Any other outcome ends it as
	// Cancelled, without the outcome's error. So does a claim that finds its lease lapsed.
	//
	// A delivery whose [TxWriter.Complete] commits is completed, whether it was marked or not.
	Cancel(ctx context.Context, req ActRequest) (ActResult, error)

	// RunNow makes a message's [Failed] deliveries due now, and leaves its others alone. For a
	// waiting schedule and an empty Consumer it makes now the due time, unless that is earlier.
	// The message's DueAt, from which its TTL counts, moves with it.
	RunNow(ctx context.Context, req ActRequest) (ActResult, error)

	// Erase removes messages of any state, schedules and broadcasts included, with all that is
	// recorded about them, and frees their ids. It takes a key's newest first, so that ending one does
	// not let the next start. It also finds a broadcast that Purge has left only in the log.
	//
	// A hold gets [ErasedError] if its error is among their errors, or came in a [HoldChange] with
	// the lease of one of their deliveries.
	//
	// A delivery that is leased is marked as by Cancel. Its message is gone at once, and its id is
	// free. The delivery goes on holding its key and its place under a limit until its lease ends,
	// and then leaves nothing behind, whatever its outcome.
	// [TxWriter.Complete] reports false for it, and a [HoldChange] with its lease has ErasedError.
	Erase(ctx context.Context, req EraseRequest) (EraseResult, error)

	// Backfill gives one consumer a fresh delivery of retained messages of the types that it is
	// subscribed to, by rising Seq, a batch at a time. Each has no counts, no errors and no expiry, can
	// be completed in a transaction again, and keeps its message from being purged. Other consumers
	// see nothing. Messages that are inserted after the first call are left out. A broadcast
	// subscription does not count.
	//
	// It skips a message of which the consumer has an unfinished delivery, and under [LatestOnly]
	// one whose key has a newer retained message of its type. In a line, a delivery goes behind the
	// one that is first, ahead of any other with a higher Seq. A repeat with the same cursor
	// gives again only those that have been finished meanwhile.
	Backfill(ctx context.Context, req BackfillRequest) (BackfillResult, error)
}

// ActRequest is the argument of [Operator.Cancel] and [Operator.RunNow].
type ActRequest struct {
	ID string
	// Consumer is empty for all of the message's.
	Consumer string
}

// ActResult says what a call has changed. It is zero if there was nothing to change, as for an
// unknown id.
type ActResult struct {
	// Changed names the consumers whose deliveries were ended or made due.
	Changed []string
	// Marked names those whose deliveries are leased, and are now marked as cancelled.
	Marked []string
	// Schedule says that RunNow found a waiting schedule.
	Schedule bool
}

// EraseRequest is the argument of [Operator.Erase]. Exactly one of ID and Key is set.
type EraseRequest struct {
	ID, Key string
	// Limit is the most messages that one call may remove.
	Limit int
}

// EraseResult is the answer of [Operator.Erase].
type EraseResult struct {
	Erased int
	// Left is how many more match. A store may stop counting at [ExactUpTo].
	Left int64
}

// BackfillRequest is the argument of [Operator.Backfill].
type BackfillRequest struct {
	Consumer string
	// Type, if set, selects one message type.
	Type string
	// Since (inclusive) and Until (exclusive) bound [Message.PublishedAt]. Zero is no bound.
	Since, Until time.Time
	// Cursor is zero for the first call, and then the last result's.
	Cursor BackfillCursor
	// Limit is the most messages that one call may look at.
	Limit int
}

// BackfillCursor is the messages that are still to be looked at: those with a Seq above After, up to Last.
type BackfillCursor struct{ After, Last int64 }

// BackfillResult is the answer of [Operator.Backfill].
type BackfillResult struct {
	// Queued is the number of deliveries that the call made, and Looked the number of messages,
	// of any type, that it went through.
	Queued, Looked int
	// Left estimates how many messages remain to be looked at. A store may give it only when the
	// request's cursor is zero.
	Left   int64
	More   bool
	Cursor BackfillCursor
}
