package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// LISTEN and the settings of an index build belong to a session. Behind a
// transaction pooler they would stay on a server connection that other clients
// use next, so the store first finds out whether the session is its own.

const (
	backendSQL = `SELECT pg_backend_pid()`
	// probeRounds is enough for a busy pooler to move a client at least once.
	probeRounds = 8
)

// detachConn returns a connection that belongs to no pool. Going through the pool
// runs the application's connection hooks.
func (s *Store) detachConn(ctx context.Context) (*pgx.Conn, error) {
	pooled, err := s.own.Acquire(ctx)
	if err != nil {
		return nil, err
	}
	return pooled.Hijack(), nil
}

// openSession connects, and reports whether other clients share the server's side
// of the connection. The caller closes it.
func openSession(ctx context.Context, connect func(context.Context) (*pgx.Conn, error)) (conn *pgx.Conn, shared bool, err error) {
	if conn, err = connect(ctx); err != nil {
		return nil, false, hideConnectError(err)
	}
	if shared, err = isShared(ctx, conn, connect); err != nil {
		closeConn(conn)
		return nil, false, hideConnectError(err)
	}
	return conn, shared, nil
}

// isShared leaves nothing behind on the server. A pooler makes up the process id
// that it gives at login. One in transaction mode also moves a client from one
// server process to another, or gives two clients the same one.
func isShared(ctx context.Context, conn *pgx.Conn, connect func(context.Context) (*pgx.Conn, error)) (bool, error) {
	backend := func(conn *pgx.Conn) (pid uint32, err error) {
		err = conn.QueryRow(ctx, backendSQL, pgx.QueryExecModeExec).Scan(&pid)
		return pid, err
	}
	first, err := backend(conn)
	if err != nil || first == conn.PgConn().PID() {
		return false, err
	}
	other, err := connect(ctx)
	if err != nil {
		return false, err
	}
	defer closeConn(other)
	for range probeRounds {
		// Asking twice in a row catches a pooler that alternates between two processes.
		for _, asked := range []*pgx.Conn{other, conn, conn} {
			pid, err := backend(asked)
			if err != nil {
				return false, err
			}
			if (pid == first) != (asked == conn) {
				return true, nil
			}
		}
	}
	return false, nil
}

func closeConn(conn *pgx.Conn) {
	ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
	defer cancel()
	_ = conn.Close(ctx)
	hangUp(conn)
}
