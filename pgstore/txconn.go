package pgstore

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/msgflux-go/msgflux/store"
)

// Tx wraps a pgx transaction on this store's database, for msgflux.InTx and
// msgflux.CompleteInTx. It may be a nested one, which is a savepoint.
func (s *Store) Tx(tx pgx.Tx) store.Tx {
	if tx == nil {
		return txWriter{store: s}
	}
	return txWriter{store: s, conn: pgxConn{tx}}
}

// SQLTx is [Store.Tx] for a database/sql transaction.
func (s *Store) SQLTx(tx *sql.Tx) store.Tx {
	if tx == nil {
		return txWriter{store: s}
	}
	return txWriter{store: s, conn: sqlConn{tx}}
}

// txConn is what the store needs of an application's transaction. Statements
// return one row of plain values, which any driver can scan.
type txConn interface {
	exec(ctx context.Context, sql string) error
	queryRow(ctx context.Context, sql string, args []any, dest ...any) error
	// queryRowBetween is queryRow with one statement before it and one after.
	queryRowBetween(ctx context.Context, before, after, sql string, args []any, dest ...any) error
}

type pgxConn struct{ tx pgx.Tx }

func (c pgxConn) exec(ctx context.Context, sql string) error {
	_, err := c.tx.Exec(ctx, sql)
	return err
}

func (c pgxConn) queryRow(ctx context.Context, sql string, args []any, dest ...any) error {
	return c.tx.QueryRow(ctx, sql, args...).Scan(dest...)
}

func (c pgxConn) queryRowBetween(ctx context.Context, before, after, sql string, args []any, dest ...any) error {
	var batch pgx.Batch
	batch.Queue(before)
	into(batch.Queue(sql, args...), dest...)
	batch.Queue(after)
	return c.tx.SendBatch(ctx, &batch).Close()
}

type sqlConn struct{ tx *sql.Tx }

func (c sqlConn) exec(ctx context.Context, sql string) error {
	_, err := c.tx.ExecContext(ctx, sql)
	return err
}

func (c sqlConn) queryRowBetween(ctx context.Context, before, after, sql string, args []any, dest ...any) error {
	if err := c.exec(ctx, before); err != nil {
		return err
	}
	err := c.queryRow(ctx, sql, args, dest...)
	// A context that ends between two statements leaves the transaction usable.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	return cmp.Or(err, c.exec(ctx, after))
}

// A type map is costly to make and not safe for concurrent use.
var typeMaps = sync.Pool{New: func() any { return pgtype.NewMap() }}

// queryRow sends arrays as their text literals, since database/sql has no arrays.
func (c sqlConn) queryRow(ctx context.Context, sql string, args []any, dest ...any) error {
	types := typeMaps.Get().(*pgtype.Map)
	defer typeMaps.Put(types)
	plain := make([]any, len(args))
	for i, arg := range args {
		plain[i] = arg
		if _, isBytes := arg.([]byte); isBytes || reflect.TypeOf(arg).Kind() != reflect.Slice {
			continue
		}
		array, ok := types.TypeForValue(arg)
		if !ok {
			return fmt.Errorf("no array type for %T: %w", arg, errors.ErrUnsupported)
		}
		literal, err := types.Encode(array.OID, pgtype.TextFormatCode, arg, nil)
		if err != nil {
			return err
		}
		plain[i] = string(literal)
	}
	return c.tx.QueryRowContext(ctx, sql, plain...).Scan(dest...)
}
