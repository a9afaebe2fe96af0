// Package msgflux is typed publish/subscribe inside a Go service, where each
// consumer chooses its guarantee and there is no broker.
//
// Make a [Bus] with [New], add consumers with [Register], call [Bus.Start], and
// then [Bus.Publish] from anywhere. A message is any value that encoding/json
// round-trips. Every consumer of its type gets a copy.
//
// # Guarantees
//
// An [AtMostOnce] consumer is fed from a bounded channel in the publishing
// process. It needs no database, and a crash loses what is in its channel.
//
// An [AtLeastOnce] consumer is fed from a store: package pgstore for PostgreSQL,
// sqlitestore for SQLite, or your own (see package store). Publish returns nil
// only after the commit, and from then on the message is delivered until its
// handler succeeds or it becomes a dead letter. After a crash a handler may get
// it again, so handlers should be idempotent or use [CompleteInTx]. Processes that
// share a store share the work, and a publisher needs none of the consumers' code.
//
// A [Broadcast] consumer gets each message in every process that runs it.
//
// # Failure
//
// A handler that returns an error or panics is called again after a wait
// ([WithRetry]), within one timeout ([WithTimeout]). If that dispatch fails, an
// at-most-once message is dropped ([WithDropHandler]) and an at-least-once message
// goes back to the store for later ([WithRedelivery]). A handler steers this with
// [Permanent] and [RetryAfter]. [WithBreaker] and [Unavailable] wait out a partner's outage.
//
// # Message types
//
// A type is stored under its short name, such as "shop.OrderPlaced"; T and *T are
// the same type. Three optional methods describe a message further:
//
//	MessageType() string   // the stored name, which lets the Go type be renamed
//	MessageKey() string    // the key, for Ordered and LatestOnly consumers
//	MessageTenant() string // whose work it is, for Fair consumers
//
// A message arrives whole or is refused. If encoding/json would lose or alter a
// part of it, [Register] or the publish returns an error that names the field.
//
// # More
//
// [InTx] publishes inside the caller's transaction. [Bus.Schedule] and [Every]
// publish later, and [WithTTL] keeps a message from running too late. [Ordered],
// [LatestOnly], [Debounce], [Fair] and [WithSharedLimit] shape how a consumer runs.
// [RegisterBatch] handles many messages in one call, and [WithCodec] replaces JSON.
// Spans and metrics go to OpenTelemetry. Package msgfluxtest tests code that uses a
// bus, and packages admin and dashboard operate one.
package msgflux
