package msgflux

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"runtime"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/store"
)

// Upper limits on options, far above real use and far below overflow.
const (
	maxDuration = 10 * 365 * 24 * time.Hour
	maxHandlers = 100_000
	maxRetries  = 1_000_000
	maxBuffered = 100_000_000

	minRate, maxRate = 1e-6, 1e9 // a second
)

// Option configures a [Bus]. [New] refuses a senseless value and names the option.
type Option interface{ applyBus(*config) error }

type busOption func(*config) error

func (o busOption) applyBus(c *config) error { return o(c) }

type config struct {
	handling // the consumers' defaults
	capacity int

	parallelism       int
	maxPayload        int
	compressAbove     int
	pollInterval      time.Duration
	holdInterval      time.Duration
	holdThreshold     int
	maxBuffered       int
	retention         time.Duration
	purgeInterval     time.Duration
	purgeChosen       bool // WithPurge was given
	promotionInterval time.Duration
	leaseDuration     time.Duration

	codecs         codecs
	store          store.Store
	logger         *slog.Logger
	tracerProvider trace.TracerProvider
	meterProvider  metric.MeterProvider
	propagator     propagation.TextMapPropagator
}

func newConfig(opts []Option) (*config, error) {
	c := &config{
		handling: handling{
			retries: 3, retryDelay: 200 * time.Millisecond,
			redeliveries: 3, redeliveryDelay: time.Second,
			timeout: 5 * time.Minute,
		},
		capacity:          1000,
		parallelism:       max(32, runtime.GOMAXPROCS(0)),
		maxPayload:        64 << 10,
		compressAbove:     4 << 10,
		pollInterval:      time.Second,
		holdThreshold:     1,
		maxBuffered:       1000,
		retention:         4 * time.Hour,
		purgeInterval:     time.Hour,
		promotionInterval: time.Second,
		leaseDuration:     30 * time.Second,
		logger:            slog.Default(),
	}
	if err := applyOptions(opts, Option.applyBus, c); err != nil {
		return nil, err
	}
	if c.holdThreshold > c.maxBuffered {
		return nil, fmt.Errorf("msgflux: WithBufferedPublishing: a threshold of %d is never reached with WithMaxBufferedMessages(%d)",
			c.holdThreshold, c.maxBuffered)
	}
	return c, nil
}

func applyOptions[O, C any](opts []O, apply func(O, *C) error, cfg *C) error {
	for _, opt := range opts {
		if any(opt) == nil {
			return errors.New("msgflux: an option is nil")
		}
		if err := apply(opt, cfg); err != nil {
			return err
		}
	}
	return nil
}

// set stores an option's argument if it lies within its bounds.
func set[T cmp.Ordered](dst *T, v, low, high T, what string) error {
	if within := v >= low && v <= high; !within { // so NaN is refused too
		return fmt.Errorf("msgflux: %s must be from %v to %v, not %v", what, low, high, v)
	}
	*dst = v
	return nil
}

// setPresent stores an option's argument unless it is nil, typed or not.
func setPresent[T any](dst *T, v T, option string) error {
	if isNil(reflect.ValueOf(v)) {
		return fmt.Errorf("msgflux: %s: the argument is nil", option)
	}
	*dst = v
	return nil
}

func isNil(v reflect.Value) bool {
	switch v.Kind() {
	case reflect.Invalid:
		return true
	case reflect.Pointer, reflect.Func, reflect.Map, reflect.Slice:
		return v.IsNil()
	}
	return false
}

// WithStore sets the database behind at-least-once consumers, Schedule and
// Every. The bus does not close it. There is none by default.
func WithStore(s store.Store) Option {
	return busOption(func(c *config) error { return setPresent(&c.store, s, "WithStore") })
}

// WithMaxParallelism limits the handlers that run at once, over all consumers.
// The default is 32, or GOMAXPROCS if that is more.
func WithMaxParallelism(n int) Option {
	return busOption(func(c *config) error { return set(&c.parallelism, n, 1, maxHandlers, "WithMaxParallelism") })
}

// WithMaxPayloadSize limits a message's JSON, or its codec's output, before compression. The default
// is 64 KiB and the most is 16 MiB.
func WithMaxPayloadSize(bytes int) Option {
	return busOption(func(c *config) error { return set(&c.maxPayload, bytes, 1, codec.MaxPayload, "WithMaxPayloadSize") })
}

// WithCompression compresses, with Brotli, JSON that is longer than the given
// size. The default is 4 KiB; 0 compresses every message.
func WithCompression(aboveBytes int) Option {
	return busOption(func(c *config) error {
		return set(&c.compressAbove, min(aboveBytes, codec.MaxPayload), 0, codec.MaxPayload, "WithCompression")
	})
}

// WithPollInterval sets the longest wait for durable work when no wake-up
// arrives. The default is one second.
func WithPollInterval(d time.Duration) Option {
	return busOption(func(c *config) error {
		return set(&c.pollInterval, d, time.Millisecond, maxDuration, "WithPollInterval")
	})
}

// WithBufferedPublishing holds a group commit back until it has threshold
// messages or its first has waited for interval. By default nothing is held:
// publishes that arrive during one commit share the next.
func WithBufferedPublishing(interval time.Duration, threshold int) Option {
	return busOption(func(c *config) error {
		return cmp.Or(
			set(&c.holdInterval, interval, 0, time.Hour, "WithBufferedPublishing: the interval"),
			set(&c.holdThreshold, threshold, 1, maxBuffered, "WithBufferedPublishing: the threshold"))
	})
}

// WithMaxBufferedMessages limits the durable publishes that await their commit;
// further ones wait for room. The default is 1000.
func WithMaxBufferedMessages(n int) Option {
	return busOption(func(c *config) error { return set(&c.maxBuffered, n, 1, maxBuffered, "WithMaxBufferedMessages") })
}

// WithPurge removes, every interval and soon after Start, the finished messages
// that were published more than olderThan ago. Their ids can then be used again.
// The defaults are four hours and one hour.
//
// olderThan also protects the messages of this bus's at-least-once consumers from
// other processes: a message stays for the longest time that any of its consumers
// asks for. A bus with no such consumer purges only if it has this option.
func WithPurge(olderThan, interval time.Duration) Option {
	return busOption(func(c *config) error {
		c.purgeChosen = true
		return cmp.Or(
			set(&c.retention, olderThan, 0, maxDuration, "WithPurge: the age"),
			set(&c.purgeInterval, interval, time.Millisecond, maxDuration, "WithPurge: the interval"))
	})
}

// WithPromotionInterval sets the longest wait between looks for scheduled
// messages that are due. The default is one second.
func WithPromotionInterval(d time.Duration) Option {
	return busOption(func(c *config) error {
		return set(&c.promotionInterval, d, time.Millisecond, maxDuration, "WithPromotionInterval")
	})
}

// WithLease sets how soon the work of a dead process is taken over. Leases are
// renewed, so a handler may run for longer. The default is 30 seconds.
func WithLease(d time.Duration) Option {
	return busOption(func(c *config) error { return set(&c.leaseDuration, d, 10*time.Millisecond, maxDuration, "WithLease") })
}

// WithLogger sets where the bus logs. The default is [slog.Default].
func WithLogger(l *slog.Logger) Option {
	return busOption(func(c *config) error { return setPresent(&c.logger, l, "WithLogger") })
}

// WithTracerProvider replaces OpenTelemetry's global tracer provider.
func WithTracerProvider(tp trace.TracerProvider) Option {
	return busOption(func(c *config) error { return setPresent(&c.tracerProvider, tp, "WithTracerProvider") })
}

// WithMeterProvider replaces OpenTelemetry's global meter provider.
func WithMeterProvider(mp metric.MeterProvider) Option {
	return busOption(func(c *config) error { return setPresent(&c.meterProvider, mp, "WithMeterProvider") })
}

// WithPropagator sets how a trace travels in a message's headers. The default
// is W3C trace context, whatever the global propagator is.
func WithPropagator(p propagation.TextMapPropagator) Option {
	return busOption(func(c *config) error { return setPresent(&c.propagator, p, "WithPropagator") })
}
