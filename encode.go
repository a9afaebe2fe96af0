package msgflux

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/lease"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

// Limits on one PublishBatch.
const (
	maxBatch      = 100_000
	maxBatchBytes = 256 << 20
)

var errNilMessage = errors.New("msgflux: the message is nil")

// publication is the encoded messages of one call.
type publication struct {
	publishConfig
	began   time.Time
	handler *dispatch.Job // the handler that is publishing, if any

	copyBatch
	types []*messageType // each type once
	bytes int
	// resolved is set by whoever decides whether the at-most-once copies are queued or
	// dropped, so that this is decided once. See doubts.
	resolved atomic.Bool

	// Storage for the usual single message.
	oneMsg  [1]store.Message
	oneTo   [1]*fanout
	oneType [1]*messageType
}

func newPublication(cfg publishConfig, handler *dispatch.Job, n int) *publication {
	p := &publication{publishConfig: cfg, began: time.Now(), handler: handler}
	p.Msgs, p.To, p.types = p.oneMsg[:0], p.oneTo[:0], p.oneType[:0]
	if n > 1 {
		p.Msgs, p.To = make([]store.Message, 0, n), make([]*fanout, 0, n)
	}
	return p
}

func (p *publication) hasMemoryCopies() bool {
	return slices.ContainsFunc(p.types, func(mt *messageType) bool { return len(mt.memory) > 0 })
}

// checkStorable refuses a publication that has something which the store would not keep.
func (p *publication) checkStorable(caps store.Capabilities) error {
	if caps.Sharing == nil && slices.ContainsFunc(p.Msgs, func(m store.Message) bool { return m.Tenant != "" }) {
		return unsupported("a tenant, from WithTenant or MessageTenant,", "Sharing")
	}
	if caps.Expiry == nil && p.ttl > 0 {
		return unsupported("WithTTL", "Expiry")
	}
	return nil
}

// encoder turns values into stored messages.
type encoder struct {
	registry  *registry
	lastStamp atomic.Uint64 // of the last id
}

// add encodes one more message of a publication, all but its headers.
func (e *encoder) add(ctx context.Context, p *publication, value any) (*messageType, error) {
	v := reflect.ValueOf(value)
	if !v.IsValid() {
		return nil, errNilMessage
	}
	mt, err := e.registry.typeOf(v.Type())
	if err != nil {
		return nil, err
	}
	for v.Kind() == reflect.Pointer && !v.IsNil() {
		v = v.Elem()
	}
	if isNil(v) {
		return nil, fmt.Errorf("%w (a nil %T)", errNilMessage, value)
	}

	msg := store.Message{ID: p.id, Type: mt.Name, Key: p.key, Tenant: p.tenant, PublishedAt: p.began.Truncate(time.Microsecond)}
	if msg.TTL = p.ttl; p.ttl > 0 {
		msg.DueAt = p.began // for the copies in memory; the store sets its own
	}
	if err := e.fill(ctx, &msg, mt, value); err != nil {
		return nil, err
	}
	if msg.ID == "" {
		msg.ID = e.newID(p.began)
	} else {
		msg.Nonce = lease.NewToken()
	}

	p.Msgs = append(p.Msgs, msg)
	if !slices.Contains(p.types, mt) {
		p.types = append(p.types, mt)
	}
	return mt, p.grow(len(msg.Payload))
}

func (e *encoder) fill(ctx context.Context, msg *store.Message, mt *messageType, value any) error {
	var data []byte
	var codecName string
	err := usercode.Protect(func() (err error) {
		v := mt.Value(value)
		msg.Key, msg.Tenant = v.Key(msg.Key), v.Tenant(msg.Tenant)
		data, codecName, err = e.registry.cfg.codecs.marshal(ctx, value, v)
		return err
	})
	if err != nil {
		return fmt.Errorf("msgflux: encode %s: %w", msg.Type, err)
	}
	if err := text.Check(msg.Key, store.MaxNameBytes); err != nil {
		return fmt.Errorf("msgflux: the MessageKey of %s %w", msg.Type, err)
	}
	if err := text.Check(msg.Tenant, store.MaxNameBytes); err != nil {
		return fmt.Errorf("msgflux: the MessageTenant of %s %w", msg.Type, err)
	}
	if len(data) > e.registry.cfg.maxPayload {
		return fmt.Errorf("%w: %s is %d bytes of %s, above the limit of %d; see WithMaxPayloadSize",
			ErrTooLarge, msg.Type, len(data), cmp.Or(codecName, "JSON"), e.registry.cfg.maxPayload)
	}
	if msg.Payload, msg.Encoding, err = codec.Pack(data, e.registry.cfg.compressAbove); err != nil {
		return fmt.Errorf("msgflux: encode %s: %w", msg.Type, err)
	}
	if codecName != "" {
		msg.Payload, msg.Encoding = codec.Name(codecName, msg.Payload, msg.Encoding)
	}
	return nil
}

// newID returns a UUIDv7 that is above this bus's last. uuid.NewV7 would read the
// clock again and call crypto/rand, for a tenth of an at-most-once publish's time.
func (e *encoder) newID(now time.Time) string {
	// Milliseconds, and twelve bits of their fraction.
	stamp := uint64(now.UnixMilli())<<12 | uint64(now.Nanosecond()%1e6)>>8
	for {
		last := e.lastStamp.Load()
		if stamp = max(stamp, last+1); e.lastStamp.CompareAndSwap(last, stamp) {
			break
		}
	}
	const version, variant = 7 << 12, 2 << 62
	var id uuid.UUID
	binary.BigEndian.PutUint64(id[:], stamp>>12<<16|version|stamp&0xfff)
	binary.BigEndian.PutUint64(id[8:], variant|rand.Uint64()>>2)
	return id.String()
}

// setHeaders gives every message the same headers.
func (p *publication) setHeaders(headers map[string]string) error {
	packed, err := codec.PackHeaders(headers)
	if err != nil {
		return fmt.Errorf("msgflux: encode headers: %w", err)
	}
	for i := range p.Msgs {
		p.Msgs[i].Headers = packed
	}
	return p.grow(len(packed) * len(p.Msgs))
}

func (p *publication) grow(bytes int) error {
	if p.bytes += bytes; p.bytes > maxBatchBytes {
		return fmt.Errorf("%w: the batch is above the limit of %d MiB once encoded; split it", ErrTooLarge, maxBatchBytes>>20)
	}
	return nil
}
