package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/store"
)

func (c *Client) needOperator() error {
	if c.operator == nil {
		return lacks("Operator")
	}
	return nil
}

// Cancel ends a message's waiting, retrying and blocked deliveries as [store.Cancelled]:
// that of one consumer, or all if consumer is empty. It stops a waiting schedule too, for
// all consumers only. Dead letters stay as they are.
//
// A running handler has its context cancelled within a second, in whichever process.
// Cancel does not wait for it. If it returns nil the delivery is completed, and otherwise
// it is cancelled for good.
//
// An unknown id or consumer is [ErrNotFound]. With nothing left to cancel, the error
// wraps [ErrWrongState]. For anything but a schedule it needs [store.Operator].
func (c *Client) Cancel(ctx context.Context, id, consumer string) error {
	msg, err := c.PreviewCancel(ctx, id, consumer)
	if err != nil {
		return err
	}
	if !msg.ScheduledFor.IsZero() {
		if stopped, err := call(ctx, "cancel schedule", c.scheduler.Cancel, id); stopped || err != nil {
			return err
		}
		// It may have come due in the meantime, and then has deliveries to cancel.
		if c.operator == nil {
			return c.unchanged(ctx, id, consumer)
		}
	}
	res, err := call(ctx, "cancel", c.operator.Cancel, store.ActRequest{ID: id, Consumer: consumer})
	switch {
	case err != nil:
		return err
	case len(res.Changed)+len(res.Marked) == 0:
		return c.unchanged(ctx, id, consumer)
	}
	c.wake(ctx, wakeup.Check)
	c.wake(ctx, res.Changed...) // their keys' lines have moved on
	return nil
}

// PreviewCancel changes nothing. It returns the error that [Client.Cancel] would, or else
// the message with just the deliveries that it would end, to ask an operator about.
func (c *Client) PreviewCancel(ctx context.Context, id, consumer string) (Message, error) {
	msg, err := c.target(ctx, id, consumer)
	if err != nil {
		return Message{}, err
	}
	if !msg.ScheduledFor.IsZero() && consumer == "" {
		if c.scheduler == nil {
			return Message{}, lacks("Scheduler")
		}
		return msg, nil
	}
	open := slices.DeleteFunc(slices.Clone(msg.Deliveries), func(d store.DeliveryStatus) bool {
		return d.State == store.DeadLettered || !slices.Contains(unfinishedStates, d.State)
	})
	if len(open) == 0 {
		return Message{}, wrongState(msg)
	}
	msg.Deliveries = open
	return msg, c.needOperator()
}

// RunNow makes a message's retrying deliveries due now: that of one consumer, or all if
// consumer is empty. A waiting schedule goes to all of its consumers at once. A pause, a
// hold, a limit and the order of a key still apply.
//
// An unknown id or consumer is [ErrNotFound]. With nothing that waits for its time, the
// error wraps [ErrWrongState]. It needs [store.Operator].
func (c *Client) RunNow(ctx context.Context, id, consumer string) error {
	if err := cmp.Or(requireName("id", id), checkName("consumer", consumer), c.needOperator()); err != nil {
		return err
	}
	res, err := call(ctx, "run now", c.operator.RunNow, store.ActRequest{ID: id, Consumer: consumer})
	switch {
	case err != nil:
		return err
	case res.Schedule:
		c.promote(ctx)
	case len(res.Changed) == 0:
		return c.unchanged(ctx, id, consumer)
	}
	c.wake(ctx, res.Changed...)
	return nil
}

// promote spares a schedule that is due the wait for a bus to look. Every bus does the
// same in time, so a failure is not the caller's, and a long queue ahead of it is left to them.
func (c *Client) promote(ctx context.Context) {
	const mostBatches = 10
	for range mostBatches {
		res, err := call(ctx, "promote", c.scheduler.Promote, store.PromoteRequest{Limit: changeBatch})
		if err != nil {
			return
		}
		if c.wake(ctx, res.Waiting...); res.Promoted < changeBatch {
			return
		}
	}
}

// target returns the message with exactly that id. If a consumer is named, it has only
// that one's delivery, or none while it is a schedule.
func (c *Client) target(ctx context.Context, id, consumer string) (Message, error) {
	if err := cmp.Or(requireName("id", id), checkName("consumer", consumer)); err != nil {
		return Message{}, err
	}
	q := Query{ID: id}
	found, err := c.search(ctx, q)
	switch {
	case err != nil:
		return Message{}, err
	case len(found) == 0:
		return Message{}, q.notFound()
	case consumer == "":
		return found[0], nil
	}
	msg := found[0]
	msg.Deliveries = slices.DeleteFunc(msg.Deliveries, func(d store.DeliveryStatus) bool { return d.Consumer != consumer })
	if len(msg.Deliveries) > 0 {
		return msg, nil
	}
	if err := c.checkKnown(ctx, consumer, ""); err != nil || msg.Cancelled || !msg.ScheduledFor.IsZero() {
		return msg, err
	}
	return Message{}, fmt.Errorf("%w: message %q did not go to consumer %q", ErrNotFound, id, consumer)
}

// unchanged explains why the store found nothing to change.
func (c *Client) unchanged(ctx context.Context, id, consumer string) error {
	msg, err := c.target(ctx, id, consumer)
	if err != nil {
		return err
	}
	return wrongState(msg)
}

var standings = map[store.State]string{
	store.Pending:      "is due already",
	store.Blocked:      "is in line behind its key",
	store.Processing:   "is running",
	store.Failed:       "is retrying",
	store.DeadLettered: "is a dead letter, to be replayed or discarded,",
}

func wrongState(msg Message) error {
	var parts []string
	for _, d := range msg.Deliveries {
		parts = append(parts, fmt.Sprintf("%s for %q", cmp.Or(standings[d.State], "has already ended as "+string(d.State)), d.Consumer))
	}
	switch {
	case msg.Cancelled:
		parts = []string{"is a schedule that was cancelled already"}
	case !msg.ScheduledFor.IsZero():
		parts = []string{"is a waiting schedule, which all of its consumers share: name no consumer"}
	case len(parts) == 0:
		parts = []string{"has no stored deliveries"}
	}
	return fmt.Errorf("%w: message %q %s", ErrWrongState, msg.ID, strings.Join(parts, ", and "))
}

// EraseRequest selects the messages to erase. Exactly one field is set, and it is
// matched byte for byte.
type EraseRequest struct{ ID, Key string }

// Erase removes every message with the id or key for good, whatever its state, with its
// payload, headers and errors. Their ids are then free. Running handlers are cancelled as by
// [Client.Cancel], and keep their key until they return. Their outcome is not stored.
//
// It works in batches, and after each gives progress, if not nil, the number erased and
// the number known of so far. It returns the number erased, also beside an error; calling
// it again then continues. An unknown id is [ErrNotFound], and a key without messages gives
// zero. It needs [store.Operator].
func (c *Client) Erase(ctx context.Context, r EraseRequest, progress func(done, total int64)) (int64, error) {
	if (r.ID == "") == (r.Key == "") {
		return 0, fmt.Errorf("%w: give either an id or a key", ErrInvalid)
	}
	if err := cmp.Or(checkName("key", r.Key), c.needOperator()); err != nil {
		return 0, err
	}
	// One message's going moves its key's lines on. A whole key's leaves no line behind.
	var consumers []string
	if r.ID != "" {
		msg, err := c.target(ctx, r.ID, "")
		if err != nil {
			return 0, err
		}
		for _, d := range msg.Deliveries {
			consumers = append(consumers, d.Consumer)
		}
	}
	for done := int64(0); ; {
		res, err := call(ctx, "erase", c.operator.Erase, store.EraseRequest{ID: r.ID, Key: r.Key, Limit: changeBatch})
		if err != nil {
			return done, err
		}
		if res.Erased > 0 {
			done += int64(res.Erased)
			c.wake(ctx, wakeup.Check)
			c.wake(ctx, consumers...)
			if progress != nil {
				progress(done, done+res.Left)
			}
		}
		if res.Left == 0 {
			return done, nil
		} else if res.Erased == 0 {
			return done, StoreError{"erase", fmt.Errorf("the store removed none of the %d that are left", res.Left)}
		}
	}
}
