package admin

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/msgflux-go/msgflux/store"
)

// HeldTenants lists the holds on a consumer's tenants, sorted by the bytes of
// their names: those whose name starts with prefix, or all if it is empty. next is
// the cursor of the following page, and empty on the last. A hold on the whole
// consumer is not listed here, but by [Client.Consumers].
//
// An unknown consumer is [ErrNotFound]. With a store that lacks [store.Holds], the
// error wraps [errors.ErrUnsupported].
func (c *Client) HeldTenants(ctx context.Context, consumer, prefix string, page Page) (holds []store.Hold, next string, err error) {
	from, limit, err := page.open(heldList)
	if err = cmp.Or(err, requireName("consumer", consumer), checkName("tenant", prefix)); err != nil {
		return nil, "", err
	}
	if c.holds == nil {
		return nil, "", lacks("Holds")
	}
	req := store.HeldTenantsRequest{Consumer: consumer, From: max(from.name, prefix), Limit: limit + 1}
	if holds, err = call(ctx, "list held tenants", c.holds.Tenants, req); err != nil {
		return nil, "", err
	}
	holds = slices.DeleteFunc(slices.Clone(holds), func(h store.Hold) bool { return !strings.HasPrefix(h.Scope.Tenant, prefix) })
	switch {
	case len(holds) == 0:
		return nil, "", c.checkKnown(ctx, consumer, "")
	case len(holds) > limit:
		return holds[:limit], position{name: holds[limit].Scope.Tenant}.cursor(heldList), nil
	}
	return holds, "", nil
}

// ResumeTenant lifts the hold on one of a consumer's tenants, without waiting for
// a probe to succeed. It is harmless if that tenant is not held. The empty tenant
// is that of the messages without one. A pause, or a hold on the whole consumer,
// stays until [Client.Resume].
//
// An unknown consumer is [ErrNotFound]. With a store that lacks [store.Holds], the
// error wraps [errors.ErrUnsupported].
func (c *Client) ResumeTenant(ctx context.Context, consumer, tenant string) error {
	// This checks the names and the store. It also finds a mistyped consumer, whose
	// change the store would skip in silence.
	if _, _, err := c.HeldTenants(ctx, consumer, tenant, Page{Limit: 1}); err != nil {
		return err
	}
	if err := c.lift(ctx, store.Scope{Consumer: consumer, OfTenant: true, Tenant: tenant}); err != nil {
		return err
	}
	c.wake(ctx, consumer)
	return nil
}

// lift ends a hold. It names no probe, which marks the change as an operator's.
func (c *Client) lift(ctx context.Context, scope store.Scope) error {
	_, err := call(ctx, "lift hold", func(ctx context.Context, change store.HoldChange) (struct{}, error) {
		return struct{}{}, c.holds.Change(ctx, []store.HoldChange{change})
	}, store.HoldChange{Scope: scope, Action: store.LiftHold})
	return err
}
