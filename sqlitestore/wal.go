package sqlitestore

import (
	"fmt"
	"log/slog"
	"sync/atomic"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs"
)

const (
	// checkpointPages is the length at which the WAL is copied into the database. It
	// is SQLite's default.
	checkpointPages = 1000
	// warningPages is 64 MiB in pages of the default size.
	warningPages = 16_384
)

// walWatch makes the checkpoints in SQLite's stead, and so learns when an open read
// transaction keeps them from emptying the WAL.
type walWatch struct {
	file   string       // as it may be printed
	limit  int64        // of pages held back, for the first warning
	held   atomic.Int64 // pages that the last checkpoint had to leave
	warned atomic.Int64 // held at the last warning
}

// checkpoint is called by SQLite after each commit.
func (w *walWatch) checkpoint(c *sqlite3.Conn, schema string, pages int) error {
	if pages < checkpointPages {
		w.held.Store(0)
		w.warned.Store(0)
		return nil
	}
	// The commit stands whatever happens here, and the next one tries again.
	if total, copied, err := c.WALCheckpoint(schema, sqlite3.CHECKPOINT_PASSIVE); err == nil {
		w.held.Store(int64(total - copied))
	}
	return nil
}

// warn logs when the WAL passes the limit, and each time that it has doubled since.
func (w *walWatch) warn() {
	held, warned := w.held.Load(), w.warned.Load()
	if held >= max(w.limit, 2*warned) && w.warned.CompareAndSwap(warned, held) {
		slog.Warn("sqlitestore: the WAL keeps growing because a read transaction stays open; end it, or close its sql.Rows",
			"file", w.file, "pages", held)
	}
}

// syncWAL makes every commit that the session has seen survive a power cut. A call
// that finds its work already done needs this: it has nothing to commit, and the
// work may be that of a process that was killed between its write and its sync.
func (s *session) syncWAL() {
	if s.err != nil {
		return
	}
	var handle any
	if handle, s.err = s.conn.raw.FileControl("main", sqlite3.FCNTL_JOURNAL_POINTER); s.err != nil {
		return
	}
	if wal, ok := handle.(vfs.File); ok {
		s.err = wal.Sync(vfs.SYNC_FULL)
	} else {
		s.err = fmt.Errorf("%w: the file is not in WAL mode", sqlite3.ERROR)
	}
}

// pagesWritten counts what the session's connection has added to the WAL.
func (s *session) pagesWritten() int64 {
	pages, _, err := s.conn.raw.Status(sqlite3.DBSTATUS_CACHE_WRITE, false)
	s.fail(err)
	return pages
}
