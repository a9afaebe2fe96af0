package storetest

import (
	"context"
	"errors"
	"reflect"
	"runtime"
	"strings"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// tries is how often a call is made that may have lost a race for locks.
const tries = 8

// method is the form of most of a store's methods.
type method[Request, Result any] = func(context.Context, Request) (Result, error)

// call makes a call that must succeed.
func call[Request, Result any](p *probe, m method[Request, Result], req Request) (res Result) {
	p.t.Helper()
	p.succeeds(nameOf(m), func() (err error) {
		res, err = m(p.ctx, req)
		return err
	})
	return res
}

// listing is call for a method that takes no request.
func listing[Result any](p *probe, m func(context.Context) (Result, error)) Result {
	p.t.Helper()
	res, err := m(p.ctx)
	p.noError(nameOf(m), err)
	return res
}

// nameOf returns the name of a method value, such as "Store.Claim".
func nameOf(m any) string {
	name := runtime.FuncForPC(reflect.ValueOf(m).Pointer()).Name() // like example.com/store.Store.Claim-fm
	_, name, _ = strings.Cut(name[strings.LastIndex(name, "/")+1:], ".")
	return strings.NewReplacer("-fm", "", "(*openTx)", "TxWriter").Replace(name)
}

// succeeds requires that a call returns nil. A database may break a deadlock by failing
// one of the calls in it, and a store passes that error on. So in a case whose calls
// overlap, a failed call is repeated, as the bus would.
func (p *probe) succeeds(name string, try func() error) {
	p.t.Helper()
	err := try()
	for n := 1; n < tries && p.mayRepeat(err); n++ {
		p.t.Logf("%s is repeated after an error: %v", name, err)
		time.Sleep(brief << n)
		err = try()
	}
	p.noError(name, err)
}

func (p *probe) mayRepeat(err error) bool {
	final := errors.Is(err, store.ErrRejected) || errors.As(err, new(txError)) || p.ctx.Err() != nil
	return err != nil && !final && p.overlaps.Load() && !p.harness.NoDeadlocks
}

// txError is the error of a call in a transaction, which is never repeated.
type txError struct{ error }

func inTx[Result any](res Result, err error) (Result, error) {
	if err != nil {
		err = txError{err}
	}
	return res, err
}

func (e txError) Error() string { return "in a transaction: " + e.error.Error() }
func (e txError) Unwrap() error { return e.error }

func (tx *openTx) Schedule(ctx context.Context, req store.ScheduleRequest) (store.Placement, error) {
	return inTx(tx.TxWriter.Schedule(ctx, req))
}

func (tx *openTx) Cancel(ctx context.Context, id string) (bool, error) {
	return inTx(tx.TxWriter.Cancel(ctx, id))
}

func (tx *openTx) Complete(ctx context.Context, req store.CompleteRequest) (bool, error) {
	return inTx(tx.TxWriter.Complete(ctx, req))
}
