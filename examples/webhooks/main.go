// Webhooks sends webhooks for several customers, on SQLite in a temporary folder. Their
// endpoints are a server of its own on a loopback port, and two of them fail for a while.
//
//	go run ./examples/webhooks
//
// sender.go is the part to read and copy from. The other files only demonstrate it.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net/http/httptest"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/sqlitestore"
)

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()

	p := &partner{endpoints: map[string]tally{}}
	server := httptest.NewServer(p)
	defer server.Close()
	dir, err := os.MkdirTemp("", "msgflux-webhooks-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	st, err := sqlitestore.Open(ctx, filepath.Join(dir, "webhooks.db"))
	if err != nil {
		return err
	}
	defer st.Close()
	ops, err := admin.New(st)
	if err != nil {
		return err
	}

	// The log would tell of each hold and dead letter too.
	bus, err := msgflux.New(msgflux.WithStore(st), msgflux.WithLogger(slog.New(slog.DiscardHandler)))
	if err != nil {
		return err
	}
	s := sender{client: server.Client(), endpoint: func(customer string) string { return server.URL + "/" + customer }}
	if err := s.register(bus); err != nil {
		return err
	}
	if err := bus.Start(ctx); err != nil {
		return err
	}
	err = demonstrate(ctx, bus, ops, p)
	return errors.Join(err, bus.Shutdown(ctx))
}

// traffic is published in this order, so everybody else comes after acme's backlog.
var traffic = []struct {
	customer string
	webhooks int
}{{"acme", 800}, {"globex", 5}, {"initech", 50}, {"hooli", 50}}

// demonstrate publishes the traffic, and prints what the store and the endpoints see of it.
func demonstrate(ctx context.Context, bus *msgflux.Bus, ops *admin.Client, p *partner) error {
	began := time.Now()
	say := func(customer, format string, args ...any) {
		fmt.Printf("%4.1fs  %-8s %s\n", time.Since(began).Seconds(), customer, fmt.Sprintf(format, args...))
	}
	for _, t := range traffic {
		if err := msgflux.PublishBatch(ctx, bus, slices.Repeat([]Webhook{{t.customer, `{"event": "paid"}`}}, t.webhooks)); err != nil {
			return err
		}
		say(t.customer, "%d webhooks published", t.webhooks)
	}
	if err := bus.Publish(ctx, Webhook{"globex", badBody}); err != nil {
		return err
	}

	held, done := map[string]bool{}, map[string]bool{}
	for buried := 0; len(done) < len(traffic) || buried == 0; time.Sleep(50 * time.Millisecond) {
		holds, _, err := ops.HeldTenants(ctx, consumer, "", admin.Page{})
		if err != nil {
			return err
		}
		for _, h := range holds {
			if customer := h.Scope.Tenant; !held[customer] {
				held[customer] = true
				say(customer, "on hold: %s", h.Error)
			}
		}

		dead, _, err := ops.DeadLetters(ctx, admin.DeadFilter{Consumer: consumer}, admin.Page{})
		if err != nil {
			return err
		}
		for ; buried < len(dead); buried++ {
			say("", "a dead letter: %s", dead[buried].Failure.Error)
		}

		for _, t := range traffic {
			if seen := p.seen(t.customer); seen.accepted >= t.webhooks && !done[t.customer] {
				done[t.customer] = true
				say(t.customer, "all %d delivered; calls refused: %d", seen.accepted, seen.refused)
			}
		}
	}
	return nil
}
