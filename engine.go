package msgflux

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/sched"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// maxSleeping bounds one consumer's messages that wait for a retry.
	maxSleeping = 1024
	// abandonAfter is how long a handler may go on after its context has ended.
	abandonAfter = 5 * time.Second
	// maxAbandoned bounds a consumer's abandoned calls. Further ones keep their
	// place in its concurrency, so it slows to a stop while others go on.
	maxAbandoned = 100
)

var errAbandoned = fmt.Errorf("msgflux: the handler was abandoned: it was still running %v after its context ended", abandonAfter)

// Delivery describes the message that a handler has been called with.
type Delivery struct {
	// ID is the same for every consumer, on every attempt and after a replay.
	ID       string
	Type     string
	Consumer string
	Key      string
	Tenant   string
	// Attempt counts the handler calls so far, from 1. It leaves out those that
	// failed during a hold, and may miss those that ended in a crash of the process.
	Attempt int
	// Headers is the caller's own copy. It includes the trace context.
	Headers map[string]string
	// PublishedAt is when Publish or Schedule was called, by that process's clock.
	PublishedAt time.Time
	// DueAt is when the message was first due: the time that it was scheduled for, or else when it
	// was published. On a store without the Expiry capability it is always PublishedAt.
	DueAt time.Time
	// ExpiresAt is when it expires, or zero if it does not. See [WithTTL].
	ExpiresAt time.Time
}

// DeliveryFromContext returns the delivery behind a handler's context. It
// reports false for any other context, and for that of a batch handler, which
// has [DeliveriesFromContext].
func DeliveryFromContext(ctx context.Context) (Delivery, bool) {
	if j := dispatch.FromContext(ctx); j != nil && !j.Batched() {
		return deliveryOf(j), true
	}
	return Delivery{}, false
}

func deliveryOf(j *dispatch.Job) Delivery {
	// Corrupt headers fail the dispatch before any handler can ask for them.
	headers, _ := codec.UnpackHeaders(j.Msg.Headers)
	d := Delivery{
		ID: j.Msg.ID, Type: j.Msg.Type, Consumer: j.Route.Consumer, Key: j.Msg.Key, Tenant: j.Msg.Tenant,
		Attempt: j.Attempts(), Headers: headers, PublishedAt: j.Msg.PublishedAt, DueAt: dueAt(j.Msg).Round(0),
	}
	if j.Expires != nil {
		d.ExpiresAt = d.DueAt.Add(j.Msg.TTL)
	}
	return d
}

func dueAt(msg *store.Message) time.Time {
	if msg.DueAt.IsZero() {
		return msg.PublishedAt
	}
	return msg.DueAt
}

// engine runs handlers. Each consumer has a lane in one scheduler, whose tasks are
// dispatch jobs from either kind of source. This file sets the limits on them.
type engine struct {
	*sched.Scheduler
	cfg *config
	// defaultConcurrency leaves a quarter of the slots to others when there are several
	// consumers, so that one cannot take them all.
	defaultConcurrency int
	lanes              map[*consumer]*sched.Lane
}

func newEngine(cfg *config, consumers int) *engine {
	e := &engine{cfg: cfg, defaultConcurrency: cfg.parallelism, lanes: map[*consumer]*sched.Lane{}}
	if consumers > 1 {
		e.defaultConcurrency -= cfg.parallelism / 4
	}
	e.Scheduler = sched.New(sched.Config{
		Slots: cfg.parallelism, MaxSleeping: maxSleeping, AbandonAfter: abandonAfter, MaxAbandoned: maxAbandoned, Abandon: e.abandon,
	})
	return e
}

// addLane makes the engine run a consumer's jobs from source.
func (e *engine) addLane(c *consumer, source sched.Source) *sched.Lane {
	if c.concurrency > e.cfg.parallelism {
		e.cfg.logger.Warn("msgflux: WithMaxParallelism caps this consumer's WithConcurrency; raise it to run that many at once",
			"consumer", c.name, "concurrency", c.concurrency, "max_parallelism", e.cfg.parallelism)
	}
	var limiter sched.Limiter
	if c.rate > 0 {
		limiter = rateLimiter{rate.NewLimiter(rate.Limit(c.rate), c.burst)}
	}
	e.lanes[c] = e.AddLane(source, min(cmp.Or(c.concurrency, e.defaultConcurrency), e.cfg.parallelism), limiter)
	return e.lanes[c]
}

func (e *engine) abandon(t sched.Task) {
	j := t.(*dispatch.Job)
	e.cfg.logger.Error("msgflux: abandoned a handler that ignores its context", j.LogArgs()...)
	j.Abandon(errAbandoned)
}

// handlerBehind returns the job whose running handler ctx comes from, if it is this
// engine's.
func (e *engine) handlerBehind(ctx context.Context) *dispatch.Job {
	if j := dispatch.FromContext(ctx); j != nil && j.Seat().CallingIn(e.Scheduler) {
		return j
	}
	return nil
}

// rateLimiter is WithRateLimit: a token bucket with a token for each handler call.
type rateLimiter struct{ bucket *rate.Limiter }

func (l rateLimiter) Wait() time.Duration {
	missing := 1 - l.bucket.Tokens()
	return time.Duration(math.Ceil(missing / float64(l.bucket.Limit()) * float64(time.Second)))
}

func (l rateLimiter) Spend()         { l.bucket.Reserve() }
func (l rateLimiter) Refund()        { l.bucket.ReserveN(time.Now(), -1) }
func (l rateLimiter) Allowance() int { return max(0, int(l.bucket.Tokens())) }
