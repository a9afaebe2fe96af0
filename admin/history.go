package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// History is what consumers have done over a span of time.
type History struct {
	// The steps run from Start until Now, by the store's clock. The last is not over yet.
	Start, Now time.Time
	// Step is a minute or an hour.
	Step time.Duration
	// Points are by consumer, and then by time. A step in which nothing happened may be missing.
	Points []store.Point
}

// History returns the figures of the latest span, for one consumer or for all if that is
// empty. The span is from a minute to [store.HourHistory]. Its steps are minutes for up to
// three hours, or for up to a day of one consumer, and otherwise hours. Each process reports
// about once a minute, so the latest figures may still grow.
//
// An unknown consumer is [ErrNotFound]. It needs [store.History].
func (c *Client) History(ctx context.Context, consumer string, span time.Duration) (History, error) {
	if err := checkName("consumer", consumer); err != nil {
		return History{}, err
	}
	if span < time.Minute || span > store.HourHistory {
		return History{}, fmt.Errorf("%w: history goes back from one minute to %d days, not %s", ErrInvalid, store.HourHistory/(24*time.Hour), span)
	}
	step := time.Hour
	if span <= 3*time.Hour || consumer != "" && span <= 24*time.Hour {
		step = time.Minute
	}
	steps := (span + step - 1) / step
	res, err := c.readHistory(ctx, consumer, step, int(steps))
	if err == nil && len(res.Points) == 0 {
		err = c.checkKnown(ctx, consumer, "")
	}
	if err != nil {
		return History{}, err
	}
	return History{Start: res.Now.Truncate(step).Add(-(steps - 1) * step), Now: res.Now, Step: step, Points: res.Points}, nil
}

func (c *Client) readHistory(ctx context.Context, consumer string, step time.Duration, steps int) (store.HistoryResult, error) {
	if c.history == nil {
		return store.HistoryResult{}, lacks("History")
	}
	return call(ctx, "read history", c.history.Read, store.HistoryRequest{Consumer: consumer, Step: step, Steps: steps})
}
