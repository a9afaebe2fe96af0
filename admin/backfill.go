package admin

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// backfillBatch is larger than changeBatch, since the store only copies within itself.
const backfillBatch = 2000

// BackfillRequest is the argument of [Client.Backfill].
type BackfillRequest struct {
	Consumer string
	// Type selects one message type; empty, all that the consumer subscribes to.
	Type string
	// Since (inclusive) and Until (exclusive) bound the time of publishing. Zero is no bound.
	Since, Until time.Time
	// Cursor is empty, or what an interrupted call for the same consumer and type returned.
	Cursor string
}

// Backfill gives retained messages to one consumer, in publish order and under their own
// ids, whether it has had them before or is new. Other consumers see nothing. It skips what
// that consumer still has unfinished, and leaves out what is published after it begins. Each
// is a fresh delivery with no TTL. Under LatestOnly only a key's newest is given. Under Ordered
// an old message may run after a live one of its key, so ask the operator first.
//
// It works in batches. After each it gives progress, if not nil, the number of messages
// that it has looked through, of any type, and an estimate of all. Both count from the first
// call. n is the number that this call queued, also beside an error. After an error, next
// continues the work as the request's Cursor. A batch that was under way may then be given twice.
//
// An unknown consumer or type is [ErrNotFound]. It needs [store.Operator].
func (c *Client) Backfill(ctx context.Context, r BackfillRequest, progress func(done, total int64)) (n int64, next string, err error) {
	at, err := c.openBackfill(r)
	if err == nil && r.Cursor == "" { // a cursor proves the names, and spares counting the backlog
		_, err = c.PreviewBackfill(ctx, r)
	}
	if err != nil {
		return 0, r.Cursor, err
	}
	for next = r.Cursor; ; next = at.cursor(r) {
		res, err := call(ctx, "backfill", c.operator.Backfill, store.BackfillRequest{
			Consumer: r.Consumer, Type: r.Type, Since: r.Since, Until: r.Until, Cursor: at.BackfillCursor, Limit: backfillBatch,
		})
		if err != nil {
			return n, next, err
		}
		n += int64(res.Queued)
		at.BackfillCursor, at.looked = res.Cursor, at.looked+int64(res.Looked)
		if at.total = max(at.total, at.looked); !res.More {
			at.total = at.looked
		} else if res.Left > 0 {
			at.total = at.looked + res.Left
		}
		if res.Queued > 0 {
			c.wake(ctx, r.Consumer)
		}
		if progress != nil {
			progress(at.looked, at.total)
		}
		if !res.More {
			return n, "", nil
		}
	}
}

// PreviewBackfill changes nothing. It returns the error that [Client.Backfill] would begin
// with, or else the consumer, whose order an operator should be told of.
func (c *Client) PreviewBackfill(ctx context.Context, r BackfillRequest) (store.ConsumerStatus, error) {
	if _, err := c.openBackfill(r); err != nil {
		return store.ConsumerStatus{}, err
	}
	status, err := c.Consumer(ctx, r.Consumer)
	switch types := typeNames(status); {
	case err != nil:
		return status, err
	case len(types) == 0:
		return status, fmt.Errorf("%w: consumer %q has no subscription left to backfill", ErrNotFound, r.Consumer)
	case r.Type != "" && !slices.Contains(types, r.Type):
		return status, unknown("type", r.Type, types)
	case !slices.ContainsFunc(status.Types, func(t store.TypeStatus) bool { return !t.Broadcast && (r.Type == "" || r.Type == t.Name) }):
		return status, fmt.Errorf("%w: consumer %q takes these messages as broadcasts, which cannot be given again", ErrInvalid, r.Consumer)
	}
	return status, nil
}

// backfillPlace is how far a backfill has come.
type backfillPlace struct {
	store.BackfillCursor
	looked, total int64
}

// cursor has a hash of the names in it, so that another backfill refuses it.
func (p backfillPlace) cursor(r BackfillRequest) string {
	names := sha256.Sum256([]byte(r.Consumer + "\x00" + r.Type))
	return position{p.After, fmt.Sprintf("%d %d %d %x", p.Last, p.looked, p.total, names[:4])}.cursor(backfillList)
}

// openBackfill checks what it can of a request without the store.
func (c *Client) openBackfill(r BackfillRequest) (p backfillPlace, err error) {
	err = cmp.Or(requireName("consumer", r.Consumer), checkName("type", r.Type), checkSpan(r.Since, r.Until), c.needOperator())
	if err != nil || r.Cursor == "" {
		return p, err
	}
	// Whatever fails to parse also fails to give the same cursor back.
	at, _, _ := Page{Cursor: r.Cursor}.open(backfillList)
	p.After = at.number
	_, _ = fmt.Sscan(at.name, &p.Last, &p.looked, &p.total)
	if p.cursor(r) != r.Cursor {
		return p, fmt.Errorf("%w: the cursor does not come from a backfill of this consumer and type", ErrInvalid)
	}
	return p, nil
}
