package admin_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

// dead lists dead letters two at a time.
func (f fixture) dead(t *testing.T, filter admin.DeadFilter) (names []string) {
	t.Helper()
	for page := (admin.Page{Limit: 2}); ; {
		letters, next, err := f.DeadLetters(t.Context(), filter, page)
		wantErr(t, err, nil)
		for _, letter := range letters {
			names = append(names, letter.Ref.Consumer+"/"+letter.ID)
		}
		if page.Cursor = next; next == "" {
			return names
		}
	}
}

func TestFiltersAndPages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setUp(t)
		f.Route("email", "Mail")
		f.Dead("billing", "100% down", seed.Numbered("a", "Order", 3)...)
		time.Sleep(time.Hour)
		f.Dead("email", "bounced", seed.Numbered("b", "Mail", 2)...)
		for filter, want := range map[admin.DeadFilter]string{
			{}:                                "billing/a0 billing/a1 billing/a2 email/b0 email/b1",
			{Consumer: "email", All: true}:    "email/b0 email/b1",
			{Type: "Mail", ID: "b1"}:          "email/b1",
			{ErrorContains: "%"}:              "billing/a0 billing/a1 billing/a2",
			{Since: time.Now()}:               "email/b0 email/b1",
			{Until: time.Now(), Type: "Mail"}: "",
		} {
			want := strings.Fields(want)
			wantList(t, fmt.Sprintf("%+v", filter), f.dead(t, filter), want...)
			if n, _, err := f.CountDead(t.Context(), filter); err != nil || int(n) != len(want) {
				t.Errorf("CountDead(%+v) = %d, %v; want %d", filter, n, err, len(want))
			}
		}
	})
}

func TestBadRequestsChangeNothing(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.Dead("billing", "down", seed.Numbered("a", "Order", 1)...)
	for filter, kind := range map[admin.DeadFilter]error{
		{}:                      admin.ErrInvalid,
		{ErrorContains: "\xff"}: admin.ErrInvalid,
		{Since: time.Now(), Until: time.Unix(9, 0)}: admin.ErrInvalid,
		{Until: time.Unix(1<<40, 0)}:                admin.ErrInvalid,
		{Consumer: "Billing"}:                       admin.ErrNotFound,
		{Consumer: "billing", Type: "Mail"}:         admin.ErrNotFound,
		{Group: "0123456789ab"}:                     admin.ErrNotFound,
	} {
		_, err := f.Replay(ctx, filter, nil)
		wantErr(t, err, kind)
		_, err = f.Discard(ctx, filter, nil)
		wantErr(t, err, kind)
	}
	for _, page := range []admin.Page{{Limit: -1}, {Limit: 1001}, {Cursor: "!"}, {Cursor: "ZDE6"}} {
		_, _, err := f.DeadLetters(ctx, admin.DeadFilter{}, page)
		wantErr(t, err, admin.ErrInvalid)
	}
	wantList(t, "dead", f.dead(t, admin.DeadFilter{}), "billing/a0")
}

func TestAGroupIsItsWholeError(t *testing.T) {
	f := setUp(t)
	f.Dead("billing", "timeout", seed.Numbered("a", "Order", 1)...)
	f.Dead("billing", "timeout at the bank", seed.Numbered("b", "Order", 1100)...)
	f.Dead("billing", "timeout", seed.Numbered("c", "Order", 2)...)

	if groups, more, err := f.DeadGroups(t.Context(), admin.DeadFilter{}, 1); err != nil || len(groups) != 1 || !more {
		t.Fatalf("limited to one: %+v, %v, %v", groups, more, err)
	}
	groups, more, err := f.DeadGroups(t.Context(), admin.DeadFilter{}, 2)
	if err != nil || len(groups) != 2 || more || groups[1].Count != 3 {
		t.Fatalf("groups: %+v, %v, %v", groups, more, err)
	}
	small := admin.DeadFilter{Group: groups[1].ID}
	wantList(t, "listed", f.dead(t, small), "billing/a0", "billing/c0", "billing/c1")
	_, err = f.Replay(t.Context(), small, nil)
	wantErr(t, err, nil)
	wantList(t, "replayed", f.due("billing"), "a0", "c0", "c1")
}

func TestReplayKeepsOrderAndConsumer(t *testing.T) {
	f := setUp(t)
	f.Route("email", "Order")
	msgs := seed.Numbered("m", "Order", 1200)
	f.Publish(msgs...)
	f.Bury(f.Take("email", "Order", 1200), "bounced")
	var want []string
	for i, d := range f.Take("billing", "Order", 1200) {
		f.Bury([]store.Delivery{d}, "no order "+seed.Word(i)) // more groups than one read returns
		want = append(want, msgs[i].ID)
	}

	var reports []string
	n, err := f.Replay(t.Context(), admin.DeadFilter{Consumer: "billing"}, func(done, total int64) {
		reports = append(reports, fmt.Sprint(done, "/", total))
	})
	if err != nil || n != 1200 {
		t.Fatalf("replayed %d, %v", n, err)
	}
	wantList(t, "progress", reports, "500/1200", "1000/1200", "1200/1200")
	wantList(t, "woken", f.woken, "billing", "billing", "billing")
	wantList(t, "billing", f.due("billing"), want...)
	wantList(t, "email", f.due("email"))
}

func TestReplayEndsWhileMessagesKeepDying(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := setUp(t)
		f.Dead("billing", "down", seed.Numbered("m", "Order", 1000)...)
		n, err := f.Replay(t.Context(), admin.DeadFilter{All: true}, func(done, _ int64) {
			if done > 1000 {
				t.Fatal("it went on to messages that died after it began")
			}
			time.Sleep(time.Second)
			f.Publish(seed.Numbered(fmt.Sprint("new", done, "-"), "Order", 600)...)
			f.Bury(f.Take("billing", "Order", 10000), "down")
		})
		if err != nil || n != 1000 {
			t.Errorf("replayed %d, %v; want 1000", n, err)
		}
	})
}

func TestAnInterruptedDiscardCanBeContinued(t *testing.T) {
	f := setUp(t)
	f.Dead("billing", "down", seed.Numbered("m", "Order", 700)...)
	ctx, cancel := context.WithCancel(t.Context())
	first, err := f.Discard(ctx, admin.DeadFilter{All: true}, func(int64, int64) { cancel() })
	wantErr(t, err, context.Canceled)
	rest, err := f.Discard(t.Context(), admin.DeadFilter{All: true}, nil)
	if err != nil || first != 500 || rest != 200 {
		t.Errorf("discarded %d, then %d, %v; want 500, then 200", first, rest, err)
	}
	wantList(t, "due", f.due("billing"))
}

func TestDiscardFreesAnOrderedKey(t *testing.T) {
	f := setUp(t)
	f.Order("billing", store.Ordered)
	f.Dead("billing", "down", seed.Message("first", "Order", "k", "1"), seed.Message("second", "Order", "k", "2"))
	_, err := f.Discard(t.Context(), admin.DeadFilter{ID: "first"}, nil)
	wantErr(t, err, nil)
	wantList(t, "woken", f.woken, "billing")
	wantList(t, "due", f.due("billing"), "second")
}
