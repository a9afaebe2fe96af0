package admin_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/store"
)

func TestASearchByKeyIsPagedToItsEnd(t *testing.T) {
	f := setUp(t)
	f.Publish(append(seed.Keyed("m", "Order", "m1", 4), seed.Message("other", "Order", "", "{}"))...)
	for _, msg := range seed.Keyed("s", "Order", "m1", 3) {
		f.Schedule(msg, time.Now().Add(time.Hour))
	}
	for _, c := range []*admin.Client{f.Client, clientOf(t, f.Store, func(c *store.Capabilities) { c.Inspector = nil })} {
		for limit := 1; limit <= 4; limit++ {
			var ids []string
			for q, more := (admin.Query{ID: "m1", Key: "m1", Limit: limit}), true; more; {
				msgs, again, err := c.Find(t.Context(), q)
				wantErr(t, err, nil)
				for _, m := range msgs {
					ids, q.Cursor, more = append(ids, m.ID), m.Cursor, again
				}
			}
			slices.Sort(ids[1:4]) // the order of schedules is the store's own
			wantList(t, fmt.Sprint("pages of ", limit), ids, "m1", "s0", "s1", "s2", "m3", "m2", "m0")
		}
	}
	_, _, err := f.Find(t.Context(), admin.Query{Key: "m1", Cursor: "x"})
	wantErr(t, err, admin.ErrInvalid, "cursor")
}

func names(open []store.OpenDelivery) (all []string) {
	for _, d := range open {
		all = append(all, fmt.Sprint(d.Ref.Consumer, "/", d.ID, " ", d.State, " ", d.Failure.Error))
	}
	return all
}

func TestDeliveriesAndWhatIsFirstInLine(t *testing.T) {
	f, ctx := setUp(t), t.Context()
	f.Order("billing", store.Ordered)
	f.Route("email", "Order")
	f.Dead("billing", "declined", seed.Keyed("m", "Order", "k", 3)...)
	f.Complete(f.Take("email", "Order", 1))
	f.Fail(f.Take("email", "Order", 2), "bounced", time.Hour)

	filter := admin.DeliveryFilter{Consumer: "email", State: store.Failed}
	first, next, err := f.Deliveries(ctx, filter, admin.Page{Limit: 1})
	wantErr(t, err, nil)
	second, end, err := f.Deliveries(ctx, filter, admin.Page{Limit: 1, Cursor: next})
	wantErr(t, err, nil)
	wantList(t, "pages, then the last cursor", append(names(append(first, second...)), end), "email/m1 failed bounced", "email/m2 failed bounced", "")

	ahead, err := f.FirstInLine(ctx, "k")
	wantErr(t, err, nil)
	wantList(t, "first in line", names(ahead), "billing/m0 dead declined", "email/m1 failed bounced")

	for filter, kind := range map[admin.DeliveryFilter]error{
		{}: admin.ErrInvalid, {Consumer: "biling"}: admin.ErrNotFound, {Key: "k", State: store.Completed}: admin.ErrInvalid,
	} {
		_, _, err := f.Deliveries(ctx, filter, admin.Page{})
		wantErr(t, err, kind)
	}
	wantErr(t, last(f.Tenants(ctx, "biling", 0)), admin.ErrNotFound)
}

func TestPeriodicsTellTheirNextRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, midnight := setUp(t), time.Now()
		f.Define("hourly\thash", "Order", "0 * * * *")
		f.Define("missed", "Order", "*/10 * * * *")
		f.Define("odd", "Order", "from a later release")
		time.Sleep(65 * time.Minute)
		_, err := f.Capabilities().Periodic.Fire(t.Context(), store.FireRequest{Name: "hourly\thash", Due: midnight.Add(time.Hour), Message: seed.Message("p", "Order", "", "{}")})
		wantErr(t, err, nil)
		list, err := f.Periodics(t.Context())
		wantErr(t, err, nil)
		var got []string
		for _, p := range list {
			got = append(got, fmt.Sprint(p.Name, p.Last.UTC().Format(" 15:04"), p.Next.UTC().Format(" 15:04 "), p.Overdue))
		}
		wantList(t, "periodics", got, "hourly 01:00 02:00 false", "missed 00:00 01:00 true", "odd 00:00 00:00 false")
	})
}

func TestACodecsPayloadIsNotTakenForJSON(t *testing.T) {
	f := setUp(t)
	msg := seed.Message("m", "Order", "", "")
	msg.Payload, msg.Encoding = codec.Name("proto", []byte("123"), codec.Plain)
	f.Publish(msg)
	msgs, _, err := f.Find(t.Context(), admin.Query{ID: "m"})
	if err != nil || msgs[0].Codec != "proto" || msgs[0].Size != 3 || msgs[0].PayloadErr == nil {
		t.Errorf("got %+v, %v", msgs, err)
	}
}

// sampling estimates its groups from a sample, which has missed the latest deaths.
type sampling struct{ store.Admin }

func (s sampling) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	groups, err := s.Admin.DeadGroups(ctx, req)
	for i := range groups {
		groups[i].Estimated, groups[i].Last = true, groups[i].First
	}
	return groups, err
}

func TestAGroupIsReplayedByItsCauseAndWhole(t *testing.T) {
	for _, history := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			f := setUp(t)
			for i, text := range []string{"order 17: HTTP 503", "order 18: HTTP 404", "order 19: HTTP 503"} {
				f.Dead("billing", text, seed.Message(fmt.Sprint("m", i), "Order", "", "{}"))
				time.Sleep(time.Second)
			}
			c := clientOf(t, f.Store, func(c *store.Capabilities) {
				if c.Admin = (sampling{c.Admin}); !history {
					c.History = nil
				}
			})
			groups, _, err := c.DeadGroups(t.Context(), admin.DeadFilter{}, 0)
			wantErr(t, err, nil)
			wantErr(t, last(c.Replay(t.Context(), admin.DeadFilter{Group: groups[0].ID}, nil)), nil)
			wantList(t, "replayed", f.due("billing"), "m0", "m2")
		})
	}
}
