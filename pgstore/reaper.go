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

// A session belongs to the role that logged in. After SET ROLE, it can neither see
// nor end that role's other sessions, so the reaper's transaction goes back to it.
const loginRoleSQL = `SELECT set_config('role', 'none', true)`

// Trying to end a session that is not ours to end would fail the whole statement.
// One that holds no lock, such as a large insert that is still arriving, is left
// alone.
const reapSQL = `
	SELECT pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity a
	WHERE application_name = 'msgflux transaction' AND datname = current_database()
		AND (pg_has_role(usesysid, 'USAGE') OR pg_has_role('pg_signal_backend', 'USAGE')
			AND NOT (SELECT rolsuper FROM pg_catalog.pg_roles WHERE oid = usesysid))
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
		batch.Queue(loginRoleSQL)
		batch.Queue(reapSQL)
		_ = s.send(ctx, s.own, &batch) // the next turn tries again
	}()
}
