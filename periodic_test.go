package msgflux_test

import (
	"context"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// replica starts a bus that publishes and records the times of a periodic
// message. A bubble's clock starts at midnight UTC.
func replica(t *testing.T, st store.Store, spec string, s msgflux.Semantics, got *record[string]) *rig {
	r := rigOn(t, st, msgflux.WithPollInterval(time.Hour), msgflux.WithPromotionInterval(time.Hour), msgflux.WithLease(time.Hour))
	on(r, "c", s, func(_ context.Context, b blob) error { got.add(b.Text); return nil })
	ok(t, msgflux.Every(r.Bus, "report", spec, func(due time.Time) blob { return blob{due.Format("15:04")} }))
	return r.start()
}

func TestEveryFiresOnceAcrossReplicas(t *testing.T) {
	both(t, func(t *testing.T, s msgflux.Semantics) {
		st, got := memstore.New(), new(record[string])
		for range 3 {
			replica(t, st, "@every 20m", s, got)
			pass(time.Minute)
		}
		pass(time.Hour)
		got.want(t, "00:20", "00:40", "01:00")
	})
}

func TestEveryCatchesUpOnceAfterDowntime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st, got := memstore.New(), new(record[string])
		r := replica(t, st, "0 * * * *", durably, got)
		pass(90 * time.Minute)
		ok(t, r.stopWithin(time.Second))
		pass(4 * time.Hour)
		for range 3 {
			replica(t, st, "  0  *  * * * ", durably, got)
		}
		pass(time.Hour)
		got.want(t, "01:00", "05:00", "06:00")
	})
}

func TestEveryWhenTheSpecChangesInADeploy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st, got := memstore.New(), new(record[string])
		old := replica(t, st, "0 * * * *", durably, got)
		pass(100 * time.Minute)
		// 01:30 is not made up for, and 02:00, which both have, fires once.
		replica(t, st, "0,30 2 * * *", durably, got)
		pass(90 * time.Minute)
		ok(t, old.stopWithin(time.Second))
		pass(2 * time.Hour)
		got.want(t, "01:00", "02:00", "02:30", "03:00")
	})
}

func TestEverySurvivesItsBuildFunction(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", durably)
		ok(t, msgflux.Every(r.Bus, "e", "@every 1s", func(due time.Time) *ping {
			switch due.Second() {
			case 1:
				panic("kaput")
			case 2:
				runtime.Goexit()
			case 3:
				return nil
			}
			return &ping{due.Second()}
		}))
		r.start()
		pass(4 * time.Second)
		got.want(t, 4)
		equal(t, "skips logged", r.log.count("skipped an occurrence"), 3)
	})
}

func TestFullChannelCostsOthersNoOccurrence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithChannelCapacity(1))
		durable := r.collect("durable", durably)
		_, release := r.stall("memory", msgflux.AtMostOnce, msgflux.WithConcurrency(1))
		ok(t, msgflux.Every(r.Bus, "e", "@every 1s", func(time.Time) ping { return ping{} }))
		r.start()
		pass(time.Minute + 600*time.Millisecond)
		equal(t, "occurrences", durable.count(), 60)
		equal(t, "drops", r.drops.count(), 58)
		release()
	})
}

func TestEveryRefusals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		build := func(time.Time) ping { return ping{} }
		ok(t, msgflux.Every(r.Bus, "taken", "@daily", build))
		says(t, msgflux.Every(r.Bus, "taken", "@daily", build), "already in use")
		says(t, msgflux.Every(r.Bus, "", "@daily", build), "name is empty")
		says(t, msgflux.Every(r.Bus, "e", "0 0 30 2 *", build), "never fire")
		says(t, msgflux.Every[ping](r.Bus, "e", "@daily", nil), "nil")
		says(t, msgflux.Every(r.Bus, "e", "@daily", func(time.Time) hidden { return hidden{} }), "no field")
		says(t, msgflux.Every(r.start().Bus, "e", "@daily", build), "before Start")
	})
}

func TestTwoServicesMayUseOnePeriodicName(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st, blobs, pongs := memstore.New(), new(record[string]), new(record[int])
		for range 2 {
			replica(t, st, "@every 20m", durably, blobs)
			other := rigOn(t, st)
			on(other, "other", durably, func(_ context.Context, p pong) error { pongs.add(p.N); return nil })
			ok(t, msgflux.Every(other.Bus, "report", "@every 10m", func(due time.Time) pong { return pong{due.Minute()} }))
			other.start()
		}
		pass(45 * time.Minute)
		blobs.want(t, "00:20", "00:40")
		pongs.want(t, 10, 20, 30, 40)
	})
}
