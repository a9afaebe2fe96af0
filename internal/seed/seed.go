// Package seed puts messages into every state through the Store contract alone,
// for the tests and examples of the operator's tools. It panics if the store
// fails, since examples have no test to fail.
package seed

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Store fills the store that it holds.
type Store struct{ store.Store }

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(fmt.Errorf("seed: %w", err))
	}
}

func subscriptions(consumer string, types []string) []store.Subscription {
	subs := make([]store.Subscription, len(types))
	for i, t := range types {
		subs[i] = store.Subscription{Consumer: consumer, Type: t}
	}
	return subs
}

// Route subscribes a consumer to types.
func (s Store) Route(consumer string, types ...string) {
	must(s.Subscribe(context.Background(), store.SubscribeRequest{Add: subscriptions(consumer, types)}))
}

// Serve announces that a process handles the types for the next hour.
func (s Store) Serve(process, consumer string, types ...string) {
	check(s.Capabilities().Admin.Announce(context.Background(),
		store.AnnounceRequest{Process: process, Serves: subscriptions(consumer, types), Duration: time.Hour}))
}

// Order sets what keys mean to a consumer.
func (s Store) Order(consumer string, order store.Order) {
	check(s.Capabilities().Keys.SetOrders(context.Background(), map[string]store.Order{consumer: order}))
}

// Message makes a message that is published now.
func Message(id, msgType, key, payload string) store.Message {
	return store.Message{ID: id, Type: msgType, Key: key, Payload: []byte(payload), PublishedAt: time.Now().Truncate(time.Microsecond)}
}

// Numbered makes n messages whose ids are the prefix and a number from 0.
func Numbered(prefix, msgType string, n int) []store.Message {
	msgs := make([]store.Message, n)
	for i := range msgs {
		msgs[i] = Message(fmt.Sprint(prefix, i), msgType, "", "{}")
	}
	return msgs
}

// Publish inserts messages.
func (s Store) Publish(msgs ...store.Message) {
	must(s.Insert(context.Background(), store.InsertRequest{Messages: msgs}))
}

// Schedule stores a message for later.
func (s Store) Schedule(msg store.Message, at time.Time) {
	must(s.Capabilities().Scheduler.Schedule(context.Background(), store.ScheduleRequest{Message: msg, At: at.Truncate(time.Microsecond)}))
}

// Take leases up to n of a consumer's due deliveries for an hour.
func (s Store) Take(consumer, msgType string, n int) []store.Delivery {
	var taken []store.Delivery
	for more := true; more && len(taken) < n; {
		res := must(s.Claim(context.Background(), store.ClaimRequest{
			Token: 1 + rand.Int64N(1<<62), Duration: time.Hour,
			Wants: []store.Want{{Consumer: consumer, Types: []string{msgType}, Limit: n - len(taken), MaxBytes: 64 << 20}},
		}))
		taken, more = append(taken, res.Deliveries...), len(res.More) > 0
	}
	return taken
}

// Complete finishes leased deliveries.
func (s Store) Complete(taken []store.Delivery) {
	s.settle(taken, store.Outcome{Action: store.Complete})
}

// Fail makes leased deliveries due again after the delay.
func (s Store) Fail(taken []store.Delivery, cause string, delay time.Duration) {
	s.settle(taken, store.Outcome{Action: store.Fail, Error: cause, Delay: delay})
}

// Bury makes dead letters of leased deliveries.
func (s Store) Bury(taken []store.Delivery, cause string) {
	s.settle(taken, store.Outcome{Action: store.Bury, Error: cause})
}

func (s Store) settle(taken []store.Delivery, outcome store.Outcome) {
	if len(taken) == 0 {
		return
	}
	outcomes := make([]store.Outcome, len(taken))
	for i, d := range taken {
		outcome.Lease, outcome.Counts = d.Lease, d.Counts
		outcome.Counts.Attempts++
		outcomes[i] = outcome
	}
	must(s.Settle(context.Background(), store.SettleRequest{Outcomes: outcomes}))
}

// Dead publishes messages of one type and has a consumer, which must have
// nothing else due, give them up.
func (s Store) Dead(consumer, cause string, msgs ...store.Message) {
	s.Publish(msgs...)
	s.Bury(s.Take(consumer, msgs[0].Type, len(msgs)), cause)
}

// Word spells a number in letters, to make errors that differ in their cause.
func Word(n int) string {
	return strings.Map(func(digit rune) rune { return digit - '0' + 'g' }, strconv.Itoa(n))
}

// Record reports what a process has done for a consumer over the last minute.
func (s Store) Record(consumer string, tally store.Tally) {
	check(s.Capabilities().History.Record(context.Background(), store.RecordRequest{Tallies: map[string]store.Tally{consumer: tally}, Ago: 30 * time.Second}))
}

// Broadcast subscribes a consumer to the broadcasts of types.
func (s Store) Broadcast(consumer string, types ...string) {
	must(s.Subscribe(context.Background(), store.SubscribeRequest{AddBroadcast: subscriptions(consumer, types)}))
}

// Define records a periodic message.
func (s Store) Define(name, msgType, spec string) {
	must(s.Capabilities().Periodic.Define(context.Background(), store.DefineRequest{Name: name, Spec: spec, Type: msgType}))
}

// Keyed is [Numbered], with one key for all.
func Keyed(prefix, msgType, key string, n int) []store.Message {
	msgs := Numbered(prefix, msgType, n)
	for i := range msgs {
		msgs[i].Key = key
	}
	return msgs
}

// Altered returns st with some of its capabilities changed.
func Altered(st store.Store, alter func(*store.Capabilities)) store.Store {
	caps := st.Capabilities()
	alter(&caps)
	return altered{st, &caps}
}

type altered struct {
	store.Store
	caps *store.Capabilities
}

func (a altered) Capabilities() store.Capabilities { return *a.caps }
