package main

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Nothing here connects: integration/cli runs the command against real servers.
func TestParseTarget(t *testing.T) {
	odd := filepath.Join(t.TempDir(), "me@work=1")
	if err := os.Mkdir(odd, 0o700); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]string{
		"postgres://u:a%40b@db.example:6432/shop": "PostgreSQL at db.example:6432/shop",
		"postgres://u:a#b?c@db.example/shop":      "PostgreSQL",
		"postgres://u@one.example,two.example/db": "PostgreSQL",
		"dbname=shop password='a b'":              "PostgreSQL",
		filepath.Join(odd, "new.db"):              "SQLite file " + filepath.Join(odd, "new.db"),

		"postgres://u:a@secret@db.example/shop":  "%40",
		"postgres://u:123/secret@db.example/db":  "%2F",
		"postgres://u:secret@db/shop?sslmode=on": "its sslmode is not valid",
		"sqlite://shop.db":                       "plain path",
		":memory:":                               "plain path",
	} {
		target, err := parseTarget(text, "")
		if err == nil && target.name != want || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret")) {
			t.Errorf("parseTarget(%q) = %q, %v; want %q", text, target.name, err, want)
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
