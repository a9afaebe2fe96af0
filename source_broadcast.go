package msgflux

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/memq"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

const (
	// One read of the log takes at most this much.
	maxRead, maxReadBytes = 1000, 4 << 20
	// maxReadGap keeps an idle reader's cursor within the life of the log.
	maxReadGap = store.BroadcastLife / 2
)

// WithGapHandler sets a function that is called when a [Broadcast] consumer may have missed
// messages: after this process could not read the store for longer than [WithLease], or when the
// store no longer has all that it should have read. A consumer that invalidates a cache empties it
// there. The function is called once the store answers again, and is given five seconds.
//
// Without it such a gap is only logged. If several of a name's registrations have one, each is called.
func WithGapHandler(fn func(ctx context.Context)) ConsumerOption {
	return consumerOption(func(c *consumerConfig) error { return setPresent(&c.onGap, fn, "WithGapHandler") })
}

// broadcastReader follows the store's log for one broadcast consumer, and feeds its channel. From
// there on a message fares like an at-most-once one. The store knows nothing of the reader.
type broadcastReader struct {
	*consumer
	store   store.Broadcasts
	cfg     *config
	memory  *memorySource
	types   []string
	outage  *loop.Outage
	arrived loop.Signal
	cursor  atomic.Pointer[string] // all before it is in the channel
}

func newBroadcastReader(r *registry, c *consumer, memory *memorySource, o *loop.Outage) *broadcastReader {
	b := &broadcastReader{
		consumer: c, store: r.caps.Broadcasts, cfg: r.cfg, memory: memory, types: slices.Sorted(maps.Keys(c.routes)), outage: o, arrived: loop.NewSignal(),
	}
	b.cursor.Store(new(""))
	return b
}

// broadcastReaders has a process's readers by their consumers' names.
type broadcastReaders map[string]*broadcastReader

// wake notes that the log may have news for the named consumers, or for all if none is named.
func (readers broadcastReaders) wake(consumers []string) {
	for name, r := range readers {
		if len(consumers) == 0 || slices.Contains(consumers, name) {
			r.arrived.Poke()
		}
	}
}

func (b *broadcastReader) read(ctx context.Context, limit int) (store.ReadResult, error) {
	return b.store.Read(ctx, store.ReadRequest{Cursor: *b.cursor.Load(), Types: b.types, Limit: limit, MaxBytes: maxReadBytes})
}

// begin takes up the log at its present end.
func (b *broadcastReader) begin(ctx context.Context) error {
	res, err := b.read(ctx, 1)
	b.cursor.Store(&res.Cursor)
	return err
}

func (b *broadcastReader) run(ctx context.Context) {
	// expected is when the reader means to have its next answer.
	for expected := time.Now(); ctx.Err() == nil; {
		var res store.ReadResult
		asked := time.Now()
		if !b.outage.Try(ctx, loop.StoreTimeout, func(ctx context.Context) (err error) {
			res, err = b.read(ctx, maxRead)
			return err
		}) {
			continue
		}
		if res.Gap || time.Since(expected) > b.cfg.leaseDuration {
			b.reportGap(ctx)
		}
		for i := range res.Broadcasts {
			if b.deliver(ctx, &res.Broadcasts[i], asked) != nil {
				return // the bus is shutting down
			}
		}
		b.cursor.Store(&res.Cursor)
		if expected = time.Now(); !res.More {
			wait := min(b.cfg.pollInterval, maxReadGap)
			b.arrived.Wait(ctx, wait)
			expected = expected.Add(min(time.Since(expected), wait))
		}
	}
}

// deliver waits for room in the channel, for a broadcast that was asked for at the given time.
func (b *broadcastReader) deliver(ctx context.Context, read *store.Broadcast, asked time.Time) error {
	msg := read.Message
	if msg.TTL > 0 { // in memory, expiry goes by this process's clock
		msg.DueAt = asked.Add(read.ExpiresIn - msg.TTL)
	}
	copies := copyBatch{Msgs: []store.Message{msg}, To: []*fanout{b.memory.broadcasts[b.routes[msg.Type]]}}
	room, err := b.memory.Reserve(ctx, copies, memq.Caller[*dispatch.Job]{})
	if err == nil {
		_, err = b.memory.Deliver(ctx, copies, room, memq.Caller[*dispatch.Job]{})
	}
	return err
}

func (b *broadcastReader) reportGap(ctx context.Context) {
	log := b.cfg.logger.With(slog.String("consumer", b.name))
	log.Warn("msgflux: this process was cut off from the store, and may have missed broadcasts")
	b.telemetry.Gap()
	for _, fn := range b.onGaps {
		if err := usercode.Isolate(ctx, func(ctx context.Context) error { fn(ctx); return nil }); err != nil && ctx.Err() == nil {
			log.Error("msgflux: the gap handler failed", "error", err)
		}
	}
}

// behind tells msgfluxtest whether the log has something for this reader.
func (b *broadcastReader) behind() bool {
	res, err := b.read(context.Background(), 1)
	if len(res.Broadcasts) > 0 {
		b.arrived.Poke()
	}
	return err != nil || len(res.Broadcasts) > 0
}
