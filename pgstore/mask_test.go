package pgstore

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAMaskNamesExactlyTheNumbersPutInIt(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	sets := [][]int64{{64}, {127}, {64, 127}, {math.MaxInt64}}
	for range 500 {
		block := random.Int64N(1<<40) * blockSize
		set := column(random.Perm(blockSize)[:1+random.IntN(blockSize)], func(n int) int64 { return block + int64(n) })
		sets = append(sets, slices.Sorted(slices.Values(set)))
	}
	for _, set := range sets {
		block, mask := blockOf(set[0]), int64(0)
		for _, seq := range set {
			mask |= bitOf(seq)
			if blockOf(seq) != block {
				t.Fatalf("%d is not in the block of %d", seq, set[0])
			}
		}
		if got := slices.Collect(seqsOf(block, mask)); !slices.Equal(got, set) {
			t.Fatalf("the mask of %d names %d", set, got)
		}
		if first, last := firstOf(block, mask), lastOf(block, mask); first != set[0] || last != set[len(set)-1] {
			t.Fatalf("the mask of %d runs from %d to %d", set, first, last)
		}
	}
}
