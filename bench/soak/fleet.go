package main

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
)

// fleet is the server and the replicas of a service on it.
type fleet struct {
	server *cluster.Cluster
	log    *slog.Logger
	books  books
	// The first replica is never replaced, so that a slow leak has time to show.
	replicas [3]atomic.Pointer[replica]
}

func startFleet(ctx context.Context, log *slog.Logger) (*fleet, error) {
	// Retention is seconds here, not hours, so vacuum has to come round sooner too.
	server, err := cluster.Start(ctx, "fsync=on", "max_connections=200", "autovacuum_naptime=2s")
	if err != nil {
		return nil, err
	}
	f := &fleet{server: server, log: log}
	for i := range f.replicas {
		if err := f.startReplica(ctx, i); err != nil {
			return nil, errors.Join(err, f.close())
		}
	}
	return f, nil
}

func (f *fleet) startReplica(ctx context.Context, i int) error {
	r, err := startReplica(ctx, f.server.URL(), &f.books, f.log.With("replica", i))
	if err != nil {
		return err
	}
	f.replicas[i].Store(r)
	return nil
}

func (f *fleet) anyReplica() *replica { return f.replicas[rand.N(len(f.replicas))].Load() }

// inspect lends a new connection, which no earlier fault can have broken.
func (f *fleet) inspect(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := pgx.Connect(ctx, f.server.URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	return use(conn)
}

func (f *fleet) close() error {
	var err error
	for i := range f.replicas {
		if r := f.replicas[i].Load(); r != nil {
			err = errors.Join(err, r.stop())
		}
	}
	return errors.Join(err, f.server.Close())
}
