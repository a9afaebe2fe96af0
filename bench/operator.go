package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/store"
)

// operator makes every read of package admin, and opens every page of the dashboard, on the
// store that makeTrouble has filled.
type operator struct {
	client *admin.Client
	pages  http.Handler
	// group is the id of the largest group of dead letters, once a look has listed them.
	group string
}

// look is one read or one page.
type look struct {
	name string
	// kind is slowestRead or slowestPage.
	kind metric
	take func(context.Context) error
}

func (l look) metric() metric { return metric(l.name + ", ms") }

func (o *operator) looks() []look {
	looks := append(o.reads(), o.deadReads()...)
	for _, query := range []string{
		"page=consumers", "page=consumers&span=week",
		"page=consumer&consumer=troubled", "page=consumer&consumer=troubled&span=day",
		"page=deliveries&consumer=troubled&state=waiting", "page=deliveries&consumer=troubled&state=running",
		"page=deliveries&consumer=troubled&state=retrying", "page=deliveries&consumer=troubled&state=blocked",
		"page=tenants&consumer=troubled", "page=held&consumer=troubled",
		"page=dead", "page=dead&error=partner",
		"page=letters", "page=letters&group=largest", "page=letters&error=declined",
		"page=message&q=oldest", "page=message&q=troubled",
		"page=schedules", "page=periodic", "page=processes",
		// These ask for a confirmation, and change nothing.
		"do=replay&group=largest", "do=discard&consumer=troubled", "do=cancel&id=newest", "do=erase&key=troubled",
		"do=backfill&consumer=troubled&step=form", "do=backfill&consumer=troubled",
	} {
		looks = append(looks, look{"`?" + query + "`", slowestPage, func(ctx context.Context) error { return o.open(ctx, query) }})
	}
	return looks
}

// open fails also for a page on which only a part could not be read.
func (o *operator) open(ctx context.Context, query string) error {
	query = strings.Replace(query, "group=largest", "group="+url.QueryEscape(o.group), 1)
	answer := httptest.NewRecorder()
	o.pages.ServeHTTP(answer, httptest.NewRequestWithContext(ctx, http.MethodGet, "/?"+query, nil))
	if _, problem, found := strings.Cut(answer.Body.String(), `problem" role="alert">`); found || answer.Code != http.StatusOK {
		return fmt.Errorf("status %d: %.500s", answer.Code, problem)
	}
	return nil
}

func (o *operator) reads() []look {
	c := o.client
	read := func(name string, take func(context.Context) error) look { return look{name, slowestRead, take} }
	looks := []look{
		read("Consumers", func(ctx context.Context) error { return some(c.Consumers(ctx)) }),
		read("Consumer", func(ctx context.Context) error { return errorOf(c.Consumer(ctx, troubled)) }),
		read("Overview", func(ctx context.Context) error {
			overview, err := c.Overview(ctx)
			return errors.Join(err, overview.Incomplete)
		}),
		read("History", func(ctx context.Context) error { return errorOf(c.History(ctx, "", 7*24*time.Hour)) }),
		read("Tenants", func(ctx context.Context) error { return some(c.Tenants(ctx, troubled, 0)) }),
		read("HeldTenants", func(ctx context.Context) error {
			_, _, err := c.HeldTenants(ctx, troubled, "", admin.Page{})
			return err
		}),
		read("Find by id", func(ctx context.Context) error { return someOfPage(c.Find(ctx, admin.Query{ID: oldestID})) }),
		read("Find by key", func(ctx context.Context) error { return someOfPage(c.Find(ctx, admin.Query{Key: troubled})) }),
		read("FirstInLine", func(ctx context.Context) error { return some(c.FirstInLine(ctx, troubled)) }),
		read("Schedules", func(ctx context.Context) error { return someOfPage(c.Schedules(ctx, "", admin.Page{})) }),
		read("CountSchedules", func(ctx context.Context) error { return errorOf(c.CountSchedules(ctx, "")) }),
		read("Periodics", func(ctx context.Context) error { return errorOf(c.Periodics(ctx)) }),
		read("Processes", func(ctx context.Context) error { return some(c.Processes(ctx)) }),
		read("PreviewCancel", func(ctx context.Context) error { return errorOf(c.PreviewCancel(ctx, newestID, "")) }),
		read("PreviewBackfill", func(ctx context.Context) error {
			return errorOf(c.PreviewBackfill(ctx, admin.BackfillRequest{Consumer: troubled}))
		}),
	}
	// Nothing is in the last three states, which is the worst case for a list that has to search.
	for _, state := range []store.State{store.Pending, store.DeadLettered, store.Processing, store.Failed, store.Blocked} {
		list := func(f admin.DeliveryFilter) func(context.Context) error {
			return func(ctx context.Context) error {
				open, _, err := c.Deliveries(ctx, f, admin.Page{})
				if state == store.Pending || state == store.DeadLettered {
					return some(open, err)
				}
				return err
			}
		}
		// In the report, "failed" would read as a trial that has failed.
		name := strings.Replace(string(state), string(store.Failed), "retrying", 1)
		looks = append(looks,
			read("Deliveries by consumer, "+name, list(admin.DeliveryFilter{Consumer: troubled, State: state})),
			read("Deliveries by key, "+name, list(admin.DeliveryFilter{Key: troubled, State: state})))
	}
	return looks
}

// deadReads has a filter that matches all, one that matches nearly all, and one that matches only the last.
func (o *operator) deadReads() (looks []look) {
	for _, text := range []string{rareError, commonError, ""} {
		f, suffix := admin.DeadFilter{}, ""
		if text != "" {
			f, suffix = admin.DeadFilter{Consumer: troubled, ErrorContains: text}, fmt.Sprintf(" with %q", text)
		}
		looks = append(looks,
			look{"DeadGroups" + suffix, slowestRead, func(ctx context.Context) error {
				groups, _, err := o.client.DeadGroups(ctx, f, 0)
				if len(groups) > 0 {
					o.group = groups[0].ID
				}
				return some(groups, err)
			}},
			look{"DeadLetters" + suffix, slowestRead, func(ctx context.Context) error {
				return someOfPage(o.client.DeadLetters(ctx, f, admin.Page{}))
			}},
			look{"CountDead" + suffix, slowestRead, func(ctx context.Context) error {
				n, _, err := o.client.CountDead(ctx, f)
				if err == nil && n == 0 {
					return errNothingFound
				}
				return err
			}})
	}
	return looks
}

// errNothingFound keeps a quick but wrong answer from counting.
var errNothingFound = errors.New("nothing was found")

func errorOf[T any](_ T, err error) error { return err }

func some[T any](list []T, err error) error {
	if err == nil && len(list) == 0 {
		return errNothingFound
	}
	return err
}

func someOfPage[T, Next any](list []T, _ Next, err error) error { return some(list, err) }
