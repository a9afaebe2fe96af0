package store

import (
	"context"
	"time"
)

// ReceiptLife is how long a store must be able to tell the fate of an insert made
// with KeepReceipt, however short the retention of messages is.
const ReceiptLife = time.Hour

// Tx is a transaction of the application's, wrapped by the store that can write
// through it. Each store has its own way to make one, such as pgstore's Tx.
type Tx interface {
	// StoreTx does nothing. It keeps a bare driver transaction from being passed
	// by mistake.
	StoreTx()
}

// Transactions writes through the application's own transactions.
type Transactions interface {
	// Bind returns a writer for tx, or an error if tx is nil inside or was not
	// made by this store. It does no I/O.
	Bind(tx Tx) (TxWriter, error)

	// Fates tells what became of earlier inserts, one entry for each receipt. It
	// never waits for a transaction to end, and does not use the application's
	// connections. The bus calls it every few milliseconds while any is
	// [Undecided], and may ask again about one that is decided.
	//
	// An insert that has since been purged may be reported as [RolledBack]. One made
	// with KeepReceipt may not, until its fate has been reported once or
	// [ReceiptLife] has passed: an outage can keep the bus from asking for longer
	// than messages are kept.
	//
	// The bus never says that it is done with a receipt. A store that keeps a row for
	// each has [Store.Purge] remove those older than ReceiptLife, a batch at a time.
	Fates(ctx context.Context, receipts []Receipt) ([]Fate, error)
}

// TxWriter writes through one transaction. Nothing that it writes is visible to
// others before the commit, or after a rollback, be it to a savepoint. It never
// commits or rolls back the transaction, takes no second connection from the
// application's pool, and sends no wake-up. A duplicate id or a stale lease
// leaves the transaction usable. The bus repeats none of these calls.
//
// An open transaction holds up only calls that are about the ids which it has
// used, unless the database has only one writer. That goes for the isolation level
// that applications get by default. So a writer must not ask for a lock on a range of
// ids, as a locking read or an update that finds no row does in MySQL. A range that the
// database locks now and then of its own accord, as InnoDB may when it splits a page, is allowed.
type TxWriter interface {
	// A store without a [Scheduler] returns errors.ErrUnsupported from these.
	ScheduleWriter

	// Insert is [Store.Insert]. It gives a receipt also when it stored nothing,
	// since consumers that are fed from memory wait for the commit too.
	Insert(ctx context.Context, req InsertRequest) (InsertResult, Receipt, error)

	// Complete finishes a leased delivery if the transaction commits. It
	// reports false, and changes nothing, if the lease is not current. Of all the
	// transactions that complete one delivery, at most one commits. After that
	// commit the lease is stale to Renew and Settle, and the delivery is never claimed. While
	// the transaction is open it holds up neither renewal nor other deliveries,
	// unless the database has only one writer.
	//
	// The bus always follows Complete with an outcome for the
	// same lease, which takes effect only if the transaction did not commit. A store
	// may wait for that call, or for the lease to lapse, before it moves the
	// key's line on and counts the delivery as finished.
	Complete(ctx context.Context, req CompleteRequest) (bool, error)
}

// BatchCompleter is the fast path for a batch handler's transaction. Without it the bus calls
// [TxWriter.Complete] for each delivery.
type BatchCompleter interface {
	// CompleteAll is [TxWriter.Complete] for up to 10,000 deliveries of one consumer, through a
	// transaction that [Transactions.Bind] takes. It reports false, and changes nothing, if any
	// of the leases is not current.
	CompleteAll(ctx context.Context, tx Tx, reqs []CompleteRequest) (bool, error)
}

// CompleteRequest is the argument of [TxWriter.Complete].
type CompleteRequest struct {
	Lease Lease
	// Counts replaces the stored counts.
	Counts Counts
}

// Receipt identifies one insert in one transaction. Its content is the store's
// own.
type Receipt string

// Fate is what became of an insert in a transaction.
type Fate int

// The fates. An insert that was rolled back to a savepoint may stay undecided
// until its transaction ends.
const (
	Undecided Fate = iota
	Committed
	RolledBack
)
