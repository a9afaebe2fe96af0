package sqlitestore

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	"github.com/msgflux-go/msgflux/store"
)

// The file has one writer at a time, so broadcasts are committed in the order of their
// Seqs. A cursor is therefore a Seq: the reader has had everything up to it.

// broadcastPurgeBatch bounds the broadcasts that one purge removes.
const broadcastPurgeBatch = 2000

const (
	insertBroadcast = `
		INSERT INTO msgflux_broadcasts
			(seq, stored_at, id, type, key, nonce, published_at, encoding, headers, payload, tenant, due_at, ttl)
		SELECT m.seq, m.stored_at, ` + contentColumns + `,
			(SELECT tenant FROM msgflux_attributes WHERE seq = ?1),
			(SELECT due_at FROM msgflux_attributes WHERE seq = ?1),
			(SELECT ttl FROM msgflux_attributes WHERE seq = ?1)
		FROM msgflux_messages m WHERE m.seq = ?1`

	selectUnread = `SELECT seq FROM msgflux_broadcasts INDEXED BY msgflux_broadcasts_type WHERE type = ?1 AND seq > ?2 ORDER BY seq LIMIT ?3`

	selectLastSeq   = `SELECT last FROM msgflux_sequence`
	deleteBroadcast = `DELETE FROM msgflux_broadcasts WHERE seq = ?`
)

type broadcasts struct{ db *database }

func (b broadcasts) Read(ctx context.Context, req store.ReadRequest) (store.ReadResult, error) {
	var res store.ReadResult
	err := b.db.read(ctx, b.db.readers, func(s *session) {
		present := s.integer(selectLastSeq)
		if res.Cursor = strconv.FormatInt(present, 10); req.Cursor == "" {
			return
		}
		after, err := strconv.ParseInt(req.Cursor, 10, 64)
		if err != nil {
			s.fail(fmt.Errorf("%w: cursor %q is not from this store", store.ErrRejected, req.Cursor))
		}
		// A cursor from the future is one from before a restore.
		res.Gap = after > present || after < watermark(s, broadcastsMark)

		limit := min(req.Limit, maxClaim)
		var unread []int64
		for _, messageType := range req.Types {
			unread = append(unread, collect(s.rows(selectUnread, messageType, after, limit+1), scanInteger)...)
		}
		slices.Sort(unread)
		bytes := 0
		for i, seq := range slices.Compact(unread) { // a type may be listed twice
			if res.More = i > 0 && (i >= limit || bytes >= req.MaxBytes); res.More {
				res.Cursor = strconv.FormatInt(unread[i-1], 10)
				break
			}
			res.Broadcasts = append(res.Broadcasts, loadBroadcast(s, seq))
			bytes += len(res.Broadcasts[i].Message.Payload)
		}
	})
	return answer("read broadcasts", res, err)
}

func loadBroadcast(s *session, seq int64) (b store.Broadcast) {
	for row := range s.rows(`SELECT `+contentColumns+` FROM msgflux_broadcasts m WHERE m.seq = ?`, seq) {
		b.Message = withAttributes(s, scanContent(row), `SELECT tenant, due_at, ttl FROM msgflux_broadcasts WHERE seq = ?`, seq)
	}
	if b.Message.TTL != 0 {
		b.ExpiresIn = timeLeft(s, b.Message)
	}
	return b
}

// purgeBroadcasts removes a batch from the start of the log, and reports whether more may be too old.
func purgeBroadcasts(s *session) (more bool) {
	var old []int64
	for row := range s.rows(`SELECT seq, stored_at FROM msgflux_broadcasts ORDER BY seq`) {
		if len(old) == broadcastPurgeBatch || row.ColumnInt64(1) > s.after(-store.BroadcastLife) {
			break
		}
		old = append(old, row.ColumnInt64(0))
	}
	for _, seq := range old {
		s.exec(deleteBroadcast, seq)
	}
	if len(old) > 0 {
		setWatermark(s, broadcastsMark, old[len(old)-1])
	}
	return len(old) == broadcastPurgeBatch
}
