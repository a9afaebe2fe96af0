package dashboard

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// A link to an action or a message has the address of the page that it is on in its
// "back" parameter. Going back, or finishing, thus keeps that page's filter and place.

// pageLink makes the address of a page from parameters. It leaves out any action, and the
// outcome of one, which is told only once.
func pageLink(query url.Values, pairs ...string) string {
	return amend(query, append([]string{"do", "", "asset", "", "done", "", "of", "", "n", ""}, pairs...)...)
}

func (v *visit) here() string { return pageLink(v.query) }

// back returns the page that led here, or else home. Whatever the parameter holds, that
// is a page of this dashboard.
func (v *visit) back(home string, pairs ...string) string {
	address := v.query.Get("back")
	if !strings.HasPrefix(address, "?") {
		address = home
	}
	query, err := url.ParseQuery(strings.TrimPrefix(address, "?"))
	if address == "" || err != nil {
		return home
	}
	return pageLink(query, pairs...)
}

// finish ends an action by going back with its outcome. It leaves the address relative,
// which http.Redirect would resolve against a path that may have lost its prefix.
func (v *visit) finish(home string, outcome ...string) error {
	v.w.Header().Set("Location", v.back(home, outcome...))
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// sofar is the number of messages that an action has changed in earlier requests.
func (v *visit) sofar() int64 {
	n, _ := strconv.ParseUint(v.query.Get("n"), 10, 62)
	return int64(n)
}

// notice words the outcome that finish reports. Anyone can make up an address, so a name
// from it is either checked against the page or quoted.
func (v *visit) notice() string {
	action, name := v.query.Get("done"), human.Clip(v.query.Get("of"), store.MaxNameBytes)
	switch action {
	case "pause", "resume":
		// This is said only while it is true.
		i := slices.IndexFunc(v.shown, func(h admin.Health) bool { return h.Name == name })
		switch {
		case i >= 0 && action == "pause" && v.shown[i].Paused:
			return "Paused " + human.Line(name) + " in every process. Running handlers finish, and its messages go on being stored."
		case i >= 0 && action == "resume" && !v.shown[i].Paused && v.shown[i].Hold == nil:
			return "Resumed " + human.Line(name) + "."
		}
	case "resume-tenant":
		return "Lifted the hold on tenant " + human.Tenant(name) + "."
	case "cancel":
		return fmt.Sprintf("Cancelled the message %q.", name)
	case "run-now":
		return fmt.Sprintf("Made the message %q due.", name)
	}
	if words, long := longActions[action]; long && v.sofar() > 0 {
		return words.outcome(v.sofar())
	} else if long {
		return words.nothing
	}
	return ""
}

// pager holds the links to other pages of a list, each empty if there is none.
type pager struct {
	First, Previous, Next string
	// Number counts from 1. Total describes the whole list, and is empty if that is not known.
	Number int
	Total  string
}

// maxTrail bounds the cursors of earlier pages that an address holds, in bytes.
const maxTrail = 2000

// pager makes the links. A store lists only forward, so each address has the cursors of
// the pages before it.
func (v *visit) pager(next string) pager {
	cursor, trail := v.query.Get("cursor"), strings.Fields(v.query.Get("trail"))
	p := pager{Number: 1}
	if cursor != "" {
		number, _ := strconv.ParseUint(v.query.Get("p"), 10, 30)
		p.Number, p.First = max(int(number), 2), pageLink(v.query, "cursor", "", "trail", "", "p", "")
		if last := len(trail) - 1; last >= 0 {
			p.Previous = pageLink(v.query, "cursor", trail[last], "trail", strings.Join(trail[:last], " "), "p", strconv.Itoa(p.Number-1))
		} else if p.Number == 2 {
			p.Previous, p.First = p.First, ""
		}
		trail = append(trail, cursor)
	}
	if next != "" {
		kept := strings.Join(trail, " ")
		for len(kept) > maxTrail {
			_, kept, _ = strings.Cut(kept, " ")
		}
		p.Next = pageLink(v.query, "cursor", next, "trail", kept, "p", strconv.Itoa(p.Number+1))
	}
	return p
}

// counted adds the total. A list is of use without it, so a failure only leaves it out.
func (p pager) counted(total store.Count, err error) pager {
	if err == nil && total.N > 0 {
		p.Total = human.About(total) + " in all"
	}
	return p
}

// figure starts counting a list whose length is one of a consumer's figures, if it is whole.
func (v *visit) figure(consumer string, whole bool, of func(store.ConsumerStatus) int64) func() (store.Count, error) {
	return beside(func() (store.Count, error) {
		if !whole {
			return store.Count{}, nil
		}
		status, err := v.client.Consumer(v.r.Context(), consumer)
		return store.Count{N: of(status)}, err
	})
}
