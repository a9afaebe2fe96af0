package dashboard

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/human"
	"github.com/msgflux-go/msgflux/store"
)

//go:embed templates assets
var files embed.FS

var templates = sync.OnceValue(func() *template.Template {
	return template.Must(template.New("").Funcs(template.FuncMap{
		"link":       link,
		"amend":      amend,
		"asset":      assetLink,
		"line":       human.Line,
		"lines":      human.Lines,
		"hidden":     func(text string) bool { return strings.Contains(text, human.Hidden) },
		"clip":       human.Clip,
		"number":     human.Number,
		"count":      human.Count,
		"duration":   human.Duration,
		"utc":        human.Time,
		"relative":   func(t time.Time) string { return human.Relative(t, time.Now()) },
		"state":      human.State,
		"order":      human.Order,
		"conditions": human.Conditions,
		"reason":     human.Reason,
		"outlook":    human.Outlook,
		"rate":       human.Rate,
		"span":       human.Span,
		"about":      human.About,
		"types":      human.Types,
		"durable":    human.Durable,
		"debounce":   human.Debounce,
		"serves":     human.Serves,
		"backlog":    human.Backlog,
		"processes":  human.Processes,
		"evidence":   evidence,
		"tenant":     human.Tenant,
		"limit":      human.Limit,
		"probe":      func(h store.Hold) string { return human.NextProbe(h, time.Now()) },
	}).ParseFS(files, "templates/*.html"))
})

// frame is what every page has, and Body what is its own.
type frame[T any] struct {
	Title string
	Tab   string
	// Live has the page keep itself current.
	Live    bool
	Actions bool
	Search  string
	Notice  string
	// Here is this page's address, for links to lead back to. Back is the one that led here, if any.
	Here, Back string
	// Problem is why the page lacks its content.
	Problem *problem
	Body    T
}

// problem is why a page, or one card of it, lacks its content.
type problem struct {
	Heading, Text string
	// Detail is the driver's own text, if the store has failed.
	Detail string
}

// problemOf words an error. told lists those that the page shows before it, so that one
// outage is described once.
func problemOf(err error, told ...error) *problem {
	heading := "That cannot be done"
	switch statusOf(err) {
	case http.StatusOK:
		return nil
	case http.StatusNotFound:
		heading = "Not found"
	case http.StatusConflict:
		heading = "Nothing to do"
	case http.StatusNotImplemented:
		heading = "Not available with this store"
	case http.StatusServiceUnavailable:
		if slices.ContainsFunc(told, func(other error) bool { return statusOf(other) == http.StatusServiceUnavailable }) {
			return &problem{Heading: "This part is missing too"}
		}
		summary, detail := human.Failure(err)
		return &problem{"The store failed", summary, detail}
	}
	text := strings.TrimSuffix(err.Error(), ": "+errors.ErrUnsupported.Error())
	for _, kind := range []error{admin.ErrInvalid, admin.ErrNotFound, admin.ErrWrongState} {
		text = strings.TrimPrefix(text, kind.Error()+": ")
	}
	return &problem{Heading: heading, Text: human.Clip(strings.TrimPrefix(text, "admin: "), 4000)}
}

// beside starts a read that is independent of the page's others, and returns a function
// that waits for its answer.
func beside[T any](read func() (T, error)) func() (T, error) {
	answer := sync.OnceValues(read)
	go func() { _, _ = answer() }()
	return answer
}

// render answers with a whole page. If cause is set, the page shows it and has
// its status, so a form with a mistake in it stays there to be corrected.
func render[T any](v *visit, name string, page frame[T], cause error) error {
	page.Actions, page.Search, page.Notice, page.Problem = v.actions, v.query.Get("q"), v.notice(), problemOf(cause)
	page.Here, page.Back = v.here(), v.back("")
	var out bytes.Buffer
	if err := templates().ExecuteTemplate(&out, name+".html", page); err != nil {
		return refuse(http.StatusInternalServerError, "dashboard: render %s: %v", name, err)
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.w.WriteHeader(statusOf(cause))
	// Form fields repeat what was typed, which need not be UTF-8. The write fails
	// only when the visitor has left.
	_, _ = v.w.Write(bytes.ToValidUTF8(out.Bytes(), []byte("\ufffd")))
	return nil
}

func (v *visit) fail(cause error) {
	if err := render(v, "error", frame[struct{}]{Title: problemOf(cause).Heading}, cause); err != nil {
		http.Error(v.w, err.Error(), http.StatusInternalServerError)
	}
}

// link makes a relative address from names and values.
func link(pairs ...string) string { return amend(nil, pairs...) }

// amend is link, starting from the given parameters. An empty value removes one.
func amend(base url.Values, pairs ...string) string {
	query := url.Values{}
	for name := range base {
		if value := base.Get(name); value != "" {
			query.Set(name, value)
		}
	}
	for i := 0; i+1 < len(pairs); i += 2 {
		if query.Del(pairs[i]); pairs[i+1] != "" {
			query.Set(pairs[i], pairs[i+1])
		}
	}
	return "?" + query.Encode()
}

type asset struct {
	contentType string
	data        []byte
	version     string
}

var assets = sync.OnceValue(func() map[string]asset {
	all := map[string]asset{}
	for name, contentType := range map[string]string{
		"style.css": "text/css; charset=utf-8",
		"live.js":   "text/javascript; charset=utf-8",
		"forms.js":  "text/javascript; charset=utf-8",
		"icon.svg":  "image/svg+xml",
	} {
		data, err := files.ReadFile("assets/" + name)
		if err != nil {
			panic(err)
		}
		all[name] = asset{contentType, data, fmt.Sprintf("%.6x", sha256.Sum256(data))}
	}
	return all
})

func assetLink(name string) string { return link("asset", name, "v", assets()[name].version) }

func (v *visit) asset() error {
	a, ok := assets()[v.query.Get("asset")]
	if !ok {
		return errNoPage
	}
	// During a rolling deploy another version may be asked for, and must not stick.
	if v.query.Get("v") == a.version {
		v.w.Header().Set("Cache-Control", "private, max-age=31536000, immutable")
	}
	v.w.Header().Set("Content-Type", a.contentType)
	http.ServeContent(v.w, v.r, "", time.Time{}, bytes.NewReader(a.data))
	return nil
}
