package main

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/msgfluxtest"
	"github.com/msgflux-go/msgflux/store"
)

func Example() {
	main()
	// Output:
	// checked a card that was stored under the new key
	// checked a card that was stored under the old key
}

type flakyKeys struct {
	memoryKeys
	down atomic.Bool
}

func (k *flakyKeys) Key(ctx context.Context, id string) ([]byte, error) {
	if k.down.Load() {
		return nil, errors.New("the key service is down")
	}
	return k.memoryKeys.Key(ctx, id)
}

func TestAnOutageOfTheKeyServiceLosesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		keys, checked := new(flakyKeys), new(atomic.Int64)
		keys.rotate("first")
		h := msgfluxtest.New(t, msgflux.WithCodec(encrypted{keys}))
		if err := msgflux.Register(h.Bus, "c", msgflux.AtLeastOnce, func(context.Context, CardAdded) error { checked.Add(1); return nil }); err != nil {
			t.Fatal(err)
		}
		h.Start()
		card := CardAdded{"Ada", "4242424242424242"}
		id, err := h.Bus.Schedule(t.Context(), card, time.Now().Add(time.Second))
		if err != nil {
			t.Fatal(err)
		}
		found, err := h.Store.Capabilities().Admin.Find(t.Context(), store.FindRequest{ID: id, Limit: 1})
		if err != nil || bytes.Contains(found[0].Message.Payload, []byte(card.Number)) {
			t.Fatalf("the store has %+v, and the error is %v", found, err)
		}
		if got := msgfluxtest.Scheduled[CardAdded](h)[0].Message; got != card {
			t.Errorf("the harness read %v", got)
		}

		keys.down.Store(true)
		time.Sleep(time.Hour)
		keys.down.Store(false)
		h.RunUntilIdle()
		time.Sleep(time.Minute)
		if checked.Load() != 1 {
			t.Errorf("the handler ran %d times", checked.Load())
		}
	})
}
