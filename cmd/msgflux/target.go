package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

const (
	postgres = "postgres"
	sqlite   = "sqlite"

	openTimeout    = 15 * time.Second
	migrateTimeout = 10 * time.Minute
)

// target is the store that the user named.
type target struct {
	dialect string
	address string // may hold a password, and is never printed
	name    string // for printing
	schema  string
}

var (
	postgresURL = regexp.MustCompile(`(?is)^(postgres|postgresql)://(.*)`)
	postgresDSN = regexp.MustCompile(`^(host|hostaddr|port|dbname|database|user|password|passfile|service|ssl[a-z]+|connect_timeout|application_name)\s*=`)
	plainServer = regexp.MustCompile(`^[\w.:\[\]-]+(/[\w-]*)?$`)
)

func parseTarget(text, schema string) (target, error) {
	text = strings.TrimSpace(text)
	if text == "" {
		return target{}, usagef("no store: give --store or set MSGFLUX_STORE to a PostgreSQL URL or a SQLite file's path")
	}
	if m := postgresURL.FindStringSubmatch(text); m != nil {
		return postgresTarget(strings.ToLower(m[1])+"://"+m[2], m[2], schema)
	}
	if postgresDSN.MatchString(text) {
		return postgresTarget(text, "", schema)
	}
	if !isPath(text) {
		return target{}, usagef("the store is neither a PostgreSQL URL (postgres://user@host/database) nor the plain path of a SQLite file; it is not repeated here, in case it holds a password")
	}
	if schema != "" {
		return target{}, usagef("--schema is for PostgreSQL, and the store is a SQLite path")
	}
	path, err := filepath.Abs(text)
	return target{dialect: sqlite, address: path, name: "SQLite file " + path}, err
}

// isPath tells a path from a mistyped connection string. The signs of the latter
// are allowed only in the part that exists.
func isPath(text string) bool {
	const signs = ":=@"
	exists := func(path string) bool { _, err := os.Stat(path); return err == nil }
	dir, file := filepath.Split(text)
	return exists(text) || !strings.ContainsAny(file, signs) && (!strings.ContainsAny(dir, signs) || exists(dir))
}

// postgresTarget checks a connection string. afterScheme is empty unless it is a URL.
func postgresTarget(address, afterScheme, schema string) (target, error) {
	config, err := pgxpool.ParseConfig(address)
	if err == nil && misread(&config.ConnConfig.Config, afterScheme) {
		err = errors.New("ambiguous")
	}
	if err != nil {
		return target{}, usagef("cannot read the PostgreSQL connection string: %s", parseFailure(err))
	}
	t := target{dialect: postgres, address: address, name: "PostgreSQL", schema: schema}
	if u, err := url.Parse(address); err == nil && afterScheme != "" && plainServer.MatchString(u.Host+u.Path) {
		t.name += " at " + u.Host + u.Path
	}
	return t, nil
}

// misread reports whether part of a password may have been taken for something
// else, such as a host name, which connecting would send out to be resolved.
func misread(config *pgconn.Config, afterScheme string) bool {
	if at := strings.LastIndex(afterScheme, "@"); at >= 0 {
		if _, typed, has := strings.Cut(afterScheme[:at], ":"); has {
			password, err := url.PathUnescape(typed)
			if err != nil || password != "" && password != config.Password {
				return true
			}
		}
	}
	hosts := config.Host
	for _, fallback := range config.Fallbacks {
		hosts += fallback.Host
	}
	return strings.ContainsAny(hosts, "=;&")
}

type closingStore interface {
	store.Store
	io.Closer
}

// open changes no schema and creates no file, unless told to migrate.
func (t target) open(ctx context.Context, migrate bool) (closingStore, error) {
	open, limit := t.openSQLite, openTimeout
	if t.dialect == postgres {
		open = t.openPostgres
	}
	if migrate {
		limit = migrateTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	st, err := open(ctx, migrate)
	if _, failed := errors.AsType[*pgconn.ConnectError](err); failed {
		return nil, fmt.Errorf("cannot connect to %s: %s", t.name, connectFailure(err))
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("timed out opening %s: %w", t.name, err)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open %s: %w", t.name, err)
	}
	return st, nil
}

func (t target) postgresOptions() []pgstore.Option {
	if t.schema == "" {
		return nil
	}
	return []pgstore.Option{pgstore.WithSchema(t.schema)}
}

func (t target) openPostgres(ctx context.Context, migrate bool) (closingStore, error) {
	opts := t.postgresOptions()
	if !migrate {
		opts = append(opts, pgstore.WithoutAutoMigrate())
	}
	return pgstore.Open(ctx, t.address, opts...)
}

func (t target) openSQLite(ctx context.Context, migrate bool) (closingStore, error) {
	if migrate {
		return sqlitestore.Open(ctx, t.address)
	}
	return sqlitestore.Open(ctx, t.address, sqlitestore.WithoutAutoMigrate())
}
