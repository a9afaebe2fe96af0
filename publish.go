package msgflux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/msgflux-go/msgflux/internal/groupcommit"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/internal/subcache"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/internal/txwatch"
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
	p, err := b.beginPublication(ctx, opts, 1, func(p *publication) error { return b.parts.publisher.add(ctx, p, msg) })
	if err != nil {
		return b.refuse(ctx, "send", reflect.TypeOf(msg), 1, err)
	}
	defer b.admission.leave()
	return b.parts.publisher.publish(ctx, p)
}

// PublishBatch publishes up to 100,000 messages, or 256 MiB, as [Bus.Publish]
// does one. The options apply to each; [WithID] is refused.
//
// The durable copies are committed all together or not at all. Memory copies
// beyond a channel's capacity are fed in afterwards, as room frees; if ctx ends
// meanwhile, the rest are dropped and the error says so.
func PublishBatch[T any](ctx context.Context, b *Bus, msgs []T, opts ...PublishOption) error {
	p, err := b.beginPublication(ctx, opts, len(msgs), func(p *publication) error {
		if p.id != "" {
			return errors.New("msgflux: PublishBatch cannot take WithID, since each message needs an id of its own")
		}
		for i, msg := range msgs {
			if err := b.parts.publisher.add(ctx, p, msg); err != nil {
				return fmt.Errorf("%w (message %d of the batch)", err, i)
			}
		}
		return nil
	})
	if err != nil {
		return b.refuse(ctx, "send", reflect.TypeFor[T](), len(msgs), err)
	}
	defer b.admission.leave()
	if len(msgs) == 0 {
		return nil
	}
	return b.parts.publisher.publish(ctx, p)
}

// beginPublication admits a call for n messages, which encode adds. After success
// the caller must call admission.leave.
func (b *Bus) beginPublication(ctx context.Context, opts []PublishOption, n int, encode func(*publication) error) (*publication, error) {
	if n > maxBatch {
		return nil, invalid(fmt.Errorf("%w: the batch has %d messages, above the limit of %d; split it", ErrTooLarge, n, maxBatch))
	}
	cfg, err := newPublishConfig(opts)
	if err != nil {
		return nil, invalid(err)
	}
	handler, err := b.enter(ctx)
	if err != nil {
		return nil, err
	}
	p := newPublication(cfg, handler, n)
	if err := encode(p); err != nil {
		b.admission.leave()
		return nil, invalid(err)
	}
	return p, nil
}

// refuse gives a call that was not admitted its span and its count, and returns err.
func (b *Bus) refuse(ctx context.Context, operation string, t reflect.Type, n int, err error) error {
	if b == nil || ctx == nil {
		return err
	}
	sender := b.registry.telemetry.Sender(operation, b.registry.knownName(t))
	span, _ := sender.Start(ctx, n, nil)
	sender.End(ctx, span, n, time.Now(), publishFault(err))
	return err
}

// publisher routes encoded messages to the channels and the store.
type publisher struct {
	caps     store.Capabilities
	encoder  *encoder
	memory   *memorySource
	mixed    *telemetry.Sender // for a batch of several types
	observer probe.Observer    // nil outside msgfluxtest

	// These are nil without a store.
	subscriptions *subcache.Cache
	buffer        *durableBuffer
	doubts        *doubts
	health        *health
	transactions  *txwatch.Watcher // also nil if the store lacks the capability
	promoter      *promoter        // likewise
}

// add encodes one more message of a publication.
func (pub *publisher) add(ctx context.Context, p *publication, value any) error {
	mt, err := pub.encoder.add(ctx, p, value)
	if err == nil {
		p.To = append(p.To, pub.memory.fanoutOf(mt))
	}
	return err
}

func (pub *publisher) publish(ctx context.Context, p *publication) error {
	sender := pub.mixed
	if len(p.types) == 1 {
		sender = p.types[0].send
	}
	return withSendSpan(ctx, sender, p, func() error {
		if p.tx != nil {
			return pub.sendInTx(ctx, p)
		}
		return pub.send(ctx, p)
	})
}

// withSendSpan runs send within a producer span, whose context joins the headers.
func withSendSpan(ctx context.Context, sender *telemetry.Sender, p *publication, send func() error) error {
	span, headers := sender.Start(ctx, len(p.Msgs), p.headers)
	if len(p.Msgs) == 1 {
		span.Identify(p.Msgs[0].ID)
	}
	err := invalid(p.setHeaders(headers))
	if err == nil {
		err = send()
	}
	sender.End(ctx, span, len(p.Msgs), p.began, publishFault(err))
	return err
}

// send is all or nothing: reserve room in the channels, commit, then enqueue.
func (pub *publisher) send(ctx context.Context, p *publication) error {
	durable, err := pub.checkConsumers(ctx, p)
	if err != nil {
		return err
	}
	if !p.hasMemoryCopies() {
		return pub.commit(ctx, p, reservation{})
	}
	if err := pub.keepOrder(ctx, p); err != nil {
		return err
	}
	if !durable && pub.memory.TryPut(p.copyBatch, pub.tellObserver) {
		return nil
	}
	room, err := pub.memory.Reserve(ctx, p.copyBatch, p.asCaller())
	if err != nil {
		return err
	}
	if durable {
		return pub.commit(ctx, p, room)
	}
	pub.tellObserver(p.Msgs)
	return pub.memory.deliver(ctx, p, room)
}

// keepOrder keeps p from getting ahead, in a keyed channel, of a message with its key
// whose transaction committed a moment ago.
func (pub *publisher) keepOrder(ctx context.Context, p *publication) error {
	if pub.transactions == nil || !pub.transactions.HasKeyed() || !pub.transactions.InLine(p.Lines()) {
		return nil
	}
	return pub.awaitStore(ctx, p, func(ctx context.Context) error {
		if err := loop.Within(ctx, loop.StoreTimeout, pub.transactions.Look); err != nil {
			return fmt.Errorf("msgflux: look for transactions that come earlier in the key's order: %w", cmp.Or(loop.WhyEnded(ctx), err))
		}
		return nil
	})
}

// awaitStore calls wait, which waits for the store. With NoWait, an outage that is
// known refuses the publish, and one that shows meanwhile ends the wait.
func (pub *publisher) awaitStore(ctx context.Context, p *publication, wait func(context.Context) error) error {
	if !p.noWait {
		return wait(ctx)
	}
	if err := pub.subscriptions.Outage(); err != nil {
		return errOutage(err)
	}
	return loop.UntilFailure(ctx, 100*time.Millisecond, func() error {
		pub.subscriptions.Refresh() // a read that gets no answer shows a silent store
		if err := cmp.Or(pub.subscriptions.Outage(), pub.health.writeFailure()); err != nil {
			return fmt.Errorf("the store is failing, and NoWait does not wait for it: %w", err)
		}
		return nil
	}, wait)
}

func errOutage(cause error) error {
	return fmt.Errorf("%w: the store is failing, and NoWait does not wait for it: %w", ErrFull, cause)
}

// commit stores p through the durable buffer, while room is held for its memory copies.
func (pub *publisher) commit(ctx context.Context, p *publication, room reservation) error {
	req := groupcommit.Request{Msgs: p.Msgs, Bytes: p.bytes, ChosenID: p.id, NoWait: p.noWait, FromHandler: p.handler != nil}
	if p.hasMemoryCopies() {
		// If the caller leaves and the commit still happens, the memory copies follow it.
		req.Unattended = func(ctx context.Context, placements []store.Placement, err error) {
			p.handler = nil
			_ = pub.conclude(ctx, p, room, placements, err)
		}
	}
	var placements []store.Placement
	err := pub.awaitStore(ctx, p, func(ctx context.Context) (err error) {
		placements, err = pub.buffer.Commit(ctx, req)
		return err
	})
	left := errors.Is(err, groupcommit.ErrCallerLeft)
	if p.hasMemoryCopies() && (left || errors.Is(err, groupcommit.ErrInDoubt)) {
		pub.doubts.add(p, err)
	}
	if left {
		return err
	}
	return pub.conclude(ctx, p, room, placements, err)
}

// conclude acts on the answer to a commit, and uses or frees the room that was
// reserved.
func (pub *publisher) conclude(ctx context.Context, p *publication, room reservation, placements []store.Placement, err error) error {
	if err == nil {
		err = pub.checkPlacements(ctx, p, placements)
	}
	if err != nil && !errors.Is(err, groupcommit.ErrInDoubt) {
		p.resolved.Store(true)
	}
	if err != nil || !pub.doubts.resolve(p, placements[0]) {
		pub.memory.Unreserve(room)
		return err
	}
	pub.tellObserver(p.Msgs)
	if !p.hasMemoryCopies() {
		return nil
	}
	return pub.memory.deliver(ctx, p, room)
}

// checkConsumers reports whether any message has a durable consumer, and refuses a
// publication of which some message has no consumer at all.
func (pub *publisher) checkConsumers(ctx context.Context, p *publication) (durable bool, err error) {
	for _, mt := range p.types {
		subscribed, err := pub.subscribed(ctx, p, mt, len(mt.memory) == 0)
		if err != nil {
			return false, err
		}
		if !subscribed && len(mt.memory) == 0 {
			return false, errNobody(mt)
		}
		durable = durable || subscribed
	}
	if durable {
		err = p.checkStorable(pub.caps)
	}
	return durable, err
}

// subscribed reports whether mt had a durable consumer when p began. needed says that
// p is refused if it had none.
func (pub *publisher) subscribed(ctx context.Context, p *publication, mt *messageType, needed bool) (bool, error) {
	if pub.subscriptions == nil {
		return false, nil
	}
	// A batch of several types cannot leave the refusal of one to the store.
	has, err := pub.subscriptions.Has(ctx, subcache.Query{Type: mt.Name, At: p.began, Exact: len(p.types) > 1, Needed: needed, NoWait: p.noWait})
	switch {
	case err == nil:
		return has, nil
	case errors.Is(err, subcache.ErrStopped):
		return false, ErrClosed
	case p.noWait && ctx.Err() == nil:
		return false, errOutage(err)
	}
	return false, fmt.Errorf("msgflux: ask the store whether %s has at-least-once consumers: %w", mt.Name, err)
}

func errNobody(mt *messageType) error {
	return fmt.Errorf("%w: none is registered for %s in this process or subscribed to it in the store", ErrNoConsumers, mt.Name)
}

// checkPlacements returns nil if the store's answer means that the publication is stored,
// is a true repeat, or has at-most-once consumers alone.
func (pub *publisher) checkPlacements(ctx context.Context, p *publication, placements []store.Placement) error {
	stored := false
	for i, placed := range placements {
		switch placed.Status {
		case store.Duplicate:
			return pub.checkRepeat(ctx, p.types[0], &p.Msgs[i], placed)
		case store.Unrouted:
			pub.subscriptions.Refresh() // it may still list the type
		default:
			stored = true
		}
	}
	if !stored && !p.hasMemoryCopies() {
		return errNobody(p.types[0])
	}
	return nil
}

func (pub *publisher) tellObserver(msgs []store.Message) {
	if pub.observer != nil {
		for _, msg := range msgs {
			pub.observer.Published(msg)
		}
	}
}
