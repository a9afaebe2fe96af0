package dashboard

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

type consumersPage struct {
	Consumers              []store.ConsumerStatus
	Backlog, Running, Dead int64
	Oldest                 store.ConsumerStatus   // the one that is furthest behind
	Held                   []store.ConsumerStatus // those that are held as a whole
}

func (v *visit) consumers() error {
	consumers, err := v.client.Consumers(v.r.Context())
	page := consumersPage{Consumers: consumers}
	for _, c := range consumers {
		page.Backlog += human.Backlog(c)
		page.Running += c.Processing
		page.Dead += c.Dead
		if c.OldestDue > page.Oldest.OldestDue {
			page.Oldest = c
		}
		if c.Hold != nil {
			c.Hold = new(*c.Hold) // it may be the store's own
			err = cmp.Or(err, v.redactHold(c.Hold))
			page.Held = append(page.Held, c)
		}
	}
	return render(v, "consumers", frame[consumersPage]{Title: "Consumers", Tab: "consumers", Body: page}, err)
}

// deadFilter reads the filter, and returns beside it the parameters that it came
// from, for links and forms to carry on.
func (v *visit) deadFilter() (admin.DeadFilter, url.Values, error) {
	params := url.Values{}
	get := func(name string) string {
		if value := v.query.Get(name); value != "" {
			params.Set(name, value)
		}
		return params.Get(name)
	}
	moment := func(name string) (time.Time, error) {
		text := strings.TrimSpace(get(name))
		if text == "" {
			return time.Time{}, nil
		}
		t, err := human.ParseTime(text, time.Now())
		if err != nil {
			return t, refuse(http.StatusBadRequest, "Cannot read the %s time: %v.", name, err)
		}
		return t, nil
	}
	since, sinceErr := moment("since")
	until, untilErr := moment("until")
	f := admin.DeadFilter{
		ID: get("id"), Consumer: get("consumer"), Type: get("type"), ErrorContains: get("error"), Group: get("group"),
		Since: since, Until: until,
	}
	return f, params, cmp.Or(sinceErr, untilErr)
}

type deadPage struct {
	View    string // the page parameter
	Filter  url.Values
	Groups  []admin.DeadGroup
	Total   int64 // in Groups
	More    bool
	Letters []store.DeadLetter
	Pager   pager
}

// pager holds the links to other pages of a list, each empty if there is none.
type pager struct{ First, Next string }

func (v *visit) pager(next string) pager {
	var p pager
	if v.query.Get("cursor") != "" {
		p.First = amend(v.query, "cursor", "", "done", "", "n", "")
	}
	if next != "" {
		p.Next = amend(v.query, "cursor", next, "done", "", "n", "")
	}
	return p
}

func (v *visit) deadGroups() error {
	f, params, err := v.deadFilter()
	page := deadPage{View: "dead", Filter: params}
	if err == nil {
		page.Groups, page.More, err = v.client.DeadGroups(v.r.Context(), f, 0)
	}
	if err == nil {
		err = v.redactGroups(f, page.Groups)
	}
	for _, g := range page.Groups {
		page.Total += g.Count
	}
	return render(v, "dead", frame[deadPage]{Title: "Dead letters", Tab: "dead", Body: page}, err)
}

func (v *visit) deadLetters() error {
	f, params, err := v.deadFilter()
	page := deadPage{View: "letters", Filter: params}
	if err == nil {
		var next string
		page.Letters, next, err = v.client.DeadLetters(v.r.Context(), f, admin.Page{Cursor: v.query.Get("cursor")})
		page.Pager = v.pager(next)
	}
	for i := 0; i < len(page.Letters) && err == nil; i++ {
		letter := &page.Letters[i]
		err = v.redactRow(letter.ID, &letter.Key, &letter.Failure.Error)
	}
	return render(v, "dead", frame[deadPage]{Title: "Dead letters", Tab: "dead", Body: page}, err)
}

type schedulesPage struct {
	Type      string
	Schedules []store.Schedule
	Pager     pager
}

func (v *visit) schedules() error {
	msgType := v.query.Get("type")
	schedules, next, err := v.client.Schedules(v.r.Context(), msgType, admin.Page{Cursor: v.query.Get("cursor")})
	for i := 0; i < len(schedules) && err == nil; i++ {
		err = v.redactRow(schedules[i].ID, &schedules[i].Key)
	}
	page := schedulesPage{Type: msgType, Schedules: schedules, Pager: v.pager(next)}
	return render(v, "schedules", frame[schedulesPage]{Title: "Schedules", Tab: "schedules", Body: page}, err)
}
