package pgstore

// A consumer has two advisory locks. Whoever takes both takes them in this order.
const (
	// sortLock is held while a page of its backlog is sorted. The sorter takes keysLock only
	// afterwards, to tell the tenants, so claims go on meanwhile. Its runs are still locked then.
	// Whoever may wait for a run, or changes what sorting depends on, must therefore take sortLock first.
	sortLock = "sort\x00"
	// keysLock guards its lines and its gate. Code for schema version 1 takes only this one.
	keysLock = "keys\x00"
)

func (t *transaction) lockSorting(consumer string) { t.lock(sortLock + consumer) }

const lockBothSQL = `SELECT pg_advisory_xact_lock(@first::bigint), pg_advisory_xact_lock(@second::bigint)`

// lockKeys takes both locks.
func (t *transaction) lockKeys(consumer string) {
	id := t.store.schema.lockID
	t.add(lockBothSQL, params{"first": id(sortLock + consumer), "second": id(keysLock + consumer)})
}

const lockGateSQL = `
	SELECT set_config('msgflux.clock', (extract(epoch FROM clock_timestamp()) * 1000000)::bigint::text, true),
		CASE WHEN NOT @sorted::boolean THEN set_config('msgflux.tenants', '[]', true) END
	FROM pg_advisory_xact_lock(@lock::bigint)`

// lockGate takes keysLock, and starts the settings that gate.go lists.
func (t *transaction) lockGate(consumer string) {
	t.add(lockGateSQL, params{"lock": t.store.schema.lockID(keysLock + consumer), "sorted": false})
}

// lockGateAfterSort is lockGate, but keeps the tenants that sortSQL has found.
func (t *transaction) lockGateAfterSort(consumer string) {
	t.add(lockGateSQL, params{"lock": t.store.schema.lockID(keysLock + consumer), "sorted": true})
}
