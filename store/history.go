package store

import (
	"context"
	"time"
)

// How long a store keeps its history by the minute, and by the hour.
const (
	MinuteHistory = 25 * time.Hour
	HourHistory   = 8 * 24 * time.Hour
)

// History keeps each consumer's figures over time, by the minute and by the hour of the store's
// clock. A store that has it also gives [Delivery.Waited].
type History interface {
	// Record adds what one process has done to the minute and the hour that it belongs to. The
	// first call in each minute, from whichever process, also notes every consumer's backlog, and
	// removes what is older than [MinuteHistory] or [HourHistory]. It holds up no delivery while it
	// counts. Every bus calls it about once a minute. It need not be durable, and is not repeated.
	Record(ctx context.Context, req RecordRequest) error

	// Read returns the figures of the latest minutes or hours, the present one included.
	Read(ctx context.Context, req HistoryRequest) (HistoryResult, error)
}

// Tally counts what has become of a consumer's deliveries.
type Tally struct {
	// Failed counts the dispatches that will be followed by another, whatever the cause.
	Completed, Failed, Dead, Expired int64
	// Dispatches is the number over which Waited and Ran are summed. Waited is the time from
	// being due until the dispatch began, and Ran the time that it took.
	Dispatches  int64
	Waited, Ran Seconds
}

// Seconds is a sum of times, which may be too long for a time.Duration.
type Seconds float64

// RecordRequest is the argument of [History.Record].
type RecordRequest struct {
	// Tallies is by consumer, and may be empty.
	Tallies map[string]Tally
	// Ago is how long ago the middle of the time was that they cover.
	Ago time.Duration
}

// HistoryRequest is the argument of [History.Read].
type HistoryRequest struct {
	// Consumer is empty for all consumers.
	Consumer string
	// Step is a minute or an hour, and Steps says how many of them to read.
	Step  time.Duration
	Steps int
}

// HistoryResult is the answer of [History.Read].
type HistoryResult struct {
	Now time.Time
	// Points are by consumer, and then by time. One that would hold only zeros may be left out.
	Points []Point
}

// Point is one consumer's minute or hour.
type Point struct {
	Consumer string
	// Start is a whole minute or hour.
	Start time.Time
	Tally Tally
	// Backlog is the number of deliveries that were pending, blocked, processing or failed when
	// they were counted, at CountedAt. An hour has its latest count. CountedAt is zero if there
	// was none.
	Backlog   int64
	CountedAt time.Time
}
