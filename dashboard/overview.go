package dashboard

import (
	"cmp"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

var spans = map[string]time.Duration{"hour": time.Hour, "day": 24 * time.Hour, "week": 7 * 24 * time.Hour}

// historyCard is the charts of a page, and the choice of their span.
type historyCard struct {
	Span    string
	Links   []fact
	Charts  []chart
	Problem *problem
}

// startHistory starts reading the span that the address asks for.
func (v *visit) startHistory(consumer string) (historyCard, func() (admin.History, error)) {
	card := historyCard{Span: v.query.Get("span")}
	if spans[card.Span] == 0 {
		card.Span = "hour"
	}
	for _, name := range []string{"hour", "day", "week"} {
		card.Links = append(card.Links, fact{name, pageLink(v.query, "span", name) + "#history"})
	}
	span := spans[card.Span]
	return card, beside(func() (admin.History, error) { return v.client.History(v.r.Context(), consumer, span) })
}

// overview reads the consumers, for the page and for its notice.
func (v *visit) overview() (admin.Overview, error) {
	overview, err := v.client.Overview(v.r.Context())
	for i := range overview.Consumers {
		if h := &overview.Consumers[i]; h.Hold != nil {
			h.Hold = new(*h.Hold) // it may be the store's own
			err = cmp.Or(err, v.redactHold(h.Hold))
		}
	}
	v.shown = overview.Consumers
	return overview, err
}

// evidence is the page that shows what is behind a trouble.
func evidence(h admin.Health, trouble admin.Trouble) string {
	switch trouble {
	case admin.Dying:
		return link("page", "dead", "consumer", h.Name)
	case admin.Blocked:
		return link("page", "letters", "consumer", h.Name)
	case admin.Failing:
		return link("page", "deliveries", "consumer", h.Name, "state", "retrying")
	case admin.Behind:
		return link("page", "deliveries", "consumer", h.Name, "state", "waiting")
	case admin.Unserved:
		return link("page", "processes")
	}
	return link("page", "consumer", "consumer", h.Name)
}

type consumerRow struct {
	admin.Health
	Trend string // the path of its backlog's line
}

type consumersPage struct {
	Consumers               []consumerRow
	Troubled, Backlog, Dead int64
	Flow                    admin.Flow
	Incomplete              *problem
	History                 historyCard
}

func (v *visit) consumers() error {
	card, history := v.startHistory("")
	overview, err := v.overview()
	past, pastErr := history()

	page := consumersPage{Incomplete: problemOf(overview.Incomplete)}
	var unfinished int64
	own := map[string][]store.Point{}
	for _, p := range past.Points {
		own[p.Consumer] = append(own[p.Consumer], p)
	}
	all := timelineOf(past)
	for _, h := range overview.Consumers {
		row, open := consumerRow{Health: h}, human.Backlog(h.ConsumerStatus)+h.Processing
		if pastErr == nil {
			row.Trend = all.only(own[h.Name]).trend(open)
		}
		page.Consumers = append(page.Consumers, row)
		page.Troubled += int64(min(len(h.Troubles), 1))
		page.Backlog += human.Backlog(h.ConsumerStatus)
		page.Dead += h.Dead
		page.Flow = admin.Flow{Known: page.Flow.Known || h.Flow.Known, In: page.Flow.In + h.Flow.In, Out: page.Flow.Out + h.Flow.Out}
		unfinished += open
	}
	if card.Problem = problemOf(pastErr, err, overview.Incomplete); pastErr == nil {
		card.Charts = []chart{all.backlogChart(unfinished, err == nil), all.outcomeChart()}
	}
	page.History = card
	return render(v, "consumers", frame[consumersPage]{Title: "Consumers", Tab: "consumers", Live: true, Body: page}, err)
}

type consumerPage struct {
	Section section
	admin.Health
	Incomplete *problem
	History    historyCard
	// Deliveries is the first few that are retrying.
	Deliveries        []store.OpenDelivery
	DeliveriesProblem *problem
}

func (v *visit) consumer() error {
	const retriesShown = 5
	ctx, name := v.r.Context(), v.query.Get("consumer")
	card, history := v.startHistory(name)
	retrying := beside(func() ([]store.OpenDelivery, error) {
		open, _, err := v.client.Deliveries(ctx, admin.DeliveryFilter{Consumer: name, State: store.Failed}, admin.Page{Limit: retriesShown})
		return open, err
	})
	overview, err := v.overview()
	past, pastErr := history()
	open, openErr := retrying()
	openErr = cmp.Or(openErr, v.redactDeliveries(open))

	page := consumerPage{Section: section{name, "summary"}, Incomplete: problemOf(overview.Incomplete)}
	if i := slices.IndexFunc(overview.Consumers, func(h admin.Health) bool { return h.Name == name }); i >= 0 {
		page.Health = overview.Consumers[i]
	} else if err == nil {
		// This words the error, unless the consumer has only just appeared.
		if page.ConsumerStatus, err = v.client.Consumer(ctx, name); err != nil {
			return err
		}
	}
	if page.DeliveriesProblem = problemOf(openErr, err, overview.Incomplete); openErr == nil {
		page.Deliveries = open
	}
	if card.Problem = problemOf(pastErr, err, overview.Incomplete, openErr); pastErr == nil {
		line := timelineOf(past)
		card.Charts = []chart{
			line.backlogChart(human.Backlog(page.ConsumerStatus)+page.Processing, err == nil), line.outcomeChart(),
			line.meanChart("Mean time waited", func(t store.Tally) store.Seconds { return t.Waited }),
			line.meanChart("Mean time run", func(t store.Tally) store.Seconds { return t.Ran }),
		}
	}
	page.History = card
	return render(v, "consumer", frame[consumerPage]{Title: name, Tab: "consumers", Live: true, Body: page}, err)
}
