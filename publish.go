package msgflux

import (
	"context"
	"errors"
	"fmt"

	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/store"
)

// Publisher is the part of a [Bus] that publishing code needs.
type Publisher interface {
	Publish(ctx context.Context, msg any, opts ...PublishOption) error
}

// Publish sends msg to every consumer of its type, in this process and, for
// at-least-once consumers, in any that shares the store. It is safe for
// concurrent use.
//
// It returns nil only when every durable copy is committed and every memory copy
// is queued, or dropped by its channel's mode. With no room it waits, until ctx
// ends; see [NoWait]. A refused message reaches nobody. But after a cancelled
// context or a lost connection the message may be stored although Publish
// returned an error: to try again safely, use [WithID].
//
// A handler that publishes should pass on its own context. That continues the
// trace, prevents deadlocks between full channels, and works during Shutdown.
func (b *Bus) Publish(ctx context.Context, msg any, opts ...PublishOption) error {
	p, err := b.admit(ctx, opts, 1)
	if err != nil {
		return err
	}
	defer b.gate.leave()
	if err := b.publisher.encoder.add(p, msg); err != nil {
		return invalid(err)
	}
	return b.publisher.publish(ctx, p)
}

// PublishBatch publishes up to 100,000 messages, or 256 MiB, as [Bus.Publish]
// does one. The options apply to each; [WithID] is refused.
//
// The durable copies are committed all together or not at all. Memory copies
// beyond a channel's capacity are fed in afterwards, as room frees; if ctx ends
// meanwhile, the rest are dropped and the error says so.
func PublishBatch[T any](ctx context.Context, b *Bus, msgs []T, opts ...PublishOption) error {
	if len(msgs) > maxBatch {
		return invalid(fmt.Errorf("%w: the batch has %d messages, above the limit of %d; split it", ErrTooLarge, len(msgs), maxBatch))
	}
	p, err := b.admit(ctx, opts, len(msgs))
	if err != nil {
		return err
	}
	defer b.gate.leave()
	if p.id != "" {
		return invalid(errors.New("msgflux: PublishBatch cannot take WithID, since each message needs an id of its own"))
	}
	if len(msgs) == 0 {
		return nil
	}
	for i, msg := range msgs {
		if err := b.publisher.encoder.add(p, msg); err != nil {
			return invalid(fmt.Errorf("%w (message %d of the batch)", err, i))
		}
	}
	return b.publisher.publish(ctx, p)
}

// admit begins a publication of n messages. After success the caller must leave
// the gate.
func (b *Bus) admit(ctx context.Context, opts []PublishOption, n int) (*publication, error) {
	cfg, err := newPublishConfig(opts)
	if err != nil {
		return nil, invalid(err)
	}
	caller, err := b.enter(ctx)
	if err != nil {
		return nil, err
	}
	return newPublication(cfg, caller, n), nil
}

// publisher routes encoded messages to the channels and the store.
type publisher struct {
	encoder  *encoder
	memory   *memorySource
	mixed    *telemetry.Sender // for a batch of several types
	observer probe.Observer    // nil outside msgfluxtest

	// These are nil without a store.
	subscriptions *subscriptions
	buffer        *durableBuffer
	transactions  *txWatcher // also nil if the store lacks the capability
}

func (pub *publisher) publish(ctx context.Context, p *publication) error {
	sender := pub.mixed
	if len(p.kinds) == 1 {
		sender = p.kinds[0].send
	}
	return observe(ctx, sender, p, func() error {
		if p.tx != nil {
			return pub.sendInTx(ctx, p)
		}
		return pub.send(ctx, p)
	})
}

// observe runs send within a producer span, whose context joins the headers.
func observe(ctx context.Context, sender *telemetry.Sender, p *publication, send func() error) error {
	span, headers := sender.Start(ctx, len(p.msgs), p.headers)
	if len(p.msgs) == 1 {
		span.Identify(p.msgs[0].ID)
	}
	err := invalid(p.setHeaders(headers))
	if err == nil {
		err = send()
	}
	sender.End(ctx, span, len(p.msgs), p.began, publishFault(err))
	return err
}

// send is all or nothing: reserve room in the channels, commit, then enqueue.
func (pub *publisher) send(ctx context.Context, p *publication) error {
	durable, err := pub.route(ctx, p)
	if err != nil {
		return err
	}
	if !p.hasMemoryCopies() {
		placements, err := pub.buffer.commit(ctx, p, nil)
		return pub.conclude(ctx, p, reservation{}, placements, err)
	}
	if err := pub.transactions.keepOrder(ctx, p); err != nil {
		return err
	}
	if !durable && pub.observer == nil && pub.memory.enqueueIfRoom(p) {
		return nil
	}
	room, err := pub.memory.reserveFor(ctx, p)
	if err != nil {
		return err
	}
	if !durable {
		return pub.conclude(ctx, p, room, nil, nil)
	}

	// If the caller leaves and the commit still happens, the memory copies follow it.
	placements, err := pub.buffer.commit(ctx, p, func(ctx context.Context, placements []store.Placement, err error) {
		p.caller = nil
		_ = pub.conclude(ctx, p, room, placements, err)
	})
	if errors.Is(err, errCallerLeft) {
		return err
	}
	return pub.conclude(ctx, p, room, placements, err)
}

// conclude acts on the answer to a commit, if there was one, and uses or frees
// the room that was reserved.
func (pub *publisher) conclude(ctx context.Context, p *publication, room reservation, placements []store.Placement, err error) error {
	fresh := false
	if err == nil {
		fresh, err = pub.accepted(p, placements)
	}
	if !fresh {
		pub.memory.unreserve(room.needs)
		return err
	}
	pub.tellObserver(p)
	if !p.hasMemoryCopies() {
		return nil
	}
	return pub.memory.deliver(ctx, p, room)
}

// route reports whether any message has a durable consumer, and refuses a
// publication of which some message has no consumer at all.
func (pub *publisher) route(ctx context.Context, p *publication) (durable bool, err error) {
	for _, mt := range p.kinds {
		subscribed, err := pub.subscriptions.has(ctx, mt, p)
		if err != nil {
			return false, err
		}
		if !subscribed && len(mt.memory) == 0 {
			return false, errNobody(mt)
		}
		durable = durable || subscribed
	}
	return durable, nil
}

func errNobody(mt *messageType) error {
	return fmt.Errorf("%w: none is registered for %s in this process or subscribed to it in the store", ErrNoConsumers, mt.name)
}

// accepted reads the store's answer, and reports whether the publication is new.
func (pub *publisher) accepted(p *publication, placements []store.Placement) (bool, error) {
	stored := false
	for i, placed := range placements {
		switch placed.Status {
		case store.Duplicate:
			if msg := &p.msgs[i]; placed.HolderType != msg.Type {
				return false, fmt.Errorf("%w: %q belongs to a %s, not a %s", ErrDuplicate, msg.ID, placed.HolderType, msg.Type)
			} else if placed.HolderCancelled {
				return false, fmt.Errorf("%w: %q belongs to a cancelled schedule; to send it now, Schedule it again", ErrDuplicate, msg.ID)
			}
			return false, nil
		case store.Unrouted:
			pub.subscriptions.ended(p.types[i])
		default:
			stored = true
		}
	}
	if !stored && !p.hasMemoryCopies() {
		return false, errNobody(p.types[0])
	}
	return true, nil
}

func (pub *publisher) tellObserver(p *publication) {
	if pub.observer != nil {
		for _, msg := range p.msgs {
			pub.observer.Published(msg)
		}
	}
}
