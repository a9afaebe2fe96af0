package msgflux_test

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

type (
	payment struct {
		Cents int64
		Payee string
	}
	reordered struct {
		Payee string
		Cents int64
	}
)

func (payment) MessageType() string   { return "payment" }
func (reordered) MessageType() string { return "payment" }

func TestOnlyATrueRepeatReturnsNil(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r, id := newRig(t), msgflux.WithID("a")
		var got record[int64]
		on(r, "c", durably, func(_ context.Context, p payment) error { got.add(p.Cents); return nil })
		first := payment{1 << 60, "ann"}
		r.start().send(first, id)

		r.send(first, id, msgflux.WithHeader("try", "2"))
		rigOn(t, r.store, msgflux.WithCompression(0)).start().send(reordered{"ann", 1 << 60}, id)
		_, err := r.Schedule(t.Context(), first, time.Now().Add(time.Hour), msgflux.WithID("later"))
		ok(t, err)
		tx := r.begin()
		for why, err := range map[string]error{
			"another payload":      r.Publish(t.Context(), payment{1<<60 + 1, "ann"}, id),
			"another key":          r.Publish(t.Context(), first, id, msgflux.WithKey("k")),
			"with another payload": r.Publish(t.Context(), payment{1, "bob"}, id, msgflux.InTx(tx)),
			"waiting schedule":     r.Publish(t.Context(), first, msgflux.WithID("later")),
		} {
			is(t, err, msgflux.ErrDuplicate)
			says(t, err, why)
		}
		ok(t, tx.Commit())
		pass(time.Second)
		got.want(t, 1<<60)
	})
}

// loseReplies makes every insert take effect and then fail.
func loseReplies(f *faulty) {
	f.set(func(_ context.Context, method string, call func() error) error {
		if err := call(); method != "Insert" {
			return err
		}
		return errBoom
	})
}

func TestMemoryCopiesOfACommitInDoubt(t *testing.T) {
	id := msgflux.WithID("a")
	for name, c := range map[string]struct {
		patience      time.Duration
		lost          bool // the first try never reaches the store
		then          func(r *rig, f *faulty)
		copies, drops int
	}{
		"a repeat queues them":        {patience: time.Hour, copies: 1, then: func(r *rig, _ *faulty) { r.send(ping{1}, id); r.send(ping{1}, id) }},
		"also after the caller left":  {patience: time.Second, copies: 1, then: func(r *rig, _ *faulty) { r.send(ping{1}, id) }},
		"also if it was never stored": {patience: time.Hour, lost: true, copies: 1, then: func(r *rig, _ *faulty) { r.send(ping{1}, id) }},
		"also in a transaction": {patience: time.Hour, copies: 1, then: func(r *rig, f *faulty) {
			tx := f.Store.(*memstore.Store).Begin()
			r.send(ping{1}, id, msgflux.InTx(tx))
			ok(r.t, tx.Rollback())
		}},
		"no repeat":                   {patience: time.Hour, drops: 1, then: func(*rig, *faulty) {}},
		"a late repeat":               {patience: time.Hour, drops: 1, then: func(r *rig, _ *faulty) { pass(2 * time.Minute); r.send(ping{1}, id) }},
		"a repeat in another process": {patience: time.Second, drops: 1, then: func(r *rig, _ *faulty) { rigOn(r.t, r.store).start().send(ping{1}, id) }},
		"Shutdown":                    {patience: time.Hour, drops: 1, then: func(r *rig, _ *faulty) { ok(r.t, r.stopWithin(time.Second)) }},
	} {
		bubble(t, name, func(t *testing.T) {
			r, f := faultyRig(t)
			durable, memory := r.collect("durable", durably), r.collect("memory", msgflux.AtMostOnce)
			r.start()
			if loseReplies(f); c.lost {
				f.fail("Insert")
			}
			ctx, cancel := context.WithTimeout(t.Context(), c.patience)
			defer cancel()
			says(t, r.Publish(ctx, ping{1}, id), "may")
			f.set(nil)
			c.then(r, f)
			pass(5 * time.Minute)
			durable.want(t, 1)
			equal(t, "copies", memory.count(), c.copies)
			equal(t, "drops", r.drops.count(), c.drops)
			for _, d := range r.drops.all() {
				equal(t, "reason", d.Reason, msgflux.DroppedUnproven)
			}
		})
	}
}

func TestCommitsInDoubtAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const n = 10_010
		r, f := faultyRig(t, msgflux.WithMaxBufferedMessages(n), msgflux.WithChannelCapacity(n))
		r.collect("durable", durably)
		r.collect("memory", msgflux.AtMostOnce)
		r.start()
		f.fail()
		publishAll(n, func(i int) error { return r.Publish(t.Context(), ping{i}, msgflux.WithID(strconv.Itoa(i))) })
		synctest.Wait() // the bus may be reporting one from its own goroutine
		equal(t, "reported at once", r.drops.count(), 10)
	})
}

// deafFire fires, and loses the first reply.
type deafFire struct {
	store.Store
	store.Periodic
	lost bool
}

func (s *deafFire) Capabilities() store.Capabilities {
	caps := s.Store.Capabilities()
	caps.Periodic = s
	return caps
}

func (s *deafFire) Fire(ctx context.Context, req store.FireRequest) (store.FireResult, error) {
	res, err := s.Periodic.Fire(ctx, req)
	if !s.lost {
		s.lost, err = true, errBoom
	}
	return res, err
}

func TestOccurrenceInDoubtIsReported(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		st, got := memstore.New(), new(record[string])
		r := replica(t, &deafFire{Store: st, Periodic: st.Capabilities().Periodic}, "@every 1m", msgflux.AtMostOnce, got)
		pass(150 * time.Second)
		got.want(t, "00:02")
		equal(t, "drops", r.drops.count(), 1)
		equal(t, "reason", r.drops.all()[0].Reason, msgflux.DroppedUnproven)
	})
}
