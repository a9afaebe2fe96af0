package prefetch

import (
	"testing"
	"time"
)

func TestOnlyQuickHandlersFetchForMoreThanAFewClaims(t *testing.T) {
	const ms, quick, slow = time.Millisecond, 10 * time.Microsecond, 10 * time.Millisecond
	for _, c := range []struct{ claim, dispatch, want time.Duration }{
		{2 * ms, quick, 32 * ms},
		{20 * ms, slow, 60 * ms},
		{20 * ms, quick, 120 * ms},
		{50 * ms, quick, 200 * ms},
	} {
		if got := fairReach(c.claim, c.dispatch); got != c.want {
			t.Errorf("claims of %v and dispatches of %v reach %v, want %v", c.claim, c.dispatch, got, c.want)
		}
	}
}

func TestAShortReachFollowsTheRateFromTheStart(t *testing.T) {
	var m turnoverMeter
	start := time.Now()
	for i := range 500 {
		m.record(start.Add(time.Duration(i)*100*time.Microsecond), time.Microsecond)
	}
	if got := m.turnover(start.Add(50*time.Millisecond), 25*time.Millisecond, 32); got != 250 {
		t.Errorf("500 dispatches in 50 ms gave %d for the next 25 ms", got)
	}
}

type ownedItem struct{ tenant string }

func (i *ownedItem) Tenant() string { return i.tenant }
func (*ownedItem) Release()         {}

func TestCallsCountAgainstTheirTenantOnceSlotsAreScarce(t *testing.T) {
	roomy := true
	o := newFairOrder(func() bool { return roomy })
	for range 5 {
		o.PushBack(&ownedItem{"a"})
		o.PushBack(&ownedItem{"b"})
	}
	// start takes n items. Those of b end at once, and those of a go on running.
	var running []Item
	start := func(n int) (tenants string) {
		for range n {
			item := o.PopFront()
			if tenants += item.Tenant(); item.Tenant() == "b" {
				o.ended(item, time.Now(), 32)
			} else {
				running = append(running, item)
			}
		}
		return tenants
	}
	if got := start(4); got != "abab" {
		t.Errorf("with slots to spare the order was %s, want them in turn", got)
	}
	roomy = false
	if got := start(6); got != "bbbaaa" {
		t.Errorf("with few slots the order was %s, want b first, which has none running", got)
	}
	for _, item := range running {
		o.ended(item, time.Now(), 32)
	}
	if len(o.tenants)+len(o.uncounted) > 0 {
		t.Errorf("%d tenants and %d calls are left over", len(o.tenants), len(o.uncounted))
	}
}
