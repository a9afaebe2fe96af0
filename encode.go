package msgflux

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/text"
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
	began  time.Time
	caller *job // the handler that is publishing, if any

	msgs  []store.Message
	types []*messageType // of each message
	kinds []*messageType // each type once
	bytes int

	// Storage for the usual single message.
	oneMsg           [1]store.Message
	oneType, oneKind [1]*messageType
}

func newPublication(cfg publishConfig, caller *job, n int) *publication {
	p := &publication{publishConfig: cfg, began: time.Now(), caller: caller}
	p.msgs, p.types, p.kinds = p.oneMsg[:0], p.oneType[:0], p.oneKind[:0]
	if n > 1 {
		p.msgs, p.types = make([]store.Message, 0, n), make([]*messageType, 0, n)
	}
	return p
}

func (p *publication) hasMemoryCopies() bool {
	return slices.ContainsFunc(p.kinds, func(mt *messageType) bool { return len(mt.memory) > 0 })
}

// encoder turns values into stored messages.
type encoder struct {
	registry      *registry
	maxPayload    int
	compressAbove int
}

// add encodes one more message of a publication, all but its headers.
func (e *encoder) add(p *publication, value any) error {
	v := reflect.ValueOf(value)
	if !v.IsValid() {
		return errNilMessage
	}
	mt, err := e.registry.typeOf(v.Type())
	if err != nil {
		return err
	}
	for v.Kind() == reflect.Pointer && !v.IsNil() {
		v = v.Elem()
	}
	if isNil(v) {
		return fmt.Errorf("%w (a nil %T)", errNilMessage, value)
	}
	// Going through a pointer finds methods with pointer receivers, in fields
	// too, so that T and *T encode alike.
	if !v.CanAddr() {
		addressable := reflect.New(mt.goType).Elem()
		addressable.Set(v)
		v = addressable
	}

	msg := store.Message{ID: p.id, Type: mt.name, Key: p.key, PublishedAt: p.began.Truncate(time.Microsecond)}
	if err := e.fill(&msg, v.Addr().Interface()); err != nil {
		return err
	}
	if msg.ID == "" {
		msg.ID = uuid.Must(uuid.NewV7()).String() // fails only if crypto/rand does, which it cannot
	} else {
		msg.Nonce = newToken()
	}

	p.msgs, p.types = append(p.msgs, msg), append(p.types, mt)
	if !slices.Contains(p.kinds, mt) {
		p.kinds = append(p.kinds, mt)
	}
	return p.grow(len(msg.Payload))
}

func (e *encoder) fill(msg *store.Message, pointer any) error {
	var data []byte
	err := protect(func() (err error) {
		if keyed, ok := pointer.(interface{ MessageKey() string }); ok && msg.Key == "" {
			msg.Key = keyed.MessageKey()
		}
		data, err = json.Marshal(pointer)
		return err
	})
	if err != nil {
		return fmt.Errorf("msgflux: encode %s: %w", msg.Type, err)
	}
	if err := text.Check(msg.Key, store.MaxNameBytes); err != nil {
		return fmt.Errorf("msgflux: the MessageKey of %s %w", msg.Type, err)
	}
	if !utf8.Valid(data) {
		return fmt.Errorf("msgflux: encode %s: its own JSON, such as a json.RawMessage, is not valid UTF-8", msg.Type)
	}
	if len(data) > e.maxPayload {
		return fmt.Errorf("%w: %s is %d bytes of JSON, above the limit of %d; see WithMaxPayloadSize",
			ErrTooLarge, msg.Type, len(data), e.maxPayload)
	}
	if msg.Payload, msg.Encoding, err = codec.Pack(data, e.compressAbove); err != nil {
		return fmt.Errorf("msgflux: encode %s: %w", msg.Type, err)
	}
	return nil
}

// setHeaders gives every message the same headers.
func (p *publication) setHeaders(headers map[string]string) error {
	packed, err := codec.PackHeaders(headers)
	if err != nil {
		return fmt.Errorf("msgflux: encode headers: %w", err)
	}
	for i := range p.msgs {
		p.msgs[i].Headers = packed
	}
	return p.grow(len(packed) * len(p.msgs))
}

func (p *publication) grow(bytes int) error {
	if p.bytes += bytes; p.bytes > maxBatchBytes {
		return fmt.Errorf("%w: the batch is above the limit of %d MiB once encoded; split it", ErrTooLarge, maxBatchBytes>>20)
	}
	return nil
}

// newToken returns a positive number that will not recur, for a lease or a nonce.
// Chance serves better than a sequence, which a failover can set back.
func newToken() int64 { return rand.Int64N(math.MaxInt64) + 1 }
