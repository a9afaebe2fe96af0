package wakeup_test

import (
	"fmt"
	"log/slog"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/memstore"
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
		equal(t, "woken here", here, "[[a] [a]]")
		go sender.RunSender(t.Context())
		pass(time.Second)
		equal(t, "woken there, first on connecting", there, "[[] [a]]")
	})
}
