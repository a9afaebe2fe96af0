package deque

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAgreesWithASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var d Deque[int]
	var model []int
	for step := 1; step < 5000; step++ {
		got, want := 0, 0
		switch op := random.IntN(9); {
		case op < 3:
			d.PushBack(step)
			model = append(model, step)
		case op < 5:
			d.PushFront(step)
			model = slices.Insert(model, 0, step)
		case len(model) == 0:
			got = d.PopFront() + d.PopBack()
		case op < 7:
			got, want, model = d.PopFront(), model[0], model[1:]
		default:
			got, want, model = d.PopBack(), model[len(model)-1], model[:len(model)-1]
		}
		if got != want || d.Len() != len(model) {
			t.Fatalf("step %d: got %d with %d left, want %d with %d", step, got, d.Len(), want, len(model))
		}
	}
}
