package main

import (
	"context"
	"strconv"
	"strings"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

type consumerJSON struct {
	Name             string          `json:"name"`
	Status           human.Condition `json:"status"`
	Paused           bool            `json:"paused"`
	Order            string          `json:"order"`
	Types            []typeJSON      `json:"types"`
	Backlog          int64           `json:"backlog"`
	Pending          int64           `json:"pending"`
	Blocked          int64           `json:"blocked"`
	Failed           int64           `json:"failed"`
	Processing       int64           `json:"processing"`
	Dead             int64           `json:"dead"`
	OldestDueSeconds float64         `json:"oldest_due_seconds"`
	Fair             bool            `json:"fair"`
	SharedLimit      limitJSON       `json:"shared_limit"`
	TenantLimit      limitJSON       `json:"tenant_limit"`
	Hold             *holdJSON       `json:"hold"`
	HeldTenants      int64           `json:"held_tenants"`
}

type typeJSON struct {
	Name      string `json:"name"`
	Processes int    `json:"processes"`
}

func consumerToJSON(c store.ConsumerStatus) consumerJSON {
	return consumerJSON{
		Name: c.Name, Status: human.ConditionOf(c), Paused: c.Paused, Order: human.Order(c.Order),
		Types:   mapped(c.Types, func(t store.TypeStatus) typeJSON { return typeJSON{t.Name, t.Processes} }),
		Backlog: human.Backlog(c), Pending: c.Pending, Blocked: c.Blocked, Failed: c.Failed,
		Processing: c.Processing, Dead: c.Dead, OldestDueSeconds: c.OldestDue.Seconds(),
		Fair: c.Share.Fair, SharedLimit: limitToJSON(c.Share.Consumer), TenantLimit: limitToJSON(c.Share.Tenant),
		Hold: holdToJSON(c.Hold), HeldTenants: c.HeldTenants,
	}
}

func (in *invocation) stats(ctx context.Context) error {
	consumers, err := in.client.Consumers(ctx)
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, map[string][]consumerJSON{"consumers": mapped(consumers, consumerToJSON)})
	case len(consumers) == 0:
		in.out.linef("No consumers. One appears when a bus with an at-least-once consumer starts on this store.")
		return nil
	}
	rows := [][]string{{"CONSUMER", "STATUS", "PROCESSES", "PENDING", "BLOCKED", "RETRYING", "RUNNING", "DEAD", "OLDEST DUE"}}
	for _, c := range consumers {
		oldest := "-"
		if c.OldestDue > 0 {
			oldest = human.Duration(c.OldestDue)
		}
		rows = append(rows, []string{
			c.Name, string(human.ConditionOf(c)), strconv.Itoa(human.Processes(c)), human.Number(c.Pending), human.Number(c.Blocked),
			human.Number(c.Failed), human.Number(c.Processing), human.Number(c.Dead), oldest,
		})
	}
	in.out.table(rows)
	for _, c := range consumers {
		in.printRestraints(c)
	}
	for _, c := range consumers {
		if types := human.UnservedTypes(c); len(types) > 0 {
			in.out.notef("No live process handles %s for %s.", strings.Join(types, ", "), c.Name)
		}
	}
	return nil
}

func (in *invocation) pause(ctx context.Context) error {
	return in.setPaused(ctx, in.client.Pause, true, "Paused %s in every process. Running handlers finish, and its messages go on being stored.")
}

func (in *invocation) resume(ctx context.Context) error {
	if in.tenant != nil {
		return in.resumeTenant(ctx, *in.tenant)
	}
	return in.setPaused(ctx, in.client.Resume, false, "Resumed %s.")
}

func (in *invocation) setPaused(ctx context.Context, set func(context.Context, string) error, paused bool, report string) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	if err := set(ctx, consumer); err != nil {
		return err
	}
	if in.json {
		return writeJSON(in.out, struct {
			Consumer string `json:"consumer"`
			Paused   bool   `json:"paused"`
		}{consumer, paused})
	}
	in.out.linef(report, consumer)
	return nil
}

func (in *invocation) unsubscribe(ctx context.Context) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	from := "every type"
	if in.filter.Type != "" {
		from = in.filter.Type
	}
	if !in.yes {
		// This read finds a mistyped name before the user is asked to confirm it.
		if _, _, err := in.client.DeadLetters(ctx, admin.DeadFilter{Consumer: consumer}, admin.Page{Limit: 1}); err != nil {
			return err
		}
		return unconfirmed("this would unsubscribe %s from %s and discard, for good, those messages that it has not finished, dead letters included", consumer, from)
	}
	progress := in.out.progress()
	req := admin.UnsubscribeRequest{Consumer: consumer, Type: in.filter.Type, Force: in.force}
	discarded, err := in.client.Unsubscribe(ctx, req, func(n int64) {
		if n >= 500 {
			progress("Discarded %s so far…", human.Number(n))
		}
	})
	switch {
	case err != nil:
		return in.stopped(err, "Discarded", discarded)
	case in.json:
		return writeJSON(in.out, struct {
			Consumer  string `json:"consumer"`
			Discarded int64  `json:"discarded"`
		}{consumer, discarded})
	}
	in.out.linef("Unsubscribed %s from %s, and discarded %s.", consumer, from, human.Count(discarded, "unfinished message"))
	return nil
}

// stopped tells how far work in batches got before err ended it.
func (in *invocation) stopped(err error, did string, done int64) error {
	if done > 0 {
		in.out.notef("%s at least %s before stopping. Run the command again for the rest.", did, human.Number(done))
	}
	return err
}
