package msgflux_test

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

// shaped has an interface field, which JSON cannot bring back.
type shaped struct{ Shape fmt.Stringer }

func init() { gob.Register(time.Duration(0)) }

// salted is gob after a random byte, so that it never writes a message the same way twice. It
// leaves pongs to JSON, and fails with what failure holds.
type salted struct {
	name    string
	failure atomic.Pointer[error]
}

func (s *salted) Name() string { return s.name }

func (s *salted) Marshal(_ context.Context, msg any) ([]byte, error) {
	if _, plain := msg.(pong); plain {
		return nil, fmt.Errorf("a pong: %w", errors.ErrUnsupported)
	} else if err := s.failure.Load(); err != nil {
		return nil, *err
	}
	buf := bytes.NewBuffer(fmt.Appendf(nil, "%08x", rand.Uint32()))
	err := gob.NewEncoder(buf).Encode(msg)
	return buf.Bytes(), err
}

func (s *salted) Unmarshal(_ context.Context, data []byte, msg any) error {
	defer clear(data) // as a cipher that works in place would
	if err := s.failure.Load(); err != nil {
		return *err
	}
	return gob.NewDecoder(bytes.NewReader(data[8:])).Decode(msg)
}

// brittle is a codec that panics on the ping 1 when it writes, and on the ping 2 when it reads.
type brittle struct{ salted }

func (c *brittle) Marshal(ctx context.Context, msg any) ([]byte, error) {
	if msg == (ping{1}) {
		panic(errBoom)
	}
	return c.salted.Marshal(ctx, msg)
}

func (c *brittle) Unmarshal(ctx context.Context, data []byte, msg any) error {
	err := c.salted.Unmarshal(ctx, data, msg)
	if *msg.(*ping) == (ping{2}) {
		panic(errBoom)
	}
	return err
}

func TestACodecThatPanicsFailsOneMessage(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		r := newRig(t, append(once, msgflux.WithCodec(&brittle{salted{name: "gob"}}))...)
		b := r.batches(s, nil, msgflux.WithBatch(3, time.Second))
		says(t, r.start().Publish(t.Context(), ping{1}), "panic: boom")
		r.send(ping{0})
		r.send(ping{2}, msgflux.WithID("a"))
		r.send(ping{3})
		pass(time.Minute)
		b.calls.want(t, "[{0} {3}]")
		contains(t, r.lost(s), "panic: boom")
		if s == msgflux.AtLeastOnce {
			says(t, r.Publish(t.Context(), ping{2}, msgflux.WithID("a")), "panic: boom")
		}
	})
}

func TestCodec(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		c := &salted{name: "gob"}
		r, got := newRig(t, msgflux.WithCodec(c), msgflux.WithMaxPayloadSize(10_000)), new(record[string])
		on(r, "one", s, func(_ context.Context, m shaped) error { got.add(m.Shape.String()); return nil })
		on(r, "two", s, func(_ context.Context, m *shaped) error { got.add(m.Shape.String()); return nil })
		on(r, "one", s, func(_ context.Context, m pong) error { got.add(fmt.Sprint(m)); return nil })
		on(r, "one", s, func(_ context.Context, m blob) error { got.add(fmt.Sprint(len(m.Text))); return nil })
		r.start().send(&shaped{time.Second})
		r.send(pong{7})
		r.send(blob{strings.Repeat("x", 9000)})
		got.want(t, "1s", "1s", "{7}", "9000")
		is(t, r.Publish(t.Context(), blob{strings.Repeat("x", 10_000)}), msgflux.ErrTooLarge)

		c.failure.Store(&errBoom)
		err := r.Publish(t.Context(), blob{})
		is(t, err, errBoom)
		equal(t, "a failure that may pass is ErrInvalid", errors.Is(err, msgflux.ErrInvalid), false)
	})
	bubble(t, "a process without it leaves the message for one that has it", func(t *testing.T) {
		st, c := memstore.New(), &salted{name: "gob"}
		old := rigOn(t, st, once...)
		byOld := old.collect("c", durably)
		old.start()
		rigOn(t, st, msgflux.WithCodec(c)).start().send(ping{1})
		old.send(ping{2})
		pass(50 * time.Second) // the warning comes once a minute
		byOld.want(t, 2)
		equal(t, "warnings", old.log.count(`codec \"gob\"`), 1)

		reader := rigOn(t, st, msgflux.WithCodec(nil, c))
		attempts := new(record[int])
		on(reader, "c", durably, func(ctx context.Context, _ ping) error {
			d, _ := msgflux.DeliveryFromContext(ctx)
			attempts.add(d.Attempt)
			return nil
		})
		ok(t, old.stopWithin(time.Second))
		reader.start()
		pass(time.Minute)
		attempts.want(t, 1)
	})
	for name, c := range map[string]struct {
		err        error
		runs, dead int
	}{"RetryAfter postpones": {msgflux.RetryAfter(time.Second, errBoom), 1, 0}, "another error buries": {errBoom, 0, 1}} {
		bubble(t, name, func(t *testing.T) {
			reading := &salted{name: "gob"}
			reading.failure.Store(&c.err)
			r := newRig(t, append(once, msgflux.WithCodec(nil, reading))...)
			got := r.collect("c", durably)
			rigOn(t, r.start().store, msgflux.WithCodec(&salted{name: "gob"})).start().send(ping{1})
			pass(time.Minute)
			reading.failure.Store(nil)
			pass(time.Minute)
			equal(t, "runs and dead letters", fmt.Sprint(got.count(), len(r.dead())), fmt.Sprint(c.runs, c.dead))
		})
	}
	bubble(t, "a repeat is known although the bytes differ", func(t *testing.T) {
		r := newRig(t, msgflux.WithCodec(&salted{name: "gob"}))
		got := r.collect("c", durably)
		rigOn(t, r.start().store).start().send(ping{1}, msgflux.WithID("json"))
		r.send(ping{1}, msgflux.WithID("json"))
		r.send(ping{2}, msgflux.WithID("gob"))
		r.send(ping{2}, msgflux.WithID("gob"))
		is(t, r.Publish(t.Context(), ping{3}, msgflux.WithID("gob")), msgflux.ErrDuplicate)
		got.want(t, 1, 2)
	})
	bubble(t, "a type that only JSON is left for", func(t *testing.T) {
		r := newRig(t, msgflux.WithCodec(nil, &salted{name: "gob"}))
		on(r, "c", durably, nothing[shaped])
		says(t, r.start().Publish(t.Context(), shaped{time.Second}), "Shape")
	})
	for _, opt := range []msgflux.Option{
		msgflux.WithCodec(&salted{}), msgflux.WithCodec(nil, nil), msgflux.WithCodec((*salted)(nil)),
		msgflux.WithCodec(&salted{name: "a"}, struct{ *salted }{&salted{name: "a"}}),
	} {
		_, err := msgflux.New(opt)
		says(t, err, "WithCodec")
	}
}
