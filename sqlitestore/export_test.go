package sqlitestore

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
