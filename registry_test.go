package msgflux_test

import (
	"context"
	"errors"
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

func nothing[T any](context.Context, T) error { return nil }

func TestNewNamesTheSenselessOption(t *testing.T) {
	for name, opts := range map[string][]msgflux.Option{
		"WithMaxParallelism":      {msgflux.WithMaxParallelism(0), msgflux.WithMaxParallelism(math.MaxInt)},
		"WithRetry":               {msgflux.WithRetry(-1, 0), msgflux.WithRetry(1, -1), msgflux.WithRetry(math.MaxInt, 0)},
		"WithTimeout":             {msgflux.WithTimeout(0), msgflux.WithTimeout(math.MaxInt64)},
		"WithRedelivery":          {msgflux.WithRedelivery(-1, 0), msgflux.WithRedelivery(1, math.MaxInt64)},
		"WithMaxPayloadSize":      {msgflux.WithMaxPayloadSize(0), msgflux.WithMaxPayloadSize(16<<20 + 1)},
		"WithChannelCapacity":     {msgflux.WithChannelCapacity(0)},
		"WithPollInterval":        {msgflux.WithPollInterval(0)},
		"WithBufferedPublishing":  {msgflux.WithBufferedPublishing(-1, 1), msgflux.WithBufferedPublishing(1, 0), msgflux.WithBufferedPublishing(1, 1001)},
		"WithMaxBufferedMessages": {msgflux.WithMaxBufferedMessages(0)},
		"WithPurge":               {msgflux.WithPurge(-1, time.Hour), msgflux.WithPurge(time.Hour, 0)},
		"WithPromotionInterval":   {msgflux.WithPromotionInterval(0)},
		"WithLease":               {msgflux.WithLease(30)},
		"WithCompression":         {msgflux.WithCompression(-1)},
		"WithMiddleware":          {msgflux.WithMiddleware(nil)},
		"WithDropHandler":         {msgflux.WithDropHandler(nil)},
		"WithStore":               {msgflux.WithStore(nil), msgflux.WithStore((*memstore.Store)(nil))},
		"WithLogger":              {msgflux.WithLogger(nil)},
		"WithTracerProvider":      {msgflux.WithTracerProvider(nil)},
		"WithMeterProvider":       {msgflux.WithMeterProvider(nil)},
		"WithPropagator":          {msgflux.WithPropagator(nil)},
		"option is nil":           {nil},
	} {
		for _, opt := range opts {
			_, err := msgflux.New(opt)
			says(t, err, name)
		}
	}
}

type (
	hidden     struct{ n int } //nolint:unused // What JSON cannot see is the point.
	box[T any] struct{ V T }
	renamed    struct{ N int }
	impostor   struct{ N int }
	nameless   struct{ N int }
	panicky    struct{ N int }
)

func (renamed) MessageType() string   { return "orders.v1" }
func (*impostor) MessageType() string { return "orders.v1" }
func (nameless) MessageType() string  { return "" }
func (panicky) MessageType() string   { panic("no name") }

func TestRegisterRefusals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		b, most, least := r.Bus, msgflux.AtMostOnce, msgflux.AtLeastOnce
		on(r, "taken", most, nothing[ping], msgflux.WithConcurrency(2))
		on(r, "taken", most, nothing[renamed])
		with := func(s msgflux.Semantics, opts ...msgflux.ConsumerOption) error {
			return msgflux.Register(b, "c", s, nothing[ping], opts...)
		}
		for part, err := range map[string]error{
			"is empty":            msgflux.Register(b, "", most, nothing[ping]),
			"above the limit":     msgflux.Register(b, strings.Repeat("n", 256), most, nothing[ping]),
			"NUL":                 msgflux.Register(b, "a\x00", most, nothing[ping]),
			"UTF-8":               msgflux.Register(b, "a\xff", most, nothing[ping]),
			"control character":   msgflux.Register(b, "a\nb", most, nothing[ping]),
			"white space":         msgflux.Register(b, "billing ", most, nothing[ping]),
			"handler is nil":      msgflux.Register[ping](b, "c", most, nil),
			"bus is nil":          msgflux.Register(nil, "c", most, nothing[ping]),
			"semantics 7":         with(7),
			"already registered":  msgflux.Register(b, "taken", most, nothing[*ping]),
			"other semantics":     msgflux.Register(b, "taken", least, nothing[pong]),
			"both 2 and 3":        msgflux.Register(b, "taken", most, nothing[pong], msgflux.WithConcurrency(3)),
			"is an interface":     msgflux.Register(b, "c", most, nothing[error]),
			"anonymous":           msgflux.Register(b, "c", most, nothing[struct{ N int }]),
			"generic":             msgflux.Register(b, "c", most, nothing[box[int]]),
			"no field that JSON":  msgflux.Register(b, "c", most, nothing[hidden]),
			"cannot be encoded":   msgflux.Register(b, "c", most, nothing[context.CancelFunc]),
			`named "orders.v1"`:   msgflux.Register(b, "c", most, nothing[impostor]),
			"message type name":   msgflux.Register(b, "c", most, nothing[nameless]),
			"panic: no name":      msgflux.Register(b, "c", most, nothing[panicky]),
			"WithConcurrency":     with(most, msgflux.WithConcurrency(0)),
			"WhenFull: the mode":  with(most, msgflux.WhenFull(9)),
			"drops nothing":       with(least, msgflux.WhenFull(msgflux.DropOldest)),
			"WithRateLimit":       with(most, msgflux.WithRateLimit(math.NaN(), 1)),
			"the burst":           with(most, msgflux.WithRateLimit(1, 0)),
			"both Ordered":        with(most, msgflux.Ordered(), msgflux.LatestOnly()),
			"needs Ordered":       with(least, msgflux.ContinuePastDeadLetters()),
			"with a drop mode":    with(most, msgflux.LatestOnly(), msgflux.WhenFull(msgflux.DropWrite)),
			"option is nil":       with(most, nil),
			"panic: cannot build": with(most, msgflux.WithMiddleware(func(msgflux.Handler) msgflux.Handler { panic("cannot build") })),
		} {
			says(t, err, part)
		}

		// None of the refusals left anything behind.
		ok(t, with(least))
		r.start()
		says(t, msgflux.Register(b, "late", most, nothing[ping]), "before Start")
		is(t, r.Publish(t.Context(), pong{}), msgflux.ErrNoConsumers)
	})
}

func TestFeaturesAStoreLacksFailEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		says(t, msgflux.Register(rigOn(t, nil).Bus, "billing", msgflux.AtLeastOnce, nothing[ping]), `"billing"`)

		inner := memstore.New()
		r := rigOn(t, bare{inner})
		is(t, msgflux.Register(r.Bus, "c", msgflux.AtLeastOnce, nothing[ping], msgflux.Ordered()), errors.ErrUnsupported)
		is(t, msgflux.Every(r.Bus, "e", "@daily", func(time.Time) ping { return ping{} }), errors.ErrUnsupported)
		got := r.collect("c", msgflux.AtLeastOnce)
		r.start()
		_, err := r.Schedule(t.Context(), ping{}, time.Now())
		is(t, err, errors.ErrUnsupported)
		_, err = r.CancelScheduled(t.Context(), "id")
		is(t, err, errors.ErrUnsupported)
		is(t, r.Publish(t.Context(), ping{}, msgflux.InTx(inner.Begin())), errors.ErrUnsupported)

		// The required methods alone deliver, to another process by its poll.
		rigOn(t, bare{inner}).start().send(ping{1})
		pass(time.Second)
		got.want(t, 1)
	})
}
