package memstore

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type broadcasts struct{ *Store }

// broadcastLog holds the broadcasts in the order of their commits. A position in it
// counts all the broadcasts before that place, also those that have been purged.
type broadcastLog struct {
	id       uint64 // tells this store's cursors from another's
	start    int    // the position of messages[0]
	messages []*message
}

func newBroadcastLog() broadcastLog {
	return broadcastLog{id: rand.Uint64()}
}

func (l *broadcastLog) end() int { return l.start + len(l.messages) }

// purge removes the broadcasts that are older than [store.BroadcastLife].
func (l *broadcastLog) purge(now time.Time) {
	for len(l.messages) > 0 && now.Sub(l.messages[0].at) > store.BroadcastLife {
		l.messages[0] = nil
		l.messages = l.messages[1:]
		l.start++
	}
}

// cursorFormat is a log's id, a position, and when the cursor was given out.
const cursorFormat = "%x/%d/%d"

func (l *broadcastLog) cursor(position int, now time.Time) string {
	return fmt.Sprintf(cursorFormat, l.id, position, now.UnixNano())
}

// resume returns the position at which a cursor's reader goes on, and whether it may
// have missed anything.
func (l *broadcastLog) resume(cursor string, now time.Time) (position int, gap bool, err error) {
	if cursor == "" {
		return l.end(), false, nil
	}
	var id uint64
	var given int64
	if _, err := fmt.Sscanf(cursor, cursorFormat, &id, &position, &given); err != nil {
		return 0, false, fmt.Errorf("memstore: %q is not a cursor that Read gave out: %w", cursor, store.ErrRejected)
	}
	if id != l.id || position > l.end() { // as if a database had been restored
		return l.end(), true, nil
	}
	gap = position < l.start || now.Sub(time.Unix(0, given)) > store.BroadcastLife
	return max(position, l.start), gap, nil
}

func (s broadcasts) Read(ctx context.Context, req store.ReadRequest) (store.ReadResult, error) {
	var res store.ReadResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	position, gap, err := s.log.resume(req.Cursor, now)
	if err != nil {
		return res, err
	}
	for size := 0; position < s.log.end(); position++ {
		m := s.log.messages[position-s.log.start]
		if m.erased || !slices.Contains(req.Types, m.Type) {
			continue
		}
		if len(res.Broadcasts) >= req.Limit || size >= req.MaxBytes {
			res.More = true
			break
		}
		res.Broadcasts = append(res.Broadcasts, store.Broadcast{Message: m.Message, ExpiresIn: m.expiresIn(now)})
		size += len(m.Payload)
	}
	res.Cursor, res.Gap = s.log.cursor(position, now), gap
	return res, nil
}
