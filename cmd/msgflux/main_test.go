package main

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Nothing here connects: integration/cli runs the command against real servers.
func TestParseTarget(t *testing.T) {
	dir, home := t.TempDir(), t.TempDir()
	t.Chdir(dir)
	t.Setenv("HOME", home)
	t.Setenv("USERPROFILE", home)
	odd := filepath.Join(dir, "me@work=1")
	if err := errors.Join(os.Mkdir(odd, 0o700), os.Mkdir("env=prod", 0o700), os.Mkdir("~old", 0o700)); err != nil {
		t.Fatal(err)
	}
	file := func(parts ...string) string { return "SQLite file " + filepath.Join(parts...) }
	for text, want := range map[string]string{
		"postgres://u:a%40b@db.example:6432/shop": "PostgreSQL at db.example:6432/shop",
		"postgres://u:a#b?c@db.example/shop":      "PostgreSQL",
		"postgres://u:a@secret@db.example/shop":   "PostgreSQL",
		"postgres://u:123/secret@db.example/db":   "PostgreSQL",
		"postgres://u@one.example,two.example/db": "PostgreSQL",
		"dbname=shop password='a b'":              "PostgreSQL",
		"pool_max_conns=8 host=db dbname=shop":    "PostgreSQL",
		"TimeZone=UTC host = db":                  "PostgreSQL",
		"host=/var/run/postgresql":                "PostgreSQL",
		filepath.Join(odd, "new.db"):              file(odd, "new.db"),
		"env=prod/q.db":                           file(dir, "env=prod", "q.db"),
		"~/q.db":                                  file(home, "q.db"),
		"~q.db":                                   file(dir, "~q.db"),
		"~old/q.db":                               file(dir, "~old", "q.db"),
	} {
		if target, err := parseTarget(text, ""); err != nil || target.name() != want {
			t.Errorf("parseTarget(%q) = %q, %v; want %q", text, target.name(), err, want)
		}
	}
}

func TestAStoreThatCannotBeReadIsWrongUsage(t *testing.T) {
	t.Chdir(t.TempDir())
	// This server hangs up on everyone.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	for line, want := range map[string]string{
		"stats --store postgres://u:a@secret@SERVER/shop":        "%40",
		"stats --store postgres://SERVER/secret@db/shop":         "%2F",
		"stats --store postgres://u:secret@SERVER/db?sslmode=on": "its sslmode is not valid",
		"stats --store sqlite://shop.db":                         "plain path",
		"stats --store :memory:":                                 "plain path",
		"migrate --store q.db?_busy_timeout=5000":                "without the ?",
		"migrate --store ~no-such-user/q.db":                     "no such user",
		"migrate --sql --store postgress://u:secret@SERVER/db":   "--dialect",
	} {
		var said strings.Builder
		code := run(t.Context(), strings.Fields(strings.ReplaceAll(line, "SERVER", listener.Addr().String())), "", &said, &said)
		if code != exitUsage || !strings.Contains(said.String(), want) || strings.Contains(said.String(), "secret") {
			t.Errorf("%s: exit code %d, want %d and the words %q:\n%s", line, code, exitUsage, want, &said)
		}
	}
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, errors.New("no space left") }

func TestAResultThatWasNotWrittenIsAFailure(t *testing.T) {
	if code := run(t.Context(), []string{"migrate", "--sql"}, "shop.db", fullDisk{}, io.Discard); code != exitFailure {
		t.Errorf("exit code %d, want %d", code, exitFailure)
	}
}

func TestInterruption(t *testing.T) {
	path := filepath.Join(t.TempDir(), "shop.db")
	ctx, interrupt := context.WithCancel(t.Context())
	if code := run(ctx, []string{"migrate"}, path, io.Discard, t.Output()); code != 0 {
		t.Fatalf("migrate: exit code %d", code)
	}
	interrupt()
	if code := run(ctx, []string{"stats"}, path, io.Discard, t.Output()); code != exitInterrupted {
		t.Errorf("exit code %d, want %d", code, exitInterrupted)
	}
}
