package msgflux

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

// This file has the API for tenants, shared limits and holds. The store enforces them when
// it gives work out, and internal/gate after that.

const (
	maxSharedConcurrency = 1_000_000
	// A hold lasts at least as long as the shortest RetryAfter. Its longest stays within
	// the time for which a store keeps a hold that nobody probes.
	minHold, maxHold = minRetryAfter, store.HoldLife
)

// WithTenant says whose work a message is, for consumers that are [Fair]. A tenant needs
// no declaring, and its name has up to 255 bytes. Without this option, or with an empty
// name, the tenant is what the message's MessageTenant() string method returns, if it has
// one. All messages without a tenant form one tenant.
//
// Keys are not scoped by tenant. If two tenants may use one key, put the tenant in the key.
func WithTenant(name string) PublishOption {
	return publishOption(func(c *publishConfig) error {
		if err := text.Check(name, store.MaxNameBytes); err != nil {
			return fmt.Errorf("msgflux: WithTenant: the tenant %w", err)
		}
		c.tenant = name
		return nil
	})
}

// Fair makes the tenants of an at-least-once consumer take turns. A free slot goes to the
// waiting tenant that has the fewest handlers running, so one tenant's backlog delays no
// other. A tenant that is alone gets every slot. See [WithTenant].
func Fair() ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { c.fair = true; return nil })
}

// Limit bounds handler calls over all the processes that share a store. At least one of
// Concurrency and PerSecond must be set.
type Limit struct {
	// Concurrency is the most handlers that run at once. Zero is no limit. A message keeps
	// its place while it waits for a retry within its dispatch.
	Concurrency int
	// PerSecond is the average rate of handler calls, retries included. Zero is no limit.
	PerSecond float64
	// Burst is how many calls may start at once under PerSecond. Zero means one.
	Burst int
}

// WithSharedLimit limits an at-least-once consumer over all processes. Work over the limit
// waits in the store and spends no retry. The places of a process that dies come back
// within a lease. If processes ask for different limits, the latest Start's are in force.
func WithSharedLimit(l Limit) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { return l.set(&c.shared, "WithSharedLimit") })
}

// WithTenantLimit is [WithSharedLimit] for each tenant by itself. It implies [Fair].
func WithTenantLimit(l Limit) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { return l.set(&c.perTenant, "WithTenantLimit") })
}

func (l Limit) set(dst *store.Limit, option string) error {
	*dst = store.Limit{}
	err := set(&dst.Concurrency, l.Concurrency, 0, maxSharedConcurrency, option+": Concurrency")
	switch {
	case err != nil:
		return err
	case l.PerSecond != 0:
		return cmp.Or(
			set(&dst.PerSecond, l.PerSecond, minRate, maxRate, option+": PerSecond"),
			set(&dst.Burst, cmp.Or(l.Burst, 1), 1, maxBuffered, option+": Burst"))
	case l.Burst != 0:
		return fmt.Errorf("msgflux: %s: Burst means nothing without PerSecond", option)
	case l.Concurrency == 0:
		return fmt.Errorf("msgflux: %s: the limit is empty; set Concurrency, PerSecond or both", option)
	}
	return nil
}

// WithBreaker holds an at-least-once consumer for cooldown, as [Unavailable] does, when so
// many of its calls in a row have failed in one process. A [Fair] consumer counts and holds
// each tenant by itself. [Permanent] and [RetryAfter] do not count.
//
// The failures must come from more than one message, so a lone bad message becomes a dead
// letter as usual.
func WithBreaker(failures int, cooldown time.Duration) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error {
		return cmp.Or(
			set(&c.breakAfter, failures, 1, maxRetries, "WithBreaker: the number of failures"),
			set(&c.cooldown, cooldown, minHold, maxHold, "WithBreaker: the cooldown"))
	})
}

// Unavailable is returned by a handler whose partner is down. It holds the consumer in
// every process: handlers that are running finish, and no other starts. After d, one message
// is let through as a probe. If its handler succeeds the hold is lifted, and if it fails
// the hold is renewed. d is at least 100 ms and at most a week; err may be nil.
//
// This call, and any that fails during the hold, spends no attempt. A hold survives restarts,
// and an operator can lift it. For an at-most-once consumer, or on a store without the Holds
// capability, Unavailable acts as [RetryAfter].
func Unavailable(d time.Duration, err error) error { return hold(dispatch.HoldConsumer, d, err) }

// TenantUnavailable is [Unavailable] for the message's tenant alone. For a consumer that is
// not [Fair] it acts as [RetryAfter].
func TenantUnavailable(d time.Duration, err error) error { return hold(dispatch.HoldTenant, d, err) }

func hold(scope dispatch.Hold, d time.Duration, err error) error {
	if err == nil {
		err = errors.New("the handler said that its partner is unavailable")
	}
	return dispatch.RetryAfter(min(max(d, minHold), maxHold), scope, err)
}

// sharing is a consumer's options for tenants, shared limits and holds. A zero field was
// not given.
type sharing struct {
	fair              bool
	shared, perTenant store.Limit
	breakAfter        int
	cooldown          time.Duration
}

func (s sharing) share() store.Share {
	return store.Share{Fair: s.fair || s.perTenant != store.Limit{}, Consumer: s.shared, Tenant: s.perTenant}
}

// merge adds the options of another registration of the same consumer.
func (s *sharing) merge(o sharing) error {
	s.fair = s.fair || o.fair
	return cmp.Or(
		agree(&s.shared, o.shared, "WithSharedLimit"),
		agree(&s.perTenant, o.perTenant, "WithTenantLimit"),
		agree(&s.breakAfter, o.breakAfter, "WithBreaker"),
		agree(&s.cooldown, o.cooldown, "WithBreaker"))
}

// needs lists what the options ask of a store.
func (s sharing) needs(caps store.Capabilities) []need {
	return []need{
		{s.perTenant != store.Limit{}, "WithTenantLimit", "Sharing", caps.Sharing != nil},
		{s.shared != store.Limit{}, "WithSharedLimit", "Sharing", caps.Sharing != nil},
		{s.fair, "Fair", "Sharing", caps.Sharing != nil},
		{s.breakAfter > 0, "WithBreaker", "Holds", caps.Holds != nil},
	}
}

// need is an option that only an at-least-once consumer can have, on a store with a capability.
type need struct {
	given              bool
	option, capability string
	met                bool
}

func (n need) check(consumer string, s Semantics) error {
	switch {
	case n.given && s != AtLeastOnce:
		return fmt.Errorf("msgflux: consumer %q: %s is for at-least-once consumers", consumer, n.option)
	case n.given && !n.met:
		return unsupported(fmt.Sprintf("consumer %q, with %s,", consumer, n.option), n.capability)
	}
	return nil
}
