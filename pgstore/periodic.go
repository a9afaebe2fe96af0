package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/store"
)

const defineSQL = `
	INSERT INTO {schema}.periodic AS p (name, spec, type, mark) VALUES (@name::text, @spec::text, nullif(@type::text, ''), {now})
	ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, type = coalesce(p.type, excluded.type),
		mark = CASE WHEN p.spec = excluded.spec THEN p.mark ELSE greatest(p.mark, excluded.mark) END
	WHERE coalesce(p.type = excluded.type, true)`

const moveMarkSQL = `
	WITH moved AS (
		UPDATE {schema}.periodic SET mark = @due::timestamptz, fired = @due::timestamptz
		WHERE name = @name::text AND mark < @due::timestamptz AND @due::timestamptz <= {now}
		RETURNING 1
	)
	SELECT count(*) > 0 FROM moved`

const periodicStateSQL = `
	SELECT (extract(epoch FROM min(mark)) * 1000000)::bigint, coalesce(min(type), ''), (extract(epoch FROM {now}) * 1000000)::bigint
	FROM {schema}.periodic WHERE name = @name::text`

func (t *transaction) readPeriodic(name string, state *store.PeriodicState) {
	var mark *int64
	var now int64
	each(t.add(periodicStateSQL, params{"name": name}), []any{&mark, &state.Type, &now}, func() {
		state.Mark, state.Now = timeOrZero(mark), time.UnixMicro(now)
	})
}

type periodic struct{ *Store }

func (s periodic) Define(ctx context.Context, req store.DefineRequest) (state store.PeriodicState, err error) {
	t := s.begin(durable)
	t.add(defineSQL, params{"name": req.Name, "spec": req.Spec, "type": req.Type})
	t.readPeriodic(req.Name, &state)
	err = t.confirm(ctx, s.pool, "define a periodic message")
	return state, err
}

func (s periodic) Fire(ctx context.Context, req store.FireRequest) (res store.FireResult, err error) {
	const doing = "publish a periodic message"
	err = s.interact(ctx, s.pool, func(tx pgx.Tx) error {
		w := txWriter{store: s.Store, conn: pgxConn{tx}}
		if err := w.pinned(ctx, moveMarkSQL, params{"name": req.Name, "due": req.Due}, &res.Fired); err != nil || !res.Fired {
			return err
		}
		inserted, _, err := w.insert(ctx, store.InsertRequest{Messages: []store.Message{req.Message}}, &req.Due, true)
		res.Waiting = inserted.Waiting
		return err
	})
	if err != nil {
		return store.FireResult{}, wrap(doing, err)
	}
	t := s.begin(durable)
	t.readPeriodic(req.Name, &res.PeriodicState)
	if res.Fired {
		err = t.commit(ctx, s.pool, doing)
	} else {
		err = t.confirm(ctx, s.pool, doing)
	}
	return res, err
}
