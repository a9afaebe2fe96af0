package sqlitestore

import (
	"context"
	"fmt"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	byHold = ` INDEXED BY sqlite_autoindex_msgflux_holds_1 `

	// thisHold takes the first three parameters.
	thisHold = ` WHERE consumer = ?1 AND epoch = ?2 AND tenant = ?3`

	// byProbe is the fence for a probe's verdict.
	byProbe = ` AND probe_seq = ?4 AND probe_token = ?5`

	selectHold = `
		SELECT until, (SELECT due FROM msgflux_deliveries WHERE seq = probe_seq AND consumer = ?1 AND token = probe_token)
		FROM msgflux_holds` + thisHold

	raiseHold = `
		INSERT INTO msgflux_holds (consumer, epoch, tenant, since, until, span, error, error_seq)
		VALUES (?1, ?2, ?3, ?4, ?4 + ?5, ?5, ?6, ?7)
		ON CONFLICT DO UPDATE SET until = max(until, ?4 + ?5), span = ?5, error = ?6, error_seq = ?7`

	renewHold  = `UPDATE msgflux_holds SET until = max(until, ?6 + span), error = ?7, error_seq = ?4` + thisHold + byProbe
	deleteHold = `DELETE FROM msgflux_holds` + thisHold

	// holdsOfEpoch takes a consumer and an epoch.
	holdsOfEpoch = ` FROM msgflux_holds` + byHold + `WHERE consumer = ?1 AND epoch = ?2`

	listHolds = `SELECT tenant, since, until, error` + holdsOfEpoch + ` AND tenant >= ?3 ORDER BY tenant LIMIT ?4`
)

// scope is the key of a row of msgflux_holds. A whole consumer has the zero epoch.
type scope struct {
	consumer, epoch int64
	tenant          string
}

func (sh share) scopeOf(tenant string) scope { return scope{sh.consumer, sh.epoch, tenant} }

// find returns the key of a scope's hold, and false for a scope that can have none.
func (sh share) find(sc store.Scope) (scope, bool) {
	if sc.OfTenant {
		return sh.scopeOf(sc.Tenant), sh.Fair
	}
	return scope{consumer: sh.consumer}, true
}

// hold is what a claim needs to know of one. It is zero where there is none.
type hold struct {
	until    int64
	probeEnd int64 // of the probe's lease, while that is current
}

func (h hold) exists() bool { return h.until != 0 }

func loadHold(s *session, at scope) hold {
	for row := range s.rows(selectHold, at.consumer, at.epoch, at.tenant) {
		return hold{row.ColumnInt64(0), row.ColumnInt64(1)}
	}
	return hold{}
}

func recordProbe(s *session, at scope, probe store.Lease) {
	s.exec(`UPDATE msgflux_holds SET probe_seq = ?4, probe_token = ?5`+thisHold, at.consumer, at.epoch, at.tenant, probe.Seq, probe.Token)
}

// sharesByName remembers, for one call, the shares of consumers.
type sharesByName map[string]share

func (shares sharesByName) of(s *session, name string) share {
	sh, ok := shares[name]
	if !ok {
		sh = loadShare(s, consumerIDs{}.of(s, name))
		shares[name] = sh
	}
	return sh
}

type holds struct{ db *database }

func (h holds) Change(ctx context.Context, changes []store.HoldChange) error {
	return named("change holds", h.db.write(ctx, synced, func(s *session) {
		shares := sharesByName{}
		for _, change := range changes {
			sh := shares.of(s, change.Scope.Consumer)
			at, ok := sh.find(change.Scope)
			if !ok || !hasSubscription(s, sh.consumer) {
				continue
			}
			if change.Error != "" && isErased(s, change.Probe) {
				change.Error = store.ErasedError
			}
			if changeHold(s, at, change); change.Scope.OfTenant {
				sh.reconsider(s, at.tenant)
			}
		}
	}))
}

func hasSubscription(s *session, consumer int64) bool {
	return s.exists(`SELECT 1 FROM msgflux_consumers WHERE id = ? AND `+isSubscribed, consumer)
}

func changeHold(s *session, at scope, c store.HoldChange) {
	switch {
	case c.Action == store.RaiseHold:
		s.exec(raiseHold, at.consumer, at.epoch, at.tenant, s.now, s.notBefore(c.For)-s.now, c.Error, c.Probe.Seq)
	case c.Action == store.LiftHold && c.Probe == store.Lease{}:
		s.exec(deleteHold, at.consumer, at.epoch, at.tenant)
	case c.Action != store.LiftHold && c.Action != store.RenewHold:
		s.fail(fmt.Errorf("%w: unknown action %d", store.ErrRejected, c.Action))
	case c.Probe.Consumer != c.Scope.Consumer: // one claim's leases share a token
	case c.Action == store.LiftHold:
		s.exec(deleteHold+byProbe, at.consumer, at.epoch, at.tenant, c.Probe.Seq, c.Probe.Token)
	default:
		s.exec(renewHold, at.consumer, at.epoch, at.tenant, c.Probe.Seq, c.Probe.Token, s.now, c.Error)
	}
}

// endHolds ends all the holds of a consumer.
func endHolds(s *session, consumer int64) {
	s.exec(deleteHold, consumer, 0, "")
	if sh := loadShare(s, consumer); sh.Fair && s.exists(listHolds, consumer, sh.epoch, "", 1) {
		sh.startEpoch(s)
		sh.save(s)
	}
}

func (h holds) Check(ctx context.Context, req store.CheckRequest) (store.CheckResult, error) {
	var res store.CheckResult
	err := h.db.read(ctx, h.db.readers, func(s *session) {
		shares := sharesByName{}
		for _, sc := range req.Scopes {
			sh := shares.of(s, sc.Consumer)
			if at, ok := sh.find(sc); ok && loadHold(s, at).exists() {
				res.Held = append(res.Held, sc)
			}
			if sc.OfTenant {
				continue
			}
			if s.exists(`SELECT 1 FROM msgflux_consumers WHERE id = ? AND paused`, sh.consumer) {
				res.Paused = append(res.Paused, sc.Consumer)
			}
			for row := range s.rows(selectMarkedLeases, sh.consumer) {
				res.Cancelled = append(res.Cancelled, store.DeliveryRef{Seq: row.ColumnInt64(0), Consumer: sc.Consumer})
			}
		}
	})
	return answer("check", res, err)
}

func (h holds) Tenants(ctx context.Context, req store.HeldTenantsRequest) ([]store.Hold, error) {
	var page []store.Hold
	err := h.db.read(ctx, h.db.reports, func(s *session) {
		if sh := loadShare(s, consumerIDs{}.of(s, req.Consumer)); sh.Fair {
			for row := range s.rows(listHolds, sh.consumer, sh.epoch, req.From, max(req.Limit, 0)) {
				page = append(page, scanHold(row, store.Scope{Consumer: req.Consumer, OfTenant: true, Tenant: row.ColumnText(0)}))
			}
		}
	})
	return answer("held tenants", page, err)
}

func scanHold(row *sqlite3.Stmt, sc store.Scope) store.Hold {
	return store.Hold{Scope: sc, Since: timeAt(row.ColumnInt64(1)), Until: timeAt(row.ColumnInt64(2)), Error: row.ColumnText(3)}
}

// addGates fills in a consumer's share, debounce and holds.
func addGates(s *session, c *store.ConsumerStatus) {
	sh := loadShare(s, consumerIDs{}.of(s, c.Name))
	c.Share, c.Debounce = sh.Share, loadDebounce(s, sh.consumer)
	for row := range s.rows(listHolds, sh.consumer, 0, "", 1) {
		c.Hold = new(scanHold(row, store.Scope{Consumer: c.Name}))
	}
	if sh.Fair {
		c.HeldTenants = s.integer(`SELECT count(*)`+holdsOfEpoch, sh.consumer, sh.epoch)
	}
}
