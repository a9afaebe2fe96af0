package msgflux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/store"
)

// ConsumerOption configures a consumer in [Register].
//
// A name may be registered for several types. WithConcurrency,
// WithChannelCapacity, WhenFull, WithBatch, Fair, WithBreaker, the limits and the key
// options then cover all of them: give each on any of the registrations, or the same on several.
// The other options belong to the one registration.
type ConsumerOption interface{ applyConsumer(*consumerConfig) error }

// SharedOption sets a default when given to [New], and overrides that default
// when given to [Register].
type SharedOption interface {
	Option
	ConsumerOption
}

// handling is how one handler is called.
type handling struct {
	retries         int
	retryDelay      time.Duration
	redeliveries    int
	redeliveryDelay time.Duration
	timeout         time.Duration
	middleware      []Middleware
	onDrop          func(context.Context, Drop)
}

// limits span all the types of a consumer. A zero field was not given.
type limits struct {
	concurrency int
	capacity    int
	whenFull    FullMode
	modeGiven   bool // since the zero mode is Wait
	rate        float64
	burst       int
	ordered     bool
	pastDead    bool
	latestOnly  bool
	debounce    store.Debounce
	batching    batching
	sharing
}

type consumerConfig struct {
	handling
	limits
	onGap func(context.Context)
}

type consumerOption func(*consumerConfig) error

func (o consumerOption) applyConsumer(c *consumerConfig) error { return o(c) }

type handlingOption func(*handling) error

func (o handlingOption) applyBus(c *config) error              { return o(&c.handling) }
func (o handlingOption) applyConsumer(c *consumerConfig) error { return o(&c.handling) }

// WithRetry sets how often a failed handler is called again within one
// dispatch, and the first wait, which doubles and has jitter. The defaults are
// 3 and 200 ms; 0 retries is allowed.
func WithRetry(retries int, delay time.Duration) SharedOption {
	return handlingOption(func(h *handling) error {
		return cmp.Or(
			set(&h.retries, retries, 0, maxRetries, "WithRetry: the count"),
			set(&h.retryDelay, delay, 0, dispatch.MaxBackoff, "WithRetry: the delay"))
	})
}

// WithRedelivery sets how often a failed at-least-once dispatch is tried again
// before the message becomes a dead letter, and the first wait. The wait is
// stored, doubles, has jitter and stops growing at one hour. The defaults are 3
// and one second.
func WithRedelivery(max int, delay time.Duration) SharedOption { //nolint:revive // max is the name that users read.
	return handlingOption(func(h *handling) error {
		return cmp.Or(
			set(&h.redeliveries, max, 0, maxRetries, "WithRedelivery: the count"),
			set(&h.redeliveryDelay, delay, 0, maxDuration, "WithRedelivery: the delay"))
	})
}

// WithTimeout limits one dispatch, its retries included, by cancelling the
// handler's context. The default is five minutes.
func WithTimeout(d time.Duration) SharedOption {
	return handlingOption(func(h *handling) error { return set(&h.timeout, d, 1, maxDuration, "WithTimeout") })
}

// WithMiddleware wraps every handler call, the first given outermost. It may be
// repeated. A consumer's middleware runs inside the bus's.
func WithMiddleware(mw ...Middleware) SharedOption {
	mw = slices.Clone(mw)
	return handlingOption(func(h *handling) error {
		if slices.ContainsFunc(mw, func(m Middleware) bool { return m == nil }) {
			return errors.New("msgflux: WithMiddleware: an argument is nil")
		}
		h.middleware = slices.Concat(h.middleware, mw)
		return nil
	})
}

// WithDropHandler sets a function that is told of every at-most-once message
// that is lost. It is called concurrently, holds up the publish or the worker
// that lost the message, and is given five seconds.
func WithDropHandler(fn func(ctx context.Context, drop Drop)) SharedOption {
	return handlingOption(func(h *handling) error { return setPresent(&h.onDrop, fn, "WithDropHandler") })
}

// WithChannelCapacity sets how many messages may wait for an at-most-once
// consumer. The default is 1000.
func WithChannelCapacity(n int) SharedOption { return capacityOption(n) }

type capacityOption int

func (o capacityOption) applyBus(c *config) error              { return o.apply(&c.capacity) }
func (o capacityOption) applyConsumer(c *consumerConfig) error { return o.apply(&c.capacity) }
func (o capacityOption) apply(dst *int) error {
	return set(dst, int(o), 1, maxBuffered, "WithChannelCapacity")
}

// WithConcurrency limits this consumer's handlers that run at once in this
// process. The default is all of [WithMaxParallelism] for a bus's only consumer.
// With several it is three quarters of that, so that one cannot take every slot.
// It is never more than WithMaxParallelism.
func WithConcurrency(n int) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { return set(&c.concurrency, n, 1, maxHandlers, "WithConcurrency") })
}

// FullMode is what a publish does when an at-most-once consumer's channel is full.
type FullMode int

// The full modes.
const (
	Wait       FullMode = iota // wait for room, or fail under [NoWait]
	DropOldest                 // drop the oldest message in the channel
	DropNewest                 // drop the newest message in the channel
	DropWrite                  // drop the incoming message
)

// WhenFull sets an at-most-once consumer's [FullMode]. The default is [Wait].
func WhenFull(mode FullMode) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error {
		c.modeGiven = true
		return set(&c.whenFull, mode, Wait, DropWrite, "WhenFull: the mode")
	})
}

// WithRateLimit limits this consumer's handler calls in this process, retries
// included, to perSecond on average and burst at once. While it waits the
// consumer holds no slot, and leaves durable work to other processes.
func WithRateLimit(perSecond float64, burst int) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error {
		return cmp.Or(
			set(&c.rate, perSecond, minRate, maxRate, "WithRateLimit: the rate"),
			set(&c.burst, burst, 1, maxBuffered, "WithRateLimit: the burst"))
	})
}

// Ordered runs the messages of one key one at a time, in publish order, across
// this consumer's types and, if it is at-least-once, across processes. A failing
// or dead message holds back its own key and no other. See [WithKey].
func Ordered() ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { c.ordered = true; return nil })
}

// ContinuePastDeadLetters lets an [Ordered] consumer go on with a key whose
// message has become a dead letter, rather than wait for an operator.
func ContinuePastDeadLetters() ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { c.pastDead = true; return nil })
}

// LatestOnly runs the messages of one key one at a time, and lets a newer one
// replace a waiting or dead one of its own type. The last value always runs.
// See [WithKey].
func LatestOnly() ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { c.latestOnly = true; return nil })
}

// Debounce is [LatestOnly] with a wait. A key's latest message runs once the key has been quiet for
// the given time, or maxWait after the first that has not been handled. The last value always
// runs, and a message without a key runs at once. For an at-most-once consumer, Shutdown runs what waits.
func Debounce(quiet, maxWait time.Duration) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error {
		c.latestOnly = true
		return cmp.Or(
			set(&c.debounce.Quiet, quiet, time.Millisecond, maxDuration, "Debounce: the quiet period"),
			set(&c.debounce.MaxWait, maxWait, quiet, maxDuration, "Debounce: maxWait"))
	})
}

// checkKind refuses a registration whose handler or options do not suit its consumer.
func (cfg *consumerConfig) checkKind(c *consumer, batched bool) error {
	switch {
	case batched != c.batched:
		return errors.New("one name cannot have handlers from both Register and RegisterBatch, since its limits count calls; use two names")
	case !batched && cfg.batching.Max > 0:
		return errors.New("WithBatch is for RegisterBatch")
	case cfg.onGap != nil && c.semantics != Broadcast:
		return errors.New("WithGapHandler is for Broadcast consumers")
	}
	return nil
}

// merge adds the limits of another registration of the same consumer.
func (l limits) merge(o limits) (limits, error) {
	if l.modeGiven && o.modeGiven && l.whenFull != o.whenFull {
		return l, errors.New("WhenFull covers all of a consumer's types, but was given with two modes; use one, or two consumers")
	}
	l.whenFull, l.modeGiven = max(l.whenFull, o.whenFull), l.modeGiven || o.modeGiven
	l.ordered, l.pastDead, l.latestOnly = l.ordered || o.ordered, l.pastDead || o.pastDead, l.latestOnly || o.latestOnly
	err := cmp.Or(
		agree(&l.concurrency, o.concurrency, "WithConcurrency"),
		agree(&l.capacity, o.capacity, "WithChannelCapacity"),
		agree(&l.rate, o.rate, "WithRateLimit"),
		agree(&l.burst, o.burst, "WithRateLimit"),
		agree(&l.debounce, o.debounce, "Debounce"),
		agree(&l.batching, o.batching, "WithBatch"),
		l.sharing.merge(o.sharing))
	return l, err
}

func agree[T comparable](dst *T, v T, option string) error {
	var unset T
	if *dst != unset && v != unset && *dst != v {
		return fmt.Errorf("%s covers all of a consumer's types, but was given as both %+v and %+v", option, *dst, v)
	}
	*dst = cmp.Or(*dst, v)
	return nil
}

func (l limits) check(s Semantics) error {
	switch {
	case l.ordered && l.latestOnly:
		return errors.New("it cannot have both Ordered and LatestOnly or Debounce")
	case l.pastDead && !l.ordered:
		return errors.New("ContinuePastDeadLetters needs Ordered")
	case l.latestOnly && l.whenFull != Wait:
		return errors.New("LatestOnly or Debounce cannot be combined with a drop mode in WhenFull, which could lose a key's last value")
	case s == AtLeastOnce && l.whenFull != Wait:
		return errors.New("WhenFull is for at-most-once consumers; an at-least-once consumer drops nothing")
	}
	return nil
}

// idleOptions names those of a registration's options that are for the other semantics.
func idleOptions(s Semantics, opts []ConsumerOption) (names []string) {
	given := consumerConfig{handling: handling{redeliveries: -1}}
	for _, opt := range opts {
		_ = opt.applyConsumer(&given) // they have been checked
	}
	for name, idle := range map[string]bool{
		"WithRedelivery":          s != AtLeastOnce && given.redeliveries >= 0,
		"ContinuePastDeadLetters": s != AtLeastOnce && given.pastDead,
		"WithChannelCapacity":     s == AtLeastOnce && given.capacity > 0,
		"WithDropHandler":         s == AtLeastOnce && given.onDrop != nil,
	} {
		if idle {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
