package dashboard

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
)

// act serves an action's address. A POST carries the action out; anything else,
// and a POST that would destroy data unconfirmed, only asks.
func (v *visit) act() error {
	if !v.actions {
		return refuse(http.StatusForbidden, "This dashboard is read-only: it was started without actions.")
	}
	if err := v.origins.Check(v.r); err != nil {
		return v.foreignOrigin()
	}
	posted := v.r.Method == http.MethodPost
	confirmed := posted && v.query.Get("confirmed") == "yes"

	switch action := v.query.Get("do"); action {
	case "pause", "resume", "resume-tenant":
		if !posted {
			v.w.Header().Set("Allow", http.MethodPost)
			return refuse(http.StatusMethodNotAllowed, "Use the button on the consumers page, or in the list of held tenants.")
		}
		if action == "resume-tenant" {
			return v.resumeTenant()
		}
		return v.setPaused(action)
	case "replay", "discard":
		f, params, err := v.deadFilter()
		if err != nil {
			return err
		}
		if confirmed || posted && action == "replay" && f.ID != "" {
			return v.changeDead(action, f)
		}
		return v.confirmDead(action, f, params)
	case "cancel":
		if confirmed {
			return v.cancel()
		}
		return v.confirmCancel()
	}
	return errNoPage
}

// foreignOrigin words the refusal of an action. Over plain HTTP a browser does
// not say whether a request crosses sites, so its Origin was compared with Host.
func (v *visit) foreignOrigin() error {
	if v.r.Header.Get("Sec-Fetch-Site") != "" {
		return refuse(http.StatusForbidden, "The request came from another site, so nothing was changed.")
	}
	return refuse(http.StatusForbidden, "Nothing was changed: the request was sent from %q, but it reached the dashboard with the Host header %q.\n"+
		"If the first is this dashboard's own address, a proxy in between rewrites Host. Have it pass Host on unchanged, with its port "+
		"(nginx: proxy_set_header Host $http_host; Apache: ProxyPreserveHost On), or serve the dashboard over HTTPS.\n"+
		"Otherwise the request came from another site.", human.Clip(v.r.Header.Get("Origin"), 200), human.Clip(v.r.Host, 200))
}

// redirect leaves the address relative, which http.Redirect would resolve against
// a path that may have lost its prefix.
func (v *visit) redirect(to string) error {
	v.w.Header().Set("Location", to)
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// notice words the outcome that a redirect reports. It takes no text from the
// address, which anyone can make up.
func (v *visit) notice() string {
	n, _ := strconv.ParseUint(v.query.Get("n"), 10, 63)
	letters := human.Count(int64(n), "dead letter")
	return map[string]string{
		"replay":  "Replayed " + letters + ".",
		"discard": "Discarded " + letters + ".",
		"pause":   "Paused in every process. Running handlers finish, and its messages go on being stored.",
		"resume":  "Resumed.",
		"cancel":  "The scheduled message is cancelled.",

		"resume-tenant": "The tenant is no longer held.",
	}[v.query.Get("done")]
}

func (v *visit) setPaused(action string) error {
	set := v.client.Resume
	if action == "pause" {
		set = v.client.Pause
	}
	if err := set(v.r.Context(), v.query.Get("consumer")); err != nil {
		return err
	}
	return v.redirect(link("done", action))
}

type confirmPage struct {
	Button      string
	Consequence string
	Destroys    bool
	Facts       []fact
	Post, Back  string
}

type fact struct{ Name, Value string }

func (v *visit) confirmDead(action string, f admin.DeadFilter, params url.Values) error {
	ctx := v.r.Context()
	n, until, err := v.client.CountDead(ctx, f)
	if err != nil {
		return err
	}
	if n == 0 {
		return refuse(http.StatusNotFound, "No dead letters match any more. Someone may have dealt with them.")
	}
	facts, err := v.describe(ctx, f)
	if err != nil {
		return err
	}
	page := confirmPage{
		Button: "Replay " + human.Count(n, "dead letter"), Facts: facts, Back: afterDead(f),
		Consequence: "Each goes again, under its own id, to the consumer that gave it up and to no other.",
	}
	if action == "discard" {
		page.Button, page.Destroys = "Discard "+human.Count(n, "dead letter"), true
		page.Consequence = "A discarded message is never delivered to this consumer. This cannot be undone."
	}
	// Fixed times keep the action to what was counted, however long the page stays open.
	if !f.Since.IsZero() {
		params.Set("since", f.Since.UTC().Format(time.RFC3339Nano))
	}
	page.Post = amend(params, "do", action, "confirmed", "yes", "until", until.UTC().Format(time.RFC3339Nano))
	return render(v, "confirm", frame[confirmPage]{Title: page.Button + "?", Tab: "dead", Body: page}, nil)
}

func (v *visit) describe(ctx context.Context, f admin.DeadFilter) ([]fact, error) {
	var groupError string
	if f.Group != "" {
		groups, _, err := v.client.DeadGroups(ctx, f, 1)
		if err == nil {
			err = v.redactGroups(f, groups)
		}
		if err != nil {
			return nil, err
		}
		f.Consumer, f.Type, groupError = groups[0].Consumer, groups[0].Type, groups[0].Error
	}
	var facts []fact
	add := func(name, value string, applies bool) {
		if applies {
			facts = append(facts, fact{name, value})
		}
	}
	add("Consumers", "all of them", f.Consumer == "")
	add("Consumer", f.Consumer, f.Consumer != "")
	add("Message", f.ID, f.ID != "")
	add("Type", f.Type, f.Type != "")
	add("Error", groupError, f.Group != "")
	add("Error contains", f.ErrorContains, f.ErrorContains != "")
	add("Died since", human.Time(f.Since), !f.Since.IsZero())
	add("Died before", human.Time(f.Until), !f.Until.IsZero())
	return facts, nil
}

// afterDead is the page to return to from an action on dead letters.
func afterDead(f admin.DeadFilter, pairs ...string) string {
	if f.ID != "" {
		return link(append(pairs, "page", "message", "id", f.ID)...)
	}
	return link(append(pairs, "page", "dead")...)
}

// changeDead never sets All: the confirmation page always adds a time, so an
// empty filter is a mistake, and admin refuses it.
func (v *visit) changeDead(action string, f admin.DeadFilter) error {
	change := v.client.Replay
	if action == "discard" {
		change = v.client.Discard
	}
	n, err := change(v.r.Context(), f, nil)
	if err != nil && n > 0 {
		return fmt.Errorf("%w (after %s; repeat the %s for the rest)", err, human.Count(n, "dead letter"), action)
	} else if err != nil {
		return err
	}
	return v.redirect(afterDead(f, "done", action, "n", strconv.FormatInt(n, 10)))
}

func (v *visit) confirmCancel() error {
	msgs, _, err := v.client.Find(v.r.Context(), admin.Query{ID: v.query.Get("id")})
	if err != nil {
		return err
	}
	msg := msgs[0]
	if msg.ScheduledFor.IsZero() {
		return refuse(http.StatusNotFound, "That message is not waiting for its time any more.")
	}
	page := confirmPage{
		Button: "Cancel this message", Destroys: true,
		Consequence: "It will never be delivered. This cannot be undone.",
		Facts:       []fact{{"Message", msg.ID}, {"Type", msg.Type}, {"Due", human.Time(msg.ScheduledFor)}},
		Post:        link("do", "cancel", "id", msg.ID, "confirmed", "yes"),
		Back:        link("page", "schedules"),
	}
	return render(v, "confirm", frame[confirmPage]{Title: "Cancel a scheduled message?", Tab: "schedules", Body: page}, nil)
}

func (v *visit) cancel() error {
	if err := v.client.CancelScheduled(v.r.Context(), v.query.Get("id")); err != nil {
		return err
	}
	return v.redirect(link("page", "schedules", "done", "cancel"))
}
