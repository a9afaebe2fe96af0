package dashboard

import (
	"math/rand/v2"
	"testing"
)

func TestAScaleHoldsItsValuesAndShowsTheirChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		least := float64(random.Int64N(1 << random.IntN(30)))
		most := least + float64(random.Int64N(1<<random.IntN(30)))
		s := scaleFor(least, most, 1)
		if s.low > least || s.high < most || s.low < 0 || s.high-s.low > 5*max(most-least, 1) {
			t.Fatalf("%v to %v got the scale %v", least, most, s)
		}
	}
}
