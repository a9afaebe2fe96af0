package cluster

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// BinVariable is the environment variable that names the folder of the server's
// programs, in place of a search. That server is used whatever its version.
const BinVariable = "MSGFLUX_TEST_POSTGRES_BIN"

// oldestVersion is the oldest PostgreSQL that pgstore opens.
const oldestVersion = 14

// ErrNotInstalled means that the search found no PostgreSQL server that is new enough.
var ErrNotInstalled = errors.New("cluster: no server of PostgreSQL " + strconv.Itoa(oldestVersion) + " or later is installed " +
	"(apt-get install postgresql, brew install postgresql, or name its bin folder in " + BinVariable + ")")

var number = regexp.MustCompile(`\d+`)

func findBinaries() (string, error) {
	if dir := os.Getenv(BinVariable); dir != "" {
		if !hasServer(dir) {
			return "", fmt.Errorf("cluster: %s is %q, which does not hold initdb, pg_ctl and postgres", BinVariable, dir)
		}
		return filepath.Abs(dir)
	}
	missing := ErrNotInstalled
	for _, dir := range slices.DeleteFunc(candidates(), func(dir string) bool { return !hasServer(dir) }) {
		version, err := majorVersion(dir)
		if err != nil || version >= oldestVersion {
			return dir, err
		}
		missing = fmt.Errorf("%w; %s holds PostgreSQL %d, which is too old", ErrNotInstalled, dir, version)
	}
	return "", missing
}

// candidates lists the folders that may hold a server, the user's own choice first.
func candidates() []string {
	var dirs []string
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if initdb, err := exec.LookPath(filepath.Join(dir, "initdb")); err == nil {
			if target, err := filepath.EvalSymlinks(initdb); err == nil {
				dirs = append(dirs, filepath.Dir(target))
			}
		}
	}
	// Debian keeps the server off PATH.
	if out, err := exec.Command("pg_config", "--bindir").Output(); err == nil {
		dirs = append(dirs, strings.TrimSpace(string(out)))
	}
	// Installers put versions side by side, in folders whose paths differ only in
	// their numbers.
	var others []string
	for _, dir := range dirs {
		alike, _ := filepath.Glob(number.ReplaceAllString(dir, "[0-9]*")) // a path that is no pattern has none
		slices.Reverse(alike)
		others = append(others, alike...)
	}
	return append(dirs, others...)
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

func majorVersion(dir string) (int, error) {
	out, err := exec.Command(filepath.Join(dir, "postgres"), "--version").Output()
	version, numberErr := strconv.Atoi(string(number.Find(out)))
	if err = errors.Join(err, numberErr); err != nil {
		return 0, fmt.Errorf("cluster: ask the server in %s for its version: %w", dir, err)
	}
	return version, nil
}
