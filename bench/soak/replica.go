package main

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/pgstore"
)

const (
	// retention is shorter than an outage, so that a purge can overtake a replica.
	retention = 5 * time.Second
	lease     = 2 * time.Second
	stopLimit = 20 * time.Second
)

// replica is one instance of a service: a bus, and a pool that it shares with the
// application's transactions.
type replica struct {
	bus   *msgflux.Bus
	store *pgstore.Store
	pool  *pgxpool.Pool
	// unplug cuts its connections and refuses it new ones.
	unplug context.CancelFunc
}

func startReplica(ctx context.Context, url string, b *books, log *slog.Logger) (*replica, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, err
	}
	r := &replica{}
	config.MaxConns = 10
	config.ConnConfig.DialFunc, r.unplug = cable()
	if r.pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return nil, err
	}
	if r.store, err = pgstore.New(ctx, r.pool); err != nil {
		r.pool.Close()
		return nil, err
	}
	r.bus, err = msgflux.New(
		msgflux.WithStore(r.store),
		msgflux.WithLogger(log),
		msgflux.WithLease(lease),
		msgflux.WithPurge(retention, time.Second),
		msgflux.WithRetry(1, 10*time.Millisecond),
		msgflux.WithRedelivery(10, 50*time.Millisecond),
	)
	if err == nil {
		err = b.register(r.bus)
	}
	if err == nil {
		err = r.bus.Start(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, r.closeStore())
	}
	return r, nil
}

// stop is a clean shutdown.
func (r *replica) stop() error {
	ctx, cancel := context.WithTimeout(context.Background(), stopLimit)
	defer cancel()
	return errors.Join(r.bus.Shutdown(ctx), r.closeStore())
}

// kill looks to the database like the death of a process: nothing more is
// acknowledged or handed back.
func (r *replica) kill() {
	r.unplug()
	over, cancel := context.WithCancel(context.Background())
	cancel()
	// Both can only report the cut.
	_ = r.bus.Shutdown(over)
	_ = r.closeStore()
}

func (r *replica) closeStore() error {
	defer r.pool.Close()
	return r.store.Close()
}

// cable returns a way to dial, and a way to end all that it has dialled.
func cable() (dial func(context.Context, string, string) (net.Conn, error), unplug context.CancelFunc) {
	plugged, unplug := context.WithCancel(context.Background())
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if plugged.Err() != nil {
			return nil, errors.New("unplugged")
		}
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return cabledConn{conn, context.AfterFunc(plugged, func() { conn.Close() })}, nil
	}, unplug
}

type cabledConn struct {
	net.Conn
	forget func() bool
}

func (c cabledConn) Close() error {
	c.forget()
	return c.Conn.Close()
}
