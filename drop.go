package msgflux

import (
	"context"
	"encoding/json"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/probe"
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
	// Payload is the message's JSON.
	Payload json.RawMessage
}

// DropReason says why a message was lost.
type DropReason string

// The reasons.
const (
	DroppedFull       DropReason = "full"       // its channel had no room
	DroppedFailed     DropReason = "failed"     // its handler failed for good
	DroppedSuperseded DropReason = "superseded" // a newer one replaced it, under [LatestOnly]
	DroppedAtShutdown DropReason = "shutdown"   // the bus stopped first
	// DroppedUnproven means that the bus could not learn whether the publish was
	// committed, so at-least-once consumers may have got the message. Either the
	// store's reply was lost and no repeat [WithID] came within a minute, or a
	// publish [InTx] seemed to be rolled back when the bus could ask an hour later.
	DroppedUnproven DropReason = "unproven"
)

// loss is a drop that has yet to be reported.
type loss struct {
	job    *job
	reason DropReason
	result result
}

// dropReporter counts and logs losses, and tells their drop handlers.
type dropReporter struct {
	log         *slog.Logger
	observer    probe.Observer // nil outside msgfluxtest
	atShutdown  atomic.Int64
	uncommitted atomic.Int64 // those of them whose transactions were still open
	// These losses can come in thousands.
	fullLog, unprovenLog rate.Sometimes
}

func newDropReporter(log *slog.Logger, observer probe.Observer) *dropReporter {
	const logEvery = 10 * time.Second
	return &dropReporter{log: log, observer: observer, fullLog: rate.Sometimes{Interval: logEvery}, unprovenLog: rate.Sometimes{Interval: logEvery}}
}

func (d *dropReporter) report(losses ...loss) {
	for _, l := range losses {
		j := l.job
		j.route.telemetry.Dropped(string(l.reason))
		switch l.reason {
		case DroppedFailed:
			d.log.Error("msgflux: dropped a message whose handler failed", l.result.logArgs(j)...)
		case DroppedFull:
			d.fullLog.Do(func() { d.log.Warn("msgflux: a full channel is dropping messages", j.logArgs()...) })
		case DroppedUnproven:
			d.unprovenLog.Do(func() {
				d.log.Warn("msgflux: dropping messages whose publishes may have been committed", j.logArgs()...)
			})
		case DroppedAtShutdown:
			d.atShutdown.Add(1)
			if l.result.err == errTxOpen { //nolint:errorlint // Unwrapping would run a handler's code.
				d.uncommitted.Add(1)
			}
		}
		if d.observer != nil {
			d.observer.Dropped(j.route.consumer.name, *j.msg, string(l.reason), l.result.err)
		}
	}
	for _, l := range losses {
		if l.job.route.onDrop != nil {
			d.callHandler(l)
		}
	}
}

func (d *dropReporter) callHandler(l loss) {
	j := l.job
	err := isolate(context.Background(), func(ctx context.Context) error {
		payload, err := codec.Unpack(j.msg.Payload, j.msg.Encoding)
		j.route.onDrop(ctx, Drop{Delivery: j.delivery(), Reason: l.reason, Err: l.result.err, Payload: slices.Clone(payload)})
		return err
	})
	if err != nil {
		d.log.Error("msgflux: the drop handler failed", j.logArgs("error", err)...)
	}
}

// reportAll reports every at-most-once copy of messages that were never queued.
func (d *dropReporter) reportAll(msgs []store.Message, types []*messageType, reason DropReason, cause error) {
	var losses []loss
	for i, mt := range types {
		for _, r := range mt.memory {
			losses = append(losses, loss{job: newJob(&msgs[i], r), reason: reason, result: result{err: cause}})
		}
	}
	d.report(losses...)
}
