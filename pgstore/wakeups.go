package pgstore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// quietFor is how long a listener hears nothing before it checks its connection.
const quietFor = 10 * time.Second

// NOTIFY holds a server-wide lock until its commit, so it has a transaction of its
// own, which waits for no flush.
const notifySQL = `SELECT set_config('synchronous_commit', 'off', true), pg_notify($1::text, name) FROM unnest($2::text[]) name`

var errPooled = errors.New("the address is a transaction pooler, which passes on no notifications; give WithListenURL a direct address")

type wakeups struct{ *Store }

// channel is a hash, since a schema's name can be as long as a channel's may be.
func (s wakeups) channel() string { return fmt.Sprintf("msgflux_%016x", uint64(hash(s.schema.name))) }

func (s wakeups) Notify(ctx context.Context, consumers []string) error {
	if len(consumers) == 0 {
		consumers = []string{""}
	}
	var batch pgx.Batch
	batch.Queue(notifySQL, s.channel(), consumers)
	return wrap("notify", s.send(ctx, s.own, &batch))
}

func (s wakeups) Listen(ctx context.Context, wake func(consumers []string)) error {
	if s.open.Err() != nil {
		return wrap("listen", errClosed)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.open, cancel)()

	conn, err := s.listen(ctx)
	if errors.Is(err, errPooled) && s.cfg.listener == nil {
		// Nothing is wrong, and trying again would not help. The poll finds the work.
		wake(nil)
		<-ctx.Done()
		err = ctx.Err()
	}
	if err != nil {
		return wrap("listen", err)
	}
	defer closeConn(conn)
	wake(nil)
	for err == nil {
		err = awaitNotification(ctx, conn, wake)
	}
	return wrap("listen", errors.Join(ctx.Err(), err))
}

// listen returns a connection that belongs to no pool, and is listening.
func (s wakeups) listen(ctx context.Context) (*pgx.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	connect := s.detachConn
	if s.cfg.listener != nil {
		connect = func(ctx context.Context) (*pgx.Conn, error) { return pgx.ConnectConfig(ctx, s.cfg.listener) }
	}
	conn, shared, err := openSession(ctx, connect)
	if err != nil {
		return nil, err
	}
	if shared {
		closeConn(conn)
		return nil, errPooled
	}
	if _, err := conn.Exec(ctx, "LISTEN "+s.channel()); err != nil {
		closeConn(conn)
		return nil, err
	}
	return conn, nil
}

func awaitNotification(ctx context.Context, conn *pgx.Conn, wake func([]string)) error {
	quiet, cancel := context.WithTimeout(ctx, quietFor)
	defer cancel()
	n, err := conn.WaitForNotification(quiet)
	switch {
	case err == nil && n != nil && n.Payload != "":
		wake([]string{n.Payload})
	case err == nil:
		wake(nil)
	case quiet.Err() != nil && ctx.Err() == nil:
		ping, cancel := context.WithTimeout(ctx, quietFor/2)
		defer cancel()
		return conn.Ping(ping)
	}
	return err
}
