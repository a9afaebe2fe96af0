package msgflux

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/msgtype"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

const maxCodecs = 64

// Codec writes messages in a form other than JSON, such as protobuf or encrypted JSON. Its
// methods are called concurrently.
type Codec interface {
	// Name is stored with each message, so it must never change. It has up to 255 bytes.
	Name() string
	// Marshal gets the message as it was published. An error that is [errors.ErrUnsupported]
	// leaves that message to JSON. Any other fails the publish.
	Marshal(ctx context.Context, msg any) ([]byte, error)
	// Unmarshal fills msg, which points to a zero value of the message's type. A [RetryAfter] or
	// an [Unavailable] works as it does from a handler. Any other error is [Permanent].
	Unmarshal(ctx context.Context, data []byte, msg any) error
}

// WithCodec makes the bus write messages with a codec, or as JSON if write is nil. It reads that
// codec, those in alsoRead, and always JSON. The size limit and compression apply to what the
// codec writes.
//
// A process that lacks a message's codec leaves the message in the store, uncharged, for one
// that has it. To turn a codec on, first deploy it everywhere in alsoRead, and then as write.
func WithCodec(write Codec, alsoRead ...Codec) Option {
	all := slices.Clone(alsoRead)
	if write != nil {
		all = append(all, write)
	}
	return busOption(func(c *config) error {
		if len(all) > maxCodecs {
			return fmt.Errorf("msgflux: WithCodec takes at most %d codecs", maxCodecs)
		}
		c.codecs = codecs{write: write, byName: map[string]Codec{}}
		for _, one := range all {
			if isNil(reflect.ValueOf(one)) {
				return errors.New("msgflux: WithCodec: a codec is nil")
			}
			name := one.Name()
			if err := text.CheckName(name); err != nil {
				return fmt.Errorf("msgflux: WithCodec: the name of the codec %T %w", one, err)
			}
			if other := c.codecs.byName[name]; other != nil && !reflect.DeepEqual(other, one) {
				return fmt.Errorf("msgflux: WithCodec: two codecs are named %q", name)
			}
			c.codecs.byName[name], c.codecs.writeName = one, name
		}
		return nil
	})
}

// codecs turns messages into payloads and back. Its zero value has JSON alone.
type codecs struct {
	write     Codec
	writeName string
	byName    map[string]Codec
}

// codecError is a failure of a user's codec. It may pass, so it is not [ErrInvalid].
type codecError struct{ error }

func (e codecError) Unwrap() error { return e.error }

// marshal returns a message's bytes, and the name of their codec unless they are JSON. It calls
// user code.
func (c *codecs) marshal(ctx context.Context, published any, v msgtype.Value) (data []byte, name string, err error) {
	if c.write != nil {
		if data, err = c.write.Marshal(ctx, published); err == nil {
			return data, c.writeName, nil
		} else if !errors.Is(err, errors.ErrUnsupported) {
			return nil, "", codecError{fmt.Errorf("the codec %q: %w", c.writeName, err)}
		}
	}
	data, err = v.JSON()
	return data, "", err
}

// lacking returns why this process cannot read a message that another might, or nil.
func (c *codecs) lacking(msg *store.Message) error {
	if !codec.Known(msg.Encoding) {
		return fmt.Errorf("msgflux: the payload has the unknown encoding %d", msg.Encoding)
	}
	if name := codec.NameOf(msg.Payload, msg.Encoding); name != "" && c.byName[name] == nil {
		return fmt.Errorf("msgflux: the payload was written by the codec %q, which this process was not given in WithCodec", name)
	}
	return nil
}

// unmarshal fills *into, which is a zero value of the type or a nil pointer to it. It calls user
// code, and its error is fit for a handler to return.
func (c *codecs) unmarshal(ctx context.Context, t *msgtype.Type, msg *store.Message, into any) error {
	if err := c.lacking(msg); err != nil {
		return Permanent(err)
	}
	data, err := codec.Unpack(msg.Payload, msg.Encoding)
	if err != nil {
		return Permanent(fmt.Errorf("msgflux: %w", err))
	}
	name := codec.NameOf(msg.Payload, msg.Encoding)
	if name == "" {
		if err := t.Decode(data, into); err != nil {
			return Permanent(fmt.Errorf("msgflux: the payload does not decode into %v: %w", t.Go, err))
		}
		return nil
	}
	// The payload is shared, and a codec may work in place or keep what it is given.
	if err = c.byName[name].Unmarshal(ctx, bytes.Clone(data), msgtype.Allocate(into)); err == nil {
		return nil
	}
	if err = fmt.Errorf("msgflux: the codec %q does not decode the payload into %v: %w", name, t.Go, err); dispatch.Failure(err).Verdict == dispatch.Postponed {
		return err
	}
	return Permanent(err)
}

// same reports whether two payloads of a type hold the same message. A codec may write it
// differently each time, as under encryption, so those are compared once they are decoded.
func (c *codecs) same(ctx context.Context, t *msgtype.Type, a, b *store.Message) (same bool, err error) {
	switch {
	case a.Encoding == b.Encoding && bytes.Equal(a.Payload, b.Payload):
		return true, nil
	case a.Encoding != codec.Named && b.Encoding != codec.Named:
		return sameJSON(a, b), nil
	}
	err = usercode.Protect(func() error {
		first, second := reflect.New(t.Go).Interface(), reflect.New(t.Go).Interface()
		if err := errors.Join(c.unmarshal(ctx, t, a, first), c.unmarshal(ctx, t, b, second)); err != nil {
			return errors.New(err.Error()) // its marks are for a consumer, and a publishing handler may pass it on
		}
		same = reflect.DeepEqual(first, second)
		return nil
	})
	return same, err
}
