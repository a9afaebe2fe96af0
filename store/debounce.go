package store

import (
	"context"
	"time"
)

// Debouncer lets a [LatestOnly] consumer wait until a key has gone quiet.
type Debouncer interface {
	// SetDebounces durably records each named consumer's debounce, replacing the one before.
	// The zero Debounce removes it. It applies to deliveries that are made from then on, while
	// the order in force is LatestOnly. It is kept apart from the order, so that no change of
	// order removes it. The consumer need not be subscribed yet. A repeat is harmless.
	//
	// A store may apply it to older deliveries too, if they have never been leased.
	SetDebounces(ctx context.Context, debounces map[string]Debounce) error
}

// Debounce says when a delivery that has a key, and has never been leased, is due. That is
// Quiet after the latest message of its key was inserted or promoted, or MaxWait after the
// earliest, whichever comes first. The earliest is found among the key's deliveries that
// have never been leased, and those that they have replaced without being leased. Both
// may be of any type.
//
// Until then the delivery is [Pending] or [Blocked], and does not count for
// [ConsumerStatus.OldestDue]. A claim reports the time until the next such delivery is due in
// [Gate.Next]. For a debounced consumer this rule takes the place of the one in [LatestOnly],
// by which a newer delivery is due no later than the one that it replaced.
type Debounce struct {
	// Quiet is positive, and MaxWait is no shorter.
	Quiet, MaxWait time.Duration
}
