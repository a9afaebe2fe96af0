package pgtest

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/jackc/pgx/v5"
	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/modules/postgres"

	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
)

func TestMain(m *testing.M) { Main(m) }

// query returns the first value of a statement's answer, on a connection of its own.
func query(t *testing.T, address, statement string) string {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close(t.Context())
	results, err := conn.PgConn().Exec(t.Context(), statement).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	return string(results[len(results)-1].Rows[0][0])
}

func TestURLIsAFreshDatabaseUntilCleanup(t *testing.T) {
	t.Parallel()
	other := URL(t)
	var name string
	var leftOpen *pgx.Conn
	t.Run("user", func(t *testing.T) {
		address := URL(t)
		name = query(t, address, "CREATE TABLE mine (); SELECT current_database()")
		if n := query(t, other, "SELECT count(*) FROM pg_tables WHERE tablename = 'mine'"); n != "0" {
			t.Error("another test's database sees the table")
		}
		var err error
		if leftOpen, err = pgx.Connect(t.Context(), address); err != nil {
			t.Fatal(err)
		}
	})
	if leftOpen != nil {
		defer leftOpen.Close(t.Context())
	}
	if n := query(t, other, "SELECT count(*) FROM pg_database WHERE datname = '"+name+"'"); n != "0" {
		t.Errorf("database %s outlived its test", name)
	}
}

func TestFirstAvailable(t *testing.T) {
	broken := errors.New("broken")
	for _, tc := range []struct {
		name    string
		answers []error
		tried   int
		want    error
	}{
		{"the first wins", []error{nil, nil, nil}, 1, nil},
		{"a missing one is passed over", []error{errUnavailable, nil, nil}, 2, nil},
		{"the last resort", []error{errUnavailable, errUnavailable, nil}, 3, nil},
		{"a failure ends the search", []error{errUnavailable, broken, nil}, 2, broken},
		{"none", []error{errUnavailable, errUnavailable, errUnavailable}, 3, errUnavailable},
	} {
		t.Run(tc.name, func(t *testing.T) {
			tried := 0
			var sources []source
			for i, answer := range tc.answers {
				sources = append(sources, func(context.Context) (server, error) {
					tried++
					return server{url: fmt.Sprint(i + 1)}, answer
				})
			}
			got, err := firstAvailable(t.Context(), sources...)
			if !errors.Is(err, tc.want) || tried != tc.tried || (err == nil && got.url != fmt.Sprint(tc.tried)) {
				t.Errorf("got server %q and %v after %d tries, want %v after %d", got.url, err, tried, tc.want, tc.tried)
			}
		})
	}
}

func TestWithNoServerTheErrorSaysHowToGetOne(t *testing.T) {
	t.Setenv(urlVariable, "")
	t.Setenv(cluster.BinVariable, "")
	t.Setenv("PATH", t.TempDir())
	_, err := firstAvailable(t.Context(), fromEnvironment, fromBinaries, func(ctx context.Context) (server, error) {
		return server{}, probe(ctx, func(context.Context) error { panic("no socket") })
	})
	for _, advice := range []string{urlVariable, cluster.BinVariable, "install postgresql", "start Docker (no socket)"} {
		if !errors.Is(err, errUnavailable) || !strings.Contains(err.Error(), advice) {
			t.Errorf("got %v, want a missing server and the words %q", err, advice)
		}
	}
}

func TestAWrongBinFolderIsAFailure(t *testing.T) {
	t.Setenv(cluster.BinVariable, t.TempDir())
	if _, err := fromBinaries(t.Context()); err == nil || errors.Is(err, errUnavailable) {
		t.Errorf("got %v, want an error that does not skip", err)
	}
}

func TestProbeGivesUpOnASilentEngine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		never := make(chan error)
		defer close(never)
		if err := probe(t.Context(), func(context.Context) error { return <-never }); !errors.Is(err, errUnavailable) {
			t.Errorf("got %v, want a missing engine", err)
		}
	})
}

type brokenContainer struct{ testcontainers.Container }

func (brokenContainer) Terminate(context.Context, ...testcontainers.TerminateOption) error {
	return nil
}

func TestAnImageThatCannotBePulledIsAMissingServer(t *testing.T) {
	cause := errors.New("no route to the registry")
	if _, err := containerServer(t.Context(), nil, cause); !errors.Is(err, errUnavailable) || !errors.Is(err, cause) {
		t.Errorf("with no container: got %v, want a missing server and its cause", err)
	}
	created := &postgres.PostgresContainer{Container: brokenContainer{}}
	if _, err := containerServer(t.Context(), created, errors.New("it exited")); err == nil || errors.Is(err, errUnavailable) {
		t.Errorf("with a container that failed: got %v, want an error that does not skip", err)
	}
}

func TestShortSkipsWhateverNeedsAServer(t *testing.T) {
	t.Setenv("CI", "true")
	short := flag.Lookup("test.short").Value
	defer func(was string) { require(t, short.Set(was)) }(short.String())
	require(t, short.Set("true"))
	t.Run("URL", func(t *testing.T) { t.Errorf("got the database %s", URL(t)) })
	t.Run("Cluster", func(t *testing.T) { t.Errorf("got a server at %s", Cluster(t).Addr()) })
}

type verdict struct {
	testing.TB
	got string
}

func (v *verdict) Skipf(string, ...any)  { v.got = "skip" }
func (v *verdict) Fatalf(string, ...any) { v.got = "fail" }

func TestSkipOrFail(t *testing.T) {
	for _, tc := range []struct {
		ci   string
		err  error
		want string
	}{
		{"true", nil, ""},
		{"", errUnavailable, "skip"},
		{"false", errUnavailable, "skip"},
		{"true", errUnavailable, "fail"},
		{"", errors.New("broken"), "fail"},
	} {
		t.Setenv("CI", tc.ci)
		v := &verdict{TB: t}
		if require(v, tc.err); v.got != tc.want {
			t.Errorf("CI=%q, %v: got %q, want %q", tc.ci, tc.err, v.got, tc.want)
		}
	}
}

func TestWithDatabase(t *testing.T) {
	for given, want := range map[string]string{
		"postgres://u:p@h:1/old?sslmode=disable":     "postgres://u:p@h:1/new?sslmode=disable",
		"postgresql://h":                             "postgresql://h/new",
		"postgres://h?dbname=old&options=-c%20a%3D1": "postgres://h/new?options=-c%20a%3D1",
		"host=h password=secret":                     "",
		"postgres://u:secret@h:port":                 "",
	} {
		got, err := withDatabase(given, "new")
		if got != want || (err != nil) != (want == "") || strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("%q: got %q, %v; want %q", given, got, err, want)
		}
	}
}
