package admin

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// changeBatch keeps each write short enough for delivery to go on between them.
const changeBatch = 500

// DeadGroup counts the dead letters of one consumer and type that have the same
// cause: see [store.Cause]. With a store that lacks [store.Inspector], they have the
// same last error instead, and Cause is empty.
type DeadGroup struct {
	// ID is a short name for [DeadFilter.Group]. It is the same in every process
	// and at any time.
	ID string
	store.DeadGroup
}

// DeadGroups returns the largest groups of matching dead letters, and whether
// the limit left some out. The limit is 50 if zero, and at most 1,000.
func (c *Client) DeadGroups(ctx context.Context, f DeadFilter, limit int) (groups []DeadGroup, more bool, err error) {
	if limit, err = checkLimit(limit, defaultLimit, maxLimit); err != nil {
		return nil, false, err
	}
	sel, err := c.resolve(ctx, f)
	if err != nil {
		return nil, false, err
	}
	found, err := c.groups(ctx, sel, limit+1)
	if err != nil {
		return nil, false, err
	}
	for _, g := range found[:min(len(found), limit)] {
		group := DeadGroup{ID: groupID(g), DeadGroup: g}
		if c.inspector == nil { // a wrapper has hidden the capability, so no filter can take the cause
			group.Cause = ""
		}
		groups = append(groups, group)
	}
	return groups, len(found) > limit, nil
}

// DeadLetters lists matching dead letters in publish order. next is the cursor
// of the following page, and empty on the last.
func (c *Client) DeadLetters(ctx context.Context, f DeadFilter, page Page) (letters []store.DeadLetter, next string, err error) {
	after, limit, err := page.open(deadList)
	if err != nil {
		return nil, "", err
	}
	sel, err := c.resolve(ctx, f)
	if err != nil {
		return nil, "", err
	}
	size := limit + 1
	if sel.sifts() {
		size = maxLimit + 1 // its members may lie far apart
	}
	for batch, err := range c.scan(ctx, sel, store.DeliveryRef{Seq: after.number, Consumer: after.name}, size) {
		if err != nil {
			return nil, "", err
		}
		if letters = append(letters, batch...); len(letters) > limit {
			last := letters[limit-1].Ref
			return letters[:limit], position{last.Seq, last.Consumer}.cursor(deadList), nil
		}
	}
	if len(letters) == 0 {
		return nil, "", c.checkKnown(ctx, f.Consumer, f.Type)
	}
	return letters, "", nil
}

// CountDead counts matching dead letters. A number above [store.ExactUpTo] may be an
// estimate. until is after the latest of their deaths and before any that follows, by
// the store's clock, or zero if there are none. As the filter's Until, it keeps a later
// replay or discard to those that were counted.
func (c *Client) CountDead(ctx context.Context, f DeadFilter) (n int64, until time.Time, err error) {
	sel, err := c.resolve(ctx, f)
	if err != nil {
		return 0, time.Time{}, err
	}
	return c.count(ctx, sel)
}

func (c *Client) count(ctx context.Context, sel selection) (n int64, until time.Time, err error) {
	count := c.countByGroups
	if c.inspector != nil && c.history != nil {
		count = c.countUntilNow
	}
	n, until, err = count(ctx, sel)
	if limit := sel.filter.Until; !limit.IsZero() && limit.Before(until) {
		until = limit
	}
	return n, until, err
}

// countUntilNow reads the store's clock, since an estimate may have missed the latest death.
func (c *Client) countUntilNow(ctx context.Context, sel selection) (n int64, until time.Time, err error) {
	clock, err := c.readHistory(ctx, sel.filter.Consumer, time.Minute, 1)
	if err != nil {
		return 0, time.Time{}, err
	}
	count, err := call(ctx, "count dead letters", c.inspector.CountDead, sel.filter)
	switch {
	case err != nil:
		return 0, time.Time{}, err
	case count.N == 0:
		return 0, time.Time{}, c.checkKnown(ctx, sel.filter.Consumer, sel.filter.Type)
	}
	return count.N, clock.Now.Truncate(time.Microsecond).Add(time.Microsecond), nil
}

func (c *Client) countByGroups(ctx context.Context, sel selection) (n int64, until time.Time, err error) {
	add := func(count int64, died time.Time) {
		n += count
		if after := died.Add(time.Microsecond); after.After(until) {
			until = after
		}
	}
	groups, err := c.groups(ctx, sel, maxLimit)
	if err != nil {
		return 0, time.Time{}, err
	}
	if len(groups) < maxLimit && !slices.ContainsFunc(groups, func(g store.DeadGroup) bool { return g.Estimated }) {
		for _, g := range groups {
			add(g.Count, g.Last)
		}
	} else { // errors that name their message make as many groups as letters
		for batch, err := range c.scan(ctx, sel, store.DeliveryRef{}, maxLimit) {
			if err != nil {
				return 0, time.Time{}, err
			}
			for _, letter := range batch {
				add(1, letter.Failure.At)
			}
		}
	}
	return n, until, nil
}

// Replay delivers matching dead letters again, in publish order: each under its
// own id, to the consumer that gave it up and no other, with a fresh allowance of
// redeliveries. An empty filter is [ErrInvalid] unless All is set.
//
// It takes only those that were dead when it began, so it ends even while
// messages keep dying. It works in batches, and after each gives progress, if not
// nil, the number replayed and the number that matched. It returns the number
// replayed, also beside an error; calling it again then continues.
func (c *Client) Replay(ctx context.Context, f DeadFilter, progress func(done, total int64)) (int64, error) {
	return c.change(ctx, "replay", c.admin.Replay, f, progress)
}

// Discard ends matching dead letters for good, which lets messages in line behind
// their keys run. In all else it works as [Client.Replay] does.
func (c *Client) Discard(ctx context.Context, f DeadFilter, progress func(done, total int64)) (int64, error) {
	return c.change(ctx, "discard", c.admin.Discard, f, progress)
}

func (c *Client) change(ctx context.Context, verb string, apply func(context.Context, []store.DeliveryRef) (int, error),
	f DeadFilter, progress func(done, total int64),
) (done int64, err error) {
	if f.empty() && !f.All {
		return 0, fmt.Errorf("%w: the filter is empty; to %s every dead letter, set All", ErrInvalid, verb)
	}
	sel, err := c.resolve(ctx, f)
	if err != nil {
		return 0, err
	}
	total, until, err := c.count(ctx, sel)
	if total == 0 || err != nil {
		return 0, err
	}
	sel.filter.Until = until

	for batch, err := range c.scan(ctx, sel, store.DeliveryRef{}, changeBatch) {
		if err != nil {
			return done, err
		}
		refs := make([]store.DeliveryRef, len(batch))
		consumers := make([]string, len(batch))
		for i, letter := range batch {
			refs[i], consumers[i] = letter.Ref, letter.Ref.Consumer
		}
		changed, err := call(ctx, verb+" dead letters", apply, refs)
		if err != nil {
			return done, err
		}
		done += int64(changed)
		slices.Sort(consumers)
		c.wake(ctx, slices.Compact(consumers)...)
		if progress != nil {
			progress(done, max(done, total))
		}
	}
	return done, nil
}
