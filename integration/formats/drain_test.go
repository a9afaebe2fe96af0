package formats_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/store"
)

// stored is how each message stands in a dump: for each consumer, its state, its
// attempts and its errors.
var stored = map[string]string{
	"pending":         "plain pending 0",
	"compressed":      "compressed, plain pending 0",
	"headers":         "plain pending 0",
	"published-in-tx": "plain pending 0",
	"half-done":       "plain pending 0, second completed 1",
	"leased":          "plain processing 0",
	"lapsed":          "plain pending 0",
	"failed-due":      "plain failed 4 (try again)",
	"failed-later":    "plain failed 4 (not for ages)",
	"dead":            "plain dead 4 (it's « broken »)",
	"discarded":       "plain discarded 4 (hopeless)",
	"completed":       "plain completed 1",
	"completed-late":  "plain completed 4",
	"completed-in-tx": "plain completed 1",
	"a1":              "ordered dead 1 (holds its key)",
	"a2":              "ordered blocked 0",
	"b1":              "ordered failed 1 (try again)",
	"b2":              "ordered blocked 0",
	"b3":              "ordered blocked 0",
	"superseded":      "latest superseded 0",
	"newest":          "latest pending 0",
	"paused":          "paused pending 0",
	"scheduled-due":   "scheduled for 2020",
	"scheduled-later": "scheduled for 9000",
	"cancelled":       "cancelled",
}

// drain checks and runs all that a dump holds. From version 2 on, that includes
// the owner of a periodic name and the retention that "plain" asked for.
func drain(t *testing.T, st store.Store, version int) {
	ctx := t.Context()
	ops, err := admin.New(st)
	check(t, err)
	if got := describe(t, st); !maps.Equal(got, stored) {
		t.Fatalf("before the bus starts:\n got %q\nwant %q", got, stored)
	}

	if version >= 2 {
		state, err := st.Capabilities().Periodic.Define(ctx, store.DefineRequest{Name: "owned", Spec: "never", Type: "parcel"})
		if err != nil || state.Type != "tick" {
			t.Fatalf("the periodic name belongs to %q, want tick: %v", state.Type, err)
		}
		purge(t, st)
		if left := describe(t, st); left["completed"] == "" || left["cancelled"] == "" {
			t.Fatalf("a purge ignored the stored retention, and left only %q", left)
		}
	}

	r := &recorder{t: t, ops: ops}
	bus, err := msgflux.New(msgflux.WithStore(st), msgflux.WithPollInterval(20*time.Millisecond))
	check(t, err)
	check(t, errors.Join(
		consume[parcel](r, bus, "plain"), consume[tick](r, bus, "plain"), consume[parcel](r, bus, "second"),
		consume[step](r, bus, "ordered", msgflux.Ordered()), consume[level](r, bus, "latest", msgflux.LatestOnly()),
		consume[note](r, bus, "paused"), defineYearly(bus)))
	startBus(t, bus)
	r.expect("ordered: 1 blocked, 1 dead; paused: 1 pending; plain: 1 dead, 1 failed, 1 processing",
		"plain pending #1", "plain compressed #1 with its filler", "plain headers #1 key clé map[tenant:café]",
		"plain published-in-tx #1", "plain batch-1 #1", "plain batch-2 #1", "plain batch-3 #1", "plain half-done #1",
		"plain lapsed #1", "plain failed-due #5", "plain scheduled-due #1", "second scheduled-due #1", "plain new-year #1",
		"ordered b1 #2 key b", "ordered b2 #1 key b", "ordered b3 #1 key b", "latest newest #1 key sku")

	// What was held back runs once an operator lets it, and new messages mix with old.
	check(t, bus.Publish(ctx, step{Label: "a3"}, msgflux.WithKey("a")))
	check(t, bus.Publish(ctx, parcel{Label: "new"}))
	check(t, bus.Publish(ctx, parcel{Label: "leased"}, msgflux.WithID("leased")))
	if err := bus.Publish(ctx, parcel{Label: "another"}, msgflux.WithID("leased")); !errors.Is(err, msgflux.ErrDuplicate) {
		t.Fatalf("another message under a stored id gave %v, want ErrDuplicate", err)
	}
	check(t, ops.Resume(ctx, "paused"))
	_, err = ops.Replay(ctx, admin.DeadFilter{All: true}, nil)
	check(t, err)
	r.expect("plain: 1 failed, 1 processing",
		"plain dead #5", "paused paused #1", "plain new #1", "second new #1",
		"ordered a1 #2 key a", "ordered a2 #1 key a", "ordered a3 #1 key a")
	check(t, bus.Shutdown(ctx))
	r.expect("plain: 1 failed, 1 processing")

	none := map[string]store.Terms{"plain": {}, "second": {}, "ordered": {}, "latest": {}, "paused": {}}
	_, err = st.Capabilities().Fleet.Declare(ctx, store.DeclareRequest{Process: "keeps nothing", Asks: none, Duration: time.Minute})
	check(t, err)
	purge(t, st)
	if got, want := slices.Sorted(maps.Keys(describe(t, st))), []string{"failed-later", "leased", "scheduled-later"}; !slices.Equal(got, want) {
		t.Errorf("a purge left %q, want %q", got, want)
	}
}

func purge(t *testing.T, st store.Store) {
	for req, more := (store.PurgeRequest{Limit: 1000}), true; more; {
		res, err := st.Purge(t.Context(), req)
		check(t, err)
		req.Cursor, more = res.Cursor, res.More
	}
}

// describe looks up the messages of stored, and words them as it does.
func describe(t *testing.T, st store.Store) map[string]string {
	all := map[string]string{}
	for id := range stored {
		found, err := st.Capabilities().Admin.Find(t.Context(), store.FindRequest{ID: id, Limit: 1})
		check(t, err)
		for _, m := range found {
			var parts []string
			switch {
			case m.Cancelled:
				parts = append(parts, "cancelled")
			case !m.ScheduledFor.IsZero():
				parts = append(parts, fmt.Sprint("scheduled for ", m.ScheduledFor.UTC().Year()))
			case m.Message.Encoding == codec.Brotli:
				parts = append(parts, "compressed")
			}
			for _, d := range m.Deliveries {
				part := fmt.Sprint(d.Consumer, " ", d.State, " ", d.Attempts)
				for _, e := range d.Errors {
					part += " (" + e.Error + ")"
				}
				parts = append(parts, part)
			}
			all[id] = strings.Join(parts, ", ")
		}
	}
	return all
}

// recorder notes handler calls.
type recorder struct {
	t     *testing.T
	ops   *admin.Client
	mu    sync.Mutex
	calls []string
}

func consume[T parcel | step | level | note | tick](r *recorder, bus *msgflux.Bus, name string, opts ...msgflux.ConsumerOption) error {
	return msgflux.Register(bus, name, msgflux.AtLeastOnce, func(ctx context.Context, msg T) error {
		d, _ := msgflux.DeliveryFromContext(ctx)
		b := body(msg)
		call := fmt.Sprintf("%s %s #%d", name, b.Label, d.Attempt)
		if d.Key != "" {
			call += " key " + d.Key
		}
		if len(d.Headers) > 0 {
			call += fmt.Sprint(" ", d.Headers)
		}
		if b.Filler == filler {
			call += " with its filler"
		}
		if _, old := stored[b.Label]; old && (d.ID != b.Label || d.PublishedAt.Year() != 2020) {
			call += fmt.Sprint(" as ", d.ID, " of ", d.PublishedAt)
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.calls = append(r.calls, call)
		return nil
	}, opts...)
}

// expect waits until the store holds just the given unfinished work. The calls
// since the last expect must then be exactly these, "ordered"'s in this order.
func (r *recorder) expect(unfinished string, want ...string) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		r.mu.Lock()
		calls := slices.Clone(r.calls)
		r.mu.Unlock()
		left := r.unfinished()
		if left == unfinished && len(calls) >= len(want) {
			break
		}
		if time.Now().After(deadline) {
			r.t.Fatalf("unfinished:\n got %s\nwant %s\ncalls:\n got %q\nwant %q", left, unfinished, calls, want)
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	for _, calls := range [][]string{r.calls, want} {
		slices.SortStableFunc(calls, func(a, b string) int { return strings.Compare(rank(a), rank(b)) })
	}
	if !slices.Equal(r.calls, want) {
		r.t.Fatalf("calls:\n got %q\nwant %q", r.calls, want)
	}
	r.calls = nil
}

// rank sorts calls, but leaves those whose order matters as they came.
func rank(call string) string {
	if strings.HasPrefix(call, "ordered ") {
		return ""
	}
	return call
}

func (r *recorder) unfinished() string {
	consumers, err := r.ops.Consumers(r.t.Context())
	check(r.t, err)
	var all []string
	for _, c := range consumers {
		var counts []string
		for state, n := range map[store.State]int64{
			store.Pending: c.Pending, store.Blocked: c.Blocked, store.Processing: c.Processing, store.Failed: c.Failed, store.DeadLettered: c.Dead,
		} {
			if n > 0 {
				counts = append(counts, fmt.Sprint(n, " ", state))
			}
		}
		if slices.Sort(counts); len(counts) > 0 {
			all = append(all, c.Name+": "+strings.Join(counts, ", "))
		}
	}
	return strings.Join(all, "; ")
}
