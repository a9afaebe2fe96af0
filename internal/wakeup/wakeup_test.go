package wakeup_test

import (
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/memstore"
)

func TestWakeReachesThisProcessAtOnceAndOthersThroughTheStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st, log := memstore.New().Capabilities().Wakeups, slog.New(slog.DiscardHandler)
		var here, there [][]string
		sender := wakeup.New(st, func(names []string) { here = append(here, names) }, log)
		go wakeup.New(st, func(names []string) { there = append(there, names) }, log).RunListener(t.Context())
		synctest.Wait()

		sender.Wake(nil)
		sender.Wake([]string{"a"})
		sender.Wake([]string{"a"})
		testkit.Equal(t, "woken here", here, "[[a] [a]]")
		go sender.RunSender(t.Context())
		testkit.Pass(time.Second)
		testkit.Equal(t, "woken there, first on connecting", there, "[[] [a]]")
	})
}
