package admin

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/internal/cronspec"
	"github.com/msgflux-go/msgflux/store"
)

func (c *Client) needInspector() error {
	if c.inspector == nil {
		return lacks("Inspector")
	}
	return nil
}

// DeliveryFilter selects unfinished deliveries. It needs a consumer or a key, or both.
type DeliveryFilter struct {
	Consumer, Key string
	// State is an unfinished state, or empty for all of those, dead letters included.
	State store.State
}

var unfinishedStates = []store.State{store.Pending, store.Blocked, store.Processing, store.Failed, store.DeadLettered}

// Deliveries lists unfinished deliveries in publish order, each with its last error.
// next is the cursor of the following page, and empty on the last. An unknown consumer
// is [ErrNotFound]. It needs [store.Inspector].
func (c *Client) Deliveries(ctx context.Context, f DeliveryFilter, page Page) (open []store.OpenDelivery, next string, err error) {
	after, limit, err := page.open(openList)
	switch err = cmp.Or(err, checkName("consumer", f.Consumer), checkName("key", f.Key), c.needInspector()); {
	case err != nil:
		return nil, "", err
	case f.Consumer == "" && f.Key == "":
		return nil, "", fmt.Errorf("%w: give a consumer or a key", ErrInvalid)
	case f.State != "" && !slices.Contains(unfinishedStates, f.State):
		return nil, "", fmt.Errorf("%w: the state is %.40q, and must be one of %q", ErrInvalid, f.State, unfinishedStates)
	}
	open, err = call(ctx, "list deliveries", c.inspector.Deliveries, store.DeliveriesRequest{
		Consumer: f.Consumer, Key: f.Key, State: f.State, After: store.DeliveryRef{Seq: after.number, Consumer: after.name}, Limit: limit + 1,
	})
	switch {
	case err != nil:
		return nil, "", err
	case len(open) == 0:
		return nil, "", c.checkKnown(ctx, f.Consumer, "")
	case len(open) > limit:
		last := open[limit-1].Ref
		return open[:limit], position{last.Seq, last.Consumer}.cursor(openList), nil
	}
	return open, "", nil
}

// FirstInLine returns what a key's newer messages may be waiting for, in publish order.
// That is the key's first 20 dead letters, and each consumer's oldest delivery among the
// key's first 1,000 unfinished ones. It needs [store.Inspector].
func (c *Client) FirstInLine(ctx context.Context, key string) ([]store.OpenDelivery, error) {
	first, _, err := c.Deliveries(ctx, DeliveryFilter{Key: key, State: store.DeadLettered}, Page{Limit: defaultMessages})
	if err != nil {
		return nil, err
	}
	oldest, _, err := c.Deliveries(ctx, DeliveryFilter{Key: key}, Page{Limit: maxLimit})
	if err != nil {
		return nil, err
	}
	met := map[string]bool{}
	for _, d := range oldest {
		if !met[d.Ref.Consumer] && d.State != store.DeadLettered && d.State != store.Blocked {
			first = append(first, d)
		}
		met[d.Ref.Consumer] = true
	}
	slices.SortStableFunc(first, func(a, b store.OpenDelivery) int { return cmp.Compare(a.Ref.Seq, b.Ref.Seq) })
	return first, nil
}

// Tenants lists the tenants for which a consumer has the most waiting, most first. The
// limit is 50 if zero, and at most 1,000. An unknown consumer is [ErrNotFound]. It needs
// [store.Inspector].
func (c *Client) Tenants(ctx context.Context, consumer string, limit int) ([]store.TenantBacklog, error) {
	limit, err := checkLimit(limit, defaultLimit, maxLimit)
	if err = cmp.Or(err, requireName("consumer", consumer), c.needInspector()); err != nil {
		return nil, err
	}
	tenants, err := call(ctx, "list tenants", c.inspector.Tenants, store.TenantsRequest{Consumer: consumer, Limit: limit})
	if err == nil && len(tenants) == 0 {
		err = c.checkKnown(ctx, consumer, "")
	}
	return tenants, err
}

// Periodic is a message that is published by a cron spec.
type Periodic struct {
	Name, Type, Spec string
	// Last is the latest occurrence that was published, or zero if none is known.
	Last time.Time
	// Next is the occurrence that will be published next, or zero if the spec cannot be read.
	Next time.Time
	// Overdue says that an occurrence has been missed by over a minute. No running
	// process defines the message, then, or none can publish it.
	Overdue bool
}

// Periodics lists the periodic messages that any process has ever defined, by name. It
// needs [store.Inspector].
func (c *Client) Periodics(ctx context.Context) ([]Periodic, error) {
	if err := c.needInspector(); err != nil {
		return nil, err
	}
	stored, err := read(ctx, "list periodic messages", c.inspector.Periodics)
	if err != nil {
		return nil, err
	}
	list := make([]Periodic, len(stored))
	for i, s := range stored {
		// Where two types use one name, the second is stored with a tab and a hash after it.
		name, _, _ := strings.Cut(s.Name, "\t")
		list[i] = Periodic{Name: name, Type: s.Type, Spec: s.Spec, Last: s.Fired}
		if spec, err := cronspec.Parse(s.Spec); err == nil {
			first := spec.Next(s.Mark)
			list[i].Next, list[i].Overdue = first, !first.IsZero() && s.Now.Sub(first) > time.Minute
			if missed := spec.Latest(s.Mark, s.Now); !missed.IsZero() {
				list[i].Next = missed
			}
		}
	}
	return list, nil
}

// Processes lists the live processes that serve a consumer, by name. A bus calls itself
// by its host, its process id and a random text, with slashes between. It needs [store.Inspector].
func (c *Client) Processes(ctx context.Context) ([]store.Process, error) {
	if err := c.needInspector(); err != nil {
		return nil, err
	}
	return read(ctx, "list processes", c.inspector.Processes)
}
