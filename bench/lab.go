package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
)

// serverSettings are the same for every contestant of the short workloads. The
// first two are stock values, stated because the results depend on them.
var serverSettings = []string{
	"fsync=on", "synchronous_commit=on", "shared_buffers=1GB", "max_wal_size=8GB", "max_connections=300",
}

// fullSpan is about how long a measurement lasts at scale 1.
const fullSpan = 1500 * time.Millisecond

// lab is what all trials share: the server, and the scale of the run.
type lab struct {
	scale     float64
	server    *cluster.Cluster
	admin     *pgx.Conn
	databases int
}

func openLab(ctx context.Context, scale float64, settings ...string) (*lab, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	server, err := cluster.Start(ctx, settings...)
	if err != nil {
		return nil, err
	}
	admin, err := pgx.Connect(ctx, server.URL())
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	return &lab{scale: scale, server: server, admin: admin}, nil
}

func (l *lab) close() error {
	return errors.Join(l.admin.Close(context.Background()), l.server.Close())
}

// scaled shrinks a number of messages. Two are the fewest that have a rate.
func (l *lab) scaled(n int) int { return max(2, int(float64(n)*l.scale)) }

func (l *lab) scaledTime(d time.Duration) time.Duration { return time.Duration(float64(d) * l.scale) }

// span is about how long a measurement lasts.
func (l *lab) span() time.Duration { return l.scaledTime(fullSpan) }

// createDatabase returns the name of an empty database.
func (l *lab) createDatabase(ctx context.Context) (string, error) {
	l.databases++
	name := "trial_" + strconv.Itoa(l.databases)
	_, err := l.admin.Exec(ctx, "CREATE DATABASE "+name)
	return name, err
}

// dropDatabase also makes the server take a checkpoint, so no trial pays for the
// writes of the one before.
func (l *lab) dropDatabase(ctx context.Context, name string) error {
	_, err := l.admin.Exec(ctx, "DROP DATABASE "+name+" WITH (FORCE)")
	return err
}

// walBytes is how much write-ahead log the server has ever made.
func (l *lab) walBytes(ctx context.Context) (n float64, err error) {
	err = l.admin.QueryRow(ctx, `SELECT (pg_current_wal_insert_lsn() - '0/0')::float8`).Scan(&n)
	return n, err
}

func databaseURL(addr, name string) string {
	return fmt.Sprintf("postgres://postgres@%s/%s?sslmode=disable", addr, name)
}
