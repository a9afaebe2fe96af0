package lease_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/lease"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

var errBoom = errors.New("boom")

// rig is a table, and a log of what happens to it.
type rig struct {
	*lease.Table

	mu     sync.Mutex
	events []string
	down   bool
}

func (r *rig) add(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, fmt.Sprintf(format, args...))
}

// since returns the events since it was last called.
func (r *rig) since() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer func() { r.events = nil }()
	return strings.Join(r.events, ", ")
}

func (r *rig) setDown() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.down = true
}

func (r *rig) ping(context.Context) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.down {
		return errBoom
	}
	return nil
}

// writes is the rig's store. It refuses the error text "never".
type writes struct {
	store.Store
	rig *rig
}

func (w writes) Renew(ctx context.Context, _ store.RenewRequest) (store.FencedResult, error) {
	return store.FencedResult{}, w.rig.ping(ctx)
}

func (w writes) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	if slices.ContainsFunc(req.Outcomes, func(o store.Outcome) bool { return o.Error == "never" }) {
		return store.FencedResult{}, store.ErrRejected
	}
	return store.FencedResult{}, w.rig.ping(ctx)
}

type holder struct {
	*rig
	seq int
}

func (h holder) Lose()                                 { h.add("lost %d", h.seq) }
func (h holder) RunSuspect() bool                      { h.add("proceed %d", h.seq); return true }
func (h holder) Settled(_ store.Outcome, applied bool) { h.add("settled %d %v", h.seq, applied) }

// hold returns a running table with n leases of a minute.
func hold(t *testing.T, n int) (*rig, []*lease.Lease) {
	r, log := new(rig), slog.New(slog.DiscardHandler)
	r.Table = lease.NewTable(lease.Config{
		Store: writes{rig: r}, Duration: time.Minute, Ping: r.ping, Wake: func([]string) {},
		Renewing: loop.NewOutage(log, "renew"), Writing: loop.NewOutage(log, "write"),
	})
	go r.RunRenewals(t.Context())
	go r.RunWriter(t.Context())
	var leases []*lease.Lease
	for seq := range n {
		leases = append(leases, &lease.Lease{Lease: store.Lease{Seq: int64(seq)}, Holder: holder{r, seq}})
	}
	r.Hold(slices.Clone(leases), time.Now())
	return r, leases
}

var complete = store.Outcome{Action: store.Complete}

func TestLeaseLastsWhileItIsRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, leases := hold(t, 2)
		r.Settle(leases[0], complete, lease.Lazy)
		testkit.Pass(time.Hour)
		testkit.Equal(t, "while the store is up", r.since(), "settled 0 true")
		r.setDown()
		testkit.Pass(time.Minute)
		testkit.Equal(t, "a lease into an outage", r.since(), "lost 1")

		r.Settle(leases[1], complete, lease.Lazy)
		testkit.Pass(time.Hour)
		testkit.Equal(t, "its outcome is kept, and claims wait", fmt.Sprint(r.since(), r.WritesFailing()), "true")
		testkit.Equal(t, "unwritten at a flush", r.Flush(t.Context()), 1)
	})
}

func TestRefusedOutcomeIsGivenUpAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, leases := hold(t, 3)
		r.Settle(leases[0], store.Outcome{Action: store.Bury, Error: "never"}, lease.Lazy)
		r.Settle(leases[1], complete, lease.Lazy)
		r.Settle(leases[2], complete, lease.Lazy)
		testkit.Pass(time.Second)
		testkit.Equal(t, "at once", r.since(), "settled 1 true, settled 2 true")
		testkit.Equal(t, "claims wait", r.WritesFailing(), false)
		testkit.Pass(2 * time.Minute)
		testkit.Equal(t, "after a lease", r.since(), "settled 0 false")
	})
}

func TestSuspectsRunOneAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, leases := hold(t, 3)
		for _, l := range leases {
			r.QueueSuspect(l)
		}
		testkit.Pass(time.Second)
		r.Settle(leases[0], complete, lease.Lazy)
		testkit.Pass(time.Second)
		r.ReleaseSuspects()
		testkit.Pass(time.Second)
		testkit.Equal(t, "events", r.since(), "proceed 0, settled 0 true, proceed 1, settled 2 true")
	})
}
