package pgstore

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

type transactions struct{ *Store }

func (s transactions) Bind(tx store.Tx) (store.TxWriter, error) {
	w, ok := tx.(txWriter)
	switch {
	case !ok || w.store != s.Store:
		return nil, errors.New("pgstore: the transaction was not wrapped by this store's Tx or SQLTx")
	case w.conn == nil:
		return nil, errors.New("pgstore: the transaction is nil")
	}
	return w, nil
}

// txWriter writes through an application's transaction. It changes none of that
// transaction's settings, and works at every isolation level.
type txWriter struct {
	store *Store
	conn  txConn
}

func (txWriter) StoreTx() {}

func (w txWriter) query(ctx context.Context, template string, args []any, dest ...any) error {
	if w.store.open.Err() != nil {
		return errClosed
	}
	return w.conn.queryRow(ctx, w.store.schema.sql(template), args, dest...)
}

// guarded is query within a savepoint, so that a taken id does not abort the
// transaction. Above READ COMMITTED no ON CONFLICT clause can promise that.
func (w txWriter) guarded(ctx context.Context, template string, args []any, dest ...any) error {
	if err := w.conn.exec(ctx, "SAVEPOINT msgflux"); err != nil {
		return err
	}
	if err := w.query(ctx, template, args, dest...); err != nil {
		if undoErr := w.conn.exec(ctx, "ROLLBACK TO SAVEPOINT msgflux; RELEASE SAVEPOINT msgflux"); undoErr != nil {
			return errors.Join(undoErr, err)
		}
		return err
	}
	return w.conn.exec(ctx, "RELEASE SAVEPOINT msgflux")
}

// holders asks the transaction, which sees its own writes, and then the store,
// which sees what was committed after the transaction's snapshot.
func (w txWriter) holders(ctx context.Context, ids []string) (map[string]holder, error) {
	var found string
	if err := w.query(ctx, holdersSQL, []any{ids}, &found); err != nil {
		return nil, wrap("look for duplicates", err)
	}
	holders, err := parseHolders(found)
	if err != nil || len(holders) == len(ids) {
		return holders, err
	}
	committed, err := w.store.holders(ctx, ids)
	maps.Copy(holders, committed)
	return holders, err
}

func (w txWriter) insert(ctx context.Context, req store.InsertRequest, guard bool) (store.InsertResult, string, error) {
	query := w.query
	if guard {
		query = w.guarded
	}
	in := insertion{
		store: w.store, req: store.LeasedInsertRequest{InsertRequest: req},
		write: func(p *plan, dest ...any) error {
			template, args := p.statement(insertOneInTxSQL)
			return query(ctx, template, args, dest...)
		},
		holders: func(ids []string) (map[string]holder, error) { return w.holders(ctx, ids) },
	}
	res, err := in.run(ctx)
	return res.InsertResult, in.xid, err
}

func (w txWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	// An id that the bus has just made cannot be taken.
	res, xid, err := w.insert(ctx, req, hasChosenID(req.Messages))
	if err != nil {
		return res, "", err
	}
	r := receipt{xid: xid}
	if i := slices.IndexFunc(res.Placements, func(p store.Placement) bool { return p.Status == store.Stored }); i >= 0 {
		r.seq, r.id = res.Placements[i].Seq, req.Messages[i].ID
	}
	if r.seq == 0 || req.KeepReceipt {
		err = w.query(ctx, markSQL, nil, &r.xid, &r.mark, &r.markedAt)
	}
	return res, r.encode(), wrap("insert", err)
}

func (w txWriter) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	query, id := w.query, req.Message.ID
	if req.Message.Nonce != 0 {
		query = w.guarded
	}
	var written bool
	err := query(ctx, scheduleSQL, scheduleArgs(req), &written)
	if written && err == nil {
		return store.Placement{Status: store.Stored}, nil
	}
	if err == nil {
		holders, err := w.holders(ctx, []string{id})
		return holders[id].placement(), err
	}
	// The id's holder may be newer than the snapshot. If it could have been
	// replaced, the conflict is a real one, for the application to retry.
	if sqlState(err) == serializationFailure {
		holders, _ := w.store.holders(ctx, []string{id})
		if h, ok := holders[id]; ok && (h.Seq != 0 || !h.Cancelled && h.Type != req.Message.Type) {
			return h.placement(), nil
		}
	}
	return store.Placement{}, wrap("schedule", err)
}

func (w txWriter) Cancel(ctx context.Context, id string) (stopped bool, err error) {
	err = w.query(ctx, cancelSQL, []any{id}, &stopped)
	return stopped, wrap("cancel a schedule", err)
}

// leaseSQL finds the run that holds message $1 for consumer $2 under token $3.
const leaseSQL = `
	SELECT FROM {schema}.deliveries
	WHERE seq BETWEEN $1::bigint & -64 AND $1::bigint AND consumer = $2::bigint AND token = $3::bigint
		AND (mask >> ($1::bigint & 63)::int) & 1 = 1`

// completeSQL trusts the transaction's snapshot only while the lease that it sees
// has not run out, since until then nobody can have taken it over.
const completeSQL = `
	WITH lease AS (
		SELECT $5::boolean OR EXISTS (` + leaseSQL + ` AND due > clock_timestamp()) AS current
	), completed AS (
		INSERT INTO {schema}.tx_completions SELECT $1::bigint, $2::bigint, $4::bigint FROM lease WHERE current
		ON CONFLICT DO NOTHING RETURNING 1
	)
	SELECT current, EXISTS (SELECT FROM completed) FROM lease`

const leaseIsCurrentSQL = `
	SELECT EXISTS (` + leaseSQL + `)
		AND NOT EXISTS (SELECT FROM {schema}.tx_completions WHERE seq = $1::bigint AND consumer = $2::bigint)`

func (w txWriter) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	lease := []any{req.Lease.Seq, hash(req.Lease.Consumer), req.Lease.Token}
	attempts := int64(max(req.Counts.Attempts, 1))
	var current, completed bool
	err := w.query(ctx, completeSQL, append(lease, attempts, false), &current, &completed)
	if err != nil || current {
		return completed, wrap("complete", err)
	}

	// The snapshot may be older than the last renewal.
	t := w.store.begin(relaxed)
	into(t.add(leaseIsCurrentSQL, lease...), &current)
	if err := t.commit(ctx, w.store.own, "check a lease"); err != nil || !current {
		return false, err
	}
	err = w.query(ctx, completeSQL, append(lease, attempts, true), &current, &completed)
	return completed, wrap("complete", err)
}
