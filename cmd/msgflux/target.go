package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"strings"
	"time"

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

// target is the store that the user named. The command only chooses which store
// gets the address. That store judges it, and keeps its password out of errors.
type target struct {
	dialect string
	address string // may hold a password
	schema  string
}

var (
	postgresURL = regexp.MustCompile(`(?i)^postgres(ql)?://`)
	// Settings as key=value, of which one at least is in lower case, as PostgreSQL's own are.
	postgresSettings = regexp.MustCompile(`(?s)^([\w.]+\s*=.*\s)?[a-z][a-z0-9_.]*\s*=`)
	// A URL that is so plain that its host and database cannot be mistaken.
	plainURL = regexp.MustCompile(`^\w+://(?:[^/?#@]*@)?((?:[\w.-]+|\[[\w:]+\])(?::\d+)?(?:/[\w-]*)?)(?:\?[^@]*)?$`)
)

func parseTarget(text, schema string) (target, error) {
	text = strings.TrimSpace(text)
	switch {
	case text == "":
		return target{}, usagef("no store: give --store or set MSGFLUX_STORE to a PostgreSQL URL or a SQLite file's path")
	case postgresURL.MatchString(text), postgresSettings.MatchString(text) && !startsOnDisk(text):
		return target{postgres, text, schema}, nil
	case schema != "":
		return target{}, usagef("--schema is for PostgreSQL, and the store is neither a postgres:// URL nor key=value settings")
	}
	path, err := expandHome(text)
	return target{dialect: sqlite, address: path}, err
}

// startsOnDisk reports whether the first element of a relative path exists.
func startsOnDisk(path string) bool {
	first, _, _ := strings.Cut(filepath.ToSlash(path), "/")
	_, err := os.Stat(first)
	return err == nil
}

// expandHome does for ~ and ~user what a shell leaves undone after "--store=" and
// inside quotes.
func expandHome(path string) (string, error) {
	first, rest, inFolder := strings.Cut(filepath.ToSlash(path), "/")
	if !inFolder || !strings.HasPrefix(first, "~") || startsOnDisk(path) {
		return path, nil
	}
	if first == "~" {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", usagef("cannot tell what ~ stands for: %v", err)
		}
		return filepath.Join(home, rest), nil
	}
	account, err := user.Lookup(first[1:])
	if err != nil {
		return "", usagef("the store's path starts with ~ and a name, and there is no such user")
	}
	return filepath.Join(account.HomeDir, rest), nil
}

// name says where the store is. For SQLite, ask only after the store has taken
// the address for a path.
func (t target) name() string {
	if t.dialect == sqlite {
		path, _ := filepath.Abs(t.address) // the store did the same to open it
		return "SQLite file " + path
	}
	if m := plainURL.FindStringSubmatch(t.address); m != nil {
		return "PostgreSQL at " + m[1]
	}
	return "PostgreSQL"
}

type closingStore interface {
	store.Store
	io.Closer
}

// open changes no schema and creates no file, unless told to migrate.
func (t target) open(ctx context.Context, migrate bool) (closingStore, error) {
	open, what, limit := t.openSQLite, "the store", openTimeout
	if t.dialect == postgres {
		open, what = t.openPostgres, t.name()
	}
	if migrate {
		limit = migrateTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	st, err := open(ctx, migrate)
	switch {
	case errors.Is(err, fs.ErrInvalid):
		return nil, usagef("the store must be a PostgreSQL URL (postgres://user@host/database), its key=value settings or the plain path of a SQLite file: %v", err)
	case errors.Is(err, context.DeadlineExceeded):
		return nil, fmt.Errorf("timed out opening %s: %w", what, err)
	case err != nil:
		return nil, fmt.Errorf("cannot open %s: %w", what, err)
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
