package dispatch_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux/internal/dispatch"
	"github.com/msgflux-go/msgflux/internal/telemetry"
	"github.com/msgflux-go/msgflux/internal/testkit"
	"github.com/msgflux-go/msgflux/store"
)

var errBoom = errors.New("boom")

type memory struct{ results []dispatch.Result }

func (m *memory) Done(_ *dispatch.Job, r dispatch.Result) { m.results = append(m.results, r) }

type leased struct {
	*memory
	lost error
}

func (l leased) Lost(time.Time) error                  { return l.lost }
func (leased) Stopped() bool                           { return false }
func (leased) Admit() (time.Duration, error)           { return 0, nil }
func (leased) Judge(r dispatch.Result) dispatch.Result { return r }
func (leased) InTx() bool                              { return false }

func TestVerdicts(t *testing.T) {
	returns := func(err error) func(context.Context) error { return func(context.Context) error { return err } }
	later := returns(dispatch.RetryAfter(25*time.Second, dispatch.NoHold, errBoom))
	for name, c := range map[string]struct {
		handler func(context.Context) error
		lease   *leased
		calls   int
		verdict dispatch.Verdict
		text    string
	}{
		"success":              {returns(nil), nil, 1, dispatch.Succeeded, ""},
		"error":                {returns(errBoom), nil, 3, dispatch.Failed, "boom"},
		"panic":                {func(context.Context) error { panic("kaput") }, nil, 3, dispatch.Failed, "panic: kaput"},
		"Permanent":            {returns(dispatch.Permanent(errBoom)), nil, 1, dispatch.Rejected, "boom"},
		"RetryAfter in memory": {later, nil, 3, dispatch.Failed, "msgflux: the timeout of 1m0s ran out: boom"},
		"RetryAfter, leased":   {later, &leased{}, 1, dispatch.Postponed, "boom"},
		"a lost lease":         {returns(nil), &leased{lost: errBoom}, 0, dispatch.Interrupted, "boom"},
		"cancelled": {func(ctx context.Context) error {
			dispatch.FromContext(ctx).Cancel(errBoom)
			<-ctx.Done()
			return context.Cause(ctx)
		}, nil, 1, dispatch.Interrupted, "boom: boom"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				observer, err := telemetry.New(nil, nil, nil)
				testkit.Equal(t, "telemetry", err, nil)
				m := new(memory)
				var origin dispatch.Origin = m
				if c.lease != nil {
					origin = leased{m, c.lease.lost}
				}
				j := new(dispatch.Job).Init(new(store.Message), &dispatch.Route{
					Retries: 2, RetryDelay: time.Second, Timeout: time.Minute, Telemetry: observer.Processor("c", "t"),
					Invoke: func(ctx context.Context, _ *store.Message) error { return c.handler(ctx) },
				}, origin, 0)

				for wait, again := time.Duration(0), true; again; wait, again = j.Again() {
					time.Sleep(wait)
					j.Call()
				}
				j.Finish()
				testkit.Equal(t, "results, calls, verdict and text",
					[]any{len(m.results), j.Attempts(), m.results[0].Verdict, m.results[0].Text}, []any{1, c.calls, c.verdict, c.text})
			})
		})
	}
}
