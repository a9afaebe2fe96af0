// Package pgtest gives tests a real PostgreSQL with no manual step. It takes the
// first of:
//
//  1. the server at MSGFLUX_TEST_POSTGRES_URL, whose user may create databases;
//  2. a throw-away cluster from the local server binaries, of version 14 or later
//     unless MSGFLUX_TEST_POSTGRES_BIN names their folder;
//  3. a container, if Docker is up and has the image or can pull it.
//
// With none of them a test is skipped, or fails if CI is true. Under -short,
// every test that asks for a server is skipped.
package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
)

const (
	startTimeout = 3 * time.Minute // long enough to pull an image
	// Dropping a database of several hundred schemas removes tens of thousands of files,
	// which takes minutes on a busy disk. Other tests' statements may wait for that.
	statementTimeout = 10 * time.Minute
)

// shared is the test binary's one server, started by the first call of URL.
var shared struct {
	once   sync.Once
	server server
	err    error
}

// Main is the body of a TestMain: it runs the tests, stops the shared server if
// one was started, and exits.
func Main(m *testing.M) {
	code := m.Run()
	if stop := shared.server.stop; stop != nil {
		if err := stop(); err != nil {
			fmt.Fprintln(os.Stderr, "pgtest:", err)
			code = max(code, 1)
		}
	}
	os.Exit(code)
}

// URL returns the URL of a new, empty database on the shared server, and drops
// it when the test ends, open connections included. It is safe in parallel tests.
func URL(t testing.TB) string {
	t.Helper()
	skipIfShort(t)
	shared.once.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
		defer cancel()
		shared.server, shared.err = firstAvailable(ctx, fromEnvironment, fromBinaries, fromContainer)
	})
	require(t, shared.err)

	name := "msgflux_test_" + strings.ToLower(rand.Text())
	address, err := withDatabase(shared.server.url, name)
	require(t, err)
	// Unlike template1, template0 is empty and never has a connection.
	require(t, execute("CREATE DATABASE "+name+" TEMPLATE template0"))
	t.Cleanup(func() {
		if err := execute("DROP DATABASE IF EXISTS " + name + " WITH (FORCE)"); err != nil {
			t.Errorf("pgtest: %v", err)
		}
	})
	return address
}

// Cluster starts a private server, which the test may crash or replicate, and
// closes it when the test ends. It needs the local server binaries. The settings
// are those of [cluster.Start].
func Cluster(t testing.TB, settings ...string) *cluster.Cluster {
	t.Helper()
	skipIfShort(t)
	ctx, cancel := context.WithTimeout(t.Context(), startTimeout)
	defer cancel()
	c, err := startCluster(ctx, settings...)
	require(t, err)
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Errorf("pgtest: %v", err)
		}
	})
	return c
}

func skipIfShort(t testing.TB) {
	t.Helper()
	if testing.Short() {
		t.Skip("pgtest: -short leaves out the tests that need PostgreSQL")
	}
}

// require ends the test on an error. Only a missing server, outside CI, is a skip.
func require(t testing.TB, err error) {
	t.Helper()
	ci, _ := strconv.ParseBool(os.Getenv("CI")) // anything unreadable means no
	switch {
	case err == nil:
	case errors.Is(err, errUnavailable) && !ci:
		t.Skipf("pgtest: %v", err)
	default:
		t.Fatalf("pgtest: %v", err)
	}
}

func execute(statement string) error {
	ctx, cancel := context.WithTimeout(context.Background(), statementTimeout)
	defer cancel()
	conn, err := pgx.Connect(ctx, shared.server.url)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	if _, err := conn.Exec(ctx, statement); err != nil {
		return fmt.Errorf("%s: %w", statement, err)
	}
	return nil
}

func withDatabase(serverURL, name string) (string, error) {
	u, err := url.Parse(serverURL)
	if err != nil || (u.Scheme != "postgres" && u.Scheme != "postgresql") {
		// The parser's own error would show the password.
		return "", fmt.Errorf("%s must have the form postgres://user:password@host:port/database", urlVariable)
	}
	u.Path = "/" + name
	if query := u.Query(); query.Has("dbname") {
		query.Del("dbname")
		u.RawQuery = strings.ReplaceAll(query.Encode(), "+", "%20")
	}
	return u.String(), nil
}
