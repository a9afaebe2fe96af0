package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/store"
)

// Consumers describes every durable consumer, by name. A type whose Processes is
// zero is served by no live process: its work waits, as it does after a consumer
// was renamed or removed. Nothing waits for a broadcast subscription.
func (c *Client) Consumers(ctx context.Context) ([]store.ConsumerStatus, error) {
	return read(ctx, "list consumers", c.admin.Consumers)
}

// Pause stops every process from taking the consumer's messages, which go on
// being stored. Each process hands back the messages that it has fetched but not
// started, so only running handlers finish. Pausing twice is harmless.
//
// Pause does not wait for the processes. They are told at once, and one that misses
// the word finds out within about half a second. With a store that lacks
// [store.Holds] they cannot find out, and run what they have fetched.
func (c *Client) Pause(ctx context.Context, consumer string) error {
	if err := c.setPaused(ctx, "pause", consumer, true); err != nil {
		return err
	}
	c.wake(ctx, wakeup.Check)
	return nil
}

// Resume undoes [Client.Pause], and lifts the hold on the whole consumer. The holds
// on its tenants stay: see [Client.ResumeTenant]. It is harmless if the consumer is
// neither paused nor held.
func (c *Client) Resume(ctx context.Context, consumer string) error {
	if err := c.setPaused(ctx, "resume", consumer, false); err != nil {
		return err
	}
	if c.holds != nil {
		if err := c.lift(ctx, store.Scope{Consumer: consumer}); err != nil {
			return err
		}
	}
	c.wake(ctx, consumer)
	return nil
}

func (c *Client) setPaused(ctx context.Context, doing, consumer string, paused bool) error {
	if err := requireName("consumer", consumer); err != nil {
		return err
	}
	subscribed, err := call(ctx, doing, func(ctx context.Context, name string) (bool, error) {
		return c.admin.SetPaused(ctx, name, paused)
	}, consumer)
	if err != nil || subscribed {
		return err
	}
	status, err := c.Consumer(ctx, consumer)
	if err != nil {
		return err
	}
	if len(status.Types) > 0 {
		return fmt.Errorf("%w: consumer %q takes only broadcasts, so there is nothing to %s", ErrInvalid, consumer, doing)
	}
	return fmt.Errorf("%w: consumer %q has no subscription left to %s", ErrNotFound, consumer, doing)
}

// UnsubscribeRequest is the argument of [Client.Unsubscribe].
type UnsubscribeRequest struct {
	Consumer string
	// Type selects one subscription; empty, all of the consumer's.
	Type string
	// Force goes ahead although a live process serves the subscription.
	Force bool
}

// Unsubscribe ends a consumer's subscriptions and discards, for good, their
// unfinished deliveries, dead letters included. It returns how many it
// discarded, also beside an error; calling it again then finishes the job.
// progress, if not nil, gets that number after each batch.
//
// While a live process serves one of the subscriptions it changes nothing and
// returns [ErrServed], unless forced. Any process that registers the consumer
// subscribes it again when it next starts.
func (c *Client) Unsubscribe(ctx context.Context, req UnsubscribeRequest, progress func(discarded int64)) (int64, error) {
	if err := cmp.Or(requireName("consumer", req.Consumer), checkName("type", req.Type)); err != nil {
		return 0, err
	}
	status, err := c.Consumer(ctx, req.Consumer)
	if err != nil {
		return 0, err
	}
	for _, t := range status.Types {
		if t.Processes > 0 && !req.Force && (req.Type == "" || req.Type == t.Name) {
			return 0, fmt.Errorf("%w: a live process handles %q for consumer %q; stop it first, or force this", ErrServed, t.Name, req.Consumer)
		}
	}

	var ended, discarded int64
	for more := true; more; {
		res, err := call(ctx, "unsubscribe", c.admin.Unsubscribe, store.UnsubscribeRequest{Consumer: req.Consumer, Type: req.Type})
		if err != nil {
			return discarded, err
		}
		ended += int64(res.Ended)
		discarded += int64(res.Discarded)
		more = res.More
		if progress != nil {
			progress(discarded)
		}
	}
	// The type is judged only now, since an interrupted call leaves deliveries
	// whose subscription is gone.
	if ended == 0 && discarded == 0 && req.Type != "" {
		return 0, unknown("type", req.Type, typeNames(status))
	}
	c.wake(ctx, req.Consumer) // its other types may have been in line behind these
	return discarded, nil
}

// Consumer describes one consumer. It costs as much as [Client.Consumers]. An unknown
// name is [ErrNotFound], and the error lists the known ones.
func (c *Client) Consumer(ctx context.Context, name string) (store.ConsumerStatus, error) {
	if err := requireName("consumer", name); err != nil {
		return store.ConsumerStatus{}, err
	}
	all, err := c.Consumers(ctx)
	if err != nil {
		return store.ConsumerStatus{}, err
	}
	names := make([]string, len(all))
	for i, status := range all {
		if status.Name == name {
			return status, nil
		}
		names[i] = status.Name
	}
	return store.ConsumerStatus{}, unknown("consumer", name, names)
}

// checkKnown tells a mistyped name from a true "nothing". It is asked only once a list has
// come back empty, and counts the whole backlog only if no subscription has the names.
func (c *Client) checkKnown(ctx context.Context, consumer, msgType string) error {
	if consumer == "" && msgType == "" {
		return nil
	}
	subs, err := call(ctx, "list subscriptions", c.store.Subscribe, store.SubscribeRequest{})
	if err != nil || slices.ContainsFunc(subs.All, func(s store.Subscription) bool {
		return (consumer == "" || consumer == s.Consumer) && (msgType == "" || msgType == s.Type)
	}) {
		return err
	}
	var types []string
	switch {
	case consumer != "":
		status, err := c.Consumer(ctx, consumer)
		if err != nil {
			return err
		}
		types = typeNames(status)
	case msgType != "":
		all, err := c.Consumers(ctx)
		if err != nil {
			return err
		}
		types = typeNames(all...)
	}
	if msgType != "" && !slices.Contains(types, msgType) {
		return unknown("type", msgType, types)
	}
	return nil
}

func typeNames(consumers ...store.ConsumerStatus) []string {
	var names []string
	for _, status := range consumers {
		for _, t := range status.Types {
			names = append(names, t.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func unknown(what, name string, known []string) error {
	const listed = 50
	if len(known) == 0 {
		return fmt.Errorf("%w: no %s %q, nor any other", ErrNotFound, what, name)
	}
	var quoted []string
	for _, k := range known[:min(len(known), listed)] {
		quoted = append(quoted, strconv.Quote(k))
	}
	if rest := len(known) - listed; rest > 0 {
		quoted = append(quoted, fmt.Sprintf("and %d more", rest))
	}
	return fmt.Errorf("%w: no %s %q; the known ones are %s", ErrNotFound, what, name, strings.Join(quoted, ", "))
}
