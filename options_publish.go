package msgflux

import (
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/store"
)

// Limits on the headers that a caller gives one message.
const (
	maxHeaders     = 64
	maxHeaderBytes = 16 << 10
)

// PublishOption configures one Publish, PublishBatch or Schedule.
type PublishOption interface{ applyPublish(*publishConfig) error }

// CancelOption configures one CancelScheduled.
type CancelOption interface {
	applyCancel(*publishConfig) error
}

// TxOption is the type of [InTx], which serves as either kind of option.
type TxOption interface {
	PublishOption
	CancelOption
}

type publishConfig struct {
	noWait      bool
	id, key     string
	tenant      string
	ttl         time.Duration
	headers     map[string]string
	headerBytes int
	tx          store.Tx
}

func newPublishConfig(opts []PublishOption) (publishConfig, error) {
	if len(opts) == 0 {
		return publishConfig{}, nil // spares the allocation below
	}
	c := new(publishConfig)
	err := applyOptions(opts, PublishOption.applyPublish, c)
	return *c, err
}

type publishOption func(*publishConfig) error

func (o publishOption) applyPublish(c *publishConfig) error { return o(c) }

// NoWait makes a publish return [ErrFull] at once where it would wait for room.
// It still waits for its commit, but not through an outage of the store.
func NoWait() PublishOption {
	return publishOption(func(c *publishConfig) error { c.noWait = true; return nil })
}

// WithHeader attaches a header, which handlers read from [Delivery]. A message
// may have 64 headers of 16 KiB in all, in UTF-8 without NUL.
func WithHeader(name, value string) PublishOption {
	return publishOption(func(c *publishConfig) error {
		if err := text.CheckName(name); err != nil {
			return fmt.Errorf("msgflux: WithHeader: the name %w", err)
		}
		if c.headers == nil {
			c.headers = map[string]string{}
		}
		c.headers[name] = value
		c.headerBytes += len(name) + len(value)
		if len(c.headers) > maxHeaders || c.headerBytes > maxHeaderBytes {
			return fmt.Errorf("%w: WithHeader: %q takes the message past %d headers or %d bytes of them",
				ErrTooLarge, name, maxHeaders, maxHeaderBytes)
		}
		if err := text.Check(value, maxHeaderBytes); err != nil {
			return fmt.Errorf("msgflux: WithHeader: the value of %q: %w", name, err)
		}
		return nil
	})
}

// WithID chooses the message's id, of up to 255 bytes, in place of a new UUIDv7.
//
// Publishing the same message again, while the store holds its id (see
// [WithPurge]), delivers nothing again and returns nil. That makes a publish safe
// to repeat. A message is the same if its type, key, tenant and JSON are. Any
// other message, and any under the id of a waiting or cancelled schedule, gets
// [ErrDuplicate]. With no at-least-once consumer the id only names the message.
// Scheduling an id that is waiting or cancelled replaces that schedule.
func WithID(id string) PublishOption {
	return publishOption(func(c *publishConfig) error {
		if err := text.CheckID(id); err != nil {
			return fmt.Errorf("msgflux: WithID: the id %w", err)
		}
		c.id = id
		return nil
	})
}

// WithKey sets the message's key, of up to 255 bytes, for consumers that are
// [Ordered] or [LatestOnly]. Without it, or with an empty key, the key is what
// the message's MessageKey() string method returns, if it has one.
func WithKey(key string) PublishOption {
	return publishOption(func(c *publishConfig) error {
		if err := text.Check(key, store.MaxNameBytes); err != nil {
			return fmt.Errorf("msgflux: WithKey: the key %w", err)
		}
		c.key = key
		return nil
	})
}

// WithTTL says for how long the message is of use, from when it is first due: now, or the time
// that it is scheduled for. After that no handler call starts, and retries do not restart it. A
// durable message then ends as expired, by the store's clock, and frees its key. Any other is
// dropped with [DroppedExpired]. A dead letter that is replayed no longer expires.
func WithTTL(d time.Duration) PublishOption {
	return publishOption(func(c *publishConfig) error {
		err := set(&c.ttl, d, time.Millisecond, maxDuration, "WithTTL")
		c.ttl = c.ttl.Truncate(time.Microsecond)
		return err
	})
}

// InTx writes through the caller's transaction, which the bus's store has
// wrapped. No consumer of either kind sees the message before the commit or
// after a rollback, and the caller commits in whatever way it likes.
//
// [ErrInvalid], [ErrNoConsumers], [ErrFull] and [ErrDuplicate] leave the
// transaction usable. After any other error, roll it back.
func InTx(tx store.Tx) TxOption { return txOption{tx} }

type txOption struct{ tx store.Tx }

func (o txOption) applyPublish(c *publishConfig) error { return setPresent(&c.tx, o.tx, "InTx") }
func (o txOption) applyCancel(c *publishConfig) error  { return o.applyPublish(c) }
