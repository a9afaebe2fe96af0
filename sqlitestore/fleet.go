package sqlitestore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

const (
	insertDeclaration = `INSERT INTO msgflux_declarations (process, consumer, ordering, retention, until) VALUES (?, ?, ?, ?, ?)`

	selectDeclared = `
		SELECT ordering, retention FROM msgflux_declarations INDEXED BY msgflux_declarations_consumer
		WHERE consumer = ?1 AND until > ?2`

	// selectUndeclared finds a process that serves a consumer and has not said what it needs.
	selectUndeclared = `
		SELECT 1 FROM msgflux_announcements a INDEXED BY msgflux_announcements_consumer
		WHERE a.consumer = ?1 AND a.until > ?2
			AND NOT EXISTS (SELECT 1 FROM msgflux_declarations d WHERE d.process = a.process AND d.until > ?2)`

	setRetention = `INSERT OR REPLACE INTO msgflux_retentions (consumer, retention) VALUES (?, ?)`

	selectUnserved = `
		SELECT r.type
		FROM msgflux_consumers c CROSS JOIN msgflux_routes r ON r.consumer = c.id
		WHERE c.id = ?1 AND NOT c.paused AND r.subscribed
			AND EXISTS (SELECT 1 FROM msgflux_deliveries d INDEXED BY msgflux_deliveries_due WHERE d.route = r.id AND d.due <= ?2)
			AND NOT EXISTS (
				SELECT 1 FROM msgflux_announcements a INDEXED BY msgflux_announcements_consumer
				WHERE a.consumer = c.name AND a.type = r.type AND a.until > ?2)`
)

type fleet struct{ db *database }

func (f fleet) Declare(ctx context.Context, req store.DeclareRequest) (store.DeclareResult, error) {
	res := store.DeclareResult{InForce: map[string]store.Terms{}}
	err := f.db.write(ctx, synced, func(s *session) {
		s.exec(`DELETE FROM msgflux_declarations WHERE process = ?`, req.Process)
		consumers := map[string]int64{}
		for name, asked := range req.Asks {
			consumers[name] = addConsumer(s, name)
			s.exec(insertDeclaration, req.Process, consumers[name], int(asked.Order), asked.Retention.Microseconds(), s.after(req.Duration))
		}
		for name, consumer := range consumers {
			terms := agree(s, consumer, name, req.Asks[name])
			s.exec(setRetention, consumer, terms.Retention.Microseconds())
			setOrder(s, consumer, terms.Order)
			res.InForce[name] = terms
			for row := range s.rows(selectUnserved, consumer, s.now) {
				res.Unserved = append(res.Unserved, store.Subscription{Consumer: name, Type: row.ColumnText(0)})
			}
		}
	})
	return answer("declare", res, err)
}

// agree raises terms to what any running process needs for the consumer.
func agree(s *session, consumer int64, name string, terms store.Terms) store.Terms {
	for row := range s.rows(selectDeclared, consumer, s.now) {
		terms.Order = terms.Order.Stricter(store.Order(row.ColumnInt(0)))
		terms.Retention = max(terms.Retention, scanDuration(row, 1))
	}
	if s.exists(selectUndeclared, name, s.now) {
		terms.Order = terms.Order.Stricter(orderOf(s, consumer))
	}
	return terms
}
