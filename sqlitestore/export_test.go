package sqlitestore

import (
	"context"
	"database/sql"

	"github.com/ncruces/go-sqlite3"
	"github.com/ncruces/go-sqlite3/vfs"
)

// FirstMigration makes the tables of the first release.
var FirstMigration = useWAL + migration1 + `INSERT INTO msgflux_migrations VALUES (1);`

// OnWriter runs a statement on the store's own writing connection.
func (s *Store) OnWriter(statement string) error {
	_, err := s.db.writer.Exec(statement)
	return err
}

// LastCommitSynced reports how the store's writing connection made its last commit.
func (s *Store) LastCommitSynced() (bool, error) {
	var level int
	err := s.db.writer.QueryRow(`PRAGMA synchronous`).Scan(&level)
	return level == 2, err
}

// WarnOfWALAt sets how many pages an open reader may hold back without a warning.
func (s *Store) WarnOfWALAt(pages int64) { s.db.wal.limit = pages }

// WrapFiles puts a layer under the stores that are opened in a folder from now on.
func WrapFiles(folder string, wrap func(vfs.VFSFilename) vfs.VFSFilename) {
	name := registerFiles(folder)
	vfs.Register(name, wrap(vfs.Find(name).(vfs.VFSFilename)))
}

// Steps returns, for each statement that the store has prepared, the steps that
// SQLite's virtual machine has spent on it since the last call. It is for a store
// that makes one call at a time, and so has one connection in each pool.
func (s *Store) Steps(ctx context.Context) (map[string]int, error) {
	steps := map[string]int{}
	for _, pool := range []*sql.DB{s.db.writer, s.db.readers, s.db.reports, s.db.application} {
		err := s.db.use(ctx, pool, func(s *session) {
			for query, prepared := range s.conn.statements {
				steps[query] += prepared.Status(sqlite3.STMTSTATUS_VM_STEP, true)
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return steps, nil
}
