package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

const defineSQL = `
	INSERT INTO {schema}.periodic AS p (name, spec, mark) VALUES ($1::text, $2::text, {now})
	ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, mark = greatest(p.mark, excluded.mark) WHERE p.spec <> excluded.spec`

const moveMarkSQL = `
	UPDATE {schema}.periodic SET mark = $2::timestamptz
	WHERE name = $1::text AND mark < $2::timestamptz AND $2::timestamptz <= {now}`

var periodicStateSQL = `SELECT (SELECT ` + epoch("mark") + ` FROM {schema}.periodic WHERE name = $1::text), ` + epoch("{now}")

func scanState(row pgx.Row, state *store.PeriodicState) error {
	var mark *int64
	var now int64
	err := row.Scan(&mark, &now)
	state.Mark, state.Now = timeOrZero(mark), time.UnixMicro(now)
	return err
}

func timeOrZero(micros *int64) time.Time {
	if micros == nil {
		return time.Time{}
	}
	return time.UnixMicro(*micros)
}

type periodic struct{ *Store }

func (s periodic) Define(ctx context.Context, req store.DefineRequest) (state store.PeriodicState, err error) {
	t := s.begin(durable)
	t.add(defineSQL, req.Name, req.Spec)
	t.add(periodicStateSQL, req.Name).QueryRow(func(row pgx.Row) error { return scanState(row, &state) })
	err = t.commit(ctx, s.pool, "define a periodic message")
	return state, err
}

func (s periodic) Fire(ctx context.Context, req store.FireRequest) (res store.FireResult, err error) {
	err = s.interact(ctx, s.pool, func(tx pgx.Tx) error {
		moved, err := tx.Exec(ctx, s.schema.sql(moveMarkSQL), req.Name, req.Due)
		if err != nil {
			return err
		}
		if res.Fired = moved.RowsAffected() > 0; res.Fired {
			w := txWriter{store: s.Store, conn: pgxConn{tx}}
			inserted, _, err := w.insert(ctx, store.InsertRequest{Messages: []store.Message{req.Message}}, true)
			if err != nil {
				return err
			}
			res.Waiting = inserted.Waiting
		}
		return scanState(tx.QueryRow(ctx, s.schema.sql(periodicStateSQL), req.Name), &res.PeriodicState)
	})
	return res, wrap("publish a periodic message", err)
}
