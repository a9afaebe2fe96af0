//go:build unix

package mysqlstore_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/pgtest/cluster"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

const (
	publishers       = 64
	messagesPerRound = 20_000
)

// BenchmarkBesidePostgres gives both stores the same work in turn, on servers with stock
// durability. The time of a round runs from its first publish until all is handled and settled.
func BenchmarkBesidePostgres(b *testing.B) {
	my := open(b, newDatabase(b))
	postgres, err := cluster.Start(b.Context())
	if errors.Is(err, cluster.ErrNotInstalled) {
		b.Skip(err)
	}
	check(b, err)
	defer func() { check(b, postgres.Close()) }()
	pg, err := pgstore.Open(b.Context(), postgres.URL())
	check(b, err)
	defer pg.Close()

	var myTime, pgTime time.Duration
	for b.Loop() {
		myTime += round(b, my)
		pgTime += round(b, pg)
	}
	b.ReportMetric(float64(b.N*messagesPerRound)/myTime.Seconds(), "mysqlstore-msgs/s")
	b.ReportMetric(float64(b.N*messagesPerRound)/pgTime.Seconds(), "pgstore-msgs/s")
	b.ReportMetric(pgTime.Seconds()/myTime.Seconds(), "ratio")
}

func round(b *testing.B, st store.Store) time.Duration {
	bus, err := msgflux.New(msgflux.WithStore(st))
	check(b, err)
	var started, handled atomic.Int64
	ctx, stop := context.WithCancelCause(b.Context())
	defer stop(nil)
	errAllHandled := errors.New("all handled")
	check(b, msgflux.Register(bus, "shipping", msgflux.AtLeastOnce, func(context.Context, order) error {
		if handled.Add(1) == messagesPerRound {
			stop(errAllHandled)
		}
		return nil
	}))
	check(b, bus.Start(b.Context()))

	begin, msg := time.Now(), order{strings.Repeat("x", 200)}
	var running sync.WaitGroup
	for range publishers {
		running.Go(func() {
			for started.Add(1) <= messagesPerRound {
				if err := bus.Publish(b.Context(), msg); err != nil {
					stop(err)
					return
				}
			}
		})
	}
	running.Wait()
	<-ctx.Done()
	check(b, bus.Shutdown(b.Context()))
	if err := context.Cause(ctx); !errors.Is(err, errAllHandled) {
		b.Fatal(err)
	}
	return time.Since(begin)
}
