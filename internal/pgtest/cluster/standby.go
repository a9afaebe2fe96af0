package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
)

// Standby starts a synchronous streaming standby of c, with c's settings, and
// returns once it is in sync. From then on a commit on c waits until the standby
// has it, also while the standby is down. A cluster has one standby at most. The
// caller closes it.
func (c *Cluster) Standby(ctx context.Context) (*Cluster, error) {
	standby, err := launch(ctx, c.bin, nil, "pg_basebackup", "--write-recovery-conf",
		"--checkpoint=fast", "--no-sync", "--dbname", c.URL())
	if err != nil {
		return nil, err
	}
	if err := c.requireStandby(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("cluster: make the standby synchronous: %w", err), standby.Close())
	}
	return standby, nil
}

// Promote turns a standby into a primary, and returns once it accepts writes.
func (c *Cluster) Promote(ctx context.Context) error { return c.control(ctx, "promote") }

// requireStandby runs after the copy was taken, so that a promoted standby does
// not wait for a standby of its own.
func (c *Cluster) requireStandby(ctx context.Context) error {
	if err := c.configure("synchronous_standby_names=*"); err != nil {
		return err
	}
	if err := c.control(ctx, "reload"); err != nil {
		return err
	}
	conn, err := pgx.Connect(ctx, c.URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	const inSync = `SELECT EXISTS (SELECT FROM pg_stat_replication WHERE state = 'streaming' AND sync_state = 'sync')`
	for {
		var ok bool
		if err := conn.QueryRow(ctx, inSync).Scan(&ok); err != nil {
			return err
		}
		if ok {
			// Commits start to wait only once the checkpointer has read the setting.
			_, err := conn.Exec(ctx, "CHECKPOINT")
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}
