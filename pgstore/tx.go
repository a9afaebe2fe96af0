package pgstore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type transactions struct{ *Store }

func (s transactions) Bind(tx store.Tx) (store.TxWriter, error) {
	w, err := s.writer(tx)
	if err != nil {
		return nil, err
	}
	return w, nil
}

func (s transactions) writer(tx store.Tx) (txWriter, error) {
	w, ok := tx.(txWriter)
	switch {
	case !ok || w.store != s.Store:
		return w, errors.New("pgstore: the transaction was not wrapped by this store's Tx or SQLTx")
	case w.conn == nil:
		return w, errors.New("pgstore: the transaction is nil")
	}
	return w, nil
}

// txWriter writes through an application's transaction. It leaves that transaction's
// settings as it found them, and works at every isolation level.
type txWriter struct {
	store *Store
	conn  txConn
}

func (txWriter) StoreTx() {}

func (w txWriter) query(ctx context.Context, template string, p params, dest ...any) error {
	if w.store.open.Err() != nil {
		return errClosed
	}
	sql, args := w.store.schema.bind(template, p)
	return w.conn.queryRow(ctx, sql, args, dest...)
}

const (
	pinSettings = `
		SELECT set_config('enable_seqscan', 'off', true)
		WHERE set_config('msgflux.enable_seqscan', current_setting('enable_seqscan'), true) <> ''`
	unpinSettings = `SELECT set_config('enable_seqscan', current_setting('msgflux.enable_seqscan'), true)`
)

// pinned is query for a statement that reads a table. It turns table scans off for
// that one statement, whose plan may be cached while the table is still empty.
func (w txWriter) pinned(ctx context.Context, template string, p params, dest ...any) error {
	if w.store.open.Err() != nil {
		return errClosed
	}
	sql, args := w.store.schema.bind(template, p)
	return w.conn.queryRowBetween(ctx, pinSettings, unpinSettings, sql, args, dest...)
}

// guarded is query within a savepoint, so that a taken id does not abort the
// transaction. Above READ COMMITTED no ON CONFLICT clause can promise that.
func (w txWriter) guarded(ctx context.Context, template string, p params, dest ...any) error {
	if err := w.conn.exec(ctx, "SAVEPOINT msgflux"); err != nil {
		return err
	}
	if err := w.query(ctx, template, p, dest...); err != nil {
		if undoErr := w.conn.exec(ctx, "ROLLBACK TO SAVEPOINT msgflux; RELEASE SAVEPOINT msgflux"); undoErr != nil {
			return errors.Join(undoErr, err)
		}
		return err
	}
	return w.conn.exec(ctx, "RELEASE SAVEPOINT msgflux")
}

const databaseSQL = `SELECT {database}`

var errOtherDatabase = fmt.Errorf("pgstore: %w: the transaction is on another database than the store; "+
	"begin it on the database that the store was opened on", store.ErrRejected)

// reload reads the routes anew, and fails if the transaction is on another database.
func (w txWriter) reload(ctx context.Context) (*routes, error) {
	var database string
	if err := w.query(ctx, databaseSQL, nil, &database); err != nil {
		return nil, wrap("identify the transaction's database", err)
	}
	r, err := w.store.loadRoutes(ctx)
	if err == nil && r.database != database {
		err = errOtherDatabase
	}
	return r, err
}

// onOwnDatabase runs a statement that writes nothing unless it is on the database
// @database. Its first result is the database that it ran on. The store's record of
// its own is out of date after a restart or failover, so a mismatch is checked anew.
func (w txWriter) onOwnDatabase(ctx context.Context, run queryFunc, template string, p params, dest ...any) error {
	for r := w.store.routes.Load(); ; {
		var database string
		p["database"] = r.database
		err := run(ctx, template, p, append([]any{&database}, dest...)...)
		if err != nil || database == r.database {
			return err
		}
		if r, err = w.reload(ctx); err != nil {
			return err
		}
	}
}

type queryFunc func(ctx context.Context, template string, p params, dest ...any) error

// holders asks the transaction, which sees its own writes, and then the store,
// which sees what was committed after the transaction's snapshot.
func (w txWriter) holders(ctx context.Context, ids []string) (map[string]holder, error) {
	var found string
	if err := w.pinned(ctx, holdersSQL, params{"ids": ids, "content": true}, &found); err != nil {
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

func (w txWriter) insert(ctx context.Context, req store.InsertRequest, due *time.Time, guard bool) (store.InsertResult, string, error) {
	query := w.query
	if guard {
		query = w.guarded
	}
	in := insertion{
		req: store.LeasedInsertRequest{InsertRequest: req}, routes: w.store.routes.Load(), due: due,
		reload:  func() (*routes, error) { return w.reload(ctx) },
		holders: func(ids []string) (map[string]holder, error) { return w.holders(ctx, ids) },
		write: func(p *plan, dest ...any) error {
			template, params := p.statement(false)
			return query(ctx, template, params, dest...)
		},
	}
	res, err := in.run()
	return res.InsertResult, in.xid, err
}

func (w txWriter) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, store.Receipt, error) {
	// An id that the bus has just made cannot be taken.
	res, xid, err := w.insert(ctx, req, nil, hasChosenID(req.Messages))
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
	err := w.onOwnDatabase(ctx, query, scheduleSQL, scheduleParams(req), &written)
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
	err = w.onOwnDatabase(ctx, w.pinned, cancelSQL, params{"id": id}, &stopped)
	return stopped, wrap("cancel a schedule", err)
}
