package main

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

type messageJSON struct {
	ID           string            `json:"id"`
	Type         string            `json:"type"`
	Key          string            `json:"key"`
	Tenant       string            `json:"tenant"`
	PublishedAt  time.Time         `json:"published_at"`
	ScheduledFor *time.Time        `json:"scheduled_for"`
	Cancelled    bool              `json:"cancelled"`
	Headers      map[string]string `json:"headers"`
	HeadersError string            `json:"headers_error"`
	Payload      json.RawMessage   `json:"payload"`
	PayloadError string            `json:"payload_error"`
	PayloadBytes []byte            `json:"payload_base64"`
	Deliveries   []deliveryJSON    `json:"deliveries"`
}

type deliveryJSON struct {
	Consumer string        `json:"consumer"`
	State    store.State   `json:"state"`
	Attempts int           `json:"attempts"`
	RetryAt  *time.Time    `json:"retry_at"`
	Errors   []failureJSON `json:"errors"`
}

type failureJSON struct {
	At    time.Time `json:"at"`
	Error string    `json:"error"`
}

func messageToJSON(m admin.Message) messageJSON {
	out := messageJSON{
		ID: m.ID, Type: m.Type, Key: m.Key, Tenant: m.Tenant, PublishedAt: m.PublishedAt.UTC(),
		ScheduledFor: optionalTime(m.ScheduledFor), Cancelled: m.Cancelled, Headers: map[string]string{}, Payload: human.AsSent(m.Payload),
		Deliveries: mapped(m.Deliveries, func(d store.DeliveryStatus) deliveryJSON {
			errs := mapped(d.Errors, func(f store.Failure) failureJSON { return failureJSON{f.At.UTC(), f.Error} })
			return deliveryJSON{d.Consumer, d.State, d.Attempts, optionalTime(d.Due), errs}
		}),
	}
	maps.Copy(out.Headers, m.Headers)
	if m.HeadersErr != nil {
		out.HeadersError = m.HeadersErr.Error()
	}
	if m.PayloadErr != nil {
		out.Payload, out.PayloadBytes, out.PayloadError = nil, m.Payload, m.PayloadErr.Error()
	}
	return out
}

func (in *invocation) show(ctx context.Context) error {
	if _, err := in.subject("id or key", in.filter.ID+in.key); err != nil {
		return err
	}
	msgs, more, err := in.client.Find(ctx, admin.Query{ID: cmp.Or(in.arg, in.filter.ID), Key: cmp.Or(in.arg, in.key), Limit: in.page.Limit})
	if err != nil {
		return err
	}
	if !in.showCredentials {
		for i := range msgs {
			msgs[i].Headers = human.Headers(msgs[i].Headers)
		}
	}
	if in.json {
		return writeJSON(in.out, struct {
			Messages []messageJSON `json:"messages"`
			More     bool          `json:"more"`
		}{mapped(msgs, messageToJSON), more})
	}
	for i, m := range msgs {
		if i > 0 {
			in.out.linef("%s", strings.Repeat("-", 72))
		}
		in.printMessage(m)
	}
	if more {
		in.out.notef("The key has older messages too: raise --limit.")
	}
	return nil
}

func (in *invocation) printMessage(m admin.Message) {
	rows := [][]string{{"ID", m.ID}, {"Type", m.Type}, {"Key", orDash(m.Key)}}
	if m.Tenant != "" {
		rows = append(rows, []string{"Tenant", human.Tenant(m.Tenant)})
	}
	rows = append(rows, []string{"Published", moment(m.PublishedAt)})
	if m.Cancelled {
		rows = append(rows, []string{"Scheduled", "cancelled"})
	} else if !m.ScheduledFor.IsZero() {
		rows = append(rows, []string{"Scheduled", moment(m.ScheduledFor)})
	}
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		rows = append(rows, []string{"Header", name + ": " + m.Headers[name]})
	}
	if m.HeadersErr != nil {
		rows = append(rows, []string{"Headers", m.HeadersErr.Error()})
	}
	in.out.table(rows)

	for _, d := range m.Deliveries {
		state := human.State(d.State) + ", " + human.Count(int64(d.Attempts), "attempt")
		if !d.Due.IsZero() {
			state += ", next due " + moment(d.Due)
		}
		in.out.verbatim("\n")
		in.out.linef("Consumer %s: %s", d.Consumer, state)
		for _, failure := range d.Errors {
			in.out.linef("  %s", moment(failure.At))
			in.out.block("    ", failure.Error)
		}
	}

	in.out.verbatim("\n")
	if m.PayloadErr == nil {
		in.out.linef("Payload")
		in.out.block("  ", human.Payload(m.Payload))
		return
	}
	in.out.linef("Payload cannot be read: %v. It is stored as these %s:", m.PayloadErr, human.Count(int64(len(m.Payload)), "byte"))
	in.out.block("  ", human.Clip(string(m.Payload), 2000))
}
