package admin_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/store"
)

func TestCancelMovesALineOn(t *testing.T) {
	f := setUp(t)
	f.Order("billing", store.Ordered)
	f.Route("email", "Order")
	f.Publish(seed.Keyed("m", "Order", "k", 2)...)
	wantErr(t, f.Cancel(t.Context(), "m0", "billing"), nil)
	wantList(t, "woken", f.woken, wakeup.Check, "billing")
	wantList(t, "billing", f.due("billing"), "m1")
	wantList(t, "email", f.due("email"), "m0", "m1")

	f.woken = nil
	wantErr(t, f.Cancel(t.Context(), "m1", ""), nil)
	wantList(t, "woken for running handlers", f.woken, wakeup.Check)
}

func TestRunNow(t *testing.T) {
	f := setUp(t)
	f.retrying(1)
	f.Schedule(seed.Message("later", "Order", "", "{}"), time.Now().Add(time.Hour))
	for _, id := range []string{"retry0", "later"} {
		f.woken = nil
		wantErr(t, f.RunNow(t.Context(), id, ""), nil)
		wantList(t, "woken", f.woken, "billing")
		wantList(t, "due", f.due("billing"), id)
		wantErr(t, f.RunNow(t.Context(), id, "billing"), admin.ErrWrongState, "is running")
	}
}

func TestAnActionSaysWhyItDoesNotApply(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.Route("email", "Mail")
	f.dying()
	f.Publish(seed.Numbered("done", "Order", 1)...)
	f.Complete(f.Take("billing", "Order", 1))
	for _, msg := range seed.Numbered("s", "Order", 2) {
		f.Schedule(msg, time.Now().Add(time.Hour))
	}
	wantErr(t, f.Cancel(ctx, "s0", ""), nil)
	for _, c := range []struct {
		id, consumer, words string
		kind                error
	}{
		{"", "", "id is empty", admin.ErrInvalid},
		{"nobody", "", `no message has the id "nobody"`, admin.ErrNotFound},
		{"done0", "biling", `no consumer "biling"`, admin.ErrNotFound},
		{"done0", "email", `did not go to consumer "email"`, admin.ErrNotFound},
		{"done0", "", `already ended as completed for "billing"`, admin.ErrWrongState},
		{"dead0", "billing", "is a dead letter", admin.ErrWrongState},
		{"s0", "", "cancelled already", admin.ErrWrongState},
		{"s1", "billing", "name no consumer", admin.ErrWrongState},
	} {
		wantErr(t, f.Cancel(ctx, c.id, c.consumer), c.kind, c.words)
		wantErr(t, f.RunNow(ctx, c.id, c.consumer), c.kind, c.words)
	}
	wantList(t, "woken", f.woken)
}

func TestErase(t *testing.T) {
	f := setUp(t)
	f.Order("billing", store.Ordered)
	f.Dead("billing", "down", seed.Keyed("m", "Order", "k", 700)...)
	n, err := f.Erase(t.Context(), admin.EraseRequest{ID: "m0"}, nil)
	if err != nil || n != 1 {
		t.Fatalf("by id: %d, %v", n, err)
	}
	wantList(t, "woken", f.woken, wakeup.Check, "billing")
	wantList(t, "due", f.due("billing"), "m1")

	ctx, stop := context.WithCancel(t.Context())
	var reports []string
	progress := func(done, total int64) { reports = append(reports, fmt.Sprint(done, "/", total)); stop() }
	first, err := f.Erase(ctx, admin.EraseRequest{Key: "k"}, progress)
	wantErr(t, err, context.Canceled)
	rest, err := f.Erase(t.Context(), admin.EraseRequest{Key: "k"}, progress)
	wantErr(t, err, nil)
	wantList(t, "progress, then the totals", append(reports, fmt.Sprint(first, rest)), "500/699", "199/199", "500 199")

	for req, kind := range map[admin.EraseRequest]error{{Key: "k"}: nil, {ID: "m1"}: admin.ErrNotFound, {}: admin.ErrInvalid, {ID: "a", Key: "b"}: admin.ErrInvalid} {
		_, err := f.Erase(t.Context(), req, nil)
		wantErr(t, err, kind)
	}
}

func TestAStoppedBackfillContinuesWithoutRepeats(t *testing.T) {
	f := setUp(t)
	f.Publish(seed.Numbered("m", "Order", 2100)...)
	f.Route("search", "Order")
	req := admin.BackfillRequest{Consumer: "search"}
	ctx, stop := context.WithCancel(t.Context())
	var reports []string
	progress := func(done, total int64) { reports = append(reports, fmt.Sprint(done, "/", total)); stop() }

	first, next, err := f.Backfill(ctx, req, progress)
	wantErr(t, err, context.Canceled)
	f.Complete(f.Take("search", "Order", 2100))
	_, _, err = f.Backfill(t.Context(), admin.BackfillRequest{Consumer: "billing", Cursor: next}, nil)
	wantErr(t, err, admin.ErrInvalid, "cursor")
	req.Cursor = next
	if _, same, _ := f.Backfill(ctx, req, nil); same != next {
		t.Errorf("a call that did nothing gave the cursor %q for %q", same, next)
	}
	rest, end, err := f.Backfill(t.Context(), req, progress)
	if due := f.due("search"); err != nil || first != 2000 || rest != 100 || end != "" || len(due) != 100 || due[0] != "m2000" {
		t.Errorf("queued %d and %d, next %q, %v; due: %q", first, rest, end, err, due)
	}
	wantList(t, "progress", reports, "2000/2100", "2100/2100")
	wantList(t, "woken", f.woken, "search", "search")
}

func TestBackfillRefusals(t *testing.T) {
	f := setUp(t)
	f.Broadcast("cache", "Order")
	for req, kind := range map[admin.BackfillRequest]error{
		{}: admin.ErrInvalid, {Consumer: "biling"}: admin.ErrNotFound, {Consumer: "billing", Type: "Mail"}: admin.ErrNotFound,
		{Consumer: "cache"}: admin.ErrInvalid, {Consumer: "billing", Cursor: "x"}: admin.ErrInvalid,
		{Consumer: "billing", Since: time.Now(), Until: time.Unix(9, 0)}: admin.ErrInvalid,
	} {
		_, _, err := f.Backfill(t.Context(), req, nil)
		wantErr(t, err, kind)
	}
}

func TestABroadcastSubscriptionCanBeEndedButNotPaused(t *testing.T) {
	f := setUp(t)
	f.Broadcast("cache", "Order")
	wantErr(t, f.Pause(t.Context(), "cache"), admin.ErrInvalid, "only broadcasts")
	_, err := f.Unsubscribe(t.Context(), admin.UnsubscribeRequest{Consumer: "cache", Type: "Order"}, nil)
	wantErr(t, err, nil)
	_, err = f.Consumer(t.Context(), "cache")
	wantErr(t, err, admin.ErrNotFound)
}

func last[T any](_ T, err error) error { return err }

func TestAStoreWithoutTheNewerCapabilities(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.retrying(1)
	f.Schedule(seed.Message("later", "Order", "", "{}"), time.Now().Add(time.Hour))
	c := clientOf(t, f.Store, func(c *store.Capabilities) { c.History, c.Inspector, c.Operator = nil, nil, nil })
	_, _, backfill := c.Backfill(ctx, admin.BackfillRequest{Consumer: "billing"}, nil)
	_, _, byCause := c.DeadLetters(ctx, admin.DeadFilter{Cause: "down"}, admin.Page{})
	for _, err := range []error{
		c.Cancel(ctx, "retry0", ""), c.RunNow(ctx, "retry0", ""), last(c.Erase(ctx, admin.EraseRequest{ID: "retry0"}, nil)), backfill, byCause,
		last(c.History(ctx, "", time.Hour)), last(c.FirstInLine(ctx, "k")), last(c.Tenants(ctx, "billing", 0)),
		last(c.Periodics(ctx)), last(c.Processes(ctx)), last(c.CountSchedules(ctx, "")),
	} {
		wantErr(t, err, errors.ErrUnsupported, "lacks the")
	}
	wantErr(t, c.Cancel(ctx, "later", ""), nil)
}
