package sqlitestore

import (
	"context"
	"math"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// inStates takes a set of states as the bits of ?4.
	inStates = ` AND seq BETWEEN ?2 AND ?3 AND ?4 >> state & 1`

	// The index has those without a due time by Seq. The others have to be sorted.
	selectParkedSeqs = `SELECT seq` + onRoute + ` AND due IS NULL` + inStates + ` ORDER BY seq LIMIT ?5`
	selectTimedSeqs  = `SELECT seq` + onRoute + ` AND due > ?6 AND due <= ?7` + inStates + ` ORDER BY seq LIMIT ?5`

	// selectLargeKey has a row if more messages than ?2 have the key.
	selectLargeKey = `SELECT 1 FROM msgflux_messages` + byKey + ` WHERE key = ?1 LIMIT 1 OFFSET ?2`

	selectOpenOfKey = `
		SELECT d.seq, d.route
		FROM msgflux_messages m` + byKey + ` CROSS JOIN msgflux_deliveries d` + byDelivery + `ON d.seq = +m.seq
		WHERE m.key = ?1 AND m.seq >= ?3 AND (?4 = '' OR ?4 = ` + stateName + `)
		ORDER BY m.seq`

	selectOpen = `
		SELECT e.at, e.error, ` + stateName + `, d.attempts, d.due
		FROM msgflux_deliveries d LEFT JOIN msgflux_errors e` + byErrorSource + `ON e.seq = ?1 AND e.consumer = ?3 AND e.id = d.last_error
		WHERE d.seq = ?1 AND d.consumer = ?3`
)

// largeKey is how many messages are cheap to go through, of one key or in one state.
const largeKey = 10_000

func (i inspector) Deliveries(ctx context.Context, req store.DeliveriesRequest) ([]store.OpenDelivery, error) {
	var open []store.OpenDelivery
	req.Limit = max(req.Limit, 0)
	err := i.db.read(ctx, i.db.reports, func(s *session) {
		find := openOnRoutes
		if req.Key != "" {
			find = openOfKey
		}
		for _, l := range find(s, matchingRoutes(s, req.Consumer, ""), req) {
			open = append(open, l.describe(s))
		}
	})
	return answer("deliveries", open, err)
}

// openOnRoutes merges a page from each part of the index in which the wanted state can lie.
func openOnRoutes(s *session, routes []knownRoute, req store.DeliveriesRequest) (page []listed) {
	const earliest, latest = int64(math.MinInt64), int64(math.MaxInt64)
	for _, r := range routes {
		add := func(query string, args ...any) {
			for row := range s.rows(query, append([]any{r.id, firstAfter(req.After, r.name), lastWanted(page, req.Limit)}, args...)...) {
				page = append(page, listed{row.ColumnInt64(0), r})
			}
			page = cutPage(page, req.Limit)
		}
		switch req.State {
		case "":
			add(selectParkedSeqs, -1, req.Limit)
			add(selectTimedSeqs, -1, req.Limit, earliest, latest)
		case store.Pending: // a lease that has lapsed counts too
			add(selectTimedSeqs, 1<<statePending|1<<stateLeased, req.Limit, earliest, s.now)
			add(selectTimedSeqs, 1<<statePending, req.Limit, s.now, latest)
		case store.Processing:
			add(selectTimedSeqs, 1<<stateLeased, req.Limit, s.now, latest)
		case store.Failed:
			add(selectTimedSeqs, 1<<stateFailed, req.Limit, earliest, latest)
		case store.Blocked:
			add(selectParkedSeqs, 1<<stateBlocked, req.Limit)
		case store.DeadLettered:
			add(selectDeadSeqs, req.Limit)
		}
	}
	return page
}

// openOfKey goes through a key's messages by Seq. Of a large key, few may be in the wanted state,
// so it first goes through the earliest deliveries that are.
func openOfKey(s *session, routes []knownRoute, req store.DeliveriesRequest) (page []listed) {
	if req.State != "" && s.exists(selectLargeKey, req.Key, largeKey) {
		inState := openOnRoutes(s, routes, store.DeliveriesRequest{State: req.State, After: req.After, Limit: largeKey})
		for _, l := range inState {
			if len(page) < req.Limit && s.text(`SELECT key FROM msgflux_messages WHERE seq = ?`, l.seq) == req.Key {
				page = append(page, l)
			}
		}
		if len(page) == req.Limit || len(inState) < largeKey {
			return page
		}
		req.After = store.DeliveryRef{Seq: inState[largeKey-1].seq, Consumer: inState[largeKey-1].name}
	}
	wanted := byID(routes)
	for row := range s.rows(selectOpenOfKey, req.Key, s.now, req.After.Seq, string(req.State)) {
		seq := row.ColumnInt64(0)
		if seq > lastWanted(page, req.Limit) {
			break
		}
		if r, ok := wanted[row.ColumnInt64(1)]; ok && seq >= firstAfter(req.After, r.name) {
			page = append(page, listed{seq, r})
		}
	}
	return cutPage(page, req.Limit)
}

// describe gives no id and no key for a running delivery whose message has been erased.
func (l listed) describe(s *session) store.OpenDelivery {
	d := store.OpenDelivery{Ref: store.DeliveryRef{Seq: l.seq, Consumer: l.name}, Type: l.messageType}
	for row := range s.rows(`SELECT id, key, published_at FROM msgflux_messages WHERE seq = ?`, l.seq) {
		d.ID, d.Key, d.PublishedAt, d.Tenant = row.ColumnText(0), row.ColumnText(1), scanTime(row, 2), s.text(selectTenant, l.seq)
	}
	for row := range s.rows(selectOpen, l.seq, s.now, l.consumer) {
		d.Failure, d.State, d.Attempts = scanFailure(row), store.State(row.ColumnText(2)), row.ColumnInt(3)
		if d.State == store.Failed {
			d.Due = scanTime(row, 4)
		}
	}
	return d
}
