package main

import (
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// totalJSON is the length of a whole list. Total is nil if that is not known.
type totalJSON struct {
	Total     *int64 `json:"total"`
	Estimated bool   `json:"total_estimated"`
}

// count starts counting a list, and returns a function that waits for the answer. A list is
// of use without its total, so a failure only leaves that out.
func count(counter func() (store.Count, error)) func() totalJSON {
	answer := make(chan totalJSON, 1)
	go func() {
		defer close(answer)
		if c, err := counter(); err == nil {
			answer <- totalJSON{&c.N, c.Estimated}
		}
	}()
	return func() totalJSON { return <-answer }
}

// countOf is count, for a list whose length is one of a consumer's figures, if it is whole.
func (in *invocation) countOf(ctx context.Context, consumer string, whole bool, figure func(store.ConsumerStatus) int64) func() totalJSON {
	if !whole {
		return func() totalJSON { return totalJSON{} }
	}
	return count(func() (store.Count, error) {
		status, err := in.client.Consumer(ctx, consumer)
		return store.Count{N: figure(status)}, err
	})
}

func (in *invocation) notePage(shown int, total totalJSON, next string) {
	if total.Total != nil && (next != "" || in.page.Cursor != "") {
		in.out.notef("This page has %s of %s.", human.Number(int64(shown)), human.About(store.Count{N: *total.Total, Estimated: total.Estimated}))
	}
	if next != "" {
		in.out.notef("There are more: repeat the command with --cursor %s", next)
	}
}

func (in *invocation) optionalConsumer() (string, error) {
	if in.arg == "" {
		return in.filter.Consumer, nil
	}
	return in.subject("consumer", in.filter.Consumer)
}

type openJSON struct {
	ID          string      `json:"id"`
	Consumer    string      `json:"consumer"`
	Type        string      `json:"type"`
	Key         string      `json:"key"`
	Tenant      string      `json:"tenant"`
	State       store.State `json:"state"`
	Attempts    int         `json:"attempts"`
	PublishedAt time.Time   `json:"published_at"`
	RetryAt     *time.Time  `json:"retry_at"`
	Error       string      `json:"error"`
	FailedAt    *time.Time  `json:"failed_at"`
}

func openToJSON(d store.OpenDelivery) openJSON {
	return openJSON{
		d.ID, d.Ref.Consumer, d.Type, d.Key, d.Tenant, d.State, d.Attempts,
		d.PublishedAt.UTC(), optionalTime(d.Due), d.Failure.Error, optionalTime(d.Failure.At),
	}
}

func (in *invocation) deliveries(ctx context.Context) error {
	consumer, err := in.optionalConsumer()
	if err != nil {
		return err
	}
	counted := in.countOf(ctx, consumer, in.key == "", func(c store.ConsumerStatus) int64 { return human.InState(c, in.state) })
	open, next, err := in.client.Deliveries(ctx, admin.DeliveryFilter{Consumer: consumer, Key: in.key, State: in.state}, in.page)
	total := counted()
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, struct {
			Deliveries []openJSON `json:"deliveries"`
			Next       string     `json:"next_cursor"`
			totalJSON
		}{mapped(open, openToJSON), next, total})
	case len(open) == 0:
		in.out.linef("No unfinished messages match.")
		return nil
	}
	in.printDeliveries(open)
	in.notePage(len(open), total, next)
	return nil
}

func (in *invocation) printDeliveries(open []store.OpenDelivery) {
	rows := [][]string{{"ID", "CONSUMER", "TYPE", "KEY", "STATE", "ATTEMPTS", "PUBLISHED", "NEXT TRY", "LAST ERROR"}}
	for _, d := range open {
		rows = append(rows, []string{
			d.ID, d.Ref.Consumer, d.Type, orDash(d.Key), human.State(d.State), strconv.Itoa(d.Attempts),
			relative(d.PublishedAt), relative(d.Due), orDash(human.Clip(d.Failure.Error, errorWidth)),
		})
	}
	in.out.table(rows)
}

func relative(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return human.Relative(t, time.Now())
}

// printList writes a list that has no pages, as JSON under the given name or as a table.
func printList[T, J any](in *invocation, name, ifEmpty string, list []T, toJSON func(T) J, heading []string, toRow func(T) []string) error {
	switch {
	case in.json:
		return writeJSON(in.out, map[string][]J{name: mapped(list, toJSON)})
	case len(list) == 0:
		in.out.linef("%s", ifEmpty)
	default:
		in.out.table(append([][]string{heading}, mapped(list, toRow)...))
	}
	return nil
}

type tenantJSON struct {
	Tenant    string `json:"tenant"`
	Waiting   int64  `json:"waiting"`
	Estimated bool   `json:"estimated"`
}

func (in *invocation) tenants(ctx context.Context) error {
	consumer, err := in.subject("consumer", in.filter.Consumer)
	if err != nil {
		return err
	}
	tenants, err := in.client.Tenants(ctx, consumer, in.page.Limit)
	if err != nil {
		return err
	}
	return printList(in, "tenants", "Nothing is waiting for "+consumer+".", tenants,
		func(t store.TenantBacklog) tenantJSON { return tenantJSON{t.Tenant, t.Waiting.N, t.Waiting.Estimated} },
		[]string{"TENANT", "WAITING"},
		func(t store.TenantBacklog) []string { return []string{human.Tenant(t.Tenant), human.About(t.Waiting)} })
}

type periodicJSON struct {
	Name    string     `json:"name"`
	Type    string     `json:"type"`
	Spec    string     `json:"spec"`
	Last    *time.Time `json:"last_at"`
	Next    *time.Time `json:"next_at"`
	Overdue bool       `json:"overdue"`
}

func (in *invocation) periodic(ctx context.Context) error {
	list, err := in.client.Periodics(ctx)
	if err != nil {
		return err
	}
	return printList(in, "periodic", "No periodic messages are defined.", list,
		func(p admin.Periodic) periodicJSON {
			return periodicJSON{p.Name, p.Type, p.Spec, optionalTime(p.Last), optionalTime(p.Next), p.Overdue}
		},
		[]string{"NAME", "TYPE", "SPEC", "LAST", "NEXT"},
		func(p admin.Periodic) []string {
			next := moment(p.Next)
			if p.Overdue {
				next += ", overdue"
			}
			return []string{p.Name, orDash(p.Type), p.Spec, moment(p.Last), next}
		})
}

type processJSON struct {
	Name   string      `json:"name"`
	Serves []serveJSON `json:"serves"`
	Until  time.Time   `json:"live_until"`
}

type serveJSON struct {
	Consumer string `json:"consumer"`
	Type     string `json:"type"`
}

func (in *invocation) processes(ctx context.Context) error {
	list, err := in.client.Processes(ctx)
	if err != nil {
		return err
	}
	return printList(in, "processes", "No live process serves a consumer.", list,
		func(p store.Process) processJSON {
			return processJSON{p.Name, mapped(p.Serves, func(s store.Subscription) serveJSON { return serveJSON(s) }), p.Until.UTC()}
		},
		[]string{"PROCESS", "SERVES"},
		func(p store.Process) []string { return []string{p.Name, strings.Join(human.Serves(p), "; ")} })
}
