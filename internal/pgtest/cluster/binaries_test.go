//go:build unix

package cluster

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestAServerThatIsTooOldIsPassedOver(t *testing.T) {
	root, err := filepath.EvalSymlinks(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	install := func(folder, version string) string {
		dir := filepath.Join(root, folder, "bin")
		err := os.MkdirAll(dir, 0o700)
		for _, program := range []string{"initdb", "pg_ctl", "postgres"} {
			err = errors.Join(err, os.WriteFile(filepath.Join(dir, program), []byte("#!/bin/sh\necho '"+program+" (PostgreSQL) "+version+"'\n"), 0o700))
		}
		if err != nil {
			t.Fatal(err)
		}
		return dir
	}
	finds := func(want string) {
		t.Helper()
		if got, err := findBinaries(); got != want || err != nil {
			t.Errorf("found %q, %v; want %q", got, err, want)
		}
	}
	old := install("pgsql-13", "13.9")
	t.Setenv(BinVariable, "")
	t.Setenv("PATH", old)
	if _, err := findBinaries(); !errors.Is(err, ErrNotInstalled) || !strings.Contains(err.Error(), "PostgreSQL 13, which is too old") {
		t.Errorf("with only an old server: %v", err)
	}

	install("pgsql-14", "14.2")
	finds(install("pgsql-18", "18beta1"))

	onPath := install("elsewhere", "15.1 (Debian 15.1-1)")
	t.Setenv("PATH", old+string(filepath.ListSeparator)+onPath)
	finds(onPath)

	t.Setenv(BinVariable, old)
	finds(old)
}
