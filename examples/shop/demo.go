package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/admin"
)

var (
	errTimeout = errors.New("the gateway timed out")
	errOutage  = errors.New("the gateway is down")
)

// pretendGateway takes any card but "declined", and "flaky" at the second try.
func pretendGateway(ctx context.Context, o Order) error {
	d, _ := msgflux.DeliveryFromContext(ctx)
	switch {
	case strings.EqualFold(o.Card, "declined"):
		return errDeclined
	case strings.EqualFold(o.Card, "flaky") && d.Attempt == 1:
		return errTimeout
	}
	return nil
}

// demo is a customer of the shop. It prints only what it has seen happen, and after
// its first disappointment does nothing more.
type demo struct {
	ctx    context.Context
	out    io.Writer
	events sync.Map // of event
	url    string
	ops    *admin.Client
	err    error
}

type event struct{ order, text string }

// demonstrate runs the service twice on one database, and returns an error if
// anything that it is meant to show does not happen before ctx ends.
func demonstrate(ctx context.Context, s service, out io.Writer) error {
	d := &demo{ctx: ctx, out: out}
	s.log = slog.New(slog.DiscardHandler)
	s.report = func(order, text string) { d.events.Store(event{order, text}, nil) }

	first := s
	first.remindAfter = 72 * time.Hour
	first.charge = func(ctx context.Context, o Order) error {
		if o.Card == "amex" {
			return errOutage
		}
		return s.charge(ctx, o)
	}
	var stranded string
	if err := d.visit(first, func() { stranded = d.beforeRestart() }); err != nil {
		return err
	}
	d.say("restart", "the shop has stopped, and starts again on the same database")

	s.remindAfter = time.Second
	return d.visit(s, func() {
		d.expect("survived", stranded, "billing charged the card")
		d.expect("chained", stranded, "shipping sent it and set a reminder")
		d.expect("scheduled", stranded, "reminders asked for a review")
	})
}

func (d *demo) beforeRestart() (stranded string) {
	id := d.order("teapot", "visa")
	d.expect("at most once", id, "analytics counted it")
	d.expect("at least once", id, "billing charged the card")
	d.expect("chained", id, "shipping sent it and set a reminder")
	d.post("/orders/"+id+"/review", "", http.StatusNoContent)
	d.say("cancelled", "the customer wrote a review, so the reminder is off")

	id = d.order("kettle", "flaky")
	d.expect("failed", id, "billing failed: "+errTimeout.Error())
	d.expect("retried", id, "billing charged the card")

	id = d.order("samovar", "declined")
	d.expectDeadLetter(id)

	id = d.order("strainer", "amex")
	d.expect("failed", id, "billing failed: "+errOutage.Error())
	return id
}

func (d *demo) visit(s service, script func()) error {
	return s.run(d.ctx, func(url string, ops *admin.Client) error {
		d.url, d.ops = url, ops
		script()
		return d.err
	})
}

func (d *demo) say(feature, text string) {
	if d.err == nil {
		fmt.Fprintf(d.out, "  %-14s %s\n", feature, text)
	}
}

func (d *demo) order(item, card string) string {
	id := d.post("/orders", fmt.Sprintf(`{"item": %q, "card": %q}`, item, card), http.StatusAccepted)
	if d.err == nil {
		fmt.Fprintf(d.out, "POST %s/orders: a %s, order %s\n", d.url, item, id)
	}
	return id
}

// post returns the id in the answer, if it has one.
func (d *demo) post(path, body string, want int) string {
	if d.err != nil {
		return ""
	}
	var req *http.Request
	if req, d.err = http.NewRequestWithContext(d.ctx, http.MethodPost, d.url+path, strings.NewReader(body)); d.err != nil {
		return ""
	}
	req.Close = true
	res, err := http.DefaultClient.Do(req)
	if d.err = err; err != nil {
		return ""
	}
	defer res.Body.Close()
	var answer struct{ ID, Error string }
	if res.StatusCode != http.StatusNoContent {
		d.err = json.NewDecoder(res.Body).Decode(&answer)
	}
	if res.StatusCode != want {
		d.err = fmt.Errorf("POST %s answered %s, not %d: %s", path, res.Status, want, answer.Error)
	}
	return answer.ID
}

func (d *demo) expect(feature, order, text string) {
	d.await(order, text, func() bool {
		_, seen := d.events.Load(event{order, text})
		return seen
	})
	d.say(feature, text)
}

func (d *demo) expectDeadLetter(order string) {
	var cause string
	d.await(order, "billing gave it up", func() bool {
		// After an error this is simply asked again.
		msgs, _, _ := d.ops.Find(d.ctx, admin.Query{Key: order})
		for _, m := range msgs {
			if dead, _, _ := d.ops.DeadLetters(d.ctx, admin.DeadFilter{ID: m.ID}, admin.Page{}); len(dead) > 0 {
				cause = dead[0].Failure.Error
			}
		}
		return cause != ""
	})
	d.say("dead letter", "billing gave it up: "+cause)
}

func (d *demo) await(order, what string, happened func() bool) {
	for d.err == nil && !happened() {
		select {
		case <-time.After(10 * time.Millisecond):
		case <-d.ctx.Done():
			d.err = fmt.Errorf("order %s: never saw that %s: %w", order, what, context.Cause(d.ctx))
		}
	}
}
