package main

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// described names a message so that an operator can tell whether it is the one they mean.
func described(m admin.Message) string {
	facts := []string{m.Type}
	if m.Key != "" {
		facts = append(facts, fmt.Sprintf("key %q", m.Key))
	}
	if !m.ScheduledFor.IsZero() {
		facts = append(facts, "due "+human.Time(m.ScheduledFor))
	}
	facts = append(facts, mapped(m.Deliveries, func(d store.DeliveryStatus) string { return human.State(d.State) + " for " + d.Consumer })...)
	return fmt.Sprintf("%q (%s)", m.ID, strings.Join(facts, ", "))
}

// report writes an action's result: one field in JSON, or else a sentence.
func report[T any](in *invocation, field string, value T, format string, args ...any) error {
	if in.json {
		return writeJSON(in.out, map[string]T{field: value})
	}
	in.out.linef(format, args...)
	return nil
}

func (in *invocation) cancel(ctx context.Context) error {
	id, err := in.subject("message's id", in.filter.ID)
	if err != nil {
		return err
	}
	msg, err := in.client.PreviewCancel(ctx, id, in.filter.Consumer)
	if err != nil {
		return err
	}
	if !in.yes {
		return unconfirmed("this would cancel %s for good", described(msg))
	}
	if err := in.client.Cancel(ctx, id, in.filter.Consumer); err != nil {
		return err
	}
	for _, d := range msg.Deliveries {
		if d.State == store.Processing {
			in.out.notef("The handler of %s is told to stop. If it returns nil even so, the message counts as completed.", d.Consumer)
		}
	}
	return report(in, "cancelled", id, "Cancelled %s.", id)
}

func (in *invocation) runNow(ctx context.Context) error {
	id, err := in.subject("message's id", in.filter.ID)
	if err != nil {
		return err
	}
	if err := in.client.RunNow(ctx, id, in.filter.Consumer); err != nil {
		return err
	}
	return report(in, "due", id, "%s is due now.", id)
}

func (in *invocation) erase(ctx context.Context) error {
	req := admin.EraseRequest{ID: in.filter.ID, Key: in.key}
	if (req.ID == "") == (req.Key == "") {
		return usagef("say what to erase, with either --id or --key")
	}
	if !in.yes {
		msgs, more, err := in.client.Find(ctx, admin.Query{ID: req.ID, Key: req.Key})
		switch {
		case err != nil:
			return err
		case req.ID != "":
			return unconfirmed("this would erase %s for good", described(msgs[0]))
		}
		return unconfirmed("this would erase %s with the key %q for good", human.Matches(len(msgs), more), msgs[0].Key)
	}
	n, err := in.client.Erase(ctx, req, in.progressOf("Erased"))
	if err != nil {
		return in.stopped(err, "Erased", n)
	}
	if n == 0 && req.Key != "" {
		in.out.notef("No message has the key %q.", req.Key)
	}
	return report(in, "erased", n, "Erased %s.", human.Count(n, "message"))
}

func (in *invocation) backfill(ctx context.Context) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	req := admin.BackfillRequest{Consumer: consumer, Type: in.filter.Type, Since: in.filter.Since, Until: in.filter.Until, Cursor: in.page.Cursor}
	status, err := in.client.PreviewBackfill(ctx, req)
	if err != nil {
		return err
	}
	if warning := human.BackfillWarning(status.Order); warning != "" {
		in.out.notef("%s", warning)
	}
	// The times are spelled out, since a duration ago would mean another time in the next run.
	var which, flags string
	if req.Type != "" {
		which = " of type " + req.Type
	}
	if !req.Since.IsZero() {
		which, flags = which+" from "+human.Time(req.Since), " --since "+req.Since.UTC().Format(time.RFC3339Nano)
	}
	if !req.Until.IsZero() {
		which, flags = which+" before "+human.Time(req.Until), flags+" --until "+req.Until.UTC().Format(time.RFC3339Nano)
	}
	if !in.yes {
		return unconfirmed("this would give %s every retained message%s, also those that it has handled before", consumer, which)
	}
	n, next, err := in.client.Backfill(ctx, req, in.progressOf("Looked through"))
	if err != nil {
		if next != "" {
			in.out.notef("Queued %s before stopping. For the rest, repeat the command with%s --cursor %s", human.Number(n), flags, next)
		}
		return err
	}
	return report(in, "queued", n, "Queued %s for %s.", human.Count(n, "message"), consumer)
}
