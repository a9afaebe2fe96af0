package storetest_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
	"github.com/msgflux-go/msgflux/store/storetest"
)

// altered is memstore with some methods or capabilities replaced.
type altered struct {
	*memstore.Store
	caps   store.Capabilities
	insert func(context.Context, store.InsertRequest) (store.InsertResult, error)
	claim  func(context.Context, store.ClaimRequest) (store.ClaimResult, error)
	renew  func(context.Context, store.RenewRequest) (store.FencedResult, error)
	settle func(context.Context, store.SettleRequest) (store.FencedResult, error)
	purge  func(context.Context, store.PurgeRequest) (store.PurgeResult, error)

	subscribe func(context.Context, store.SubscribeRequest) (store.SubscribeResult, error)
}

func (s *altered) Capabilities() store.Capabilities { return s.caps }

func (s *altered) Subscribe(ctx context.Context, req store.SubscribeRequest) (store.SubscribeResult, error) {
	return s.subscribe(ctx, req)
}

func (s *altered) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	return s.insert(ctx, req)
}

func (s *altered) Claim(ctx context.Context, req store.ClaimRequest) (store.ClaimResult, error) {
	return s.claim(ctx, req)
}

func (s *altered) Renew(ctx context.Context, req store.RenewRequest) (store.FencedResult, error) {
	return s.renew(ctx, req)
}

func (s *altered) Settle(ctx context.Context, req store.SettleRequest) (store.FencedResult, error) {
	return s.settle(ctx, req)
}

func (s *altered) Purge(ctx context.Context, req store.PurgeRequest) (store.PurgeResult, error) {
	return s.purge(ctx, req)
}

func harness(alter func(*altered)) storetest.Harness {
	return storetest.Harness{
		New: func(*testing.T) store.Store {
			m := memstore.New()
			s := &altered{m, m.Capabilities(), m.Insert, m.Claim, m.Renew, m.Settle, m.Purge, m.Subscribe}
			alter(s)
			return s
		},
		Begin: func(_ *testing.T, s store.Store) storetest.Tx {
			tx := s.(*altered).Begin()
			return storetest.Tx{Tx: tx, Commit: tx.Commit, Rollback: tx.Rollback}
		},
	}
}

func TestOnlyTheRequiredMethods(t *testing.T) {
	t.Parallel()
	h := harness(func(s *altered) {
		s.caps = store.Capabilities{}
		alterMessages(s, func(m *store.Message) { m.Tenant = "" }) // only Sharing asks for it
	})
	h.Begin = nil
	storetest.Run(t, h)
}

// runGroups runs the cases whose names match the pattern.
func runGroups(t *testing.T, pattern string, h storetest.Harness) {
	groups, newStore := regexp.MustCompile(pattern), h.New
	h.New = func(t *testing.T) store.Store {
		if !groups.MatchString(t.Name()) {
			t.Skip("another test runs this case")
		}
		return newStore(t)
	}
	storetest.Run(t, h)
}

// optionalGroups leaves out those that TestOnlyTheRequiredMethods runs in full.
const optionalGroups = `/[^/]+/(Scheduler|Leaser|Wakeups|Transactions|CompleteInTx|Keys|LatestOnly|Periodic|Admin|DeadLetters|Fleet|Backlog|Retention|Holder|Sharing|Limits|Holds|Probes|` +
	`Isolation|Expiry|Broadcasts|Debouncer|Batches|BatchCompleter|History|Inspector|Cancel|RunNow|Erase|Backfill|Cancellation)/`

// No case may lean on a capability that it does not ask for.
func TestEachCapabilityAlone(t *testing.T) {
	if testing.Short() {
		t.Skip("-short runs the suite without capabilities and with all of them, but not with each alone")
	}
	t.Parallel()
	for name, only := range map[string]func(store.Capabilities) store.Capabilities{
		"Scheduler": func(c store.Capabilities) store.Capabilities { return store.Capabilities{Scheduler: c.Scheduler} },
		"Leaser":    func(c store.Capabilities) store.Capabilities { return store.Capabilities{Leaser: c.Leaser} },
		"Keys":      func(c store.Capabilities) store.Capabilities { return store.Capabilities{Keys: c.Keys} },
		"Periodic":  func(c store.Capabilities) store.Capabilities { return store.Capabilities{Periodic: c.Periodic} },
		"Admin":     func(c store.Capabilities) store.Capabilities { return store.Capabilities{Admin: c.Admin} },
		"Fleet":     func(c store.Capabilities) store.Capabilities { return store.Capabilities{Fleet: c.Fleet} },
		"Sharing":   func(c store.Capabilities) store.Capabilities { return store.Capabilities{Sharing: c.Sharing} },
		"Holds":     func(c store.Capabilities) store.Capabilities { return store.Capabilities{Holds: c.Holds} },
		"HoldsWithSharing": func(c store.Capabilities) store.Capabilities {
			return store.Capabilities{Holds: c.Holds, Sharing: c.Sharing}
		},
		"Expiry":     func(c store.Capabilities) store.Capabilities { return store.Capabilities{Expiry: c.Expiry} },
		"Broadcasts": func(c store.Capabilities) store.Capabilities { return store.Capabilities{Broadcasts: c.Broadcasts} },
		"History":    func(c store.Capabilities) store.Capabilities { return store.Capabilities{History: c.History} },
		"Debouncer": func(c store.Capabilities) store.Capabilities {
			return store.Capabilities{Debouncer: c.Debouncer, Keys: c.Keys}
		},
		"BatchCompleter": func(c store.Capabilities) store.Capabilities {
			return store.Capabilities{BatchCompleter: c.BatchCompleter, Transactions: c.Transactions, Scheduler: c.Scheduler}
		},
		"Inspector": func(c store.Capabilities) store.Capabilities {
			return store.Capabilities{Inspector: c.Inspector, Admin: c.Admin}
		},
		"Operator": func(c store.Capabilities) store.Capabilities {
			return store.Capabilities{Operator: c.Operator, Holds: c.Holds}
		},
		"FleetWithKeys": func(c store.Capabilities) store.Capabilities { return store.Capabilities{Fleet: c.Fleet, Keys: c.Keys} },
		"Transactions": func(c store.Capabilities) store.Capabilities {
			return store.Capabilities{Transactions: alteredTransactions{c.Transactions, func(w store.TxWriter) store.TxWriter { return unscheduled{w} }}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			runGroups(t, optionalGroups, harness(func(s *altered) { s.caps = only(s.caps) }))
		})
	}
}

type alteredTransactions struct {
	store.Transactions
	wrap func(store.TxWriter) store.TxWriter
}

func (a alteredTransactions) Bind(tx store.Tx) (store.TxWriter, error) {
	w, err := a.Transactions.Bind(tx)
	return a.wrap(w), err
}

// unscheduled is the writer of a store without a Scheduler.
type unscheduled struct{ store.TxWriter }

func (unscheduled) Schedule(context.Context, store.ScheduleRequest) (store.Placement, error) {
	return store.Placement{}, errors.ErrUnsupported
}

func (unscheduled) Cancel(context.Context, string) (bool, error) { return false, errors.ErrUnsupported }

const brokenVariable = "STORETEST_BROKEN_STORE"

func TestBrokenStoresFail(t *testing.T) {
	t.Parallel()
	for _, b := range slices.Concat(brokenStores, brokenFleets, brokenShares, brokenHolds, brokenWhenCut, brokenFeatures, brokenLocks) {
		t.Run(b.name, func(t *testing.T) { mustFail(t, harness(b.alter), b.failsIn, "") })
	}
}

// mustFail requires each of the cases in failsIn to fail, and to say this among other things.
// A failing test cannot be undone, so the store meets each case in a process of its own.
func mustFail(t *testing.T, h storetest.Harness, failsIn, says string) {
	if testing.Short() {
		t.Skip("-short leaves out the tests that start a process for each case")
	}
	if os.Getenv(brokenVariable) == t.Name() {
		storetest.Run(t, h)
		return
	}
	t.Parallel()
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	for _, rule := range strings.Fields(failsIn) {
		name := t.Name() + "/" + rule
		cmd := exec.CommandContext(t.Context(), self, "-test.run=^"+strings.ReplaceAll(name, "/", "$/^")+"$")
		cmd.Env = append(os.Environ(), brokenVariable+"="+t.Name())
		out, err := cmd.CombinedOutput()
		missing := func(part string) bool { return !strings.Contains(string(out), part) }
		if err == nil || slices.ContainsFunc([]string{"--- FAIL: " + name + " ", "rule: ", " but: ", says}, missing) {
			t.Errorf("%s did not report the breach: %v\n%s", rule, err, out)
		} else {
			t.Logf("%s", out)
		}
	}
}
