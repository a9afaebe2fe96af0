package main

import (
	"cmp"
	"context"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// errorWidth is how much of an error a table shows. JSON and "show" have it all.
const errorWidth = 100

type groupJSON struct {
	Group     string    `json:"group"`
	Consumer  string    `json:"consumer"`
	Type      string    `json:"type"`
	Error     string    `json:"error"`
	Count     int64     `json:"count"`
	First     time.Time `json:"first_died_at"`
	Last      time.Time `json:"last_died_at"`
	Cause     string    `json:"cause"`
	Estimated bool      `json:"estimated"`
}

type deadJSON struct {
	ID       string    `json:"id"`
	Consumer string    `json:"consumer"`
	Type     string    `json:"type"`
	Key      string    `json:"key"`
	Attempts int       `json:"attempts"`
	Error    string    `json:"error"`
	DiedAt   time.Time `json:"died_at"`
}

func (in *invocation) deadGroups(ctx context.Context) error {
	groups, more, err := in.client.DeadGroups(ctx, in.filter, in.page.Limit)
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, struct {
			Groups []groupJSON `json:"groups"`
			More   bool        `json:"more"`
		}{mapped(groups, func(g admin.DeadGroup) groupJSON {
			return groupJSON{g.ID, g.Consumer, g.Type, g.Error, g.Count, g.First.UTC(), g.Last.UTC(), cmp.Or(g.Cause, g.Error), g.Estimated}
		}), more})
	case len(groups) == 0:
		in.out.linef("No dead letters match.")
		return nil
	}
	rows := [][]string{{"GROUP", "COUNT", "CONSUMER", "TYPE", "LAST DIED", "CAUSE"}}
	for _, g := range groups {
		count := human.About(store.Count{N: g.Count, Estimated: g.Estimated})
		rows = append(rows, []string{g.ID, count, g.Consumer, g.Type, human.Time(g.Last), human.Clip(cmp.Or(g.Cause, g.Error), errorWidth)})
	}
	in.out.table(rows)
	if more {
		in.out.notef("There are smaller groups too: raise --limit, or filter.")
	}
	return nil
}

func (in *invocation) deadList(ctx context.Context) error {
	counted := count(func() (store.Count, error) {
		n, _, err := in.client.CountDead(ctx, in.filter)
		return human.Large(n), err
	})
	letters, next, err := in.client.DeadLetters(ctx, in.filter, in.page)
	total := counted()
	switch {
	case err != nil:
		return err
	case in.json:
		return writeJSON(in.out, struct {
			Letters []deadJSON `json:"dead_letters"`
			Next    string     `json:"next_cursor"`
			totalJSON
		}{mapped(letters, func(d store.DeadLetter) deadJSON {
			return deadJSON{d.ID, d.Ref.Consumer, d.Type, d.Key, d.Attempts, d.Failure.Error, d.Failure.At.UTC()}
		}), next, total})
	case len(letters) == 0:
		in.out.linef("No dead letters match.")
		return nil
	}
	rows := [][]string{{"ID", "CONSUMER", "TYPE", "KEY", "ATTEMPTS", "DIED", "ERROR"}}
	for _, d := range letters {
		rows = append(rows, []string{
			d.ID, d.Ref.Consumer, d.Type, orDash(d.Key), strconv.Itoa(d.Attempts), human.Time(d.Failure.At), human.Clip(d.Failure.Error, errorWidth),
		})
	}
	in.out.table(rows)
	in.notePage(len(letters), total, next)
	return nil
}

func (in *invocation) deadReplay(ctx context.Context) error {
	if err := in.requireFilter(); err != nil {
		return err
	}
	return in.changeDead(ctx, in.client.Replay, "Replayed")
}

func (in *invocation) deadDiscard(ctx context.Context) error {
	if err := in.requireFilter(); err != nil {
		return err
	}
	if !in.yes {
		n, _, err := in.client.CountDead(ctx, in.filter)
		if err != nil {
			return err
		}
		return unconfirmed("this would discard %s for good", human.DeadLetters(n))
	}
	return in.changeDead(ctx, in.client.Discard, "Discarded")
}

func (in *invocation) requireFilter() error {
	if in.filter == (admin.DeadFilter{}) {
		return usagef("say which dead letters, with --%s, or with --all for every one", strings.ReplaceAll(filterFlags, " ", ", --"))
	}
	return nil
}

func (in *invocation) changeDead(ctx context.Context, change func(context.Context, admin.DeadFilter, func(done, total int64)) (int64, error), did string) error {
	n, err := change(ctx, in.filter, in.progressOf(did))
	if err != nil {
		return in.stopped(err, did, n)
	}
	return report(in, strings.ToLower(did), n, "%s %s.", did, human.Count(n, "dead letter"))
}

// progressOf reports on work in batches, except at its end.
func (in *invocation) progressOf(did string) func(done, total int64) {
	progress := in.out.progress()
	return func(done, total int64) {
		if done < total {
			progress("%s %s of %s…", did, human.Number(done), human.About(human.Large(total)))
		}
	}
}
