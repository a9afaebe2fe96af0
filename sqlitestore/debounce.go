package sqlitestore

import (
	"context"
	"time"

	"github.com/ncruces/go-sqlite3"

	"github.com/msgflux-go/msgflux/store"
)

const (
	// isDebounced tells whether the consumer c has a debounce.
	isDebounced = `EXISTS (SELECT 1 FROM msgflux_debounces WHERE consumer = c.id)`

	// isQuieting tells a debounced delivery that has never been leased. Such a delivery has no
	// use for two of its columns, and keeps negated times in them. token has the end of its wait.
	// last_error has the start: when it was made, or the earliest delivery that it replaced. The
	// lease of any release overwrites token, which ends the wait with nothing to clean up.
	isQuieting = `(token < 0 AND last_error < 0)`

	selectQuieting = `
		SELECT seq, route, -last_error FROM msgflux_deliveries INDEXED BY msgflux_deliveries_latest
		WHERE ordering = 3 AND route IN (SELECT id FROM msgflux_routes WHERE consumer = ?1) AND key = ?2 AND ` + isQuieting + `
		ORDER BY seq DESC`

	setWait = `UPDATE OR FAIL msgflux_deliveries SET last_error = -?3, token = -?4, due = iif(due IS NULL, NULL, ?4)` + thisDelivery

	selectNextDue = `
		SELECT due FROM msgflux_deliveries INDEXED BY msgflux_deliveries_due
		WHERE route = (SELECT id FROM msgflux_routes WHERE consumer = ?1 AND type = ?2) AND due > ?3
		ORDER BY due`
)

type debouncer struct{ db *database }

// SetDebounces writes only if a debounce differs from the one that is recorded.
func (b debouncer) SetDebounces(ctx context.Context, debounces map[string]store.Debounce) error {
	var differs bool
	err := b.db.read(ctx, b.db.readers, func(s *session) {
		for name, asked := range debounces {
			differs = differs || loadDebounce(s, consumerIDs{}.of(s, name)) != asked
		}
		if !differs {
			s.syncWAL()
		}
	})
	if err == nil && differs {
		err = b.db.write(ctx, synced, func(s *session) {
			for name, asked := range debounces {
				consumer := addConsumer(s, name)
				s.exec(`DELETE FROM msgflux_debounces WHERE consumer = ?`, consumer)
				if asked != (store.Debounce{}) {
					s.exec(`INSERT INTO msgflux_debounces (consumer, quiet, max_wait) VALUES (?, ?, ?)`,
						consumer, asked.Quiet.Microseconds(), asked.MaxWait.Microseconds())
				}
			}
		})
	}
	return named("set debounces", err)
}

func loadDebounce(s *session, consumer int64) store.Debounce {
	for row := range s.rows(`SELECT quiet, max_wait FROM msgflux_debounces WHERE consumer = ?`, consumer) {
		return store.Debounce{Quiet: scanDuration(row, 0), MaxWait: scanDuration(row, 1)}
	}
	return store.Debounce{}
}

// debounce makes a new delivery wait, and starts the quiet period of its key's others again.
// It must see the one that the new delivery is about to replace.
func debounce(s *session, r route, seq int64, key string) {
	type waiter struct{ seq, route, start int64 }
	line := []waiter{{seq, r.id, s.now}} // from the last to the first
	for _, w := range collect(s.rows(selectQuieting, r.consumer, key), func(row *sqlite3.Stmt) waiter {
		return waiter{row.ColumnInt64(0), row.ColumnInt64(1), row.ColumnInt64(2)}
	}) {
		if w.route == r.id {
			line[0].start = min(line[0].start, w.start)
		} else {
			line = append(line, w)
		}
	}
	// Those ahead of a delivery have been leased when its turn comes, so they do not hasten it.
	end := s.after(r.debounce.Quiet)
	for _, w := range line {
		end = min(end, w.start+r.debounce.MaxWait.Microseconds())
		s.exec(setWait, w.seq, r.consumer, w.start, end)
	}
}

// untilNextDue is the time until another of a consumer's deliveries is due, or zero if none will be.
func untilNextDue(s *session, consumer int64, types []string) time.Duration {
	var next int64
	for _, messageType := range types {
		next = earlier(next, s.integer(selectNextDue, consumer, messageType, s.now))
	}
	return s.until(next)
}
