package sqlitestore

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

// tenantSample is about how many deliveries are read to estimate the tenants of a larger backlog.
const tenantSample = store.ExactUpTo / 2

const (
	selectTenant = `SELECT tenant FROM msgflux_attributes WHERE seq = ?`

	// Of the deliveries that wait at the time ?2, timedWaiting has those that are not blocked.
	timedWaiting   = onRoute + ` AND due IS NOT NULL AND (state < ` + leased + ` OR due <= ?2)`
	blockedWaiting = ` FROM msgflux_deliveries INDEXED BY msgflux_deliveries_line WHERE consumer = ?1 AND key IS NOT NULL AND state = ` + blocked

	tenantOfEach = `SELECT (SELECT tenant FROM msgflux_attributes a WHERE a.seq = msgflux_deliveries.seq)`
	inSample     = ` AND (?3 = 0 OR ` + seqHash + ` < ?3)`

	selectPeriodics = `
		SELECT p.name, p.spec, p.mark,
			(SELECT type FROM msgflux_periodic_owners WHERE name = p.name), (SELECT due FROM msgflux_periodic_fires WHERE name = p.name)
		FROM msgflux_periodic p ORDER BY p.name`

	selectProcesses = `SELECT consumer, type, process, until FROM msgflux_announcements WHERE until > ? ORDER BY process, consumer, type`

	countSchedules       = `SELECT count(*) FROM msgflux_schedules INDEXED BY msgflux_schedules_due WHERE due IS NOT NULL`
	countSchedulesOfType = `SELECT count(*) FROM msgflux_schedules INDEXED BY msgflux_schedules_type WHERE due IS NOT NULL AND type = ?`
)

type inspector struct{ db *database }

func (i inspector) CountSchedules(ctx context.Context, messageType string) (store.Count, error) {
	var count store.Count
	err := i.db.read(ctx, i.db.reports, func(s *session) {
		if messageType == "" {
			count.N = s.integer(countSchedules)
		} else {
			count.N = s.integer(countSchedulesOfType, messageType)
		}
	})
	return answer("count schedules", count, err)
}

// Tenants counts a sample of a backlog above [store.ExactUpTo], and so estimates all its tenants.
func (i inspector) Tenants(ctx context.Context, req store.TenantsRequest) ([]store.TenantBacklog, error) {
	part, counts := everything, map[string]int64{}
	err := i.db.read(ctx, i.db.reports, func(s *session) {
		consumer := consumerIDs{}.of(s, req.Consumer)
		routes := collect(s.rows(theseRoutes, consumer, ""), scanInteger)
		total := s.integer(`SELECT count(*)`+blockedWaiting, consumer)
		for _, route := range routes {
			total += s.integer(`SELECT count(*)`+timedWaiting, route, s.now)
		}
		if total > store.ExactUpTo {
			part = sample(math.Ceil(float64(total) / tenantSample))
		}
		count := func(query string, of int64) {
			for row := range s.rows(query, of, s.now, part.limit()) {
				counts[row.ColumnText(0)] += int64(part)
			}
		}
		count(tenantOfEach+blockedWaiting+inSample, consumer)
		for _, route := range routes {
			count(tenantOfEach+timedWaiting+inSample, route)
		}
	})
	var all []store.TenantBacklog
	for name, n := range counts {
		all = append(all, store.TenantBacklog{Tenant: name, Waiting: store.Count{N: n, Estimated: part != everything}})
	}
	slices.SortFunc(all, func(a, b store.TenantBacklog) int {
		return cmp.Or(cmp.Compare(b.Waiting.N, a.Waiting.N), cmp.Compare(a.Tenant, b.Tenant))
	})
	return answer("tenants", firstOf(all, req.Limit), err)
}

func (i inspector) Periodics(ctx context.Context) ([]store.PeriodicStatus, error) {
	var all []store.PeriodicStatus
	err := i.db.read(ctx, i.db.reports, func(s *session) {
		all = collect(s.rows(selectPeriodics), func(row *sqlite3.Stmt) store.PeriodicStatus {
			state := store.PeriodicState{Mark: scanTime(row, 2), Now: timeAt(s.now), Type: row.ColumnText(3)}
			return store.PeriodicStatus{Name: row.ColumnText(0), Spec: row.ColumnText(1), PeriodicState: state, Fired: scanTime(row, 4)}
		})
	})
	return answer("periodics", all, err)
}

func (i inspector) Processes(ctx context.Context) ([]store.Process, error) {
	var all []store.Process
	err := i.db.read(ctx, i.db.reports, func(s *session) {
		for row := range s.rows(selectProcesses, s.now) {
			if name := row.ColumnText(2); len(all) == 0 || all[len(all)-1].Name != name {
				all = append(all, store.Process{Name: name, Until: scanTime(row, 3)})
			}
			p := &all[len(all)-1]
			p.Serves = append(p.Serves, scanSubscription(row))
		}
	})
	return answer("processes", all, err)
}
