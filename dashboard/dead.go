package dashboard

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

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
	since, sinceErr := parseTime("since", get("since"))
	until, untilErr := parseTime("until", get("until"))
	f := admin.DeadFilter{
		ID: get("id"), Consumer: get("consumer"), Type: get("type"), ErrorContains: get("error"), Group: get("group"),
		Since: since, Until: until,
	}
	return f, params, cmp.Or(sinceErr, untilErr)
}

// parseTime reads a form's field, which gives the zero time if it is empty.
func parseTime(name, text string) (time.Time, error) {
	if strings.TrimSpace(text) == "" {
		return time.Time{}, nil
	}
	t, err := human.ParseTime(text, time.Now())
	if err != nil {
		return t, refuse(http.StatusBadRequest, "Cannot read the %s time: %v.", name, err)
	}
	return t, nil
}

// exactly is the reverse of parseTime.
func exactly(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.UTC().Format(time.RFC3339Nano)
}

// groupsShown is a page of groups, and groupsRead the most that admin returns.
const groupsShown, groupsRead = 50, 1000

type deadPage struct {
	View   string // the page parameter
	Filter url.Values
	Groups []admin.DeadGroup
	Total  int64 // in all the groups
	More   bool
	// Group is the one that the list of letters is limited to, or nil.
	Group   *admin.DeadGroup
	Letters []store.DeadLetter
	Pager   pager
}

func (v *visit) deadGroups() error {
	f, params, err := v.deadFilter()
	page := deadPage{View: "dead", Filter: params}
	var all []admin.DeadGroup
	if err == nil {
		all, page.More, err = v.client.DeadGroups(v.r.Context(), f, groupsRead)
	}
	estimated := false
	for _, g := range all {
		page.Total, estimated = page.Total+g.Count, estimated || g.Estimated
	}
	from, _ := strconv.Atoi(v.query.Get("cursor"))
	from = min(max(from, 0), len(all))
	page.Groups = all[from:min(from+groupsShown, len(all))]
	if err == nil {
		next := ""
		if from+groupsShown < len(all) {
			next = strconv.Itoa(from + groupsShown)
		}
		page.Pager = v.pager(next)
		if len(all) > 0 {
			page.Pager.Total = human.About(store.Count{N: page.Total, Estimated: estimated}) + " in " + human.Count(int64(len(all)), "group")
		}
		err = v.redactGroups(f, page.Groups)
	}
	return render(v, "dead", frame[deadPage]{Title: "Dead letters", Tab: "dead", Body: page}, err)
}

// openGroup returns the group that a filter names, and a filter for the same dead letters
// that spares the store a second grouping. The group is nil if the filter names none, and
// has a Count of zero if nothing is left in it.
func (v *visit) openGroup(f admin.DeadFilter) (*admin.DeadGroup, admin.DeadFilter, error) {
	if f.Group == "" {
		return nil, f, nil
	}
	groups, _, err := v.client.DeadGroups(v.r.Context(), f, 1)
	if errors.Is(err, admin.ErrNotFound) { // either the group has been emptied, or a name is wrong
		_, _, err = v.client.DeadLetters(v.r.Context(), admin.DeadFilter{Consumer: f.Consumer, Type: f.Type}, admin.Page{Limit: 1})
		return new(admin.DeadGroup), f, err
	} else if err != nil {
		return nil, f, err
	}
	if g := groups[0]; g.Cause != "" {
		f.Group, f.Consumer, f.Type, f.Cause = "", g.Consumer, g.Type, g.Cause
	}
	return &groups[0], f, v.redactGroups(f, groups)
}

func (v *visit) deadLetters() error {
	f, params, err := v.deadFilter()
	page := deadPage{View: "letters", Filter: params}
	if err == nil {
		page.Group, f, err = v.openGroup(f)
	}
	if err == nil && (page.Group == nil || page.Group.Count > 0) {
		total := beside(func() (store.Count, error) {
			if g := page.Group; g != nil {
				return store.Count{N: g.Count, Estimated: g.Estimated}, nil
			}
			n, _, err := v.client.CountDead(v.r.Context(), f)
			return human.Large(n), err
		})
		var next string
		page.Letters, next, err = v.client.DeadLetters(v.r.Context(), f, admin.Page{Cursor: v.query.Get("cursor")})
		page.Pager = v.pager(next).counted(total())
	}
	for i := 0; i < len(page.Letters) && err == nil; i++ {
		letter := &page.Letters[i]
		err = v.redactRow(letter.ID, &letter.Key, &letter.Failure.Error)
	}
	return render(v, "dead", frame[deadPage]{Title: "Dead letters", Tab: "dead", Body: page}, err)
}

func (v *visit) confirmDead(action string, f admin.DeadFilter, params url.Values) error {
	group, f, err := v.openGroup(f)
	var n int64
	var until time.Time
	if err == nil && (group == nil || group.Count > 0) {
		n, until, err = v.client.CountDead(v.r.Context(), f)
	}
	if err != nil {
		return err
	}
	if n == 0 {
		return refuse(http.StatusConflict, "No dead letters match any more. Someone may have dealt with them.")
	}
	page := confirmPage{
		Button: "Replay " + human.DeadLetters(n), Long: true, Back: v.back(deadHome(f)),
		Consequence: "Each goes again, under its own id, to the consumer that gave it up and to no other.",
	}
	if action == "discard" {
		page.Button, page.Destroys = "Discard "+human.DeadLetters(n), true
		page.Consequence = "A discarded message is never delivered to this consumer. This cannot be undone."
	}
	var cause string
	if group != nil {
		f.Consumer, f.Type, cause = group.Consumer, group.Type, cmp.Or(group.Cause, group.Error)
	}
	if f.Consumer == "" {
		page.add("Consumers", "all of them")
	}
	page.add("Consumer", f.Consumer)
	page.add("Message", f.ID)
	page.add("Type", f.Type)
	page.add("Cause", cause)
	page.add("Error contains", f.ErrorContains)
	page.addTime("Died since", f.Since)
	page.addTime("Died before", f.Until)
	// Fixed times keep the action to what was counted, however long the page stays open.
	page.Post = amend(params, "do", action, "confirmed", "yes", "since", exactly(f.Since), "until", exactly(until), "back", page.Back)
	return render(v, "confirm", frame[confirmPage]{Title: page.Button + "?", Tab: "dead", Body: page}, nil)
}

// deadHome is the page to return to from an action on dead letters whose link names none.
func deadHome(f admin.DeadFilter) string {
	if f.ID != "" {
		return messageLink(f.ID)
	}
	return link("page", "dead")
}

// changeDead never sets All: the confirmation page always adds a time, so an
// empty filter is a mistake, and admin refuses it.
func (v *visit) changeDead(action string, f admin.DeadFilter) error {
	change := v.client.Replay
	if action == "discard" {
		change = v.client.Discard
	}
	return v.work(action, deadHome(f), func(ctx context.Context, progress func(done, total int64)) (int64, error) {
		n, err := change(ctx, f, v.onTop(progress))
		if f.Group != "" && errors.Is(err, admin.ErrNotFound) { // an earlier request has emptied it
			return n, nil
		}
		return n, err
	})
}
