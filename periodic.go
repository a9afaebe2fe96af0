package msgflux

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/cronspec"
	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/text"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

// Every publishes build's message at each occurrence of a cron spec. It must be
// called before Start, and needs a store.
//
// The spec is five fields (minute, hour, day of month, month, day of week), a
// descriptor such as @daily, or @every with a duration of at least 1s. It is in
// UTC unless it starts with CRON_TZ=Zone or TZ=Zone.
//
// Each occurrence is published once, however many processes define the same
// name and type. After downtime the latest missed occurrence is published, once. build may
// be called in several processes for one occurrence, so it should only build.
func Every[T any](b *Bus, name, cronSpec string, build func(due time.Time) T) error {
	return b.configure("Every", func() error {
		if err := text.CheckName(name); err != nil {
			return fmt.Errorf("msgflux: Every: the name %w", err)
		}
		spec, err := cronspec.Parse(cronSpec)
		switch {
		case err != nil:
			return fmt.Errorf("msgflux: Every %q: the spec %.255q is refused: %w", name, cronSpec, err)
		case build == nil:
			return fmt.Errorf("msgflux: Every %q: the build function is nil", name)
		case slices.ContainsFunc(b.periodics, func(p periodic) bool { return p.name == name }):
			return fmt.Errorf("msgflux: Every %q: the name is already in use", name)
		case len(b.periodics) >= maxRoutes:
			return fmt.Errorf("msgflux: Every %q: a bus takes at most %d", name, maxRoutes)
		case b.registry.caps.Periodic == nil:
			return unsupported("Every", "Periodic")
		}
		mt, err := b.registry.typeOf(reflect.TypeFor[T]())
		if err != nil {
			return err
		}
		b.periodics = append(b.periodics, periodic{name, mt.Name, spec, func(due time.Time) any { return build(due) }})
		return nil
	})
}

// periodic is one definition made with Every.
type periodic struct {
	name        string
	messageType string
	spec        *cronspec.Spec
	build       func(due time.Time) any
}

// periodicRunner publishes the occurrences of one periodic. Every process tries each
// occurrence, and the store lets the first succeed, so there is no leader.
type periodicRunner struct {
	periodic
	store     store.Periodic
	publisher *publisher
	admission *admission
	wake      func(consumers []string)
	log       *slog.Logger
	outage    *loop.Outage

	// inDoubt is the last try, if it failed in a way that leaves open whether it fired.
	inDoubt  *publication
	doubtDue time.Time

	storedAs string // the name of its mark in the store
	state    store.PeriodicState
	received time.Time // when state was, by this process's clock
}

// define records the spec. If the name belongs to another service's type, this
// one keeps its mark under a name that no user can choose, since it has a tab.
func (t *periodicRunner) define(ctx context.Context) error {
	req := store.DefineRequest{Name: t.name, Spec: t.spec.String(), Type: t.messageType}
	state, err := t.store.Define(ctx, req)
	if err == nil && state.Type != "" && state.Type != t.messageType {
		req.Name = fmt.Sprintf("%.40s\t%x", t.name, sha256.Sum256([]byte(t.name+"\t"+t.messageType)))
		state, err = t.store.Define(ctx, req)
	}
	if err == nil {
		t.storedAs, t.state, t.received = req.Name, state, time.Now()
	}
	return err
}

// now estimates the store's clock. The monotonic clock misses a suspend, so the
// wall clock counts too; if that makes a try early, the store refuses it.
func (t *periodicRunner) now() time.Time {
	return t.state.Now.Add(max(time.Since(t.received), time.Since(t.received.Round(0))))
}

func (t *periodicRunner) run(ctx context.Context) {
	defer t.giveUpDoubt()
	for ctx.Err() == nil {
		now := t.now()
		due := t.spec.Latest(t.state.Mark, now)
		if due.IsZero() {
			loop.Sleep(ctx, min(t.spec.Next(now).Sub(now), time.Minute))
			continue
		}
		p := newPublication(publishConfig{}, nil, 1)
		if err := usercode.Isolate(ctx, func(ctx context.Context) error {
			return cmp.Or(t.publisher.add(ctx, p, t.build(due)), p.checkStorable(t.publisher.caps))
		}); err != nil {
			if ctx.Err() == nil {
				t.log.Error("msgflux: skipped an occurrence whose message could not be built", "name", t.name, "due", due, "error", err)
			}
			t.state.Mark = due
			continue
		}
		p.Msgs[0].DueAt = due
		if t.admission.enter(false) != nil {
			return
		}
		err := withSendSpan(ctx, p.types[0].send, p, func() error { return t.fire(ctx, p, due) })
		t.admission.leave()
		loop.Sleep(ctx, t.outage.Note(ctx, err))
	}
}

func (t *periodicRunner) fire(ctx context.Context, p *publication, due time.Time) error {
	var res store.FireResult
	if err := loop.Within(ctx, loop.StoreTimeout, func(ctx context.Context) (err error) {
		res, err = t.store.Fire(ctx, store.FireRequest{Name: t.storedAs, Due: due, Message: p.Msgs[0]})
		return err
	}); err != nil {
		if !errors.Is(err, store.ErrRejected) {
			if !due.Equal(t.doubtDue) {
				t.giveUpDoubt()
			}
			t.inDoubt, t.doubtDue = p, due
		}
		return err
	}
	if res.Fired && due.Equal(t.doubtDue) {
		t.inDoubt = nil
	}
	t.giveUpDoubt()
	t.state, t.received = res.PeriodicState, time.Now()
	if !res.Fired && res.Mark.IsZero() {
		t.state.Mark = due // the store has lost the definition, as in a restore
		return loop.Within(ctx, loop.StoreTimeout, t.define)
	} else if !res.Fired {
		return nil
	}
	t.wake(res.Waiting)
	t.publisher.tellObserver(p.Msgs)
	if len(res.Waiting) == 0 && !p.hasMemoryCopies() {
		t.log.Warn("msgflux: a periodic message has no consumers", "name", t.name, "type", p.Msgs[0].Type)
	}
	// A full channel must not cost others the next occurrence, so a copy that finds
	// no room well before then is dropped.
	ctx, cancel := context.WithTimeout(ctx, t.spec.Next(t.state.Now).Sub(t.state.Now)/2)
	defer cancel()
	_ = t.publisher.memory.deliver(ctx, p, reservation{})
	return nil
}

// giveUpDoubt reports the at-most-once copies of a try that may have fired. The
// store cannot say whether that try or another process moved the mark.
func (t *periodicRunner) giveUpDoubt() {
	if p := t.inDoubt; p != nil {
		t.inDoubt = nil
		t.publisher.memory.drop(p.Copies(), DroppedUnproven, nil)
	}
}
