// Package mysqlstore is a msgflux store for MySQL 8.4 and MariaDB 10.11. It has the
// required methods, a Scheduler, Transactions and a Leaser. It is written to be read and
// copied, and docs/writing-a-store.md explains it.
//
// A message must fit in half of the server's max_allowed_packet.
package mysqlstore

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"

	"github.com/go-sql-driver/mysql"

	"github.com/msgflux-go/msgflux/store"
)

// Names are binary, since the default collations take "a" and "A" for one name. Times are
// microseconds since 1970. No table has a unique index beside its primary key, since InnoDB
// locks gaps when it checks one.
var tables = []string{`
CREATE TABLE IF NOT EXISTS msgflux_subscriptions (
	type     VARBINARY(255),
	consumer VARBINARY(255),
	touched  BOOL NOT NULL DEFAULT FALSE,
	PRIMARY KEY (type, consumer)
) ENGINE = InnoDB`, `
CREATE TABLE IF NOT EXISTS msgflux_messages (
	id           VARBINARY(255) PRIMARY KEY,
	type         VARBINARY(255) NOT NULL,
	msg_key      VARBINARY(255) NOT NULL,
	headers      LONGBLOB,
	payload      LONGBLOB,
	encoding     TINYINT UNSIGNED NOT NULL,
	published_at BIGINT NOT NULL,
	nonce        BIGINT NOT NULL,
	seq          BIGINT NOT NULL AUTO_INCREMENT,
	writer       BIGINT NOT NULL, -- a random number for the call that added the row
	scheduled    BOOL NOT NULL,   -- it is a waiting schedule
	cancelled    BOOL NOT NULL DEFAULT FALSE,
	state_at     BIGINT NOT NULL, -- when it is due, or when it was inserted or cancelled
	touched      BOOL NOT NULL DEFAULT FALSE,
	KEY by_seq (seq),
	KEY by_state (scheduled, state_at, seq)
) ENGINE = InnoDB`, `
CREATE TABLE IF NOT EXISTS msgflux_deliveries (
	seq        BIGINT,
	consumer   VARBINARY(255),
	type       VARBINARY(255) NOT NULL,
	size       INT NOT NULL, -- of the payload
	made_at    BIGINT NOT NULL,
	due_at     BIGINT,
	token      BIGINT,
	attempts   BIGINT NOT NULL DEFAULT 0,
	failures   BIGINT NOT NULL DEFAULT 0,
	lapses     BIGINT NOT NULL DEFAULT 0,
	last_error VARBINARY(4096),
	PRIMARY KEY (seq, consumer),
	KEY by_due (consumer, due_at, seq)
) ENGINE = InnoDB`, `
CREATE TABLE IF NOT EXISTS msgflux_receipts (
	id      VARBINARY(255) PRIMARY KEY,
	made_at BIGINT NOT NULL,
	KEY by_age (made_at)
) ENGINE = InnoDB`,
}

// poolSize is the most connections in each of a store's pools.
const poolSize = 8

// Store is a [store.Store]. It is safe for concurrent use, also by several processes.
type Store struct {
	// Writes may wait for an application's transaction, which in turn needs reads. Renewals must
	// wait for neither. So each has a pool of its own.
	writes, reads, renewals *sql.DB
}

// Open connects to the database that the DSN names, such as "user:password@tcp(host)/shop",
// and creates the tables that are missing.
func Open(ctx context.Context, dsn string) (*Store, error) {
	cfg, err := mysql.ParseDSN(dsn)
	if err != nil {
		return nil, fmt.Errorf("mysqlstore: %w", err)
	}
	cfg.InterpolateParams = true // one round trip for each statement
	params := map[string]string{}
	maps.Copy(params, cfg.Params)
	params["autocommit"] = "1" // otherwise a read would leave its snapshot for the next one
	cfg.Params = params
	connector, err := mysql.NewConnector(cfg)
	if err != nil {
		return nil, fmt.Errorf("mysqlstore: %w", err)
	}
	connector = readCommitted{connector}
	s := &Store{writes: sql.OpenDB(connector), reads: sql.OpenDB(connector), renewals: sql.OpenDB(connector)}
	for _, pool := range []*sql.DB{s.writes, s.reads, s.renewals} {
		pool.SetMaxOpenConns(poolSize)
		pool.SetMaxIdleConns(poolSize)
	}
	for _, table := range tables {
		if _, err := s.writes.ExecContext(ctx, table); err != nil {
			return nil, errors.Join(fmt.Errorf("mysqlstore: create the tables: %w", err), s.Close())
		}
	}
	return s, nil
}

// Close closes the store's connections. Shut the bus down first.
func (s *Store) Close() error {
	return errors.Join(s.writes.Close(), s.reads.Close(), s.renewals.Close())
}

// Capabilities implements [store.Store].
func (s *Store) Capabilities() store.Capabilities {
	return store.Capabilities{Scheduler: s, Transactions: s, Leaser: s}
}
