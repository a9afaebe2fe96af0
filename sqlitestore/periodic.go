package sqlitestore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

const (
	defineName = `
		INSERT INTO msgflux_periodic (name, spec, mark) VALUES (?1, ?2, ?3)
		ON CONFLICT DO UPDATE SET spec = ?2, mark = max(mark, ?3) WHERE spec <> ?2`

	moveMark = `UPDATE msgflux_periodic SET mark = ?2 WHERE name = ?1 AND mark < ?2 AND ?2 <= ?3`
)

type periodic struct{ db *database }

func (p periodic) Define(ctx context.Context, req store.DefineRequest) (store.PeriodicState, error) {
	var res store.PeriodicState
	err := p.db.write(ctx, synced, func(s *session) {
		if req.Type != "" {
			s.exec(`INSERT OR IGNORE INTO msgflux_periodic_owners (name, type) VALUES (?, ?)`, req.Name, req.Type)
		}
		owner := s.text(`SELECT type FROM msgflux_periodic_owners WHERE name = ?`, req.Name)
		if req.Type == "" || req.Type == owner {
			s.exec(defineName, req.Name, req.Spec, s.now)
		}
		res = periodicState(s, req.Name)
		res.Type = owner
	})
	return answer("define", res, err)
}

func (p periodic) Fire(ctx context.Context, req store.FireRequest) (store.FireResult, error) {
	var res store.FireResult
	err := p.db.write(ctx, synced, func(s *session) {
		if res.Fired = s.exec(moveMark, req.Name, req.Due.UnixMicro(), s.now) == 1; res.Fired {
			res.Waiting = insert(s, &req.Due, req.Message).Waiting
			s.exec(`INSERT OR REPLACE INTO msgflux_periodic_fires (name, due) VALUES (?, ?)`, req.Name, req.Due.UnixMicro())
		}
		res.PeriodicState = periodicState(s, req.Name)
	})
	return answer("fire", res, err)
}

func periodicState(s *session, name string) store.PeriodicState {
	state := store.PeriodicState{Now: timeAt(s.now)}
	for row := range s.rows(`SELECT mark FROM msgflux_periodic WHERE name = ?`, name) {
		state.Mark = timeAt(row.ColumnInt64(0))
	}
	return state
}
