package pgstore

import (
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/text"
)

// maxIdentifier is where PostgreSQL silently cuts a name short.
const maxIdentifier = 63

// Option configures [Open], [New] and [MigrationSQL].
type Option interface{ apply(*config) error }

type option func(*config) error

func (o option) apply(c *config) error { return o(c) }

type config struct {
	schema    string
	noMigrate bool
	noNotify  bool
	listener  *pgx.ConnConfig
}

func newConfig(opts []Option) (config, error) {
	cfg := config{schema: "msgflux"}
	for _, opt := range opts {
		if opt == nil {
			return cfg, errors.New("pgstore: an option is nil")
		}
		if err := opt.apply(&cfg); err != nil {
			return cfg, err
		}
	}
	return cfg, nil
}

// WithSchema sets the schema that holds the store's tables, which should hold
// nothing else. The name is used exactly as given. The default is "msgflux".
func WithSchema(name string) Option {
	return option(func(c *config) error {
		if err := text.CheckName(name); err != nil {
			return fmt.Errorf("pgstore: WithSchema: the name %w", err)
		}
		if err := text.Check(name, maxIdentifier); err != nil {
			return fmt.Errorf("pgstore: WithSchema: the name %w", err)
		}
		c.schema = name
		return nil
	})
}

// WithoutAutoMigrate never creates or changes the schema: one that is missing or
// out of date is an error. See [MigrationSQL].
func WithoutAutoMigrate() Option {
	return option(func(c *config) error { c.noMigrate = true; return nil })
}

// WithListenURL sets a separate address for LISTEN, which gets no notifications
// through a transaction pooler. It takes what [Open] takes, and ignores the
// settings of the pool.
func WithListenURL(url string) Option {
	return option(func(c *config) error {
		cfg, err := parseAddress(url)
		if err != nil {
			return fmt.Errorf("pgstore: WithListenURL: %w", err)
		}
		c.listener = cfg.ConnConfig
		setDefaults(c.listener)
		return nil
	})
}

// WithoutNotify uses neither LISTEN nor NOTIFY. Other processes then find work at
// their next poll.
func WithoutNotify() Option {
	return option(func(c *config) error { c.noNotify = true; return nil })
}
