package msgfluxtest_test

import (
	"context"
	"encoding/json"
	"errors"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/msgfluxtest"
)

func TestPublishedHoldsOnlyWhatWasAccepted(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t, msgflux.WithCompression(0))
		check(t, msgflux.Register(h.Bus, "a", msgflux.AtLeastOnce, ignore[ping]))
		check(t, msgflux.Register(h.Bus, "b", msgflux.AtMostOnce, ignore[pong]))
		h.Start()
		h.Publish(ping{1}, msgflux.WithID("one"))
		h.Publish(ping{1}, msgflux.WithID("one"))
		equal(t, errors.Is(h.Bus.Publish(t.Context(), ping{2}, msgflux.WithID("one")), msgflux.ErrDuplicate), true)
		h.Publish(&pong{3})
		undone, kept := h.Store.Begin(), h.Store.Begin()
		h.Publish(ping{4}, msgflux.InTx(undone))
		h.Publish(ping{5}, msgflux.InTx(kept))
		check(t, errors.Join(undone.Rollback(), kept.Commit()))
		h.RunUntilIdle()

		equal(t, msgfluxtest.Published[ping](h), []ping{{1}, {5}})
		equal(t, msgfluxtest.Published[*pong](h), []*pong{{3}})
	})
}

func TestScheduledHoldsOnlyWhatWaits(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		check(t, msgflux.Register(h.Bus, "a", msgflux.AtLeastOnce, ignore[ping]))
		check(t, msgflux.Register(h.Bus, "a", msgflux.AtLeastOnce, ignore[pong]))
		h.Start()
		now := time.Now().UTC().Truncate(time.Second)
		for id, hours := range map[string]int{"late": 2, "soon": 1, "due": 0, "cancelled": 3} {
			_, err := h.Bus.Schedule(t.Context(), ping{hours}, now.Add(time.Duration(hours)*time.Hour), msgflux.WithID(id))
			check(t, err)
		}
		_, err := h.Bus.CancelScheduled(t.Context(), "cancelled")
		check(t, err)
		h.RunUntilIdle()

		equal(t, msgfluxtest.Scheduled[ping](h), []msgfluxtest.Schedule[ping]{
			{ID: "soon", At: now.Add(time.Hour), Message: ping{1}},
			{ID: "late", At: now.Add(2 * time.Hour), Message: ping{2}},
		})
		equal(t, msgfluxtest.Scheduled[pong](h), nil)
	})
}

func TestDroppedAndDeadLetters(t *testing.T) {
	onBothClocks(t, func(t *testing.T) {
		h := msgfluxtest.New(t)
		broken := errors.New("broken")
		fail := func(context.Context, ping) error { return broken }
		check(t, msgflux.Register(h.Bus, "durable", msgflux.AtLeastOnce, fail))
		check(t, msgflux.Register(h.Bus, "memory", msgflux.AtMostOnce, fail,
			msgflux.WithDropHandler(func(context.Context, msgflux.Drop) {})))
		h.Start()
		h.Publish(ping{1}, msgflux.WithID("one"))
		h.RunUntilIdle()

		equal(t, msgfluxtest.Dropped[ping](h), []msgfluxtest.Drop[ping]{
			{ID: "one", Consumer: "memory", Message: ping{1}, Reason: msgflux.DroppedFailed, Err: broken},
		})
		equal(t, msgfluxtest.DeadLetters[ping](h), []msgfluxtest.DeadLetter[ping]{
			{ID: "one", Consumer: "durable", Message: ping{1}, Attempts: 16, Error: "broken"},
		})
		equal(t, msgfluxtest.Dropped[pong](h), nil)
	})
}

// garbled is encoded as something that it cannot be decoded from.
type garbled struct{ A, B int }

func (garbled) MarshalJSON() ([]byte, error) { return []byte(`{"A":1,"B":"two"}`), nil }

func (g *garbled) UnmarshalJSON(data []byte) error {
	return json.Unmarshal(data, (*struct{ A, B int })(g))
}

func TestLossesThatDoNotDecodeCanBeExpected(t *testing.T) {
	h := msgfluxtest.New(t)
	check(t, msgflux.Register(h.Bus, "durable", msgflux.AtLeastOnce, ignore[garbled]))
	check(t, msgflux.Register(h.Bus, "memory", msgflux.AtMostOnce, ignore[garbled]))
	h.Start()
	h.Publish(garbled{1, 2})
	h.RunUntilIdle()

	dead, drops := msgfluxtest.DeadLetters[garbled](h), msgfluxtest.Dropped[garbled](h)
	if len(dead) != 1 || dead[0].Message != (garbled{}) || dead[0].Error == "" {
		t.Errorf("got the dead letters %+v, want one with an error and a zero Message", dead)
	}
	if len(drops) != 1 || drops[0].Message != (garbled{}) || drops[0].Err == nil {
		t.Errorf("got the drops %+v, want one with an error and a zero Message", drops)
	}
}
