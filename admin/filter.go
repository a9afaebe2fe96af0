package admin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// DeadFilter selects dead letters. Every field that is set must match. A
// consumer or type that the store does not know is [ErrNotFound].
type DeadFilter struct {
	// ID is a message's id.
	ID       string
	Consumer string
	Type     string
	// ErrorContains is literal text, matched in the last error with its case.
	ErrorContains string
	// Group is a [DeadGroup.ID]. It must be among the 1,000 largest groups that
	// match the other fields.
	Group string
	// Cause is a [DeadGroup]'s Cause, matched whole. It needs [store.Inspector].
	Cause string
	// Since (inclusive) and Until (exclusive) bound the time of death.
	Since, Until time.Time

	// All lets [Client.Replay] and [Client.Discard] go ahead when no other field
	// is set. It never widens a filter, and reads do not need it.
	All bool
}

func (f DeadFilter) empty() bool {
	return f.ID+f.Consumer+f.Type+f.ErrorContains+f.Group+f.Cause == "" && f.Since.IsZero() && f.Until.IsZero()
}

func (f DeadFilter) check() error {
	return cmp.Or(checkSpan(f.Since, f.Until), checkName("id", f.ID), checkName("consumer", f.Consumer), checkName("type", f.Type),
		checkName("group", f.Group), checkText("error text", f.ErrorContains, store.MaxErrorBytes), checkText("cause", f.Cause, store.MaxErrorBytes))
}

func groupID(g store.DeadGroup) string {
	sum := sha256.Sum256([]byte(g.Consumer + "\x00" + g.Type + "\x00" + cmp.Or(g.Cause, g.Error)))
	return hex.EncodeToString(sum[:6])
}

// selection is a DeadFilter in the store's terms. A store without causes matches
// only part of an error, so a group's members are picked out of its answers here.
type selection struct {
	filter store.DeadFilter
	group  *store.DeadGroup // nil unless the filter names one
}

// sifts reports whether the store's answers hold dead letters that are not selected.
func (s selection) sifts() bool { return s.group != nil && s.filter.Cause == "" }

func (c *Client) resolve(ctx context.Context, f DeadFilter) (selection, error) {
	if err := f.check(); err != nil {
		return selection{}, err
	}
	if f.Cause != "" && c.inspector == nil {
		return selection{}, c.needInspector()
	}
	sel := selection{filter: store.DeadFilter{
		ID: f.ID, Consumer: f.Consumer, Type: f.Type, ErrorContains: f.ErrorContains, Cause: f.Cause, Since: f.Since, Until: f.Until,
	}}
	if f.Group == "" {
		return sel, nil
	}
	groups, err := c.groups(ctx, sel, maxLimit)
	if err != nil {
		return selection{}, err
	}
	for _, g := range groups {
		if strings.EqualFold(groupID(g), strings.TrimSpace(f.Group)) {
			sel.filter.Consumer, sel.filter.Type, sel.filter.Cause = g.Consumer, g.Type, g.Cause
			if g.Cause == "" {
				sel.filter.ErrorContains = g.Error
			}
			sel.group = &g
			return sel, nil
		}
	}
	return selection{}, fmt.Errorf("%w: no dead letters are in group %q; they may have been replayed or discarded", ErrNotFound, f.Group)
}

func (c *Client) groups(ctx context.Context, sel selection, limit int) ([]store.DeadGroup, error) {
	if sel.group != nil {
		return []store.DeadGroup{*sel.group}, nil
	}
	groups, err := call(ctx, "group dead letters", c.admin.DeadGroups, store.DeadGroupsRequest{Filter: sel.filter, Limit: limit})
	if err == nil && len(groups) == 0 {
		err = c.checkKnown(ctx, sel.filter.Consumer, sel.filter.Type)
	}
	return groups, err
}

// scan reads the selection in the store's order, in batches of at most size,
// none of them empty. It only moves forward, so it meets no dead letter twice.
func (c *Client) scan(ctx context.Context, sel selection, after store.DeliveryRef, size int) iter.Seq2[[]store.DeadLetter, error] {
	return func(yield func([]store.DeadLetter, error) bool) {
		for {
			found, err := call(ctx, "list dead letters", c.admin.DeadLetters, store.DeadLettersRequest{Filter: sel.filter, After: after, Limit: size})
			if err != nil {
				yield(nil, err)
				return
			}
			var batch []store.DeadLetter
			for _, letter := range found {
				if !sel.sifts() || letter.Failure.Error == sel.group.Error {
					batch = append(batch, letter)
				}
				after = letter.Ref
			}
			if len(batch) > 0 && !yield(batch, nil) || len(found) < size {
				return
			}
		}
	}
}
