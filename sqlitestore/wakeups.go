package sqlitestore

import (
	"context"
	"slices"
	"time"
)

// listenInterval is how often a listener looks for a wake-up, since SQLite cannot
// signal another process.
const listenInterval = 4 * time.Millisecond

// everyone stands for an empty list of consumers.
const everyone = ""

// wakeups watches ticks that only Notify raises. Were it to watch the file as a
// whole, the claims that follow a wake-up would cause the next.
type wakeups struct{ db *database }

func (w wakeups) Notify(ctx context.Context, consumers []string) error {
	if len(consumers) == 0 {
		consumers = []string{everyone}
	}
	return named("notify", w.db.write(ctx, unsynced, func(s *session) {
		tick := s.integer(`SELECT max(tick) FROM msgflux_wakeups`) + 1
		for _, name := range consumers {
			s.exec(`INSERT OR REPLACE INTO msgflux_wakeups (consumer, tick) VALUES (?, ?)`, name, tick)
		}
	}))
}

func (w wakeups) Listen(ctx context.Context, wake func(consumers []string)) error {
	ticker := time.NewTicker(listenInterval)
	defer ticker.Stop()
	var seen int64
	for first := true; ; first = false {
		var woken []string
		err := w.db.use(ctx, w.db.readers, func(s *session) {
			for row := range s.rows(`SELECT consumer, tick FROM msgflux_wakeups WHERE tick > ?`, seen) {
				woken, seen = append(woken, row.ColumnText(0)), max(seen, row.ColumnInt64(1))
			}
		})
		switch {
		case err != nil:
			return named("listen", err)
		case first || slices.Contains(woken, everyone):
			wake(nil)
		case len(woken) > 0:
			wake(woken)
		}
		select {
		case <-ticker.C:
		case <-ctx.Done():
			return named("listen", ctx.Err())
		}
	}
}
