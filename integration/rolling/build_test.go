package rolling_test

import (
	"archive/zip"
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	// The worker is built from these, so go test's cache must know of them.
	_ "github.com/msgflux-go/msgflux"
	_ "github.com/msgflux-go/msgflux/admin"
	_ "github.com/msgflux-go/msgflux/pgstore"
	_ "github.com/msgflux-go/msgflux/sqlitestore"
)

// release is the commit of the oldest release that may share a database with this code.
const release = "4f12a04"

// program is a worker that has been built, and the flags that it always gets.
type program struct {
	path  string
	flags []string
}

// buildWorkers builds the worker against the release and against the working tree.
func buildWorkers(t *testing.T) (released, current program) {
	t.Helper()
	if testing.Short() {
		t.Skip("-short leaves out the tests that build a program")
	}
	root := filepath.Join("..", "..")
	git := exec.CommandContext(t.Context(), "git", "-C", root, "archive", "--format=zip", release)
	var complaint bytes.Buffer
	git.Stderr = &complaint
	archive, err := git.Output()
	if err != nil {
		giveUp := t.Skipf
		if ci, _ := strconv.ParseBool(os.Getenv("CI")); ci {
			giveUp = t.Fatalf
		}
		giveUp("this test needs git and a clone that has commit %s (git fetch --unshallow): %v\n%s", release, err, &complaint)
	}
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	check(t, err)
	source := t.TempDir()
	check(t, os.CopyFS(source, files))
	check(t, os.CopyFS(filepath.Join(source, "worker"), os.DirFS("worker")))
	return build(t, source, "released"), build(t, ".", "")
}

func build(t *testing.T, parent, tags string) program {
	t.Helper()
	path := filepath.Join(t.TempDir(), "worker.exe") // Windows needs the suffix, and others ignore it
	cmd := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-tags="+tags, "-o", path, "./worker")
	cmd.Dir = parent
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("go build in %s: %v\n%s", parent, err, out)
	}
	return program{path: path}
}
