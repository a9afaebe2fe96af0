package pgstore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// A dead letter gets its cause as it is buried. Purges give one to those that code for an
// earlier schema version has buried.

// deadCause is the cause of the dead letter h, which until then is its last error.
const deadCause = `CASE WHEN h.cause_at = h.errors_at[1] THEN h.cause ELSE h.errors[1] END`

const withoutCauseSQL = `
	SELECT seq, consumer, coalesce(errors[1], ''), errors_at[1] FROM {schema}.history
	WHERE '' || ending = 'dead' AND cause_at IS DISTINCT FROM errors_at[1] ORDER BY seq LIMIT @limit::int`

// setCausesSQL passes over a row that is busy, and one that has another error by now.
const setCausesSQL = `
	WITH locked AS MATERIALIZED (
		SELECT h.tid, c.cause, c.at FROM unnest(@seqs::bigint[], @consumers::bigint[], @causes::text[], @times::bigint[]) c(seq, consumer, cause, at),
			LATERAL (
				SELECT ctid AS tid FROM {schema}.history h
				WHERE h.seq = c.seq AND h.consumer = c.consumer AND h.errors_at[1] IS NOT DISTINCT FROM c.at FOR UPDATE SKIP LOCKED
			) h
	), given AS (
		UPDATE {schema}.history h SET cause = p.cause, cause_at = p.at FROM locked p WHERE h.ctid = p.tid RETURNING 1
	)
	SELECT count(*) FROM given`

// uncaused is a dead letter that has no cause.
type uncaused struct {
	deliveryKey
	lastError string
	at        *int64
}

// findUncaused queues the search for up to limit dead letters that have no cause.
func (t *transaction) findUncaused(limit int, list *[]uncaused) {
	var u uncaused
	each(t.add(withoutCauseSQL, params{"limit": limit}), []any{&u.seq, &u.consumer, &u.lastError, &u.at}, func() {
		*list, u = append(*list, u), uncaused{}
	})
}

// giveCauses returns how many of the dead letters it gave a cause.
func (s *Store) giveCauses(ctx context.Context, list []uncaused) (given int, err error) {
	if len(list) == 0 {
		return 0, nil
	}
	t := s.begin(relaxed)
	into(t.add(setCausesSQL, params{
		"seqs":      column(list, func(u uncaused) int64 { return u.seq }),
		"consumers": column(list, func(u uncaused) int64 { return u.consumer }),
		"causes":    column(list, func(u uncaused) string { return store.Cause(u.lastError) }),
		"times":     column(list, func(u uncaused) *int64 { return u.at }),
	}), &given)
	err = t.commit(ctx, s.pool, "record the causes of dead letters")
	return given, err
}

// causeOf returns the cause to store with a group's outcome, which is empty unless it buries.
func causeOf(g *group) string {
	if g.action != store.Bury {
		return ""
	}
	return store.Cause(g.failure)
}
