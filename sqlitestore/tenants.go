package sqlitestore

import (
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/turns"
)

// This file keeps a fair consumer's tenants in the order in which claims need them.
//
// A tenant that has nothing due, has no token or is held sleeps: its rows in msgflux_turns
// have a time to wake, and no claim reads them before then. The others are awake, and lie
// in the order of their last turns.

const (
	// choreBatch bounds each kind of upkeep that one claim does for one consumer.
	choreBatch = 500

	// tenantMemory is how long a tenant's last turn is remembered once its bucket is full.
	// A tenant that has been forgotten goes first, as a new one does.
	tenantMemory = time.Hour
)

const (
	byQueue  = ` INDEXED BY sqlite_autoindex_msgflux_queues_1 `
	byTenant = ` INDEXED BY sqlite_autoindex_msgflux_tenants_1 `

	// thisTenant takes the first two parameters.
	thisTenant = ` WHERE epoch = ?1 AND tenant = ?2`

	replaceTenant = `
		INSERT OR REPLACE INTO msgflux_tenants (epoch, tenant, turn, tokens, tokens_at, next_token, keep_until)
		VALUES (?, ?, nullif(?, 0), ?, ?, ?, ?)`

	// resetWake leaves a tenant awake only if it can be served at the time ?4.
	resetWake = `
		UPDATE OR FAIL msgflux_turns AS t INDEXED BY sqlite_autoindex_msgflux_turns_1
		SET turn = coalesce(nullif(?5, 0), turn), wake = nullif(max(?4,
			(SELECT due FROM msgflux_queues` + byQueue + thisTenant + ` AND route = t.route ORDER BY due LIMIT 1),
			coalesce((SELECT next_token FROM msgflux_tenants` + thisTenant + `), 0),
			coalesce((SELECT until FROM msgflux_holds` + thisTenant + ` AND consumer = ?3), 0)), ?4)` + thisTenant

	// There is no LIMIT: the index gives the order, and the reader stops.
	selectSleepers = `
		SELECT wake, tenant FROM msgflux_turns INDEXED BY msgflux_turns_next
		WHERE epoch = ?1 AND route = ?2 AND wake IS NOT NULL ORDER BY wake, turn`

	selectUnreviewed = `
		SELECT tenant FROM msgflux_tenants` + byTenant + `
		WHERE epoch = ?1 AND tenant >= (SELECT review_from FROM msgflux_shares WHERE consumer = ?2)
		ORDER BY tenant LIMIT ?3`

	selectSorting = `SELECT route, due, seq FROM msgflux_sortings WHERE route = ?`

	// A trigger has come first for a delivery that was made or changed since the epoch began.
	enqueue = `
		INSERT OR IGNORE INTO msgflux_queues (epoch, tenant, route, due, seq, state)
		VALUES (?1, coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = ?2), ''), ?3, ?4, ?2, ?5)`
)

// tenant is a row of msgflux_tenants.
type tenant struct {
	name     string
	lastTurn int64 // zero before its first
	bucket   turns.Bucket
}

func (sh share) loadTenant(s *session, name string) tenant {
	for row := range s.rows(`SELECT turn, tokens, tokens_at FROM msgflux_tenants`+thisTenant, sh.epoch, name) {
		return tenant{name, row.ColumnInt64(0), scanBucket(row, 1)}
	}
	return tenant{name: name}
}

// saveTenant also puts the tenant to sleep or wakes it, as need be.
func (sh share) saveTenant(s *session, t tenant) {
	if sh.Tenant.PerSecond == 0 {
		t.bucket = turns.Bucket{}
	}
	now := timeAt(s.now)
	s.exec(replaceTenant, sh.epoch, t.name, t.lastTurn, t.bucket.Tokens, countedAt(t.bucket),
		s.notBefore(t.bucket.UntilToken(sh.Tenant, now)), s.after(t.bucket.UntilFull(sh.Tenant, now)+tenantMemory))
	s.exec(resetWake, sh.epoch, t.name, sh.consumer, s.now, t.lastTurn)
}

// reconsider puts a tenant to sleep or wakes it, as need be.
func (sh share) reconsider(s *session, name string) {
	s.exec(resetWake, sh.epoch, name, sh.consumer, s.now, 0)
}

// hasChores reports whether doChores has anything to do.
func (sh share) hasChores(s *session, routes []int64) bool {
	return sh.reviewing || slices.ContainsFunc(routes, func(route int64) bool { return s.exists(selectSorting, route) })
}

// doChores does one batch of the work that a change of share has left, and reports
// whether none remains.
func (sh share) doChores(s *session, routes []int64) bool {
	sorted := sh.sortBacklog(s, routes)
	return sh.reviewWaits(s) && sorted
}

// sortBacklog files by tenant a batch of the deliveries that are older than the epoch,
// and reports whether none is left.
func (sh share) sortBacklog(s *session, routes []int64) bool {
	room := choreBatch
	for _, route := range routes {
		for _, from := range collect(s.rows(selectSorting, route), scanBookmark) {
			batch := from.following(s, room)
			for _, d := range batch {
				s.exec(enqueue, sh.epoch, d.seq, route, d.due, d.state)
			}
			if room -= len(batch); room == 0 {
				last := batch[len(batch)-1]
				s.exec(`UPDATE msgflux_sortings SET due = ?2, seq = ?3 WHERE route = ?1`, route, last.due, last.seq)
				return false
			}
			s.exec(`DELETE FROM msgflux_sortings WHERE route = ?`, route)
		}
	}
	return true
}

// reviewWaits applies a new rate to a batch of tenants, and reports whether none is left.
func (sh share) reviewWaits(s *session) bool {
	if !sh.reviewing {
		return true
	}
	names := collect(s.rows(selectUnreviewed, sh.epoch, sh.consumer, choreBatch+1), scanText)
	for _, name := range firstOf(names, choreBatch) {
		sh.saveTenant(s, sh.loadTenant(s, name))
	}
	var next optional // the empty name is the lowest, and so is never the one left over
	if len(names) > choreBatch {
		next = optional(names[choreBatch])
	}
	s.exec(`UPDATE msgflux_shares SET review_from = ?2 WHERE consumer = ?1`, sh.consumer, next)
	return next == ""
}

// overslept lists, for each route, up to n tenants whose time to wake has come.
func (sh share) overslept(s *session, routes []int64, n int) (names []string, more bool) {
	for _, route := range routes {
		enough := len(names) + n
		for row := range s.rows(selectSleepers, sh.epoch, route) {
			if row.ColumnInt64(0) > s.now {
				break
			}
			if len(names) == enough {
				more = true
				break
			}
			names = append(names, row.ColumnText(1))
		}
	}
	return names, more
}

// nextWake returns when the first sleeping tenant wakes, or zero if none sleeps.
func (sh share) nextWake(s *session, routes []int64) (first int64) {
	for _, route := range routes {
		first = earlier(first, s.integer(selectSleepers, sh.epoch, route))
	}
	return first
}

// earlier returns the earlier of two times, of which zero stands for none.
func earlier[T ~int64](a, b T) T {
	if a == 0 || b == 0 {
		return max(a, b)
	}
	return min(a, b)
}
