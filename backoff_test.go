package msgflux

import (
	"math"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
)

func FuzzRedeliveryDelay(f *testing.F) {
	f.Add(int64(time.Second), 1)
	f.Add(int64(1), math.MaxInt)
	f.Add(int64(0), 5)
	f.Add(int64(maxDuration), 100)
	f.Add(int64(time.Minute), -1)
	f.Fuzz(func(t *testing.T, nanos int64, n int) {
		first := time.Duration(nanos)
		if first < 0 || first > maxDuration {
			t.Skip("WithRedelivery refuses it")
		}
		limit := max(first, dispatch.MaxBackoff)
		nominal := min(float64(first)*math.Pow(2, float64(min(max(n, 1), 64)-1)), float64(limit))
		if d := redeliveryDelay(first, n); d < 0 || d > limit || math.Abs(float64(d)-nominal) > nominal*0.2001+1 {
			t.Fatalf("redelivery %d from %v waits %v, want about %v", n, first, d, time.Duration(nominal))
		}
	})
}
