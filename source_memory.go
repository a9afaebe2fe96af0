package msgflux

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/batch"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/memq"
	"github.com/msgflux-go/msgflux/internal/probe"
	"github.com/msgflux-go/msgflux/internal/sched"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

// Drop describes an at-most-once message that one consumer lost. See
// [WithDropHandler].
type Drop struct {
	// Delivery has an Attempt of zero if the handler was never called.
	Delivery
	Reason DropReason
	// Err is the handler's last error, or whatever else caused the loss. It may
	// be nil.
	Err error
	// Payload is the message's JSON, unless Codec names the codec that wrote it.
	Payload json.RawMessage
	Codec   string
}

// DropReason says why a message was lost.
type DropReason string

// The reasons.
const (
	DroppedFull       DropReason = "full"       // its channel had no room
	DroppedFailed     DropReason = "failed"     // its handler failed for good
	DroppedSuperseded DropReason = "superseded" // a newer one replaced it, under [LatestOnly]
	DroppedAtShutdown DropReason = "shutdown"   // the bus stopped first
	DroppedExpired    DropReason = "expired"    // its time ran out; see [WithTTL]
	// DroppedUnproven means that the bus could not learn whether the publish was
	// committed, so at-least-once consumers may have got the message. Either the
	// store's reply was lost and no repeat [WithID] came within a minute, or a
	// publish [InTx] seemed to be rolled back when the bus could ask an hour later.
	DroppedUnproven DropReason = "unproven"
)

type (
	copyBatch   = memq.Batch[*dispatch.Job]
	fanout      = memq.Fanout[*dispatch.Job]
	channel     = memq.Channel[*dispatch.Job]
	reservation = memq.Reservation[*dispatch.Job]
)

var (
	channelModes = map[FullMode]memq.Mode{Wait: memq.Wait, DropOldest: memq.DropOldest, DropNewest: memq.DropNewest, DropWrite: memq.DropWrite}
	dropReasons  = map[memq.Reason]DropReason{memq.Full: DroppedFull, memq.Replaced: DroppedSuperseded, memq.Closed: DroppedAtShutdown}
	noFanout     = new(fanout)

	errTxOpen = errors.New("msgflux: its transaction had not been seen to commit")
)

// memorySource feeds the at-most-once and broadcast consumers, each from its own channel,
// and reports every copy that one of them loses.
type memorySource struct {
	memq.Set[*dispatch.Job]
	channels   map[*consumer]*channelSource
	fanouts    []fanout // by messageType.index, for the types that were known at Start
	broadcasts map[*route]*fanout

	log      *slog.Logger
	observer probe.Observer
	// These losses can come in thousands, so only some are logged.
	fullLog, unprovenLog rate.Sometimes
	// atShutdown counts the copies dropped for that reason, and uncommitted those of
	// them whose transactions were still open.
	atShutdown, uncommitted atomic.Int64
}

func newMemorySource(r *registry, e *engine, observer probe.Observer) *memorySource {
	const logEvery = 10 * time.Second
	s := &memorySource{
		channels: map[*consumer]*channelSource{}, broadcasts: map[*route]*fanout{},
		fanouts: make([]fanout, len(r.byName)), log: r.cfg.logger, observer: observer,
		fullLog: rate.Sometimes{Interval: logEvery}, unprovenLog: rate.Sometimes{Interval: logEvery},
	}
	s.ErrFull, s.ErrClosed = ErrFull, ErrClosed
	s.Lost = func(l memq.Loss[*dispatch.Job]) { s.drop([]*dispatch.Job{l.Item}, dropReasons[l.Reason], nil) }
	for _, c := range r.with(AtMostOnce, Broadcast) {
		source := new(channelSource)
		lane := e.addLane(c, source)
		source.channel = s.Add(memq.Config{
			Name: c.name, Capacity: cmp.Or(c.capacity, r.cfg.capacity), Mode: channelModes[c.whenFull], Order: c.order(), Debounce: c.debounce,
			Signal: lane.Signal,
		})
		if s.channels[c] = source; c.batched {
			source.batches = batch.New(c.batchSize(), c.batching.Wait, lane.Signal, lane.Signal)
			source.batchEnded = func(part *dispatch.Job, result dispatch.Result) { c.batchFailed(r.cfg, part, result) }
		}
		for _, rt := range c.routes {
			if c.semantics == Broadcast {
				s.broadcasts[rt] = new(fanout)
				s.connect(s.broadcasts[rt], rt)
			}
		}
	}
	for _, mt := range r.byName {
		for _, rt := range mt.memory {
			s.connect(&s.fanouts[mt.index], rt)
		}
	}
	return s
}

// connect gives a route a copy of each message that goes to f.
func (s *memorySource) connect(f *fanout, rt *route) {
	origin := &memoryRoute{rt, s, s.channels[rt.consumer].channel}
	f.Add(origin.channel, func(msg *store.Message) *dispatch.Job {
		j := new(dispatch.Job).Init(msg, &rt.Route, origin, 0)
		if msg.TTL > 0 {
			j.Expires = new(msg.DueAt.Add(msg.TTL))
		}
		return j
	})
}

// hurry lets all run that waits for its key to go quiet or its batch to fill.
func (s *memorySource) hurry() {
	for _, c := range s.channels {
		if c.Hurry(); c.batches != nil {
			c.batches.Hurry()
		}
	}
}

// closeBatches drops the parts of batches that wait, and returns the copies that are in no batch yet.
func (s *memorySource) closeBatches() (left []*dispatch.Job) {
	for _, c := range s.channels {
		if c.batches != nil {
			left = append(left, c.batches.Close(ErrClosed)...)
		}
	}
	return left
}

// lingering tells msgfluxtest whether a batch is filling, or a key goes quiet within d.
func (s *memorySource) lingering(d time.Duration) bool {
	for _, c := range s.channels {
		if c.DueWithin(d) || c.batches != nil && c.batches.Filling() {
			return true
		}
	}
	return false
}

func (s *memorySource) fanoutOf(mt *messageType) *fanout {
	if len(mt.memory) == 0 {
		return noFanout
	}
	return &s.fanouts[mt.index]
}

// asCaller describes p's caller to the channels, which let a handler lend its slot
// while it waits for room, and refuse it a wait that would deadlock.
func (p *publication) asCaller() memq.Caller[*dispatch.Job] {
	caller := memq.Caller[*dispatch.Job]{NoWait: p.noWait}
	if p.handler != nil {
		caller.Handler = p.handler.Seat()
		if from, ok := p.handler.Lead().Origin.(*memoryRoute); ok {
			caller.Own = from.channel
		}
	}
	return caller
}

// deliver queues a publication's copies. It drops those for which no room comes.
func (s *memorySource) deliver(ctx context.Context, p *publication, room reservation) error {
	queued, err := s.Deliver(ctx, p.copyBatch, room, p.asCaller())
	if err == nil {
		return nil
	}
	s.drop(p.Slice(queued, len(p.Msgs)).Copies(), DroppedFull, err)
	if errors.Is(err, ErrFull) {
		err = errors.New(err.Error()) // ErrFull would promise that nothing was published
	}
	return fmt.Errorf("%w; the batch is stored for any at-least-once consumer, but only its first %d messages reached the at-most-once ones", err, queued)
}

// channelSource is a channel as a [sched.Source]. Its Take keeps a nil job from
// becoming a task that is not nil.
type channelSource struct {
	*channel
	// These are nil unless the consumer takes batches.
	batches    *batch.Collector
	batchEnded func(*dispatch.Job, dispatch.Result)
}

func (c *channelSource) Ready() bool {
	return c.channel.Ready() || c.batches != nil && (c.batches.Ready() || c.batches.Filling())
}

func (c *channelSource) Take() (sched.Task, bool) {
	if c.batches != nil {
		return c.takeBatch()
	}
	if j, more := c.channel.Take(); j != nil {
		return j, more
	}
	return nil, false
}

// memoryRoute is the [dispatch.Origin] of one route's at-most-once jobs.
type memoryRoute struct {
	*route
	source  *memorySource
	channel *channel
}

// Done drops a message whose dispatch did not succeed, and frees its key.
func (r *memoryRoute) Done(j *dispatch.Job, result dispatch.Result) {
	if !result.Began.IsZero() {
		r.consumer.telemetry.Waited(result.Began.Sub(dueAt(j.Msg)))
	}
	switch result.Verdict {
	case dispatch.Succeeded:
	case dispatch.Interrupted:
		r.source.drop([]*dispatch.Job{j}, DroppedAtShutdown, result.Err)
	case dispatch.Expired:
		r.source.drop([]*dispatch.Job{j}, DroppedExpired, result.Err)
	default:
		r.source.log.Error("msgflux: dropped a message whose handler failed", result.LogArgs(j)...)
		r.source.drop([]*dispatch.Job{j}, DroppedFailed, result.Err)
	}
	r.channel.Done(j.Msg)
}

// drop counts and logs lost copies, and then tells their drop handlers.
func (s *memorySource) drop(jobs []*dispatch.Job, reason DropReason, cause error) {
	for _, j := range jobs {
		j.Route.Telemetry.Dropped(string(reason))
		switch reason {
		case DroppedFull:
			s.fullLog.Do(func() { s.log.Warn("msgflux: a full channel is dropping messages", j.LogArgs()...) })
		case DroppedUnproven:
			s.unprovenLog.Do(func() {
				s.log.Warn("msgflux: dropping messages whose publishes may have been committed", j.LogArgs()...)
			})
		case DroppedAtShutdown:
			if s.atShutdown.Add(1); cause == errTxOpen { //nolint:errorlint // Unwrapping could run a handler's code.
				s.uncommitted.Add(1)
			}
		}
		if s.observer != nil {
			s.observer.Dropped(j.Route.Consumer, *j.Msg, string(reason), cause)
		}
	}
	for _, j := range jobs {
		onDrop := j.Origin.(*memoryRoute).onDrop
		if onDrop == nil {
			continue
		}
		if err := usercode.Isolate(context.Background(), func(ctx context.Context) error {
			payload, err := codec.Unpack(j.Msg.Payload, j.Msg.Encoding)
			onDrop(ctx, Drop{Delivery: deliveryOf(j), Reason: reason, Err: cause, Payload: slices.Clone(payload), Codec: codec.NameOf(j.Msg.Payload, j.Msg.Encoding)})
			return err
		}); err != nil {
			s.log.Error("msgflux: the drop handler failed", j.LogArgs("error", err)...)
		}
	}
}
