package main

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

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
	Troubles         []admin.Trouble `json:"troubles"`
	OldestSeconds    float64         `json:"oldest_unfinished_seconds"`
	KeysHeld         int64           `json:"keys_held"`
	Debounce         *debounceJSON   `json:"debounce"`
	Recent           recentJSON      `json:"last_5_minutes"`
	Flow             *flowJSON       `json:"flow"`
}

type typeJSON struct {
	Name      string `json:"name"`
	Processes int    `json:"processes"`
	Broadcast bool   `json:"broadcast"`
}

type debounceJSON struct {
	Quiet   float64 `json:"quiet_seconds"`
	MaxWait float64 `json:"max_wait_seconds"`
}

type recentJSON struct {
	Completed int64 `json:"completed"`
	Failed    int64 `json:"failed"`
	Dead      int64 `json:"dead"`
}

type flowJSON struct {
	In      float64  `json:"in_per_second"`
	Out     float64  `json:"out_per_second"`
	Growth  float64  `json:"growth_per_second"`
	ClearIn *float64 `json:"clear_in_seconds"`
}

func consumerToJSON(h admin.Health) consumerJSON {
	out := consumerJSON{
		Name: h.Name, Status: human.ConditionOf(h), Paused: h.Paused, Order: human.Order(h.Order),
		Types:   mapped(h.Types, func(t store.TypeStatus) typeJSON { return typeJSON(t) }),
		Backlog: human.Backlog(h.ConsumerStatus), Pending: h.Pending, Blocked: h.Blocked, Failed: h.Failed,
		Processing: h.Processing, Dead: h.Dead, OldestDueSeconds: h.OldestDue.Seconds(),
		Fair: h.Share.Fair, SharedLimit: limitToJSON(h.Share.Consumer), TenantLimit: limitToJSON(h.Share.Tenant),
		Hold: holdToJSON(h.Hold), HeldTenants: h.HeldTenants,
		Troubles: append([]admin.Trouble{}, h.Troubles...), OldestSeconds: h.Oldest.Seconds(), KeysHeld: h.KeysHeld,
		Recent: recentJSON{h.Completions, h.Failures, h.Deaths},
	}
	if h.Debounce != (store.Debounce{}) {
		out.Debounce = &debounceJSON{h.Debounce.Quiet.Seconds(), h.Debounce.MaxWait.Seconds()}
	}
	if f := h.Flow; f.Known {
		if out.Flow = (&flowJSON{In: f.In, Out: f.Out, Growth: f.Growth}); f.ClearIn > 0 || out.Backlog == 0 {
			out.Flow.ClearIn = new(f.ClearIn.Seconds())
		}
	}
	return out
}

func (in *invocation) stats(ctx context.Context) error {
	overview, err := in.client.Overview(ctx)
	if err != nil {
		return err
	}
	if in.json {
		list := mapped(overview.Consumers, consumerToJSON)
		slices.SortFunc(list, func(a, b consumerJSON) int { return cmp.Compare(a.Name, b.Name) })
		if err := writeJSON(in.out, map[string][]consumerJSON{"consumers": list}); err != nil {
			return err
		}
	} else {
		in.printStats(overview.Consumers)
	}

	var troubled []string
	for _, h := range overview.Consumers {
		if len(h.Troubles) > 0 {
			troubled = append(troubled, h.Name)
		}
	}
	switch {
	case in.check && len(troubled) > 0:
		return exitError{exitTrouble, "in trouble: " + strings.Join(troubled, ", ")}
	case in.check: // what could not be read may have been trouble
		return overview.Incomplete
	case overview.Incomplete != nil:
		in.out.notef("Rates and recent failures may be missing. %v", explained(overview.Incomplete))
	}
	return nil
}

func (in *invocation) printStats(consumers []admin.Health) {
	if len(consumers) == 0 {
		in.out.linef("No consumers. One appears when a bus with an at-least-once consumer starts on this store.")
		return
	}
	rows := [][]string{{"CONSUMER", "STATUS", "PROCESSES", "PENDING", "BLOCKED", "RETRYING", "RUNNING", "DEAD", "OLDEST DUE", "IN", "OUT", "BACKLOG"}}
	var reasons [][]string
	for _, h := range consumers {
		oldest, arriving, leaving := "-", "-", "-"
		if h.OldestDue > 0 {
			oldest = human.Duration(h.OldestDue)
		}
		if h.Flow.Known {
			arriving, leaving = human.Rate(h.Flow.In), human.Rate(h.Flow.Out)
		}
		status := strings.Join(mapped(human.Conditions(h), func(c human.Condition) string { return string(c) }), ",")
		rows = append(rows, []string{
			h.Name, status, strconv.Itoa(human.Processes(h.ConsumerStatus)), human.Number(h.Pending), human.Number(h.Blocked),
			human.Number(h.Failed), human.Number(h.Processing), human.Number(h.Dead), oldest, arriving, leaving, human.Outlook(h),
		})
		for _, trouble := range h.Troubles {
			reasons = append(reasons, []string{"  " + h.Name, string(trouble), human.Reason(h, trouble)})
		}
	}
	in.out.table(rows)
	if len(reasons) > 0 {
		in.out.verbatim("\nTrouble\n")
		in.out.table(reasons)
	}
	for _, h := range consumers {
		in.printTraits(h.ConsumerStatus)
	}
}

type pointJSON struct {
	Consumer  string    `json:"consumer"`
	Start     time.Time `json:"start"`
	Completed int64     `json:"completed"`
	Failed    int64     `json:"failed"`
	Dead      int64     `json:"dead"`
	Expired   int64     `json:"expired"`
	Backlog   *int64    `json:"backlog"`
	Waited    float64   `json:"mean_wait_seconds"`
	Ran       float64   `json:"mean_run_seconds"`
}

func pointToJSON(p store.Point) pointJSON {
	t := p.Tally
	out := pointJSON{
		Consumer: p.Consumer, Start: p.Start.UTC(), Completed: t.Completed, Failed: t.Failed, Dead: t.Dead, Expired: t.Expired,
		Waited: human.Mean(t.Waited, t.Dispatches).Seconds(), Ran: human.Mean(t.Ran, t.Dispatches).Seconds(),
	}
	if !p.CountedAt.IsZero() {
		out.Backlog = &p.Backlog
	}
	return out
}

func (in *invocation) history(ctx context.Context) error {
	consumer, err := in.optionalConsumer()
	if err != nil {
		return err
	}
	span := time.Hour
	if !in.filter.Since.IsZero() {
		span = time.Since(in.filter.Since).Round(time.Minute)
	}
	past, err := in.client.History(ctx, consumer, span)
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, struct {
			Step   float64     `json:"step_seconds"`
			Points []pointJSON `json:"points"`
		}{past.Step.Seconds(), mapped(past.Points, pointToJSON)})
	case len(past.Points) == 0:
		in.out.linef("No history since %s. Each running bus records it once a minute.", human.Time(past.Start))
		return nil
	}
	rows := [][]string{{"CONSUMER", "FROM", "COMPLETED", "FAILED", "DEAD", "EXPIRED", "BACKLOG", "MEAN WAIT", "MEAN RUN"}}
	for _, p := range past.Points {
		t, backlog, waited, ran := p.Tally, "-", "-", "-"
		if !p.CountedAt.IsZero() {
			backlog = human.Number(p.Backlog)
		}
		if t.Dispatches > 0 {
			waited, ran = human.Span(human.Mean(t.Waited, t.Dispatches)), human.Span(human.Mean(t.Ran, t.Dispatches))
		}
		rows = append(rows, []string{
			p.Consumer, human.Time(p.Start), human.Number(t.Completed), human.Number(t.Failed), human.Number(t.Dead), human.Number(t.Expired), backlog, waited, ran,
		})
	}
	in.out.table(rows)
	return nil
}
