package pgstore

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// When a host or the network dies between two packets of a request, the server
// is left in the middle of a transaction, where none of its timeouts applies. It
// would keep that transaction's locks until TCP gives up, hours later. So the
// store tags its own transactions, and any process ends those that have stalled.

const (
	tagTransaction = `set_config('application_name', 'msgflux transaction', true)`
	reapEvery      = 4 * time.Second
)

// A role may end its own sessions. One that holds no lock, such as a large insert
// that is still arriving, is left alone.
const reapSQL = `
	SELECT pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity a
	WHERE application_name = 'msgflux transaction' AND datname = current_database() AND usename = current_user
		AND wait_event_type = 'Client' AND query_start < clock_timestamp() - interval '3 seconds'
		AND (backend_xid IS NOT NULL OR EXISTS (
			SELECT FROM pg_catalog.pg_locks l WHERE l.pid = a.pid AND l.locktype = 'advisory'))`

// reapIfDue rides on the store's other calls, so a store that is not in use does
// nothing.
func (s *Store) reapIfDue() {
	last := s.reaped.Load()
	if time.Since(*last) < reapEvery || !s.reaped.CompareAndSwap(last, new(time.Now())) {
		return
	}
	go func() {
		ctx, cancel := context.WithTimeout(s.open, reapEvery)
		defer cancel()
		var batch pgx.Batch
		batch.Queue(reapSQL)
		_ = s.send(ctx, s.own, &batch) // the next turn tries again
	}()
}
