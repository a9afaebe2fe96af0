package msgflux

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/lease"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/prefetch"
	"github.com/msgflux-go/msgflux/internal/sched"
	"github.com/msgflux-go/msgflux/store"
)

const (
	defaultBatchSize, maxBatchSize = 100, 10_000
	maxBatchWait                   = time.Hour
)

// RegisterBatch is [Register] for a handler that takes many messages at once, as for one INSERT.
// A batch has messages of one type, takes one slot, and counts as one call for every limit. Under
// [Ordered] or [LatestOnly] it has one message for each key, and under [Fair] those of one tenant.
// [WithBatch] sets its size. Middleware is given the []T.
//
// nil completes the whole batch, and [BatchErrors] fails single messages. [RetryAfter],
// [Unavailable] and [TenantUnavailable] apply to all of it. After any other error the batch is
// tried again in halves, which costs no message an attempt, until the one that fails is alone. So
// a handler that returns an error should have done nothing, or be safe to repeat.
func RegisterBatch[T any](b *Bus, name string, s Semantics, c func(context.Context, []T) error, opts ...ConsumerOption) error {
	return b.configure("RegisterBatch", func() error {
		if c == nil {
			return fmt.Errorf("msgflux: consumer %.255q: the handler is nil", name)
		}
		return b.registry.add(name, s, reflect.TypeFor[T](), true, opts, func(rt *route, middleware []Middleware) {
			call := Consumer[[]T](c).wrap(middleware)
			rt.Batch = &dispatch.BatchHandler{
				Decode: func(ctx context.Context, msg *store.Message) (any, error) { return decodeFor[T](ctx, rt, msg) },
				Invoke: func(ctx context.Context, values []any) (map[int]error, error) {
					msgs := make([]T, len(values))
					for i, v := range values {
						msgs[i] = v.(T)
					}
					return itemErrors(call(ctx, msgs), len(msgs))
				},
			}
		})
	})
}

// WithBatch sets the most messages in one call of a [RegisterBatch] handler, and how long the
// first may wait for others to join it. The defaults are 100 and 0, which takes what is there.
// A batch also ends at 16 MiB. Under [WithSharedLimit] or [WithTenantLimit] it never waits.
func WithBatch(max int, wait time.Duration) ConsumerOption { //nolint:revive // max is the name that users read.
	return consumerOption(func(c *consumerConfig) error {
		return cmp.Or(
			set(&c.batching.Max, max, 1, maxBatchSize, "WithBatch: the size"),
			set(&c.batching.Wait, wait, 0, maxBatchWait, "WithBatch: the wait"))
	})
}

// batching is WithBatch. Its fields are exported for the error that prints it.
type batching struct {
	Max  int
	Wait time.Duration
}

// batchSize is the most messages in one handler call.
func (c *consumer) batchSize() int {
	if !c.batched {
		return 1
	}
	return cmp.Or(c.batching.Max, defaultBatchSize)
}

// BatchErrors is the error with which a batch handler fails some of its messages, by their index.
// The others are completed. Each that failed fares as if its own handler had returned its error.
// An empty BatchErrors is success, and a nil error in it is ignored.
//
// It may be wrapped. Joined with another error, or with an index that is out of range, it fails
// the whole batch.
type BatchErrors map[int]error

func (e BatchErrors) Error() string {
	failed := slices.DeleteFunc(slices.Sorted(maps.Keys(e)), func(i int) bool { return e[i] == nil })
	if len(failed) == 0 {
		return "no message of the batch failed"
	}
	return fmt.Sprintf("%d of the batch's messages failed; the one at index %d with: %v", len(failed), failed[0], e[failed[0]])
}

// itemErrors returns the errors of single messages if that is all that err says, and otherwise
// the error of the whole batch of n.
func itemErrors(err error, n int) (map[int]error, error) {
	for inner := err; ; {
		switch e := inner.(type) { //nolint:errorlint // errors.As would look past a join.
		case BatchErrors:
			items := maps.Clone(e)
			maps.DeleteFunc(items, func(_ int, err error) bool { return err == nil })
			for i := range items {
				if i < 0 || i >= n {
					return nil, fmt.Errorf("msgflux: BatchErrors has the index %d, which is out of range for a batch of %d: %v", i, n, items[i]) //nolint:errorlint // Its marks must not apply to the batch.
				}
			}
			return items, nil
		case interface{ Unwrap() error }:
			if dispatch.IsMark(inner) {
				return nil, err
			}
			inner = e.Unwrap()
		case interface{ Unwrap() []error }:
			joined := e.Unwrap()
			if len(joined) != 1 {
				return nil, err
			}
			inner = joined[0]
		default:
			return nil, err
		}
	}
}

// DeliveriesFromContext returns the deliveries behind a batch handler's context, in the order of
// its messages. For any other handler it returns the one delivery. It reports false for a context
// that is no handler's.
func DeliveriesFromContext(ctx context.Context) ([]Delivery, bool) {
	j := dispatch.FromContext(ctx)
	if j == nil {
		return nil, false
	}
	var deliveries []Delivery
	for _, member := range j.Members() {
		deliveries = append(deliveries, deliveryOf(member))
	}
	return deliveries, true
}

// batchFailed logs a batch that is about to be tried again in parts, since its error may show
// nowhere else.
func (c *consumer) batchFailed(cfg *config, part *dispatch.Job, r dispatch.Result) {
	if part.Splits(r) {
		c.telemetry.Split()
		c.splitLog.Do(func() {
			cfg.logger.Warn("msgflux: a batch failed, and is tried again in parts", "consumer", c.name, "type", part.Msg.Type, "error", r.Text)
		})
	}
}

// flushBatches lets msgfluxtest run the batches that may wait for longer than it does.
func (p *parts) flushBatches(horizon time.Duration) {
	for c, source := range p.memory.channels {
		if c.batching.Wait > horizon && source.batches.Filling() {
			source.batches.Flush()
		}
	}
	for _, c := range p.polling.byName {
		if c.batching.Wait > horizon && c.batches.Filling() {
			c.batches.Flush()
		}
	}
}

// takeBatch is Take for an at-most-once batch consumer. It fills its batches from the channel
// when it is offered a slot.
func (c *channelSource) takeBatch() (sched.Task, bool) {
	part := c.batches.Resumed()
	if part == nil {
		for sealed := c.batches.Ready(); !sealed; {
			j, _ := c.channel.Take()
			sealed = j == nil || c.batches.Add(j, "")
		}
		members := c.batches.Next()
		if members == nil {
			return nil, false
		}
		part = (&dispatch.Batch{Resume: c.batches.Resume, Ended: c.batchEnded}).Start(members)
	}
	return part, c.Ready()
}

// durableBatch is a batch that waits in an at-least-once consumer's queue.
type durableBatch struct{ *dispatch.Job }

func (b durableBatch) Tenant() string { return b.Msg.Tenant }
func (b durableBatch) Release()       { b.Interrupt(ErrClosed) }

// collect takes claimed jobs that can run, and returns the batches that are ready. more says that
// the store has a backlog.
func (c *durableConsumer) collect(jobs []*durableJob, more bool) (items []prefetch.Item) {
	share := c.gate.Share()
	if share.Limited() {
		// The store has made the batches, and counts each by its first delivery.
		var members []*dispatch.Job
		for i, j := range jobs {
			if members = append(members, &j.job); i == len(jobs)-1 || !jobs[i+1].joins {
				items, members = append(items, c.newBatch(members, true)), nil
			}
		}
		return items
	}
	for _, j := range jobs {
		switch {
		case j.pass.Probing():
			items = append(items, c.newBatch([]*dispatch.Job{&j.job}, false))
		case share.Fair:
			c.batches.Add(&j.job, j.msg.Tenant)
		default:
			c.batches.Add(&j.job, "")
		}
	}
	if share.Fair && more {
		// Groups that wait do not count against the budget, so many tenants would fill the process.
		c.batches.Seal(func(*dispatch.Job) bool { return true })
	}
	return append(items, c.sealedBatches()...)
}

func (c *durableConsumer) sealedBatches() (items []prefetch.Item) {
	for members := c.batches.Next(); members != nil; members = c.batches.Next() {
		items = append(items, c.newBatch(members, false))
	}
	return items
}

// queueBatches queues the batches whose wait is over.
func (c *durableConsumer) queueBatches() { c.Accept(0, prefetch.Load{}, c.sealedBatches()) }

func (c *durableConsumer) newBatch(members []*dispatch.Job, limited bool) prefetch.Item {
	b := &dispatch.Batch{Resume: c.batches.Resume, Limited: limited, Uncommitted: c.uncommitted}
	b.Ended = func(part *dispatch.Job, r dispatch.Result) {
		c.Ran(durableBatch{part}, r.Began, r.Took)
		c.batchFailed(c.source.cfg, part, r)
	}
	return durableBatch{b.Start(members)}
}

// uncommitted is [dispatch.Batch.Uncommitted]. A completion that has committed makes its lease stale.
func (c *durableConsumer) uncommitted(members []*dispatch.Job) bool {
	leases := make([]*lease.Lease, len(members))
	req := store.RenewRequest{Leases: make([]store.Lease, len(members)), Duration: c.source.cfg.leaseDuration}
	for i, m := range members {
		leases[i] = &m.Origin.(*durableJob).lease
		req.Leases[i] = leases[i].Lease
	}
	ctx, cancel := context.WithTimeout(c.source.stopping, loop.StoreTimeout)
	defer cancel()
	if res, err := c.source.cfg.store.Renew(ctx, req); err != nil || len(res.Stale) > 0 {
		return false
	}
	for _, l := range leases {
		l.InTx.Store(false)
	}
	return true
}
