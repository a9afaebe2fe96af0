package admin

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Schedules lists waiting scheduled messages, soonest first: those of one type,
// or all if msgType is empty. next is the cursor of the following page, and
// empty on the last.
func (c *Client) Schedules(ctx context.Context, msgType string, page Page) (schedules []store.Schedule, next string, err error) {
	after, limit, err := page.open(scheduleList)
	if err = cmp.Or(err, checkName("type", msgType)); err != nil {
		return nil, "", err
	}
	req := store.SchedulesRequest{Type: msgType, Limit: limit + 1}
	if page.Cursor != "" {
		req.AfterAt, req.AfterID = time.UnixMicro(after.number), after.name
		if !storable(req.AfterAt) {
			return nil, "", errCursor
		}
	}
	schedules, err = call(ctx, "list schedules", c.admin.Schedules, req)
	switch {
	case err != nil:
		return nil, "", err
	case len(schedules) == 0:
		return nil, "", c.checkKnown(ctx, "", msgType)
	case len(schedules) > limit:
		last := schedules[limit-1]
		return schedules[:limit], position{last.At.UnixMicro(), last.ID}.cursor(scheduleList), nil
	}
	return schedules, "", nil
}

// CountSchedules counts the waiting scheduled messages of one type, or all if
// msgType is empty. It needs [store.Inspector].
func (c *Client) CountSchedules(ctx context.Context, msgType string) (store.Count, error) {
	if err := cmp.Or(checkName("type", msgType), c.needInspector()); err != nil {
		return store.Count{}, err
	}
	return call(ctx, "count schedules", c.inspector.CountSchedules, msgType)
}

// CancelScheduled stops a waiting scheduled message, which is then never
// delivered. If this call did not stop it, the error wraps [ErrNotFound] and says
// whether it is unknown, cancelled already or past its time. With a store that
// cannot schedule, the error wraps [errors.ErrUnsupported].
func (c *Client) CancelScheduled(ctx context.Context, id string) error {
	if err := requireName("id", id); err != nil {
		return err
	}
	if c.scheduler == nil {
		return lacks("Scheduler")
	}
	stopped, err := call(ctx, "cancel schedule", c.scheduler.Cancel, id)
	if err != nil || stopped {
		return err
	}
	found, err := c.find(ctx, store.FindRequest{ID: id, Limit: 1})
	switch {
	case err != nil:
		return err
	case len(found) == 0:
		return fmt.Errorf("%w: no schedule has the id %q", ErrNotFound, id)
	case found[0].Cancelled:
		return fmt.Errorf("%w: schedule %q was cancelled already", ErrNotFound, id)
	}
	return fmt.Errorf("%w: message %q is not a waiting schedule: it has gone to its consumers", ErrNotFound, id)
}

// storable reports whether t is within the years that stores keep.
func storable(t time.Time) bool {
	year := t.UTC().Year()
	return year >= 1 && year <= 9999
}
