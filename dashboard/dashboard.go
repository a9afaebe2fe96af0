// Package dashboard serves web pages over a msgflux store: which consumer is in
// trouble and why, its history and its unfinished work, dead letters by cause, single
// messages, schedules and processes.
//
// It has no authentication of its own and shows payloads, so mount it behind
// yours. It loads nothing from other hosts, and needs JavaScript only to keep
// pages live and long actions going.
package dashboard

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/msgflux-go/msgflux/admin"
)

// maxQuery is above the longest link that a page makes from a valid filter, with the way back in it.
const maxQuery = 128 << 10

const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// Option configures [New].
type Option func(*handler)

// WithActions lets visitors replay and discard dead letters, pause and resume
// consumers, lift holds, cancel, hasten and erase messages, and backfill consumers.
// Without it the dashboard changes nothing.
func WithActions() Option {
	return func(h *handler) { h.actions = true }
}

// WithRedaction has redact change or clear a message's Payload and Headers before
// they are shown to the visitor who made r. It may be called concurrently, and
// several are applied in order. A payload that cannot be read is withheld
// instead, since no hook could tell what is in it.
//
// A string or number that redact takes out is also hidden wherever the message's
// key, its tenant or an error text repeats it. For that, a list reads the message
// behind each of its rows and calls redact with it. A hold does not record which
// message raised it, so its error is hidden whole. Of a message that a codec wrote, the
// key, the tenant and the errors are hidden whole too. Ids are always shown, and so are
// the names in the lists of tenants.
//
// A nil redact clears every payload and all headers.
func WithRedaction(redact func(r *http.Request, msg *admin.Message)) Option {
	if redact == nil {
		redact = func(_ *http.Request, msg *admin.Message) { msg.Payload, msg.Headers = nil, nil }
	}
	return func(h *handler) { h.redactors = append(h.redactors, redact) }
}

// WithCredentialsShown shows the headers that look like credentials, such as
// Authorization, Cookie and X-API-Key. Without it their values are hidden from
// every visitor, whatever [WithRedaction] leaves in.
func WithCredentialsShown() Option {
	return func(h *handler) { h.showCredentials = true }
}

// New returns the dashboard. It may be mounted at any path, with or without
// [http.StripPrefix] and a trailing slash: it ignores the path, and its links
// change only the query string.
//
// Actions are POST requests, refused when they come from another origin (see
// [http.CrossOriginProtection]). Over plain HTTP, a proxy must therefore pass the
// Host header on unchanged.
func New(client *admin.Client, opts ...Option) http.Handler {
	if client == nil {
		panic("dashboard: the client is nil")
	}
	h := &handler{client: client}
	for _, opt := range opts {
		opt(h)
	}
	return h
}

type handler struct {
	client          *admin.Client
	actions         bool
	showCredentials bool
	redactors       []func(*http.Request, *admin.Message)
	origins         http.CrossOriginProtection
}

// visit is one request and its answer.
type visit struct {
	*handler
	w     http.ResponseWriter
	r     *http.Request
	query url.Values
	// shown is the consumers on the page, against which a notice about one is checked.
	shown []admin.Health
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	header := w.Header()
	header.Set("Content-Security-Policy", contentPolicy)
	header.Set("X-Content-Type-Options", "nosniff")
	header.Set("Referrer-Policy", "same-origin")
	header.Set("Cache-Control", "no-store")

	v := &visit{handler: h, w: w, r: r}
	if err := v.route(); err != nil {
		v.fail(err)
	}
}

func (v *visit) route() (err error) {
	if len(v.r.URL.RawQuery) > maxQuery {
		return refuse(http.StatusRequestURITooLong, "The address is longer than %d bytes.", maxQuery)
	}
	// Dropping an unreadable parameter, as URL.Query does, would widen a filter.
	if v.query, err = url.ParseQuery(v.r.URL.RawQuery); err != nil {
		return refuse(http.StatusBadRequest, "The address is malformed: %v.", err)
	}
	reading := v.r.Method == http.MethodGet || v.r.Method == http.MethodHead
	if v.query.Has("do") && (reading || v.r.Method == http.MethodPost) {
		return v.act()
	}
	if !reading {
		v.w.Header().Set("Allow", "GET, HEAD")
		return refuse(http.StatusMethodNotAllowed, "This page can only be read.")
	}
	if v.query.Has("asset") {
		return v.asset()
	}
	switch v.query.Get("page") {
	case "", "consumers":
		return v.consumers()
	case "consumer":
		return v.consumer()
	case "deliveries":
		return v.deliveries()
	case "tenants":
		return v.tenants()
	case "periodic":
		return v.periodic()
	case "processes":
		return v.processes()
	case "held":
		return v.heldTenants()
	case "dead":
		return v.deadGroups()
	case "letters":
		return v.deadLetters()
	case "message":
		return v.message()
	case "schedules":
		return v.schedules()
	}
	return errNoPage
}

// refusal is an error of the dashboard's own, worded for the visitor.
type refusal struct {
	status int
	text   string
}

func (e refusal) Error() string { return e.text }

func refuse(status int, format string, args ...any) error {
	return refusal{status, fmt.Sprintf(format, args...)}
}

var errNoPage = refuse(http.StatusNotFound, "There is no such page.")

func statusOf(err error) int {
	own, isOwn := errors.AsType[refusal](err)
	switch {
	case err == nil:
		return http.StatusOK
	case isOwn:
		return own.status
	case errors.Is(err, admin.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, admin.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, admin.ErrWrongState):
		return http.StatusConflict
	case errors.Is(err, errors.ErrUnsupported):
		return http.StatusNotImplemented
	}
	return http.StatusServiceUnavailable
}
