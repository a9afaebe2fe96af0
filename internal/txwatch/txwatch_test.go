package txwatch_test

import (
	"context"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/internal/txwatch"
	"github.com/msgflux-go/msgflux/store"
)

// fates gives each receipt the fate that it names.
type fates struct{ store.Transactions }

func (fates) Fates(_ context.Context, receipts []store.Receipt) (all []store.Fate, err error) {
	for _, r := range receipts {
		all = append(all, map[store.Receipt]store.Fate{"committed": store.Committed, "rolled back": store.RolledBack}[r])
	}
	return all, nil
}

func TestEveryPublishIsToldItsFateOnceAndInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var woken []string
		var told []store.Fate
		w := txwatch.New(fates{}, func(names []string) { woken = append(woken, names...) }, loop.NewOutage(slog.New(slog.DiscardHandler), "look"))
		watch := func(r store.Receipt) {
			w.Watch(&txwatch.Publish{Receipt: r, Waiting: []string{string(r)}, Lines: []string{string(r), "shared"}, Decided: func(f store.Fate) { told = append(told, f) }})
		}
		watch("open")
		watch("rolled back")
		watch("committed")
		go w.Run(t.Context())
		testkit.Pass(time.Second)
		testkit.Equal(t, "woken", woken, "[committed]")
		testkit.Equal(t, "still watching", w.HasKeyed() && w.Awaited(), true)
		testkit.Equal(t, "in a line with the open one", w.InLine([]string{"other", "shared"}), true)
		testkit.Equal(t, "in the lines of the decided ones", w.InLine([]string{"committed", "rolled back"}), false)

		w.Close()
		watch("committed")
		testkit.Equal(t, "fates", told, []store.Fate{store.RolledBack, store.Committed, store.Undecided, store.Undecided})
		testkit.Equal(t, "still watching", w.HasKeyed() || w.Awaited(), false)
	})
}
