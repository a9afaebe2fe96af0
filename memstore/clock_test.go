package memstore_test

import (
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// These tests need an exact clock, or more time than the conformance suite can wait.

func (f fixture) wantClaim(ids ...string) []store.Delivery {
	f.tb.Helper()
	claimed := f.claim(100)
	var got []string
	for _, d := range claimed {
		got = append(got, d.Message.ID)
	}
	if !slices.Equal(got, ids) {
		f.tb.Fatalf("claimed %q, want %q", got, ids)
	}
	return claimed
}

func (f fixture) debounce(quiet, maxWait time.Duration) {
	f.order(store.LatestOnly)
	f.check(f.Capabilities().Debouncer.SetDebounces(f.tb.Context(), map[string]store.Debounce{consumer: {Quiet: quiet, MaxWait: maxWait}}))
}

func (f fixture) read(cursor string) store.ReadResult {
	req := store.ReadRequest{Cursor: cursor, Types: []string{typ}, Limit: 100, MaxBytes: 1 << 20}
	res, err := f.Capabilities().Broadcasts.Read(f.tb.Context(), req)
	f.check(err)
	return res
}

func TestDebounceIsExactUnderSynctest(t *testing.T) {
	t.Parallel()
	for name, share := range map[string]store.Share{"plain": {}, "fair": {Fair: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t)
				f.share(share)
				f.debounce(3*time.Second, 6*time.Second)
				for i, want := range []time.Duration{3 * time.Second, 3 * time.Second, 2 * time.Second} {
					f.insert(message(strconv.Itoa(i), "k"))
					if res := f.claimResult(1); len(res.Deliveries) > 0 || res.Gates[0].Next != want {
						t.Fatalf("after edit %d the claim gave %+v, want only a wait of %v", i, res, want)
					}
					time.Sleep(2 * time.Second)
				}
				running := f.wantClaim("2")[0]

				f.insert(message("3", "k")) // its MaxWait starts afresh
				f.settle(running, store.Complete, 0)
				time.Sleep(3*time.Second - time.Nanosecond)
				f.wantClaim()
				time.Sleep(time.Nanosecond)
				f.wantClaim("3")
			})
		})
	}
}

func TestOlderValueIsRetriedOnceTheNewerIsCancelled(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.order(store.LatestOnly)
	f.insert(message("old", "k"))
	running := f.wantClaim("old")[0]
	f.insert(message("new", "k"))
	_, err := f.Capabilities().Operator.Cancel(t.Context(), store.ActRequest{ID: "new"})
	f.check(err)
	f.settle(running, store.Fail, 0)
	f.wantClaim("old")
}

func TestBroadcastsAreKeptForTheirLife(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		_, err := f.Subscribe(t.Context(), store.SubscribeRequest{AddBroadcast: []store.Subscription{{Consumer: "cache", Type: typ}}})
		f.check(err)
		cursor := f.read("").Cursor
		f.insert(message("a", ""))

		time.Sleep(store.BroadcastLife)
		f.purge(0)
		if res := f.read(cursor); res.Gap || len(res.Broadcasts) != 1 {
			t.Fatalf("at the end of its life the read gave %+v", res)
		}
		time.Sleep(time.Nanosecond)
		f.purge(0)
		res := f.read(cursor)
		if !res.Gap || len(res.Broadcasts) != 0 {
			t.Fatalf("after its life the read gave %+v", res)
		}
		if f.read(res.Cursor).Gap {
			t.Error("the gap was reported twice")
		}
		if !newFixture(t).read(res.Cursor).Gap {
			t.Error("another store reported no gap")
		}
	})
}

func TestHistoryIsKeptForItsLife(t *testing.T) {
	t.Parallel()
	for step, life := range map[time.Duration]time.Duration{time.Minute: store.MinuteHistory, time.Hour: store.HourHistory} {
		synctest.Test(t, func(t *testing.T) {
			f := newFixture(t)
			history := f.Capabilities().History
			completed := func() (sum int64) {
				f.check(history.Record(t.Context(), store.RecordRequest{}))
				res, err := history.Read(t.Context(), store.HistoryRequest{Step: step, Steps: 10_000})
				f.check(err)
				for _, p := range res.Points {
					sum += p.Tally.Completed
				}
				return sum
			}
			f.check(history.Record(t.Context(), store.RecordRequest{Tallies: map[string]store.Tally{consumer: {Completed: 7}}}))
			time.Sleep(life)
			if got := completed(); got != 7 {
				t.Errorf("by steps of %v, %d are left after %v, want 7", step, got, life)
			}
			time.Sleep(time.Minute)
			if got := completed(); got != 0 {
				t.Errorf("by steps of %v, %d are left a minute later, want none", step, got)
			}
		})
	}
}
