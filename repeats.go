package msgflux

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/deque"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/store"
)

// This file decides what a publish means when the store already holds its id.

const (
	// A publish whose commit is in doubt is remembered for this long, and within
	// these limits on all of them together.
	doubtLife     = time.Minute
	maxDoubts     = 10_000
	maxDoubtBytes = 64 << 20
)

// isOwnRepeat tells a write that this very call made earlier from a duplicate.
func isOwnRepeat(msg *store.Message, placed store.Placement) bool {
	return placed.Status == store.Duplicate && placed.HolderNonce == msg.Nonce && placed.HolderType == msg.Type
}

// checkRepeat returns nil only if the message that holds msg's id is the same
// message. Headers may differ, since each try has its own trace context.
func (pub *publisher) checkRepeat(ctx context.Context, mt *messageType, msg *store.Message, placed store.Placement) error {
	var holder string
	switch {
	case placed.HolderType != msg.Type:
		holder = fmt.Sprintf("a %s, not a %s", placed.HolderType, msg.Type)
	case placed.HolderCancelled:
		holder = "a cancelled schedule; to send it now, Schedule it again"
	case placed.Seq == 0:
		holder = "a waiting schedule; to send it now, Schedule it again"
	case placed.Holder == nil:
		return nil
	case placed.Holder.Key != msg.Key:
		holder = fmt.Sprintf("a %s with another key", msg.Type)
	case placed.Holder.Tenant != msg.Tenant && placed.Holder.Tenant != "": // the first try may come from a process that gives none
		holder = fmt.Sprintf("a %s of another tenant", msg.Type)
	default:
		if same, err := pub.encoder.registry.cfg.codecs.same(ctx, mt.Type, placed.Holder, msg); err != nil {
			return fmt.Errorf("msgflux: compare the message with the one that holds the id %q: %w", msg.ID, err)
		} else if same {
			return nil
		}
		holder = fmt.Sprintf("a %s with another payload", msg.Type)
	}
	return fmt.Errorf("%w: %q belongs to %s", ErrDuplicate, msg.ID, holder)
}

// sameJSON compares payloads by value, since two processes may compress them
// differently or declare their fields in another order.
func sameJSON(a, b *store.Message) bool {
	var values [2]any
	for i, msg := range []*store.Message{a, b} {
		data, err := codec.Unpack(msg.Payload, msg.Encoding)
		decoder := json.NewDecoder(bytes.NewReader(data))
		decoder.UseNumber()
		if err != nil || decoder.Decode(&values[i]) != nil {
			return false
		}
	}
	return reflect.DeepEqual(values[0], values[1])
}

// doubts remembers the publishes that returned an error although they may have
// been committed, and whose at-most-once copies have therefore not been queued.
//
// Each ends in one of two ways. The store's answer to a repeat, or its late answer
// to the publish itself, shows whether it was stored, and if so the copies are
// queued. Or no answer comes in time, and the copies are reported as dropped.
type doubts struct {
	memory  *memorySource
	arrived loop.Signal

	mu     sync.Mutex
	byID   map[string][]*doubt // the tries of each id, oldest first
	oldest deque.Deque[*doubt]
	bytes  int
	closed bool
}

type doubt struct {
	*publication
	cause   error
	expires time.Time
}

func (d *doubts) add(p *publication, cause error) {
	d.mu.Lock()
	id, try := p.Msgs[0].ID, &doubt{p, cause, time.Now().Add(doubtLife)}
	d.byID[id] = append(d.byID[id], try)
	d.oldest.PushBack(try)
	d.bytes += p.bytes
	d.mu.Unlock()
	d.arrived.Poke()
	d.expire()
}

// resolve takes the store's answer to p, and ends the doubt about every try of its
// id. It reports whether p's caller is the one to queue the copies: because p was
// stored, or because an earlier try was and nobody has queued them.
func (d *doubts) resolve(p *publication, placed store.Placement) (owed bool) {
	repeated := placed.Status == store.Duplicate
	owed = !p.resolved.Swap(true) && !repeated
	if p.id == "" {
		return owed
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, try := range d.byID[p.id] {
		if !try.resolved.Swap(true) && isOwnRepeat(&try.Msgs[0], placed) {
			owed = true
		}
	}
	return owed
}

// expire reports the publishes that cannot be remembered any longer, and returns
// the time until the next one's turn.
func (d *doubts) expire() time.Duration {
	for {
		d.mu.Lock()
		full := d.closed || d.oldest.Len() > maxDoubts || d.bytes > maxDoubtBytes
		try := d.oldest.PopFront()
		if try == nil {
			d.mu.Unlock()
			return loop.Forever
		} else if left := time.Until(try.expires); left > 0 && !full {
			d.oldest.PushFront(try)
			d.mu.Unlock()
			return left
		}
		id := try.Msgs[0].ID
		if d.byID[id] = d.byID[id][1:]; len(d.byID[id]) == 0 {
			delete(d.byID, id)
		}
		d.bytes -= try.bytes
		d.mu.Unlock()
		if !try.resolved.Swap(true) {
			d.memory.drop(try.Copies(), DroppedUnproven, try.cause)
		}
	}
}

func (d *doubts) run(ctx context.Context) {
	for ctx.Err() == nil {
		d.arrived.Wait(ctx, d.expire())
	}
}

// close reports all that is in doubt, now and from now on.
func (d *doubts) close() {
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	d.expire()
}
