package main

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/msgfluxtest"
	"github.com/msgflux-go/msgflux/store"
)

var teapot = Order{ID: "8812", Item: "teapot", Card: "visa"}

// fakeBook has a transaction but no table.
type fakeBook struct {
	store     *memstore.Store
	commitErr error
}

func (b fakeBook) save(_ context.Context, _ Order, _ string, also func(store.Tx) error) error {
	tx := b.store.Begin()
	defer func() { _ = tx.Rollback() }()
	if err := errors.Join(also(tx), b.commitErr); err != nil {
		return err
	}
	return tx.Commit()
}

// testShop is a shop that counts what it reports.
type testShop struct {
	shop
	mu     sync.Mutex
	events map[string]int
}

func (s *testShop) record(_, event string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events[event]++
}

func (s *testShop) want(t *testing.T, times int, event string) {
	t.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.events[event] != times {
		t.Errorf("%q happened %d times, want %d", event, s.events[event], times)
	}
}

func (s *testShop) mustPlace(t *testing.T, o Order) {
	t.Helper()
	if err := s.place(t.Context(), o); err != nil {
		t.Fatal(err)
	}
}

func openShop(t *testing.T) (*testShop, *msgfluxtest.Harness) {
	s := &testShop{shop: shop{charge: pretendGateway, remindAfter: 72 * time.Hour}, events: map[string]int{}}
	s.report = s.record

	h := msgfluxtest.New(t)
	s.bus, s.orders = h.Bus, fakeBook{store: h.Store}
	if err := s.register(); err != nil {
		t.Fatal(err)
	}
	h.Start()
	return s, h
}

func TestAnOrderIsPaidAndShipped(t *testing.T) {
	s, h := openShop(t)
	s.mustPlace(t, teapot)
	h.RunUntilIdle()

	if paid := msgfluxtest.Published[OrderPaid](h); !slices.Equal(paid, []OrderPaid{{teapot}}) {
		t.Errorf("paid: %v", paid)
	}
	s.want(t, 1, "shipping sent it and set a reminder")
}

func TestAReminderComesAfterThreeDays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, h := openShop(t)
		s.mustPlace(t, teapot)
		h.RunUntilIdle()

		time.Sleep(72*time.Hour - time.Second)
		h.RunUntilIdle()
		s.want(t, 0, "reminders asked for a review")

		time.Sleep(time.Second)
		h.RunUntilIdle()
		s.want(t, 1, "reminders asked for a review")
	})
}

func TestAReviewCancelsTheReminder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, h := openShop(t)
		s.mustPlace(t, teapot)
		h.RunUntilIdle()
		if waiting := msgfluxtest.Scheduled[ReviewReminder](h); len(waiting) != 1 {
			t.Fatalf("reminders: %v", waiting)
		}

		if cancelled, err := s.reviewed(t.Context(), teapot.ID); !cancelled || err != nil {
			t.Fatalf("cancelled: %v, error: %v", cancelled, err)
		}
		time.Sleep(96 * time.Hour)
		h.RunUntilIdle()
		s.want(t, 0, "reminders asked for a review")
	})
}

func TestADeclinedCardIsADeadLetter(t *testing.T) {
	s, h := openShop(t)
	s.mustPlace(t, Order{ID: "8813", Item: "samovar", Card: "declined"})
	h.RunUntilIdle()

	dead := msgfluxtest.DeadLetters[OrderPlaced](h)
	if len(dead) != 1 || dead[0].Consumer != "billing" || dead[0].Attempts != 1 {
		t.Errorf("dead letters: %+v", dead)
	}
}

func TestAnOrderDeliveredTwiceShipsOnce(t *testing.T) {
	s, h := openShop(t)
	h.DeliverTwice()
	s.mustPlace(t, teapot)
	h.RunUntilIdle()

	s.want(t, 2, "billing charged the card") // which the gateway does once for each order
	s.want(t, 1, "shipping sent it and set a reminder")
}

func TestAnOrderThatIsNotSavedIsNotBilled(t *testing.T) {
	s, h := openShop(t)
	s.orders = fakeBook{store: h.Store, commitErr: errors.New("the disk is full")}
	if err := s.place(t.Context(), teapot); err == nil {
		t.Fatal("the order was placed")
	}
	h.RunUntilIdle()

	s.want(t, 0, "billing charged the card")
	s.want(t, 0, "analytics counted it")
}
