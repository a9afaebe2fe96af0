package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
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
	DueAt        *time.Time        `json:"due_at"`
	TTLSeconds   float64           `json:"ttl_seconds"`
	Codec        string            `json:"codec"`
	Size         int               `json:"payload_bytes"`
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
		DueAt: optionalTime(m.DueAt), TTLSeconds: m.TTL.Seconds(), Codec: m.Codec, Size: m.Size,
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
	q := admin.Query{ID: cmp.Or(in.arg, in.filter.ID), Key: cmp.Or(in.arg, in.key), Limit: in.page.Limit, Cursor: in.page.Cursor}
	msgs, more, err := in.client.Find(ctx, q)
	if err != nil {
		return err
	}
	var next string
	var first []store.OpenDelivery
	if last := msgs[len(msgs)-1]; more {
		// What blocks a key is its oldest message, which this page leaves out.
		next = last.Cursor
		if first, err = in.client.FirstInLine(ctx, cmp.Or(last.Key, q.Key)); err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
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
			Next     string        `json:"next_cursor"`
			First    []openJSON    `json:"first_in_line"`
		}{mapped(msgs, messageToJSON), more, next, mapped(first, openToJSON)})
	}
	for i, m := range msgs {
		if i > 0 {
			in.out.linef("%s", strings.Repeat("-", 72))
		}
		in.printMessage(m)
	}
	if len(first) > 0 {
		in.out.linef("%s", strings.Repeat("-", 72))
		in.out.linef("First in line for this key")
		in.printDeliveries(first)
	}
	in.notePage(len(msgs), totalJSON{}, next)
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
	} else if !m.DueAt.IsZero() {
		rows = append(rows, []string{"Due", moment(m.DueAt)})
	}
	if m.TTL > 0 {
		rows = append(rows, []string{"TTL", human.Span(m.TTL) + ", until " + moment(m.DueAt.Add(m.TTL))})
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
	if m.Codec != "" {
		in.out.linef("Payload cannot be read here: the codec %q wrote its %s.", m.Codec, human.Count(int64(m.Size), "byte"))
		return
	}
	if m.PayloadErr == nil {
		in.out.linef("Payload")
		in.out.block("  ", human.Payload(m.Payload))
		return
	}
	in.out.linef("Payload cannot be read: %v. It is stored as these %s:", m.PayloadErr, human.Count(int64(len(m.Payload)), "byte"))
	in.out.block("  ", human.Clip(string(m.Payload), 2000))
}
