//go:build unix

package faults

import (
	"crypto/rand"
	"database/sql"
	"syscall"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/ledger"
	"github.com/msgflux-go/msgflux/internal/starve"
)

func TestSQLiteLockHeldByAnotherProcess(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newSQLite(t), plain, ordered)
		// The lease has to run out before a publish gives up, which takes ten seconds.
		w := r.spawn(1, spec{Lease: min(2*r.shortLease, 6*time.Second), Load: trickle})[0]
		r.publish(task{ID: "running", Held: true})
		r.await(2, event{Kind: started})
		r.await(20, event{Kind: handled})

		// The lock is held until the leases have run out and an insert has given up.
		check(t, r.outside().inTx(t.Context(), func(*sql.Tx) error {
			r.await(1, event{Kind: interrupted, ID: "running"})
			r.await(1, event{Kind: callFailed, Who: w.name, What: "Insert"})
			return nil
		}))
		r.openGate(everyone)
		r.awaitMore(20, event{Kind: confirmed})
		r.await(2, event{Kind: handled, Who: w.name, ID: "running"})
		r.shutDown(w)
		r.start(spec{})
		r.judge(ledger.WithFaults)
		r.wantNone(event{Kind: charged})
		r.wantNone(event{Kind: errored})
	})
}

func TestSQLiteWritesFailOnAFullDisk(t *testing.T) {
	t.Parallel()
	starve.Retry(t, func(t testing.TB) {
		r := newRig(t, newSQLite(t), plain, ordered)
		bulky := trickle
		bulky.Task.Padding = make([]byte, 2000)
		rand.Read(bulky.Task.Padding)
		w := r.spawn(1, spec{Lease: 2 * r.shortLease, Load: bulky, SmallDisk: true})[0]
		r.await(10, event{Kind: callFailed, What: "Insert"})

		r.signal(w, syscall.SIGUSR1)
		r.awaitMore(20, event{Kind: confirmed})
		r.awaitMore(20, event{Kind: handled})
		r.shutDown(w)
		r.start(spec{})
		r.judge(ledger.WithFaults)
		r.wantNone(event{Kind: charged})
		if r.number(`SELECT count(*) FROM pragma_integrity_check WHERE integrity_check <> 'ok'`) > 0 {
			t.Error("the file is damaged")
		}
	})
}
