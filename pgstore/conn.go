package pgstore

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/store"
)

const (
	connectTimeout = 10 * time.Second
	// hostTimeout replaces connectTimeout where there is another host to try. It is
	// short enough for one call of the bus's to get past a silent host.
	hostTimeout = 2 * time.Second
	pingTimeout = time.Second
	// cancelTimeout is below pingTimeout, so that a silent host is known before the
	// next call has to ping a second connection.
	cancelTimeout = 800 * time.Millisecond
)

var errClosed = fmt.Errorf("the store is closed: %w", store.ErrRejected)

// withConn lends fn a connection.
func (s *Store) withConn(ctx context.Context, pool *pgxpool.Pool, fn func(*pgxpool.Conn) error) error {
	if s.open.Err() != nil {
		return errClosed
	}
	s.reapIfDue()
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return hideConnectError(err)
	}
	defer conn.Release()
	err = fn(conn)
	// After a failover this may be a standby; a new connection can find the primary.
	if sqlState(err) == readOnlyTransaction {
		_ = conn.Conn().Close(ctx)
	}
	if conn.Conn().IsClosed() {
		// The pool would keep the slot until pgx has finished with the connection.
		lost := conn.Hijack()
		if beforeClose := pool.Config().BeforeClose; beforeClose != nil {
			beforeClose(lost)
		}
		hangUp(lost)
	}
	return err
}

// hangUp closes the socket of a connection that pgx has given up. pgx would wait
// 15 seconds for a silent server to close it.
func hangUp(conn *pgx.Conn) {
	if conn.IsClosed() {
		_ = conn.PgConn().Conn().Close()
	}
}

// newPool bounds the waits that pgx leaves long or open.
func newPool(ctx context.Context, cfg *pgxpool.Config) (*pgxpool.Pool, error) {
	setDefaults(cfg.ConnConfig)
	cfg.PingTimeout = cmp.Or(cfg.PingTimeout, pingTimeout)

	var made atomic.Pointer[pgxpool.Pool]
	beforeConnect, beforeClose := cfg.BeforeConnect, cfg.BeforeClose
	cfg.BeforeConnect = func(ctx context.Context, conn *pgx.ConnConfig) error {
		if beforeConnect != nil {
			if err := beforeConnect(ctx, conn); err != nil {
				return err
			}
		}
		// The pool's other connections lead to the same silent host, and finding that
		// out would take a ping for each.
		limitCancelRequests(&conn.Config, func() {
			if pool := made.Load(); pool != nil {
				pool.Reset()
			}
		})
		return nil
	}
	cfg.BeforeClose = func(conn *pgx.Conn) {
		if beforeClose != nil {
			beforeClose(conn)
		}
		hangUp(conn)
	}
	pool, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), cfg)
	if err != nil {
		return nil, fmt.Errorf("pgstore: %w", err)
	}
	made.Store(pool)
	return pool, nil
}

func setDefaults(cfg *pgx.ConnConfig) {
	if len(hostsOf(&cfg.Config)) > 1 {
		cfg.ConnectTimeout = cmp.Or(cfg.ConnectTimeout, hostTimeout)
		// pgx's own default is the first host that answers, even if that is a standby.
		chosen := strings.Contains(cfg.ConnString(), "target_session_attrs") || os.Getenv("PGTARGETSESSIONATTRS") != ""
		if cfg.ValidateConnect == nil && !chosen {
			cfg.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsPrimary
		}
	}
	cfg.ConnectTimeout = cmp.Or(cfg.ConnectTimeout, connectTimeout)
	if cfg.DefaultQueryExecMode == pgx.QueryExecModeDescribeExec {
		// Behind a transaction pooler this mode gives wrong answers without an error.
		cfg.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
}

type host struct {
	name string
	port uint16
}

// hostsOf lists each host once, though pgx has an entry for each way to use TLS.
func hostsOf(cfg *pgconn.Config) []host {
	hosts := []host{{cfg.Host, cfg.Port}}
	for _, fallback := range cfg.Fallbacks {
		hosts = append(hosts, host{fallback.Host, fallback.Port})
	}
	return slices.Compact(hosts)
}

// limitCancelRequests changes the configuration of one connection. When pgx gives a
// connection up, it dials the host again to cancel the query, and waits 15 seconds
// for an answer. Meanwhile the pool cannot reuse the slot, or close. This cuts the
// wait short, and then calls silent.
func limitCancelRequests(cfg *pgconn.Config, silent func()) {
	var connected atomic.Bool
	dial, afterConnect := cfg.DialFunc, cfg.AfterConnect
	cfg.AfterConnect = func(ctx context.Context, conn *pgconn.PgConn) error {
		connected.Store(true)
		if afterConnect != nil {
			return afterConnect(ctx, conn)
		}
		return nil
	}
	cfg.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
		if !connected.Load() {
			return dial(ctx, network, address)
		}
		ctx, giveUp := context.WithCancel(ctx)
		timer := time.AfterFunc(cancelTimeout, func() { giveUp(); silent() })
		conn, err := dial(ctx, network, address)
		if err != nil {
			timer.Stop()
			giveUp()
			return nil, err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		return cancelConn{conn, timer}, nil
	}
}

// cancelConn carries a cancel request. pgx closes it once the server has answered.
type cancelConn struct {
	net.Conn
	timer *time.Timer
}

func (c cancelConn) Close() error {
	c.timer.Stop()
	return c.Conn.Close()
}
