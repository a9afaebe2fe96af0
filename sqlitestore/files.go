package sqlitestore

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/ncruces/go-sqlite3/vfs"
)

// files is SQLite's way to the disk for the databases in one folder. It differs from
// the library's own in what it creates. A database is private to its owner. Side
// files get their database's mode and owner. Temporary files go into the folder,
// which is the one place that is known to be writable.
type files struct {
	vfs.VFSFilename
	folder string
}

// registerFiles returns the name under which SQLite finds the files of a folder. It
// stays registered, since the application may hold a connection after Close.
func registerFiles(folder string) string {
	name := "msgflux:" + folder
	if vfs.Find(name) == nil {
		vfs.Register(name, files{vfs.Find("os").(vfs.VFSFilename), folder})
	}
	return name
}

func (f files) OpenFilename(name *vfs.Filename, flags vfs.OpenFlag) (vfs.File, vfs.OpenFlag, error) {
	switch path := name.String(); {
	case path == "":
		temporary, err := createTemporary(f.folder)
		return temporary, flags, err
	case flags&vfs.OPEN_WAL != 0:
		// SQLite opens the -shm file next. It holds a lock on the database by now, so
		// no other process can delete either file in between.
		prepareSideFile(path, name.Database())
		prepareSideFile(name.Database()+"-shm", name.Database())
	case flags&vfs.OPEN_CREATE == 0:
	case flags&vfs.OPEN_MAIN_JOURNAL != 0:
		prepareSideFile(path, name.Database())
	case flags&vfs.OPEN_MAIN_DB != 0: // a backup, or a database that is attached
		_ = createPrivate(path) // the open below meets the same error, and reports it
	}
	return f.VFSFilename.OpenFilename(name, flags)
}

// createPrivate makes an empty file for its owner alone, unless the file exists.
func createPrivate(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return nil
	}
	if err != nil {
		return err
	}
	return file.Close()
}

// prepareSideFile makes sure of a file with the database's mode and owner, as far as
// this user may. What it may not do is no error here: another user's side file can
// be good as it is, and SQLite reports one that it cannot open.
func prepareSideFile(path, database string) {
	model, err := os.Stat(database)
	if err != nil || createPrivate(path) != nil {
		return
	}
	copyOwner(path, model)
	// Going through the folder keeps a planted link from leading root out of it.
	if folder, err := os.OpenRoot(filepath.Dir(path)); err == nil {
		defer folder.Close()
		if side, err := folder.Lstat(filepath.Base(path)); err == nil && side.Mode().IsRegular() && side.Mode() != model.Mode() {
			_ = folder.Chmod(side.Name(), model.Mode().Perm())
		}
	}
}

// temporaryFile belongs to one connection and need not outlive it, so it takes no
// locks and is never synced.
type temporaryFile struct {
	*os.File
	removed bool
}

func createTemporary(folder string) (vfs.File, error) {
	file, err := os.CreateTemp(folder, ".msgflux-*.tmp")
	if err != nil {
		return nil, err
	}
	// Removing it at once leaves nothing behind after a crash. Windows refuses that.
	return temporaryFile{file, os.Remove(file.Name()) == nil}, nil
}

func (t temporaryFile) Close() error {
	if err := t.File.Close(); err != nil || t.removed {
		return err
	}
	return os.Remove(t.Name())
}

func (t temporaryFile) Size() (int64, error)                          { return t.Seek(0, io.SeekEnd) }
func (temporaryFile) Sync(vfs.SyncFlag) error                         { return nil }
func (temporaryFile) Lock(vfs.LockLevel) error                        { return nil }
func (temporaryFile) Unlock(vfs.LockLevel) error                      { return nil }
func (temporaryFile) CheckReservedLock() (bool, error)                { return false, nil }
func (temporaryFile) SectorSize() int                                 { return 0 }
func (temporaryFile) DeviceCharacteristics() vfs.DeviceCharacteristic { return 0 }
