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
