package sqlitestore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

const (
	selectDeliveriesOf = selectDeliveries + byDelivery + `WHERE seq = ?`

	selectSeq = `SELECT seq FROM msgflux_messages WHERE id = ?`

	hastenSchedule = `UPDATE msgflux_schedules SET due = min(due, ?2) WHERE id = ?1 AND due IS NOT NULL RETURNING due`
)

type operator struct{ db *database }

func (o operator) Cancel(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	var res store.ActResult
	err := o.db.write(ctx, synced, func(s *session) {
		actOn(s, req, func(consumer string, d delivery) {
			switch {
			case d.state == stateDead || d.state == stateDeadFirst:
			case d.stop(s, markCancelled):
				res.Marked = append(res.Marked, consumer)
			default:
				res.Changed = append(res.Changed, consumer)
			}
		})
	})
	return answer("cancel deliveries", res, err)
}

func (o operator) RunNow(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	var res store.ActResult
	err := o.db.write(ctx, synced, func(s *session) {
		actOn(s, req, func(consumer string, d delivery) {
			if d.state == stateFailed {
				s.exec(`UPDATE msgflux_deliveries SET due = min(due, ?3)`+thisDelivery, d.seq, d.consumer, s.now)
				res.Changed = append(res.Changed, consumer)
			}
		})
		if req.Consumer != "" {
			return
		}
		for _, due := range collect(s.rows(hastenSchedule, req.ID, s.now), scanInteger) {
			s.exec(setDueAt, s.integer(selectSeq, req.ID), due)
			res.Schedule = true
		}
	})
	return answer("run now", res, err)
}

// actOn calls act for each unfinished delivery that a request names.
func actOn(s *session, req store.ActRequest, act func(consumer string, d delivery)) {
	for _, d := range collect(s.rows(selectDeliveriesOf, s.integer(selectSeq, req.ID)), scanDelivery) {
		if name := consumerName(s, d.consumer); req.Consumer == "" || req.Consumer == name {
			act(name, d)
		}
	}
}

func consumerName(s *session, id int64) string {
	return s.text(`SELECT name FROM msgflux_consumers WHERE id = ?`, id)
}
