package msgflux

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/msgtype"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

// maxRoutes bounds the (consumer, type) pairs of one bus.
const maxRoutes = 10_000

// Consumer handles messages of type T. It is called concurrently, each time with
// a copy of the message that is its own. An error or a panic is a failed attempt.
type Consumer[T any] func(ctx context.Context, msg T) error

// Handler is a consumer as middleware sees it: msg holds the consumer's own type.
type Handler func(ctx context.Context, msg any) error

// Middleware wraps a handler. See [WithMiddleware].
type Middleware func(next Handler) Handler

// Semantics is a consumer's delivery guarantee.
type Semantics int

// The guarantees.
const (
	// AtMostOnce feeds the consumer from a bounded channel in this process. A
	// crash loses what is in it.
	AtMostOnce Semantics = iota
	// AtLeastOnce feeds the consumer from the store. A confirmed message survives
	// any crash, and may be delivered again after one.
	AtLeastOnce
	// Broadcast gives each message to every process that is running the consumer, once, from
	// any publisher on the store. It is for invalidating caches and pushing to sockets. A process
	// gets what is published after its Start. From there a message fares as under AtMostOnce, so
	// one whose handler fails is dropped. See [WithGapHandler].
	Broadcast
)

// Register adds a consumer for messages of type T, which is the same type as *T.
// It must be called before Start. It refuses a type that encoding/json would not
// deliver whole, and names the field.
//
// The name is the consumer's lasting identity: processes that register the same
// name on one store share its work. One name may be registered for several
// types, with one semantics.
func Register[T any](b *Bus, name string, s Semantics, c Consumer[T], opts ...ConsumerOption) error {
	return b.configure("Register", func() error {
		if c == nil {
			return fmt.Errorf("msgflux: consumer %.255q: the handler is nil", name)
		}
		return b.registry.add(name, s, reflect.TypeFor[T](), false, opts, func(rt *route, middleware []Middleware) {
			call := c.wrap(middleware)
			rt.Invoke = func(ctx context.Context, stored *store.Message) error {
				msg, err := decodeFor[T](ctx, rt, stored)
				if err != nil {
					return err
				}
				return call(ctx, msg)
			}
		})
	})
}

// wrap returns the handler within its middleware.
func (c Consumer[T]) wrap(middleware []Middleware) Consumer[T] {
	if len(middleware) == 0 {
		return c
	}
	h := Handler(func(ctx context.Context, msg any) error {
		typed, ok := msg.(T)
		if !ok {
			return fmt.Errorf("msgflux: middleware passed on a %T in place of a %v", msg, reflect.TypeFor[T]())
		}
		return c(ctx, typed)
	})
	for _, wrap := range slices.Backward(middleware) {
		h = wrap(h)
	}
	return func(ctx context.Context, msg T) error { return h(ctx, msg) }
}

// decodeFor returns a message as a route's handler takes it, or the error that stands for that call.
func decodeFor[T any](ctx context.Context, rt *route, stored *store.Message) (msg T, err error) {
	if err := rt.codecs.unmarshal(ctx, rt.typ, stored, &msg); err != nil {
		return msg, err
	}
	if stored.Key == "" && rt.consumer.keyed.Load() && msgtype.Key(&msg) != "" {
		err = Permanent(fmt.Errorf("msgflux: the message was published without the key that the MessageKey method of %v gives it, so it would run out of order; "+
			"add that method to the publisher's copy of the type, or pass WithKey, and publish the message again", rt.typ.Go))
	}
	return msg, err
}

// consumer is one registered name.
type consumer struct {
	name      string
	semantics Semantics
	batched   bool
	limits
	routes    map[string]*route // by type name
	onGaps    []func(context.Context)
	telemetry *telemetry.Consumer
	splitLog  rate.Sometimes
	// keyed says that an order is in force, whichever process asked for it.
	keyed atomic.Bool
}

func (c *consumer) order() store.Order {
	switch {
	case c.latestOnly:
		return store.LatestOnly
	case c.pastDead:
		return store.OrderedPastDead
	case c.ordered:
		return store.Ordered
	}
	return store.Unordered
}

// route is one consumer's handler for one type.
type route struct {
	consumer *consumer
	typ      *msgtype.Type
	codecs   *codecs
	handling
	dispatch.Route
}

// messageType is a Go type that has been registered or published.
type messageType struct {
	*msgtype.Type
	send, schedule *telemetry.Sender
	memory         []*route // its at-most-once consumers
	index          int      // its place in memorySource.fanouts
}

// registry is what a bus is assembled from: its settings, types and consumers. Nothing
// in it changes after Start, except that types are added as they are first published,
// and that consumer.keyed follows the order in force.
type registry struct {
	cfg       *config
	caps      store.Capabilities
	telemetry *telemetry.Telemetry
	consumers []*consumer
	routes    int

	types  sync.Map   // reflect.Type → *messageType
	mu     sync.Mutex // held while a new type is examined, which calls its methods
	byName map[string]*messageType
}

func (r *registry) typeOf(t reflect.Type) (*messageType, error) {
	t = msgtype.Base(t)
	if known, ok := r.types.Load(t); ok {
		return known.(*messageType), nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if known, ok := r.types.Load(t); ok {
		return known.(*messageType), nil
	}
	examine := msgtype.Of
	if len(r.cfg.codecs.byName) > 0 {
		examine = msgtype.Examine
	}
	var examined *msgtype.Type
	if err := usercode.Protect(func() (err error) { examined, err = examine(t); return err }); err != nil {
		return nil, fmt.Errorf("msgflux: message type %v: %w", t, err)
	}
	name := examined.Name
	if other := r.byName[name]; other != nil {
		return nil, fmt.Errorf("msgflux: %v (in %s) and %v (in %s) are both named %q; give one a MessageType() string method with another name",
			t, t.PkgPath(), other.Go, other.Go.PkgPath(), name)
	}
	mt := &messageType{
		Type: examined, index: len(r.byName),
		send: r.telemetry.Sender("send", name), schedule: r.telemetry.Sender("schedule", name),
	}
	r.byName[name] = mt
	r.types.Store(t, mt)
	return mt, nil
}

// add registers a handler, which bind gives to its route. It changes no consumer unless it succeeds.
func (r *registry) add(name string, s Semantics, t reflect.Type, batched bool, opts []ConsumerOption, bind func(*route, []Middleware)) error {
	if err := text.CheckName(name); err != nil {
		return fmt.Errorf("msgflux: the consumer's name %w", err)
	}
	mt, err := r.typeOf(t)
	if err != nil {
		return err
	}
	cfg := consumerConfig{handling: r.cfg.handling}
	if err := applyOptions(opts, ConsumerOption.applyConsumer, &cfg); err != nil {
		return fmt.Errorf("%w (consumer %q)", err, name)
	}
	c := &consumer{
		name: name, semantics: s, batched: batched, routes: map[string]*route{},
		telemetry: r.telemetry.Consumer(name), splitLog: rate.Sometimes{Interval: 10 * time.Second},
	}
	known := slices.IndexFunc(r.consumers, func(c *consumer) bool { return c.name == name })
	if known >= 0 {
		c = r.consumers[known]
	}
	merged, err := c.merge(cfg.limits)
	rt := &route{consumer: c, typ: mt.Type, codecs: &r.cfg.codecs, handling: cfg.handling, Route: dispatch.Route{
		Consumer: name, Retries: cfg.retries, RetryDelay: cfg.retryDelay, Timeout: cfg.timeout, Telemetry: r.telemetry.Processor(name, mt.Name),
	}}
	if err = cmp.Or(err, r.checkRoute(c, s, mt), cfg.checkKind(c, batched), merged.check(s)); err == nil {
		err = usercode.Protect(func() error { bind(rt, cfg.middleware); return nil })
	}
	if err != nil {
		return fmt.Errorf("msgflux: consumer %q: %w", name, err)
	}
	if s == AtLeastOnce && (merged.ordered || merged.latestOnly) && r.caps.Keys == nil {
		return unsupported(fmt.Sprintf("consumer %q, with Ordered or LatestOnly,", name), "Keys")
	}
	if s == AtLeastOnce && merged.debounce.Quiet > 0 && r.caps.Debouncer == nil {
		return unsupported(fmt.Sprintf("consumer %q, with Debounce,", name), "Debouncer")
	}
	if s == Broadcast && r.caps.Broadcasts == nil {
		return unsupported(fmt.Sprintf("consumer %q, with Broadcast,", name), "Broadcasts")
	}
	for _, n := range merged.needs(r.caps) {
		if err := n.check(name, s); err != nil {
			return err
		}
	}

	if idle := idleOptions(s, opts); len(idle) > 0 {
		r.cfg.logger.Warn("msgflux: options have no effect on a consumer with these semantics", "consumer", name, "options", idle)
	}
	c.limits, c.routes[mt.Name] = merged, rt
	c.keyed.Store(c.order() != store.Unordered)
	r.routes++
	if cfg.onGap != nil {
		c.onGaps = append(c.onGaps, cfg.onGap)
	}
	if known < 0 {
		r.consumers = append(r.consumers, c)
	}
	if s == AtMostOnce {
		mt.memory = append(mt.memory, rt)
	}
	return nil
}

func (r *registry) checkRoute(c *consumer, s Semantics, mt *messageType) error {
	switch {
	case s < AtMostOnce || s > Broadcast:
		return fmt.Errorf("semantics %d is none of AtMostOnce, AtLeastOnce and Broadcast", s)
	case s != c.semantics:
		return errors.New("it is already registered with other semantics; use another name")
	case s == AtLeastOnce && r.cfg.store == nil:
		return errors.New("AtLeastOnce needs a store; pass WithStore to New")
	case c.routes[mt.Name] != nil:
		return fmt.Errorf("it is already registered for %s", mt.Name)
	case r.routes >= maxRoutes:
		return fmt.Errorf("a bus takes at most %d registrations", maxRoutes)
	}
	return nil
}

// with returns the consumers that have one of the given semantics.
func (r *registry) with(s ...Semantics) []*consumer {
	return slices.DeleteFunc(slices.Clone(r.consumers), func(c *consumer) bool { return !slices.Contains(s, c.semantics) })
}

// knownName returns the stored name of a type that has been seen before, or "".
func (r *registry) knownName(t reflect.Type) string {
	if t != nil {
		if known, ok := r.types.Load(msgtype.Base(t)); ok {
			return known.(*messageType).Name
		}
	}
	return ""
}
