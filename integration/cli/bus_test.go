package cli_test

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/seed"
)

type order struct{ Number int }

func (order) MessageType() string { return "Order" }

func TestReplayReachesARunningBus(t *testing.T) {
	onBoth(t, func(t *testing.T, sh shell, st seed.Store) {
		sh.typed(0, "stats") // the command is built before the clock starts
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		must := func(err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
		}
		// With polling this slow, only the command's wake-up can deliver the replay in time.
		bus, err := msgflux.New(msgflux.WithStore(st.Store), msgflux.WithPollInterval(time.Hour), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
		must(err)
		var repaired atomic.Bool
		charged := make(chan string, 1)
		must(msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(ctx context.Context, _ order) error {
			if !repaired.Load() {
				return msgflux.Permanent(errors.New("bank is down"))
			}
			delivery, _ := msgflux.DeliveryFromContext(ctx)
			charged <- delivery.ID
			return nil
		}))
		must(bus.Start(ctx))
		defer func() { must(bus.Shutdown(ctx)) }()
		must(bus.Publish(ctx, order{8812}, msgflux.WithID("o1"), msgflux.WithHeader("tenant", "eu")))

		for !strings.Contains(sh.typed(0, "dead list").stdout, "bank is down") {
			must(ctx.Err())
		}
		sh.typed(0, "show o1").says(`"Number": 8812`, "tenant: eu", "billing: dead")
		for !strings.Contains(sh.typed(0, "stats --json").stdout, `"processes":1`) {
			must(ctx.Err())
		}
		repaired.Store(true)
		sh.typed(0, "dead replay --consumer billing")
		select {
		case id := <-charged:
			if id != "o1" {
				t.Errorf("replayed under the id %q", id)
			}
		case <-ctx.Done():
			t.Error("the replay did not reach the handler")
		}
	})
}
