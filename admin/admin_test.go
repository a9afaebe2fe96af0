package admin_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/internal/wakeup"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// wakeLog records wake-ups, and reports that they failed.
type wakeLog struct {
	store.Wakeups
	woken []string
}

func (w *wakeLog) Notify(_ context.Context, consumers []string) error {
	w.woken = append(w.woken, consumers...)
	return errors.New("no connection")
}

type fixture struct {
	seed.Store
	*admin.Client
	*wakeLog
}

func setUp(t *testing.T) fixture {
	t.Helper()
	f := fixture{Store: seed.Store{Store: memstore.New()}, wakeLog: new(wakeLog)}
	f.Route("billing", "Order")
	f.Client = clientOf(t, f.Store, func(c *store.Capabilities) { c.Wakeups = f.wakeLog })
	return f
}

func clientOf(t *testing.T, st store.Store, alter func(*store.Capabilities)) *admin.Client {
	t.Helper()
	client, err := admin.New(seed.Altered(st, alter))
	wantErr(t, err, nil)
	return client
}

func wantErr(t *testing.T, err, kind error, parts ...string) {
	t.Helper()
	if !errors.Is(err, kind) {
		t.Fatalf("error is %v, want %v", err, kind)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("error %q lacks %q", err, part)
		}
	}
}

func wantList(t *testing.T, what string, got []string, want ...string) {
	t.Helper()
	if !slices.Equal(got, want) {
		t.Errorf("%s: got %q, want %q", what, got, want)
	}
}

func (f fixture) due(consumer string) (ids []string) {
	for _, d := range f.Take(consumer, "Order", 10000) {
		ids = append(ids, d.Message.ID)
	}
	return ids
}

func TestMissingCapabilities(t *testing.T) {
	_, err := admin.New(seed.Altered(memstore.New(), func(c *store.Capabilities) { c.Admin = nil }))
	wantErr(t, err, errors.ErrUnsupported)
	_, err = admin.New(nil)
	wantErr(t, err, admin.ErrInvalid)

	bare := clientOf(t, setUp(t).Store, func(c *store.Capabilities) { *c = store.Capabilities{Admin: c.Admin} })
	wantErr(t, bare.CancelScheduled(t.Context(), "x"), errors.ErrUnsupported)
	wantErr(t, bare.Resume(t.Context(), "billing"), nil)
	wantErr(t, bare.ResumeTenant(t.Context(), "billing", "acme"), errors.ErrUnsupported, "Holds")
}

type silent struct{ store.Admin }

func (silent) Consumers(ctx context.Context) ([]store.ConsumerStatus, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestASilentStoreIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := clientOf(t, memstore.New(), func(c *store.Capabilities) { c.Admin = silent{} }).Consumers(t.Context())
		wantErr(t, err, context.DeadlineExceeded, "admin: list consumers")
	})
}

func TestPauseAndResume(t *testing.T) {
	f := setUp(t)
	f.Publish(seed.Numbered("m", "Order", 1)...)
	wantErr(t, f.Pause(t.Context(), "billing"), nil)
	wantList(t, "due while paused", f.due("billing"))
	wantErr(t, f.Resume(t.Context(), "billing"), nil)
	wantList(t, "due once resumed", f.due("billing"), "m0")
	wantList(t, "woken", f.woken, wakeup.Check, "billing")

	f.Route("email", "Order")
	wantErr(t, f.Pause(t.Context(), "biling"), admin.ErrNotFound, `"biling"`, `"billing", "email"`)
	wantErr(t, f.Resume(t.Context(), ""), admin.ErrInvalid)
}

func TestUnsubscribe(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.Route("billing", "Refund")
	f.Route("email", "Refund")
	f.Serve("pod", "billing", "Order")
	f.Publish(append(seed.Numbered("o", "Order", 2), seed.Numbered("r", "Refund", 2500)...)...)

	_, err := f.Unsubscribe(ctx, admin.UnsubscribeRequest{Consumer: "billing"}, nil)
	wantErr(t, err, admin.ErrServed, `"Order"`)
	_, err = f.Unsubscribe(ctx, admin.UnsubscribeRequest{Consumer: "billing", Type: "Refnud"}, nil)
	wantErr(t, err, admin.ErrNotFound, `"Order", "Refund"`)

	var reported int64
	n, err := f.Unsubscribe(ctx, admin.UnsubscribeRequest{Consumer: "billing", Type: "Refund"}, func(n int64) { reported = n })
	if err != nil || n != 2500 || reported != n {
		t.Fatalf("the unserved type: discarded %d, reported %d, %v; want 2500", n, reported, err)
	}
	if n, err = f.Unsubscribe(ctx, admin.UnsubscribeRequest{Consumer: "billing", Force: true}, nil); err != nil || n != 2 {
		t.Fatalf("forced: discarded %d, %v; want 2", n, err)
	}
	left, err := f.Consumers(ctx)
	if err != nil || len(left) != 1 || left[0].Name != "email" || left[0].Pending != 2500 {
		t.Errorf("left: %+v, %v; want email with all its work", left, err)
	}
}

func TestFind(t *testing.T) {
	f := setUp(t)
	f.Publish(seed.Message("8812", "Order", "8812", "1"), seed.Message("b", "Order", "8812", "2"),
		seed.Message("c", "Order", "8812", "3"), seed.Message(" c", "Order", "", "4"))
	f.Complete(f.Take("billing", "Order", 10))
	for _, c := range []struct {
		query admin.Query
		want  []string
		more  bool
	}{
		{admin.Query{ID: "8812"}, []string{"8812"}, false},
		{admin.Query{Key: "8812", Limit: 3}, []string{"c", "b", "8812"}, false},
		{admin.Query{ID: "8812", Key: "8812"}, []string{"8812", "c", "b"}, false},
		{admin.Query{ID: "8812", Key: "8812", Limit: 2}, []string{"8812", "c"}, true},
		{admin.Query{ID: "b\n"}, []string{"b"}, false},
		{admin.Query{ID: " c"}, []string{" c"}, false},
	} {
		msgs, more, err := f.Find(t.Context(), c.query)
		var ids []string
		for _, m := range msgs {
			ids = append(ids, m.ID)
		}
		if err != nil || more != c.more || !slices.Equal(ids, c.want) {
			t.Errorf("Find(%+v) = %q, %v, %v; want %q, %v", c.query, ids, more, err, c.want, c.more)
		}
	}
	for query, kind := range map[admin.Query]error{
		{ID: "nobody"}: admin.ErrNotFound, {ID: " "}: admin.ErrNotFound, {}: admin.ErrInvalid, {Key: "\x00"}: admin.ErrInvalid,
		{ID: strings.Repeat("x", 256)}: admin.ErrInvalid, {ID: "b", Limit: 101}: admin.ErrInvalid,
	} {
		_, _, err := f.Find(t.Context(), query)
		wantErr(t, err, kind)
	}
}

func TestFindDecodesWhatItCan(t *testing.T) {
	f := setUp(t)
	good := seed.Message("good", "Order", "", "")
	good.Payload, good.Encoding, _ = codec.Pack([]byte(`{"n":1}`), 0)
	good.Headers, _ = codec.PackHeaders(map[string]string{"tenant": "eu"})
	cut := good
	cut.ID, cut.Payload, cut.Headers = "cut", good.Payload[:10], []byte("{")
	f.Publish(good, cut, seed.Message("text", "Order", "", "hello"))
	find := func(id string) admin.Message {
		msgs, _, err := f.Find(t.Context(), admin.Query{ID: id})
		wantErr(t, err, nil)
		return msgs[0]
	}

	if m := find("good"); string(m.Payload) != `{"n":1}` || m.PayloadErr != nil || m.Headers["tenant"] != "eu" {
		t.Errorf("good: %+v", m)
	}
	if m := find("cut"); m.PayloadErr == nil || m.HeadersErr == nil || len(m.Payload) != 10 || len(m.Deliveries) != 1 {
		t.Errorf("cut: %+v", m)
	}
	clear(find("text").Payload)
	if m := find("text"); m.PayloadErr == nil || string(m.Payload) != "hello" {
		t.Errorf("text: %+v", m)
	}
}

func TestSchedules(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	at := time.Now().Add(time.Hour)
	for _, msg := range seed.Numbered("s:", "Order", 5) {
		f.Schedule(msg, at)
	}
	f.Publish(seed.Numbered("sent", "Order", 1)...)

	wantErr(t, f.CancelScheduled(ctx, "s:1"), nil)
	wantErr(t, f.CancelScheduled(ctx, "s:1"), admin.ErrNotFound, "cancelled already")
	wantErr(t, f.CancelScheduled(ctx, "sent0"), admin.ErrNotFound, "gone to its consumers")
	wantErr(t, f.CancelScheduled(ctx, "other"), admin.ErrNotFound, "no schedule has")

	first, next, err := f.Schedules(ctx, "Order", admin.Page{Limit: 2})
	wantErr(t, err, nil)
	second, end, err := f.Schedules(ctx, "", admin.Page{Limit: 2, Cursor: next})
	wantErr(t, err, nil)
	var got []string
	for _, s := range append(first, second...) {
		got = append(got, s.ID)
	}
	wantList(t, "pages, then the last cursor", append(got, end), "s:0", "s:2", "s:3", "s:4", "")

	_, _, err = f.Schedules(ctx, "order", admin.Page{})
	wantErr(t, err, admin.ErrNotFound, `"Order"`)
	_, _, err = f.DeadLetters(ctx, admin.DeadFilter{}, admin.Page{Cursor: next})
	wantErr(t, err, admin.ErrInvalid, "cursor")
}
