package sqlitestore

import (
	"cmp"
	"context"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// maxClaim bounds one consumer's part of a claim, and so the time for which it
// holds the lock.
const maxClaim = 10_000

const (
	// There is no LIMIT: the index gives the order, and the reader stops.
	selectDue = `
		SELECT d.due, d.seq, c.id, d.state = ` + leased + `
		FROM msgflux_consumers c
		CROSS JOIN msgflux_routes r ON r.consumer = c.id AND r.type = ?2
		CROSS JOIN msgflux_deliveries d INDEXED BY msgflux_deliveries_due ON d.route = r.id AND d.due <= ?3
		WHERE c.name = ?1 AND NOT c.paused
		ORDER BY d.due, d.seq`

	claimedRun = ` WHERE d.seq BETWEEN ?1 AND ?2 AND d.consumer = ?3`
	newLapses  = `d.lapses + (d.state = ` + leased + `)`

	selectRun = `
		SELECT d.seq, d.attempts, d.failures, ` + newLapses + `
		FROM msgflux_deliveries d` + byDelivery + claimedRun + `
		ORDER BY d.seq`

	selectMessage = `SELECT ` + messageColumns + ` FROM msgflux_messages m WHERE m.seq = ?`

	leaseRun = `
		UPDATE OR FAIL msgflux_deliveries AS d
		SET lapses = ` + newLapses + `, state = ` + leased + `, token = ?4, due = ?5` + claimedRun
)

// Claim implements [store.Store]. With nothing due it takes no lock.
func (s *Store) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	var res store.ClaimResult
	var found bool
	err := s.db.read(ctx, s.db.readers, func(s *session) {
		found = slices.ContainsFunc(req.Wants, func(w store.Want) bool {
			return len(longestDue(s, w, 1)) > 0 || len(lineUps(s, consumerIDs{}.of(s, w.Consumer))) > 0
		})
	})
	if err == nil && found {
		// The sync also covers the completion that let a line move on.
		err = s.db.write(ctx, synced, func(s *session) {
			for _, want := range req.Wants {
				claim(s, req, want, &res)
			}
		})
	}
	return answer("claim", res, err)
}

func claim(s *session, req store.ClaimRequest, want store.Want, res *store.ClaimResult) {
	if !lineUpBacklog(s, consumerIDs{}.of(s, want.Consumer)) {
		res.More = append(res.More, want.Consumer)
		return
	}
	limit := min(want.Limit, maxClaim)
	due := longestDue(s, want, limit+1)
	for placeLapsed(s, due) {
		due = longestDue(s, want, limit+1)
	}
	taken, bytes := 0, 0
	for run := range runs(due[:min(len(due), limit)], func(a, b candidate) bool { return b.seq == a.seq+1 }) {
		first, last, consumer := run[0].seq, run[0].seq, run[0].consumer
		for row := range s.rows(selectRun, first, run[len(run)-1].seq, consumer) {
			last = row.ColumnInt64(0)
			d := store.Delivery{
				Lease:  store.Lease{Consumer: want.Consumer, Seq: last, Token: req.Token},
				Counts: store.Counts{Attempts: row.ColumnInt(1), Failures: row.ColumnInt(2), Lapses: row.ColumnInt(3)},
			}
			for stored := range s.rows(selectMessage, last) {
				d.Message = scanMessage(stored)
			}
			res.Deliveries = append(res.Deliveries, d)
			if bytes += len(d.Message.Payload); bytes >= want.MaxBytes {
				break
			}
		}
		taken += s.exec(leaseRun, first, last, consumer, req.Token, s.after(req.Duration))
		if bytes >= want.MaxBytes {
			break
		}
	}
	if taken < len(due) {
		res.More = append(res.More, want.Consumer)
	}
}

type candidate struct {
	due, seq, consumer int64
	lapsed             bool
}

// longestDue merges the first n due deliveries of each wanted type.
func longestDue(s *session, want store.Want, n int) []candidate {
	var all []candidate
	for _, messageType := range want.Types {
		enough := len(all) + n
		for row := range s.rows(selectDue, want.Consumer, messageType, s.now) {
			all = append(all, candidate{row.ColumnInt64(0), row.ColumnInt64(1), row.ColumnInt64(2), row.ColumnBool(3)})
			if len(all) >= enough {
				break
			}
		}
	}
	slices.SortFunc(all, func(a, b candidate) int { return cmp.Or(cmp.Compare(a.due, b.due), cmp.Compare(a.seq, b.seq)) })
	return slices.Compact(all) // a type may be listed twice
}
