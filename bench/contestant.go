package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
)

// contestant is a messaging library with its settings.
type contestant interface {
	// open readies target, which is a PostgreSQL URL, a SQLite path or empty for
	// memory, and starts a consumer for each handler. With none the queue only
	// publishes. Only MsgFlux, and River and Watermill on PostgreSQL, take more
	// than one.
	open(ctx context.Context, target string, handlers ...handler) (queue, error)
}

// queue is a running contestant.
type queue interface {
	// publish sends one message in the library's usual way, or several in its
	// fastest, and returns after the commit. It does not keep msgs.
	publish(ctx context.Context, msgs []message) error
	// close stops the consumers and waits for their acknowledgements.
	close(ctx context.Context) error
}

// handler is told of each message, after it has been decoded.
type handler func(id int64, at time.Time)

// taking makes h into a handler that needs d for each message.
func (h handler) taking(d time.Duration) handler {
	return func(id int64, _ time.Time) {
		time.Sleep(d)
		h(id, time.Now())
	}
}

// warnings is every contestant's logger.
var warnings = slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))

// transactionPool is the size of the application's pool where it publishes in
// transactions of its own.
const transactionPool = 64

func openPool(ctx context.Context, url string, size int32) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	if err != nil {
		return nil, err
	}
	config.MaxConns = size
	return pgxpool.NewWithConfig(ctx, config)
}

// closers undoes what an open has done so far, last first.
type closers []func(context.Context) error

func (c *closers) add(f func(context.Context) error) { *c = append(*c, f) }

func (c *closers) addPool(pool *pgxpool.Pool) {
	c.add(func(context.Context) error { pool.Close(); return nil })
}

func (c *closers) close(ctx context.Context) error {
	var err error
	for i := len(*c) - 1; i >= 0; i-- {
		err = errors.Join(err, (*c)[i](ctx))
	}
	*c = nil
	return err
}

// closeOn is deferred by an open, to clean up if it fails.
func (c *closers) closeOn(ctx context.Context, err *error) {
	if *err != nil {
		*err = errors.Join(*err, c.close(ctx))
	}
}
