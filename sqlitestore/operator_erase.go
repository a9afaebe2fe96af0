package sqlitestore

import (
	"context"
	"encoding/json"
	"maps"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// eraseBatch bounds the messages that one call erases, and so the time for which it holds the lock.
const eraseBatch = 1000

// Each of these lists Seqs, and takes an id or a key, and a limit.
const (
	erasableByID    = `SELECT seq FROM msgflux_messages` + byMessageID + `WHERE id = ?1 LIMIT ?2`
	unpromotedByKey = `SELECT seq FROM msgflux_messages` + byKey + ` WHERE key = ?1 AND seq < 0 ORDER BY seq LIMIT ?2`
	erasableByKey   = `SELECT seq FROM msgflux_messages` + byKey + ` WHERE key = ?1 AND seq > 0 ORDER BY seq DESC LIMIT ?2`

	// A broadcast may have outlived its message.
	outlived      = ` AND (SELECT 1 FROM msgflux_messages WHERE seq = b.seq) IS NULL LIMIT ?2`
	outlivedByID  = `SELECT seq FROM msgflux_broadcasts b INDEXED BY msgflux_broadcasts_id WHERE id = ?1` + outlived
	outlivedByKey = `SELECT seq FROM msgflux_broadcasts b INDEXED BY msgflux_broadcasts_key WHERE key = ?1` + outlived
)

const (
	eraseSchedule = `DELETE FROM msgflux_schedules WHERE id = (SELECT id FROM msgflux_messages WHERE seq = ?)`

	// eraseHoldErrors reads every hold, since any may have the text of an error.
	eraseHoldErrors = `
		UPDATE msgflux_holds SET error = ?3
		WHERE error_seq IN (SELECT value FROM json_each(?1)) OR error IN (SELECT value FROM json_each(?2))`
)

// Erase counts what is left after it has given up the lock.
func (o operator) Erase(ctx context.Context, req store.EraseRequest) (store.EraseResult, error) {
	var res store.EraseResult
	limit := min(req.Limit, eraseBatch)
	err := o.db.write(ctx, synced, func(s *session) {
		seqs, texts := erasable(s, req, limit), map[string]bool{}
		for _, seq := range seqs {
			for row := range s.rows(`SELECT error FROM msgflux_errors`+byErrorSource+`WHERE seq = ?`, seq) {
				texts[row.ColumnText(0)] = true
			}
			erase(s, seq)
		}
		if res.Erased = len(seqs); res.Erased > 0 {
			s.exec(eraseHoldErrors, jsonArray(s, seqs), jsonArray(s, slices.Collect(maps.Keys(texts))), store.ErasedError)
		}
	})
	if err == nil && res.Erased >= limit {
		err = o.db.read(ctx, o.db.reports, func(s *session) { res.Left = int64(len(erasable(s, req, store.ExactUpTo))) })
	}
	return answer("erase", res, err)
}

func jsonArray[T int64 | string](s *session, items []T) string {
	array, err := json.Marshal(items)
	s.fail(err)
	return string(array)
}

// erasable lists up to n of the messages that a request names, in the order to erase them.
func erasable(s *session, req store.EraseRequest, n int) (seqs []int64) {
	queries, value := []string{unpromotedByKey, erasableByKey, outlivedByKey}, req.Key
	if req.ID != "" {
		queries, value = []string{erasableByID, outlivedByID}, req.ID
	}
	for _, query := range queries {
		seqs = append(seqs, collect(s.rows(query, value, max(n-len(seqs), 0)), scanInteger)...)
	}
	return seqs
}

func erase(s *session, seq int64) {
	running := false
	for _, d := range collect(s.rows(selectDeliveriesOf, seq), scanDelivery) {
		running = d.stop(s, markErased) || running
	}
	// The triggers on a running delivery need its tenant until the lease ends.
	var tenant string
	if running {
		tenant = s.text(selectTenant, seq)
	}
	s.exec(eraseSchedule, seq)
	s.exec(deleteBroadcast, seq)
	s.exec(deleteMessage, seq)
	forgetOutcomes(s, seq)
	if tenant != "" {
		s.exec(insertAttributes, seq, tenant, nil, 0)
	}
}

// isErased reports whether the message of a lease is gone. It is so even once the lease has ended.
func isErased(s *session, l store.Lease) bool { return l.Seq != 0 && !s.exists(selectStoredAt, l.Seq) }
