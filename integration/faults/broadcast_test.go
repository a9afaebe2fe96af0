//go:build unix

package faults

import (
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/internal/starve"
	"github.com/msgflux-go/msgflux/store"
)

// wantEveryBroadcastOnce stops the workers, and checks what each of them has handled.
func (r *rig) wantEveryBroadcastOnce(workers ...*worker) {
	r.t.Helper()
	// A repeat of an earlier message would be read before this one.
	r.publish(task{ID: "last"})
	for _, w := range workers {
		r.await(1, event{Kind: handled, Who: w.name, ID: "last"})
	}
	r.shutDown(workers...)
	published := r.find(event{Kind: confirmed})
	for _, w := range workers {
		calls := map[string]int{}
		for _, e := range r.find(event{Kind: handled, Who: w.name}) {
			calls[e.ID]++
		}
		for _, e := range published {
			if calls[e.ID] != 1 {
				starve.Final(r.t).Fatalf("%s has handled %s %d times", w.name, e.ID, calls[e.ID])
			}
		}
		if len(calls) != len(published) {
			starve.Final(r.t).Errorf("%s has handled %d messages, and %d were published", w.name, len(calls), len(published))
		}
	}
}

func TestEachProcessGetsEveryBroadcastOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t, newPostgres(t), cache)
	each := load{Publishers: 4, Each: 25, Gated: true}
	workers := r.spawn(fleetSize, spec{Load: each})
	s := r.outside()

	// This message is written before all the others, and committed after they have been read.
	const many = 1500 // more than one read takes
	check(t, s.record(task{ID: "slow"}, func() error {
		return s.inTx(t.Context(), func(tx *sql.Tx) error {
			if err := s.bus.Publish(t.Context(), task{ID: "slow"}, msgflux.InTx(s.wrap(tx))); err != nil {
				return err
			}
			r.openGate(everyone)
			r.publishMany(many, task{ID: "many"})
			others := many + fleetSize*each.Publishers*each.Each
			r.await(others, event{Kind: confirmed})
			r.await(fleetSize*others, event{Kind: handled})
			r.wantNone(event{Kind: handled, ID: "slow"})
			return nil
		})
	}))
	r.wantEveryBroadcastOnce(workers...)
	r.wantNone(event{Kind: gap})
}

func TestAProcessCutOffPastItsLeaseHearsOfItsGap(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), cache)
		proxy, proxied := r.store.proxied(t)
		past := r.spawn(1, spec{Store: proxied, Lease: r.shortLease})[0]
		within := r.spawn(1, spec{Store: proxied})[0]
		r.publish(task{ID: "before"})
		r.await(2, event{Kind: handled})

		proxy.Refuse(true)
		proxy.Cut()
		r.publish(task{ID: "during"})
		time.Sleep(2 * r.shortLease)
		r.wantNone(event{Kind: gap})
		proxy.Refuse(false)

		r.await(1, event{Kind: gap, Who: past.name})
		// The log still has the message, so both catch up.
		r.wantEveryBroadcastOnce(past, within)
		r.wantNone(event{Kind: gap, Who: within.name})
	})
}

// This one would starve tests beside it, so it is not parallel.
func TestKilledBroadcastProcessesLeaveNoRows(t *testing.T) {
	const processes, atOnce = 200, 10
	r := newRig(t, newPostgres(t), cache)
	firstMinute := time.Now().Truncate(time.Minute)
	comeAndDie := func(round, n int) {
		workers := r.spawn(n, spec{Lease: r.shortLease})
		heard := fmt.Sprint("heard-", round)
		r.publish(task{ID: heard})
		r.await(n, event{Kind: handled, ID: heard})
		r.kill(workers...)
		r.publish(task{ID: fmt.Sprint("unheard-", round)})
	}

	// The first process leaves the consumer's name and its subscription, which are meant to stay.
	comeAndDie(0, 1)
	r.until("the first process has lapsed and its broadcasts are purged", func() bool {
		rows := r.purgeAndCount()
		return rows["processes"]+rows["broadcasts"]+rows["messages"] == 0
	})
	before := r.purgeAndCount()
	if before["broadcast_subscriptions"] != 1 {
		t.Fatalf("the tables have these rows, and no subscription: %v", before)
	}

	for round := range processes / atOnce {
		comeAndDie(1+round, atOnce)
	}
	var after map[string]int
	defer func() { t.Logf("rows before: %v\nrows after: %v", before, after) }()
	r.until("no table has more rows than before", func() bool {
		after = r.purgeAndCount()
		for table, n := range after {
			allowed := before[table]
			if table == "counted_minutes" { // it has a row for each recent minute, however many processes there are
				allowed = 1 + int(time.Since(firstMinute)/time.Minute)
			}
			if n > allowed {
				return false
			}
		}
		return true
	})
}

// purgeAndCount purges as if the life of the broadcasts had passed since the last purge. It returns
// the number of rows in each of the store's tables.
func (r *rig) purgeAndCount() map[string]int {
	r.t.Helper()
	s := r.outside()
	_, err := s.sql.Exec(`UPDATE msgflux.broadcast_purge SET at = at - $1 * interval '1 second'`, store.BroadcastLife.Seconds())
	check(r.t, err)
	_, err = s.store.Purge(r.t.Context(), store.PurgeRequest{Limit: 1000})
	check(r.t, err)

	tables, err := s.sql.Query(`SELECT tablename FROM pg_tables WHERE schemaname = 'msgflux'`)
	check(r.t, err)
	defer tables.Close()
	rows := map[string]int{}
	for tables.Next() {
		var table string
		check(r.t, tables.Scan(&table))
		rows[table] = r.number(`SELECT count(*) FROM msgflux.` + table)
	}
	check(r.t, tables.Err())
	return rows
}
