package admin_test

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
)

type order struct{}

func (order) MessageType() string { return "Order" }

func TestABusThatTurnsBadIsNamedWithinSeconds(t *testing.T) {
	down := errors.New("down")
	for name, c := range map[string]struct {
		err  error
		want admin.Trouble
	}{
		"errors":     {down, admin.Failing},
		"RetryAfter": {msgflux.RetryAfter(time.Minute, down), admin.Failing},
		"Permanent":  {msgflux.Permanent(down), admin.Dying},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f, ctx, outage := setUp(t), t.Context(), time.Now().Add(100*time.Second)
				bus, err := msgflux.New(msgflux.WithStore(f.Store.Store), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
				wantErr(t, err, nil)
				wantErr(t, msgflux.Register(bus, "billing", msgflux.AtLeastOnce, func(context.Context, order) error {
					if time.Now().Before(outage) {
						return nil
					}
					return c.err
				}), nil)
				wantErr(t, bus.Start(ctx), nil)
				defer func() { wantErr(t, bus.Shutdown(ctx), nil) }()
				trade := func(seconds int) {
					for range seconds {
						wantErr(t, msgflux.PublishBatch(ctx, bus, make([]order, 5)), nil)
						time.Sleep(time.Second)
					}
				}

				trade(100)
				if h := health(t, f.Client); len(h.Troubles) > 0 || h.Flow.In < 4 || h.Flow.Out < 4 || h.Flow.Out > 6 {
					t.Errorf("at five a second: %v, %+v", h.Troubles, h.Flow)
				}
				trade(5)
				if h := health(t, f.Client); !slices.Contains(h.Troubles, c.want) {
					t.Errorf("five seconds into the outage: %+v", h)
				}
			})
		})
	}
}
