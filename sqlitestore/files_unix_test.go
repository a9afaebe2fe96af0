//go:build unix

package sqlitestore_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/msgflux-go/msgflux/sqlitestore"
)

func wantMode(t *testing.T, want fs.FileMode, paths ...string) {
	t.Helper()
	for _, path := range paths {
		info, err := os.Stat(path)
		check(t, err)
		if info.Mode() != want {
			t.Errorf("%s has mode %v, want %v", filepath.Base(path), info.Mode(), want)
		}
	}
}

func TestFilesArePrivateOrFollowTheDatabase(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "bus.db")
	all := []string{path, path + "-wal", path + "-shm"}
	st := open(t, path)
	execute(t, st, `VACUUM INTO '`+path+`.backup'`)
	wantMode(t, 0o600, append(all, path+".backup")...)
	check(t, st.Close())

	check(t, os.Chmod(path, 0o664))
	open(t, path)
	wantMode(t, 0o664, all...)

	// The side files are in use this time, as they are left after a crash.
	check(t, os.Chmod(path, 0o600))
	link := filepath.Join(t.TempDir(), "link.db")
	check(t, os.Symlink(path, link))
	open(t, link)
	wantMode(t, 0o600, all...)
}

func TestRootLeavesSideFilesToTheOwner(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		t.Skip("only root can open another user's private file")
	}
	const owner = 65534
	path := filepath.Join(t.TempDir(), "bus.db")
	check(t, open(t, path).Close())
	check(t, os.Chown(path, owner, owner))
	open(t, path, sqlitestore.WithoutAutoMigrate())
	for _, side := range []string{"-wal", "-shm"} {
		info, err := os.Stat(path + side)
		check(t, err)
		if stat := info.Sys().(*syscall.Stat_t); stat.Uid != owner || stat.Gid != owner {
			t.Errorf("%s belongs to %d:%d", side, stat.Uid, stat.Gid)
		}
	}
}

func TestWhatCannotBeWrittenIsRefused(t *testing.T) {
	dir, err := os.MkdirTemp("", "readonly") // t.TempDir is closed to other users
	check(t, err)
	defer func() { _, _ = os.Chmod(dir, 0o700), os.RemoveAll(dir) }()
	readOnly, writable := filepath.Join(dir, "read-only.db"), filepath.Join(dir, "writable.db")
	check(t, open(t, readOnly).Close())
	check(t, open(t, writable).Close())
	for path, mode := range map[string]fs.FileMode{readOnly: 0o444, writable: 0o666, dir: 0o555} {
		check(t, os.Chmod(path, mode))
	}
	if os.Geteuid() == 0 { // modes do not bind root
		check(t, syscall.Seteuid(65534))
		defer func() { check(t, syscall.Seteuid(0)) }()
	}
	for path, want := range map[string]string{
		readOnly:                     "able to write to the file",
		writable:                     "and its folder",
		filepath.Join(dir, "new.db"): "be writable",
	} {
		if _, err := sqlitestore.Open(t.Context(), path); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want an error with %q", path, err, want)
		}
	}
}

func TestAFileWithTheNameOfAConnectionStringStillOpens(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"q.db?_journal_mode=WAL&_busy_timeout=5000", "host=db password=secret"} {
		path := filepath.Join(t.TempDir(), name)
		check(t, os.Mkdir(path+" folder", 0o700))
		check(t, os.WriteFile(path, nil, 0o600))
		subscribe(t, open(t, path))
		subscribe(t, open(t, filepath.Join(path+" folder", "bus.db")))
	}
}
