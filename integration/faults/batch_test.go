//go:build unix

package faults

import (
	"testing"

	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/starve"
)

// wantRows checks that the consumer counter has written n rows, each for another message.
func (r *rig) wantRows(n int) {
	r.t.Helper()
	if rows, ids := r.number(`SELECT count(*) FROM counted`), r.number(`SELECT count(DISTINCT id) FROM counted`); rows != n || ids != n {
		starve.Final(r.t).Errorf("there are %d rows for %d messages, want one for each of %d", rows, ids, n)
	}
}

func TestABatchWritesEachRowOnceAcrossKills(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newPostgres(t), counter)
		r.supervise(2, spec{Lease: r.shortLease, Batch: 100})
		// Each death also takes the process's other batches, wherever they have got to.
		tasks := copies(3000, task{ID: "row"})
		deaths := []death{beforeEffect, beforeCommit, afterEffect, beforeCommit}
		for i, point := range deaths {
			tasks[350+700*i].Dies = point
		}
		r.publishBatch(tasks)
		r.judge(ledger.WithFaults)
		r.wantRows(len(tasks))

		r.await(1, event{Kind: died})
		calls := r.count(event{Kind: entered})
		if t.Logf("%d calls and %d deaths", calls, r.count(event{Kind: died})); calls >= len(tasks) {
			t.Error("the messages did not come in batches")
		}
	})
}

func TestOneBadMessageInABatchDiesAlone(t *testing.T) {
	t.Parallel()
	r := newRig(t, newPostgres(t), counter)
	_, err := r.outside().sql.Exec(`ALTER TABLE counted ADD CHECK (id <> 'bad')`)
	check(t, err)
	// One failure that is held against a message buries it.
	r.spawn(fleetSize, spec{Batch: 500, Redeliveries: new(0)})
	operator := r.operator()
	check(t, operator.Pause(t.Context(), counter))
	r.publishMany(617, task{ID: "before"})
	r.publish(task{ID: "bad"})
	r.publishMany(382, task{ID: "after"})
	check(t, operator.Resume(t.Context(), counter))

	r.judge(ledger.NoFaults, "bad")
	r.wantRows(999)
	calls := r.count(event{Kind: entered})
	if t.Logf("%d calls", calls); calls >= 1000 {
		t.Error("the messages did not come in batches")
	}
}
