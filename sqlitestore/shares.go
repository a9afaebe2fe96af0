package sqlitestore

import (
	"context"
	_ "embed" // for the triggers
	"math"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/internal/turns"
	"github.com/msgflux-go/msgflux/store"
)

//go:embed queue_triggers.sql
var createQueueTriggers string

const (
	dropQueueTriggers = `
		DROP TRIGGER IF EXISTS msgflux_queues_add;
		DROP TRIGGER IF EXISTS msgflux_queues_leave;
		DROP TRIGGER IF EXISTS msgflux_queues_enter;
		DROP TRIGGER IF EXISTS msgflux_queues_remove`

	hasQueueTriggers = `
		SELECT count(*) FROM sqlite_schema
		WHERE name IN ('msgflux_queues_add', 'msgflux_queues_leave', 'msgflux_queues_enter', 'msgflux_queues_remove')
		HAVING count(*) = 4`

	selectSharers = `SELECT consumer FROM msgflux_shares`

	shareColumns = `epoch, fair, concurrency, per_second, burst, tenant_concurrency, tenant_per_second, tenant_burst,
		tokens, tokens_at, turns`

	selectShare = `SELECT ` + shareColumns + `, review_from IS NOT NULL FROM msgflux_shares WHERE consumer = ?`

	// The empty name is the lowest, so a review from there covers every tenant.
	replaceShare = `
		INSERT OR REPLACE INTO msgflux_shares (consumer, ` + shareColumns + `, review_from)
		VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, iif(?, '', NULL))`

	carryLeases = `
		INSERT INTO msgflux_queues (epoch, tenant, route, due, seq, state, joins)
		SELECT ?2, tenant, route, due, seq, state, joins FROM msgflux_queues INDEXED BY msgflux_queues_leased
		WHERE epoch = ?1 AND state = ` + leased

	startSortings = `
		INSERT INTO msgflux_sortings (route, due, seq)
		SELECT id, ?2, 0 FROM msgflux_routes r
		WHERE consumer = ?1 AND EXISTS (
			SELECT 1 FROM msgflux_deliveries INDEXED BY msgflux_deliveries_due WHERE route = r.id AND due IS NOT NULL)`
)

// share is a row of msgflux_shares. A consumer that has none has the zero Share and epoch.
type share struct {
	store.Share
	consumer, epoch int64
	bucket          turns.Bucket
	lastTurn        int64
	reviewing       bool // some tenants still wait by an earlier rate
}

func loadShare(s *session, consumer int64) share {
	sh := share{consumer: consumer}
	for row := range s.rows(selectShare, consumer) {
		sh.epoch, sh.Fair = row.ColumnInt64(0), row.ColumnBool(1)
		sh.Consumer, sh.Tenant, sh.bucket = scanLimit(row, 2), scanLimit(row, 5), scanBucket(row, 8)
		sh.lastTurn, sh.reviewing = row.ColumnInt64(10), row.ColumnBool(11)
	}
	return sh
}

func scanLimit(row *sqlite3.Stmt, first int) store.Limit {
	return store.Limit{Concurrency: row.ColumnInt(first), PerSecond: row.ColumnFloat(first + 1), Burst: row.ColumnInt(first + 2)}
}

func scanBucket(row *sqlite3.Stmt, first int) turns.Bucket {
	if at := row.ColumnInt64(first + 1); at != 0 {
		return turns.Bucket{Tokens: row.ColumnFloat(first), At: timeAt(at)}
	}
	return turns.Bucket{}
}

// countedAt is a bucket's time as scanBucket reads it.
func countedAt(b turns.Bucket) int64 {
	if b.At.IsZero() {
		return 0
	}
	return b.At.UnixMicro()
}

// saveUse records what claims and Spend change.
func (sh share) saveUse(s *session) {
	s.exec(`UPDATE msgflux_shares SET tokens = ?2, tokens_at = ?3, turns = ?4 WHERE consumer = ?1`,
		sh.consumer, sh.bucket.Tokens, countedAt(sh.bucket), sh.lastTurn)
}

type sharing struct{ db *database }

// SetShares writes only if a share differs from the one in force.
func (c sharing) SetShares(ctx context.Context, shares map[string]store.Share) error {
	var differs bool
	err := c.db.read(ctx, c.db.readers, func(s *session) {
		for name, asked := range shares {
			differs = differs || loadShare(s, consumerIDs{}.of(s, name)).Share != asked
		}
		if differs = differs || lacksTriggers(s); !differs {
			s.syncWAL()
		}
	})
	if err == nil && differs {
		err = c.db.write(ctx, synced, func(s *session) {
			if lacksTriggers(s) {
				rebuildQueues(s)
			}
			for name, asked := range shares {
				if sh := loadShare(s, addConsumer(s, name)); sh.Share != asked {
					sh.replace(s, asked)
				}
			}
			if s.exists(selectSharers) {
				s.script(createQueueTriggers)
			} else {
				s.script(dropQueueTriggers)
			}
		})
	}
	return named("set shares", err)
}

// lacksTriggers reports whether something, such as a tool that compares the file with
// the migrations, has dropped a trigger that is needed.
func lacksTriggers(s *session) bool {
	return s.exists(selectSharers) && !s.exists(hasQueueTriggers)
}

// rebuildQueues gives every share a new epoch, since msgflux_queues may have missed changes.
func rebuildQueues(s *session) {
	for _, consumer := range collect(s.rows(selectSharers), scanInteger) {
		sh := loadShare(s, consumer)
		sh.endEpoch(s)
		sh.epoch = 0 // its leases may have ended, so none is carried over
		sh.startEpoch(s)
		sh.save(s)
	}
}

func (sh share) replace(s *session, asked store.Share) {
	before := sh.Share
	sh.Share = asked
	if asked == (store.Share{}) {
		sh.endEpoch(s)
		s.exec(`DELETE FROM msgflux_shares WHERE consumer = ?`, sh.consumer)
		return
	}
	// The time until now earns tokens at the old rate.
	sh.bucket.Take(before.Consumer, timeAt(s.now), 0)
	if before.Consumer.PerSecond == 0 {
		sh.bucket = turns.Bucket{}
	}
	if sh.epoch == 0 || before.Fair != asked.Fair {
		sh.startEpoch(s)
	} else if before.Tenant.PerSecond != asked.Tenant.PerSecond || before.Tenant.Burst != asked.Tenant.Burst {
		sh.reviewing = true
	}
	sh.save(s)
}

func (sh share) save(s *session) {
	s.exec(replaceShare, sh.consumer, sh.epoch, sh.Fair,
		sh.Consumer.Concurrency, sh.Consumer.PerSecond, sh.Consumer.Burst,
		sh.Tenant.Concurrency, sh.Tenant.PerSecond, sh.Tenant.Burst,
		sh.bucket.Tokens, countedAt(sh.bucket), sh.lastTurn, sh.reviewing)
}

// startEpoch forgets the consumer's tenants, with their holds. Its leases go on counting.
// The caller saves sh.
func (sh *share) startEpoch(s *session) {
	sh.endEpoch(s)
	past := sh.epoch
	sh.epoch, sh.reviewing = s.integer(reserveSeqs, s.now, 1), false
	s.exec(carryLeases, past, sh.epoch)
	if sh.Fair {
		s.exec(startSortings, sh.consumer, int64(math.MinInt64))
	}
}

func (sh share) endEpoch(s *session) {
	if sh.epoch != 0 {
		s.exec(`INSERT INTO msgflux_past_epochs (epoch, consumer) VALUES (?, ?)`, sh.epoch, sh.consumer)
		s.exec(`DELETE FROM msgflux_sortings WHERE route IN (`+theseRoutes+`)`, sh.consumer, "")
	}
}

func (c sharing) Spend(ctx context.Context, req store.SpendRequest) (store.SpendResult, error) {
	var res store.SpendResult
	err := c.db.write(ctx, unsynced, func(s *session) {
		sh := loadShare(s, consumerIDs{}.of(s, req.Consumer))
		t := sh.loadTenant(s, req.Tenant)
		if res = turns.Spend(sh.Share, &sh.bucket, &t.bucket, timeAt(s.now)); res.Unpaid {
			return
		}
		if sh.Consumer.PerSecond > 0 {
			sh.saveUse(s)
		}
		if sh.Tenant.PerSecond > 0 {
			sh.saveTenant(s, t)
		}
	})
	return answer("spend", res, err)
}
