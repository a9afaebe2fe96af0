package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// BinVariable is the environment variable that names the folder of the server's
// programs, in place of a search.
const BinVariable = "MSGFLUX_TEST_POSTGRES_BIN"

// ErrNotInstalled means that no PostgreSQL server binaries were found.
var ErrNotInstalled = errors.New("cluster: no PostgreSQL server is installed " +
	"(apt-get install postgresql, brew install postgresql, or name its bin folder in " + BinVariable + ")")

func findBinaries() (string, error) {
	if dir := os.Getenv(BinVariable); dir != "" {
		if !hasServer(dir) {
			return "", fmt.Errorf("cluster: %s is %q, which does not hold initdb, pg_ctl and postgres", BinVariable, dir)
		}
		return filepath.Abs(dir)
	}
	var dirs []string
	if initdb, err := exec.LookPath("initdb"); err == nil {
		if target, err := filepath.EvalSymlinks(initdb); err == nil {
			dirs = append(dirs, filepath.Dir(target))
		}
	}
	// Debian keeps the server off PATH.
	if out, err := exec.Command("pg_config", "--bindir").Output(); err == nil {
		dirs = append(dirs, strings.TrimSpace(string(out)))
	}
	if i := slices.IndexFunc(dirs, hasServer); i >= 0 {
		return dirs[i], nil
	}
	return "", ErrNotInstalled
}

// hasServer tells a server's folder from that of a client-only package.
func hasServer(dir string) bool {
	for _, program := range []string{"initdb", "pg_ctl", "postgres"} {
		if _, err := exec.LookPath(filepath.Join(dir, program)); err != nil {
			return false
		}
	}
	return true
}
