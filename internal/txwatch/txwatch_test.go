package txwatch_test

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/txwatch"
	"github.com/msgflux-go/msgflux/store"
)

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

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
		pass(time.Second)
		equal(t, "woken", woken, "[committed]")
		equal(t, "still watching", w.HasKeyed() && w.Awaited(), true)
		equal(t, "in a line with the open one", w.InLine([]string{"other", "shared"}), true)
		equal(t, "in the lines of the decided ones", w.InLine([]string{"committed", "rolled back"}), false)

		w.Close()
		watch("committed")
		equal(t, "fates", told, []store.Fate{store.RolledBack, store.Committed, store.Undecided, store.Undecided})
		equal(t, "still watching", w.HasKeyed() || w.Awaited(), false)
	})
}
