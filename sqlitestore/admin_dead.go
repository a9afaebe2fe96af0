package sqlitestore

import (
	"context"

	"github.com/msgflux-go/msgflux/store"
)

// Setting failures sets off the trigger msgflux_deaths_replay.
const replayDead = `UPDATE msgflux_deliveries SET failures = 0, lapses = 0, state = ?3, due = nullif(?4, 0)` + thisDelivery

func firstOf[T any](items []T, limit int) []T { return items[:min(len(items), max(limit, 0))] }

func (a admin) Replay(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.changeDead(ctx, "replay", refs, replay)
}

func replay(s *session, d delivery) delivery {
	order := orderOf(s, d.consumer)
	d = d.adoptKey(s, order)
	if d.key == "" || d.state == stateDeadFirst && !d.isLatecomer() {
		s.exec(replayDead, d.seq, d.consumer, statePending, s.now)
		return d
	}
	// It waits in its line until advanceLine finds it first.
	s.exec(replayDead, d.seq, d.consumer, stateBlocked, 0)
	if d.isLatecomer() {
		d.order = order
		s.exec(setLine, d.seq, d.consumer, d.key, int(order))
		if order == store.LatestOnly {
			supersede(s, d.route, d.key, d.seq)
		}
		if d.outdated(s) {
			d.remove(s, store.Superseded)
		}
	}
	return d
}

func (a admin) Discard(ctx context.Context, refs []store.DeliveryRef) (int, error) {
	return a.changeDead(ctx, "discard", refs, func(s *session, d delivery) delivery {
		d.remove(s, store.Discarded)
		return d
	})
}

// changeDead moves the lines on only when all refs are done, so that their order
// does not decide which of one key comes first.
func (a admin) changeDead(ctx context.Context, call string, refs []store.DeliveryRef, change func(*session, delivery) delivery) (int, error) {
	var changed []delivery
	err := a.db.write(ctx, synced, func(s *session) {
		ids := consumerIDs{}
		for _, ref := range refs {
			if d, ok := findDelivery(s, selectDelivery+` AND `+isDead, ref.Seq, ids.of(s, ref.Consumer)); ok {
				changed = append(changed, change(s, d))
			}
		}
		for _, d := range changed {
			d.advanceLine(s, s.now)
		}
	})
	return answer(call, len(changed), err)
}
