package dashboard

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

// act serves an action's address. A POST carries the action out; anything else,
// and a POST that would destroy data unconfirmed, only asks.
func (v *visit) act() error {
	if !v.actions {
		return refuse(http.StatusForbidden, "This dashboard is read-only. To allow changes, start \"msgflux dashboard\" with --actions, or pass dashboard.WithActions() in your program.")
	}
	if err := v.origins.Check(v.r); err != nil {
		return v.foreignOrigin()
	}
	posted := v.r.Method == http.MethodPost
	confirmed := posted && v.query.Get("confirmed") == "yes"

	switch action := v.query.Get("do"); action {
	case "pause", "resume", "resume-tenant", "run-now":
		if !posted {
			v.w.Header().Set("Allow", http.MethodPost)
			return refuse(http.StatusMethodNotAllowed, "This action needs its button, and cannot be opened as a page.")
		}
		switch action {
		case "resume-tenant":
			return v.resumeTenant()
		case "run-now":
			return v.runNow()
		}
		return v.setPaused(action)
	case "erase":
		if confirmed {
			return v.erase()
		}
		return v.confirmErase()
	case "backfill":
		return v.backfill(confirmed)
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

func (v *visit) setPaused(action string) error {
	set, consumer := v.client.Resume, v.query.Get("consumer")
	if action == "pause" {
		set = v.client.Pause
	}
	if err := set(v.r.Context(), consumer); err != nil {
		return err
	}
	return v.finish(link(), "done", action, "of", consumer)
}

type confirmPage struct {
	Button               string
	Consequence, Warning string
	Destroys             bool
	// Long marks an action that may take several requests.
	Long       bool
	Facts      []fact
	Post, Back string
}

type fact struct{ Name, Value string }

// add lists a fact, unless it is empty.
func (p *confirmPage) add(name, value string) {
	if value != "" {
		p.Facts = append(p.Facts, fact{name, value})
	}
}

func (p *confirmPage) addTime(name string, t time.Time) {
	if !t.IsZero() {
		p.add(name, human.Time(t))
	}
}

// addMessage lists what tells an operator whether this is the message that they mean.
func (p *confirmPage) addMessage(msg admin.Message) {
	p.add("Message", msg.ID)
	p.add("Type", msg.Type)
	p.add("Key", msg.Key)
	if msg.Tenant != "" {
		p.add("Tenant", human.Tenant(msg.Tenant))
	}
	p.addTime("Due", msg.ScheduledFor)
	for _, d := range msg.Deliveries {
		p.add("Consumer", d.Consumer+": "+human.State(d.State))
	}
}

func messageLink(id string) string { return link("page", "message", "id", id) }

func (v *visit) confirmCancel() error {
	id, consumer := v.query.Get("id"), v.query.Get("consumer")
	msg, err := v.client.PreviewCancel(v.r.Context(), id, consumer)
	if err != nil {
		return err
	}
	v.redact(&msg)
	page := confirmPage{
		Button: "Cancel this message", Destroys: true, Back: v.back(messageLink(id)),
		Consequence: "It will never be delivered. This cannot be undone.",
	}
	if len(msg.Deliveries) > 0 {
		page.Consequence = "It will not be tried again by the consumers below. This cannot be undone."
	}
	if slices.ContainsFunc(msg.Deliveries, func(d store.DeliveryStatus) bool { return d.State == store.Processing }) {
		page.Warning = "A running handler is told to stop. If it succeeds even so, the message counts as completed."
	}
	page.addMessage(msg)
	page.Post = link("do", "cancel", "id", id, "consumer", consumer, "confirmed", "yes", "back", page.Back)
	return render(v, "confirm", frame[confirmPage]{Title: "Cancel this message?", Body: page}, nil)
}

func (v *visit) cancel() error {
	id, consumer := v.query.Get("id"), v.query.Get("consumer")
	err := v.client.Cancel(v.r.Context(), id, consumer)
	if err != nil && (!errors.Is(err, admin.ErrWrongState) || !v.isCancelled(id, consumer)) {
		return err
	}
	return v.finish(messageLink(id), "done", "cancel", "of", id)
}

// isCancelled recognises a request that was sent twice, which should get the same answer.
func (v *visit) isCancelled(id, consumer string) bool {
	msgs, _, err := v.client.Find(v.r.Context(), admin.Query{ID: id})
	return err == nil && (msgs[0].Cancelled || slices.ContainsFunc(msgs[0].Deliveries, func(d store.DeliveryStatus) bool {
		return d.State == store.Cancelled && (consumer == "" || consumer == d.Consumer)
	}))
}

func (v *visit) runNow() error {
	id := v.query.Get("id")
	if err := v.client.RunNow(v.r.Context(), id, v.query.Get("consumer")); err != nil {
		return err
	}
	return v.finish(messageLink(id), "done", "run-now", "of", id)
}

func (v *visit) confirmErase() error {
	q := admin.Query{ID: v.query.Get("id"), Key: v.query.Get("key")}
	if (q.ID == "") == (q.Key == "") {
		return refuse(http.StatusBadRequest, "Say what to erase, with either an id or a key.")
	}
	msgs, more, err := v.client.Find(v.r.Context(), q)
	if err != nil {
		return err
	}
	page := confirmPage{
		Button: "Erase " + human.Matches(len(msgs), more), Destroys: true, Long: true,
		Back:        v.back(link("page", "message", "id", q.ID, "key", q.Key)),
		Consequence: "Payload, headers and errors are removed for every consumer, and running handlers are told to stop. This cannot be undone.",
	}
	// Find ignores pasted space, and Erase does not.
	if q.ID != "" {
		q.ID = msgs[0].ID
		v.redact(&msgs[0])
		page.addMessage(msgs[0])
	} else {
		q.Key = msgs[0].Key
		page.add("Key", q.Key)
		page.add("Messages", "all with this key, in any state")
	}
	page.Post = link("do", "erase", "id", q.ID, "key", q.Key, "confirmed", "yes", "back", page.Back)
	return render(v, "confirm", frame[confirmPage]{Title: page.Button + "?", Body: page}, nil)
}

func (v *visit) erase() error {
	req := admin.EraseRequest{ID: v.query.Get("id"), Key: v.query.Get("key")}
	return v.work("erase", link("page", "message"), func(ctx context.Context, progress func(done, total int64)) (int64, error) {
		n, err := v.client.Erase(ctx, req, v.onTop(progress))
		if errors.Is(err, admin.ErrNotFound) { // the notice says that there was none
			return n, nil
		}
		return n, err
	})
}
