package pgstore

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

var errClosed = fmt.Errorf("the store is closed: %w", store.ErrRejected)

// withConn lends fn a connection.
func (s *Store) withConn(ctx context.Context, pool *pgxpool.Pool, fn func(*pgxpool.Conn) error) error {
	if s.open.Err() != nil {
		return errClosed
	}
	s.reapIfDue()
	return pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		err := fn(conn)
		// After a failover this may be a standby; a new connection can find the primary.
		if sqlState(err) == readOnlyTransaction {
			_ = conn.Conn().Close(ctx)
		}
		hangUp(conn.Conn())
		return err
	})
}

// hangUp closes the socket of a connection that pgx has given up. pgx would wait
// 15 seconds for a silent server, and the pool would keep the slot that long.
func hangUp(conn *pgx.Conn) {
	if conn.IsClosed() {
		_ = conn.PgConn().Conn().Close()
	}
}
