package main

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/jackc/pgx/v5"
)

// fault does some harm, and returns when the fleet could work again.
type fault struct {
	name   string
	inject func(context.Context, *fleet) error
}

// faults are taken in turn, one for each round.
var faults = []fault{
	{"bus killed", killReplica},
	{"connections terminated", terminateConnections},
	{"PostgreSQL crashed", crashServer},
}

func killReplica(ctx context.Context, f *fleet) error {
	i := 1 + rand.N(len(f.replicas)-1)
	f.replicas[i].Load().kill()
	return f.startReplica(ctx, i)
}

func terminateConnections(ctx context.Context, f *fleet) error {
	const terminateOthers = `
		SELECT pg_terminate_backend(pid) FROM pg_stat_activity
		WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()`
	return f.inspect(ctx, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, terminateOthers)
		return err
	})
}

// crashServer keeps the server down for less than a lease at some times, and for
// more at others.
func crashServer(ctx context.Context, f *fleet) error {
	if err := f.server.Crash(ctx); err != nil {
		return err
	}
	time.Sleep(rand.N(2 * lease))
	return f.server.Restart(ctx)
}
