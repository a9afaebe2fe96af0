// Command encryption keeps messages encrypted in the store, and changes the key while one of
// them is waiting.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
)

// CardAdded is a message that should not be readable in the database or in its backups.
type CardAdded struct{ Holder, Number string }

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	keys, checked := new(memoryKeys), make(chan CardAdded)
	keys.rotate("2026-01")
	bus, err := msgflux.New(msgflux.WithStore(memstore.New()), msgflux.WithCodec(encrypted{keys}))
	if err != nil {
		return err
	}
	check := func(_ context.Context, c CardAdded) error { checked <- c; return nil }
	if err := errors.Join(msgflux.Register(bus, "fraud-check", msgflux.AtLeastOnce, check), bus.Start(ctx)); err != nil {
		return err
	}

	if _, err := bus.Schedule(ctx, CardAdded{"under the old key", "4242"}, time.Now().Add(time.Second)); err != nil {
		return err
	}
	keys.rotate("2026-02")
	if err := bus.Publish(ctx, CardAdded{"under the new key", "4444"}); err != nil {
		return err
	}
	for range 2 {
		fmt.Println("checked a card that was stored", (<-checked).Holder)
	}
	return bus.Shutdown(ctx)
}

// memoryKeys stands in for a key service. It keeps old keys, since stored messages need them.
type memoryKeys struct {
	mu      sync.Mutex
	current string
	byID    map[string][]byte
}

func (k *memoryKeys) rotate(id string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.byID == nil {
		k.byID = map[string][]byte{}
	}
	k.current, k.byID[id] = id, make([]byte, 32)
	rand.Read(k.byID[id])
}

func (k *memoryKeys) Current(context.Context) (string, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.current, nil
}

func (k *memoryKeys) Key(_ context.Context, id string) ([]byte, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if key := k.byID[id]; key != nil {
		return key, nil
	}
	return nil, errors.New("no such key")
}
