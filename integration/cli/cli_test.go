// Package cli_test runs the built msgflux command on real SQLite and PostgreSQL.
package cli_test

import (
	"encoding/json"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	_ "github.com/msgflux-go/msgflux/dashboard" // so that a change to it ends a cached result
	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/sqlitestore"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// build puts the command beside the test binary, which "go test" clears away.
var build = sync.OnceValues(func() (string, error) {
	const source = "../../cmd/msgflux"
	// Listing the source is what tells the test cache about it.
	if _, err := os.ReadDir(source); err != nil {
		return "", err
	}
	path := filepath.Join(filepath.Dir(os.Args[0]), "msgflux.exe")
	if out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", path, source).CombinedOutput(); err != nil {
		return "", fmt.Errorf("%w\n%s", err, out)
	}
	return filepath.Abs(path)
})

// shell runs the command in an empty directory, with MSGFLUX_STORE set to store.
type shell struct {
	t          *testing.T
	dir, store string
}

func newShell(t *testing.T, store string) shell { return shell{t, t.TempDir(), store} }

func (s shell) command(args ...string) *exec.Cmd {
	s.t.Helper()
	if testing.Short() {
		s.t.Skip("-short leaves out the tests that build the command")
	}
	path, err := build()
	if err != nil {
		s.t.Fatal(err)
	}
	cmd := exec.CommandContext(s.t.Context(), path, args...)
	// Were a connection string to lose its host, the default leads to this directory.
	cmd.Dir, cmd.Env = s.dir, append(os.Environ(), "MSGFLUX_STORE="+s.store, "PGHOST="+s.dir, "TZ=Asia/Tokyo")
	return cmd
}

type result struct {
	t              *testing.T
	stdout, stderr string
}

func (s shell) run(wantCode int, args ...string) result {
	s.t.Helper()
	var stdout, stderr strings.Builder
	cmd := s.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != wantCode {
		s.t.Fatalf("msgflux %q: %v, want exit code %d\n%s%s", args, err, wantCode, &stdout, &stderr)
	}
	return result{s.t, stdout.String(), stderr.String()}
}

// typed is run, for arguments that have no spaces.
func (s shell) typed(wantCode int, line string) result {
	s.t.Helper()
	return s.run(wantCode, strings.Fields(line)...)
}

// says looks in both streams, and takes any run of spaces for one.
func (r result) says(parts ...string) result {
	r.t.Helper()
	all := strings.Join(strings.Fields(r.stdout+r.stderr), " ")
	for _, part := range parts {
		if !strings.Contains(all, part) {
			r.t.Errorf("the output lacks %q:\n%s%s", part, r.stdout, r.stderr)
		}
	}
	return r
}

func (r result) omits(part string) {
	r.t.Helper()
	if strings.Contains(r.stdout+r.stderr, part) {
		r.t.Errorf("the output has %q:\n%s%s", part, r.stdout, r.stderr)
	}
}

func decode[T any](r result) (v T) {
	r.t.Helper()
	if err := json.Unmarshal([]byte(r.stdout), &v); err != nil {
		r.t.Fatalf("%v in:\n%s", err, r.stdout)
	}
	return v
}

func (s shell) wantNoFiles() {
	s.t.Helper()
	if files, err := os.ReadDir(s.dir); err != nil || len(files) > 0 {
		s.t.Errorf("the command left %v, %v", files, err)
	}
}

func onSQLite(t *testing.T) (shell, seed.Store) {
	path := filepath.Join(t.TempDir(), "shop.db")
	st, err := sqlitestore.Open(t.Context(), path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { st.Close() })
	return newShell(t, path), seed.Store{Store: st}
}

func onPostgres(t *testing.T) (shell, seed.Store) {
	address := pgtest.URL(t)
	st, err := pgstore.Open(t.Context(), address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { st.Close() })
	return newShell(t, address), seed.Store{Store: st}
}

// onBoth runs a test on each store, in which billing subscribes to Order.
func onBoth(t *testing.T, test func(*testing.T, shell, seed.Store)) {
	t.Parallel()
	for name, open := range map[string]func(*testing.T) (shell, seed.Store){"sqlite": onSQLite, "postgres": onPostgres} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			sh, st := open(t)
			st.Route("billing", "Order")
			test(t, sh, st)
		})
	}
}

func parseURL(t *testing.T, address string) *url.URL {
	u, err := url.Parse(address)
	if err != nil {
		t.Fatal(err)
	}
	return u
}
