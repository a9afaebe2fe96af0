package msgflux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

// Scheduler is the part of a [Bus] that scheduling code needs.
type Scheduler interface {
	Schedule(ctx context.Context, msg any, at time.Time, opts ...PublishOption) (id string, err error)
	CancelScheduled(ctx context.Context, id string, opts ...CancelOption) (bool, error)
}

// Schedule stores msg for delivery at the given time, and returns its id once
// that is committed. It is safe for concurrent use.
//
// The message survives restarts and is never early by the store's clock; a past
// time is due now. It goes to the at-least-once and broadcast consumers that its type
// has when it is due, and there must be one now. At-most-once consumers do not get it.
//
// With [WithID], a schedule that is waiting or cancelled is replaced. An id that
// has been delivered or waits for another type gives [ErrDuplicate].
func (b *Bus) Schedule(ctx context.Context, msg any, at time.Time, opts ...PublishOption) (id string, err error) {
	p, err := b.beginPublication(ctx, opts, 1, func(p *publication) (err error) {
		if at, err = dueTime(at); err != nil {
			return err
		}
		return b.parts.publisher.add(ctx, p, msg)
	})
	if err != nil {
		return "", b.refuse(ctx, "schedule", reflect.TypeOf(msg), 1, err)
	}
	defer b.admission.leave()
	if err := withSendSpan(ctx, p.types[0].schedule, p, func() error { return b.parts.publisher.schedule(ctx, p, at) }); err != nil {
		return "", err
	}
	return p.Msgs[0].ID, nil
}

// CancelScheduled stops a scheduled message. It returns true if this call stopped
// it, and the message is then never delivered. It returns false if the message
// is already on its way, already cancelled or unknown. It is safe for concurrent
// use. After an error, the message may or may not be cancelled.
func (b *Bus) CancelScheduled(ctx context.Context, id string, opts ...CancelOption) (bool, error) {
	if err := text.CheckID(id); err != nil {
		return false, invalid(fmt.Errorf("msgflux: CancelScheduled: the id %w", err))
	}
	var cfg publishConfig
	if err := applyOptions(opts, CancelOption.applyCancel, &cfg); err != nil {
		return false, invalid(err)
	}
	if _, err := b.enter(ctx); err != nil {
		return false, err
	}
	defer b.admission.leave()
	return b.parts.publisher.cancelSchedule(ctx, id, cfg.tx)
}

// dueTime rounds up to what a store keeps, so that no message is early.
func dueTime(at time.Time) (time.Time, error) {
	if at.IsZero() {
		return at, errors.New("msgflux: Schedule: the time is not set; pass time.Now() for a message that is due now")
	}
	due := at.UTC().Add(time.Microsecond - 1).Truncate(time.Microsecond)
	if due.Before(time.Time{}) || !due.Before(time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC)) {
		return at, fmt.Errorf("msgflux: Schedule: the time %v is outside the years 1 to 9999", at)
	}
	return due, nil
}

func (pub *publisher) scheduleWriter(feature string, tx store.Tx) (store.ScheduleWriter, error) {
	switch {
	case pub.caps.Scheduler == nil:
		return nil, unsupported(feature, "Scheduler")
	case tx != nil:
		return txWriter(pub.caps.Transactions, tx, "InTx")
	}
	return pub.caps.Scheduler, nil
}

// schedule makes a commit of its own, since schedules are rare next to publishes.
func (pub *publisher) schedule(ctx context.Context, p *publication, at time.Time) error {
	mt, msg := p.types[0], &p.Msgs[0]
	errNoDurable := func() error {
		return fmt.Errorf("%w: Schedule needs an at-least-once consumer of %s", ErrNoConsumers, mt.Name)
	}
	writer, err := pub.scheduleWriter("Schedule", p.tx)
	if pub.subscriptions == nil {
		return fmt.Errorf("%w; %w", errNoDurable(), err)
	} else if err != nil {
		return err
	}
	if subscribed, err := pub.subscribed(ctx, p, mt, true); err != nil {
		return err
	} else if !subscribed {
		return errNoDurable()
	} else if err := p.checkStorable(pub.caps); err != nil {
		return err
	}

	var placed store.Placement
	write := func(ctx context.Context) (err error) {
		placed, err = writer.Schedule(ctx, store.ScheduleRequest{Message: *msg, At: at})
		return err
	}
	if p.tx != nil {
		err = write(ctx)
		pub.health.wroteInTx(ctx, err)
	} else {
		err = pub.awaitStore(ctx, p, func(ctx context.Context) error {
			err := loop.Repeat(ctx, time.Now().Add(loop.RepeatFor), loop.StoreTimeout, func(try context.Context) error {
				err := write(try)
				if ctx.Err() == nil {
					pub.health.published(try, err)
				}
				return err
			})
			if errors.Is(err, context.Canceled) {
				return cmp.Or(loop.WhyEnded(ctx), err)
			}
			return err
		})
	}
	switch {
	case err != nil:
		return fmt.Errorf("msgflux: store the schedule: %w", errors.Join(err, ctx.Err()))
	case placed.Status == store.Duplicate && !isOwnRepeat(msg, placed):
		return fmt.Errorf("%w: %q belongs to a %s that this schedule cannot replace", ErrDuplicate, msg.ID, placed.HolderType)
	}
	pub.promoter.expect(at)
	return nil
}

func (pub *publisher) cancelSchedule(ctx context.Context, id string, tx store.Tx) (bool, error) {
	writer, err := pub.scheduleWriter("CancelScheduled", tx)
	if err != nil {
		return false, err
	}
	// It is tried only once, since a repeat could not tell its own success from somebody else's.
	ctx, stop := context.WithTimeout(ctx, loop.RepeatFor)
	defer stop()
	cancelled, err := writer.Cancel(ctx, id)
	if err != nil {
		return false, fmt.Errorf("msgflux: cancel the schedule %q: %w", id, err)
	}
	return cancelled, nil
}
