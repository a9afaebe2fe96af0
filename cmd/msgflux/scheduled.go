package main

import (
	"context"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

type scheduleJSON struct {
	ID    string    `json:"id"`
	Type  string    `json:"type"`
	Key   string    `json:"key"`
	DueAt time.Time `json:"due_at"`
}

func (in *invocation) scheduledList(ctx context.Context) error {
	counted := count(func() (store.Count, error) { return in.client.CountSchedules(ctx, in.filter.Type) })
	schedules, next, err := in.client.Schedules(ctx, in.filter.Type, in.page)
	total := counted()
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, struct {
			Schedules []scheduleJSON `json:"schedules"`
			Next      string         `json:"next_cursor"`
			totalJSON
		}{mapped(schedules, func(s store.Schedule) scheduleJSON { return scheduleJSON{s.ID, s.Type, s.Key, s.At.UTC()} }), next, total})
	case len(schedules) == 0:
		in.out.linef("No scheduled messages are waiting.")
		return nil
	}
	rows := [][]string{{"ID", "TYPE", "KEY", "DUE"}}
	for _, s := range schedules {
		rows = append(rows, []string{s.ID, s.Type, orDash(s.Key), moment(s.At)})
	}
	in.out.table(rows)
	in.notePage(len(schedules), total, next)
	return nil
}

func (in *invocation) scheduledCancel(ctx context.Context) error {
	id, err := in.subject("message's id", in.filter.ID)
	if err != nil {
		return err
	}
	if !in.yes {
		msgs, _, err := in.client.Find(ctx, admin.Query{ID: id})
		if err != nil {
			return err
		}
		if msgs[0].ScheduledFor.IsZero() {
			return fmt.Errorf("%w: message %q is not a waiting schedule", admin.ErrNotFound, id)
		}
		return unconfirmed("this would cancel %s for good", described(msgs[0]))
	}
	if err := in.client.CancelScheduled(ctx, id); err != nil {
		return err
	}
	return report(in, "cancelled", id, "Cancelled %s.", id)
}

func moment(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return human.Time(t) + " (" + relative(t) + ")"
}
