package dashboard

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
)

// A long action is a series of short requests, each of which says how to go on. The server
// keeps nothing between them, so any replica can take the next, and to stop is not to send it.

// turn is about how long one of those requests works.
const turn = 500 * time.Millisecond

type wording struct{ doing, did, thing, nothing string }

func (w wording) outcome(n int64) string { return w.did + " " + human.Count(n, w.thing) + "." }

var longActions = map[string]wording{
	"replay":   {"Replaying", "Replayed", "dead letter", "None was left to replay. An earlier click, or someone else, has dealt with them."},
	"discard":  {"Discarding", "Discarded", "dead letter", "None was left to discard. An earlier click, or someone else, has dealt with them."},
	"erase":    {"Erasing", "Erased", "message", "No message has that id or key now. An earlier click may have erased it."},
	"backfill": {"Backfilling", "Queued", "message", "Nothing was queued: no retained message matches, or the consumer still has them all."},
}

type progressPage struct {
	Done, Total int64
	Outcome     string
	Post, Back  string
}

// work gives an action one turn. It then goes back if the action is finished, and otherwise
// shows how far it is, with a button that continues it.
func (v *visit) work(action, home string, run func(context.Context, func(done, total int64)) (int64, error)) error {
	ctx, endTurn := context.WithCancel(v.r.Context())
	defer endTurn()
	var page progressPage
	var preparing time.Duration
	started := time.Now()
	n, err := run(ctx, func(done, total int64) {
		page.Done, page.Total = done, total
		// Each turn counts anew, which must not take most of the time.
		if preparing = cmp.Or(preparing, time.Since(started)); time.Since(started) >= max(turn, 2*preparing) {
			endTurn()
		}
	})
	n += v.sofar()
	switch {
	case err == nil:
		return v.finish(home, "done", action, "n", strconv.FormatInt(n, 10))
	case ctx.Err() != nil:
		err = nil
	case n == 0 && page.Done == 0:
		return err
	}
	words := longActions[action]
	page.Outcome, page.Post, page.Back = words.outcome(n), amend(v.query, "n", strconv.FormatInt(n, 10)), v.back(home)
	return render(v, "progress", frame[progressPage]{Title: words.doing, Body: page}, err)
}

// onTop adds the earlier turns' work to the progress of an action that counts from zero in each.
func (v *visit) onTop(progress func(done, total int64)) func(done, total int64) {
	return func(done, total int64) { progress(v.sofar()+done, v.sofar()+total) }
}

type backfillPage struct{ Consumer, Type, Since, Until, Back string }

// backfill serves three steps: the form, the question and the work.
func (v *visit) backfill(confirmed bool) error {
	get := v.query.Get
	home := link("page", "consumer", "consumer", get("consumer"))
	form := backfillPage{get("consumer"), get("type"), get("since"), get("until"), v.back(home)}
	since, sinceErr := parseTime("since", form.Since)
	until, untilErr := parseTime("until", form.Until)
	req := admin.BackfillRequest{Consumer: form.Consumer, Type: form.Type, Since: since, Until: until, Cursor: get("cursor")}
	err := cmp.Or(sinceErr, untilErr)
	switch {
	case err == nil && confirmed:
		return v.work("backfill", home, func(ctx context.Context, progress func(done, total int64)) (int64, error) {
			n, next, err := v.client.Backfill(ctx, req, progress)
			v.query.Set("cursor", next)
			return n, err
		})
	case err == nil && get("step") != "form":
		if err = v.confirmBackfill(req, form.Back); err == nil {
			return nil
		}
	}
	return render(v, "backfill", frame[backfillPage]{Title: "Backfill", Tab: "consumers", Body: form}, err)
}

func (v *visit) confirmBackfill(req admin.BackfillRequest, back string) error {
	status, err := v.client.PreviewBackfill(v.r.Context(), req)
	if err != nil {
		return err
	}
	page := confirmPage{
		Button: "Backfill", Long: true, Warning: human.BackfillWarning(status.Order),
		Consequence: "The consumer gets every retained message that matches, also those that it has handled before. Other consumers see nothing.",
		Post:        amend(v.query, "confirmed", "yes", "since", exactly(req.Since), "until", exactly(req.Until), "back", back),
		Back:        amend(v.query, "step", "form", "confirmed", "", "cursor", "", "n", ""),
	}
	if req.Cursor != "" {
		page.Button = "Continue the backfill"
	}
	page.add("Consumer", req.Consumer)
	page.add("Type", cmp.Or(req.Type, "all that it subscribes to"))
	page.addTime("Published since", req.Since)
	page.addTime("Published before", req.Until)
	return render(v, "confirm", frame[confirmPage]{Title: page.Button + "?", Tab: "consumers", Body: page}, nil)
}
