package human

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

func TestTheWordsThatScriptsKnowComeFirst(t *testing.T) {
	h := admin.Health{ConsumerStatus: store.ConsumerStatus{Types: []store.TypeStatus{{Name: "Order"}}}}
	add := func(trouble admin.Trouble) func() { return func() { h.Troubles = append(h.Troubles, trouble) } }
	for _, step := range []struct {
		worsen func()
		want   Condition
	}{
		{func() {}, "ok"}, {add(admin.Dying), "dying"}, {add(admin.Behind), "behind"}, {add(admin.Held), "held"},
		{add(admin.Unserved), "unserved"}, {func() { h.Paused = true }, "paused"}, {func() { h.Types = nil }, "unsubscribed"},
	} {
		if step.worsen(); ConditionOf(h) != step.want {
			t.Errorf("%+v is %s, want %s", h, ConditionOf(h), step.want)
		}
	}
}

func TestWordingOfRatesAndOutlooks(t *testing.T) {
	outlook := func(pending int64, due time.Duration, flow admin.Flow) string {
		return Outlook(admin.Health{ConsumerStatus: store.ConsumerStatus{Pending: pending, OldestDue: due}, Flow: flow})
	}
	for _, c := range [][2]string{
		{Rate(0), "0/s"}, {Rate(0.05), "3/min"}, {Rate(0.99), "59/min"}, {Rate(2.54), "2.5/s"}, {Rate(9.96), "10/s"}, {Rate(1234.5), "1,235/s"},
		{Span(1500 * time.Millisecond), "1.5s"}, {Span(Mean(0.5, 20)), "25ms"},
		{outlook(0, 0, admin.Flow{}), "clear"},
		{outlook(9, time.Millisecond, admin.Flow{Known: true, Growth: 1}), "keeping up"},
		{outlook(9, time.Hour, admin.Flow{Known: true, Growth: -1, ClearIn: 9 * time.Second}), "clear in 9s"},
		{outlook(9, time.Hour, admin.Flow{Known: true, Growth: 2}), "growing by 2/s"},
		{outlook(9, time.Hour, admin.Flow{Known: true}), "not shrinking"},
		{outlook(9, time.Hour, admin.Flow{}), "no trend yet"},
		{DeadLetters(100_000), "100,000 dead letters"}, {DeadLetters(100_001), "about 100,001 dead letters"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %q, want %q", c[0], c[1])
		}
	}
}

func TestAFailureIsWordedPlainlyAndOnce(t *testing.T) {
	refused := &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	for want, err := range map[string]error{
		"cannot be reached": errors.Join(refused, refused), "in time": context.DeadlineExceeded,
		"migrated": fmt.Errorf("no table: %w", store.ErrRejected), "reported an error": errors.New("disk full"),
	} {
		if summary, detail := Failure(err); !strings.Contains(summary, want) || detail == "" || strings.Count(detail, "refused") > 1 {
			t.Errorf("%v gave %q and %q", err, summary, detail)
		}
	}
}
