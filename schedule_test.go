package msgflux_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/msgflux-go/msgflux"
)

func (r *rig) schedule(msg any, in time.Duration, opts ...msgflux.PublishOption) string {
	r.t.Helper()
	id, err := r.Schedule(r.t.Context(), msg, time.Now().Add(in), opts...)
	ok(r.t, err)
	synctest.Wait()
	return id
}

func (r *rig) cancel(id string, opts ...msgflux.CancelOption) bool {
	r.t.Helper()
	stopped, err := r.CancelScheduled(r.t.Context(), id, opts...)
	ok(r.t, err)
	return stopped
}

func TestScheduleIsOnTimeAndNeverEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t, msgflux.WithPromotionInterval(time.Hour))
		got, memory := r.collect("c", durably), r.collect("memory", msgflux.AtMostOnce)
		r.start().schedule(ping{0}, -24*time.Hour)
		got.want(t, 0)
		r.schedule(ping{2}, 90*time.Minute)
		r.schedule(ping{1}, time.Minute+1)
		pass(time.Minute)
		got.want(t, 0)
		pass(time.Microsecond)
		got.want(t, 0, 1)
		pass(89 * time.Minute)
		got.want(t, 0, 1, 2)
		memory.want(t)
	})
}

func TestScheduleGoesToTheConsumersOfItsMoment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		before := newRig(t)
		before.collect("old", durably)
		before.start().schedule(ping{1}, time.Minute)
		ok(t, before.stopWithin(time.Second))
		after := rigOn(t, before.store)
		old, added := after.collect("old", durably), after.collect("added", durably)
		after.start()
		pass(time.Minute)
		old.want(t, 1)
		added.want(t, 1)
	})
}

func TestCancelAndReplace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		got := r.collect("c", durably)
		on(r, "c", durably, nothing[pong])
		id := r.start().schedule(ping{1}, time.Minute)
		equal(t, "cancelled", r.cancel(id), true)
		equal(t, "cancelled twice", r.cancel(id), false)
		is(t, r.Publish(t.Context(), ping{1}, msgflux.WithID(id)), msgflux.ErrDuplicate)
		equal(t, "unknown", r.cancel("nobody"), false)

		r.schedule(ping{2}, time.Minute, msgflux.WithID(id))
		equal(t, "id", r.schedule(ping{3}, 2*time.Minute, msgflux.WithID(id)), id)
		_, err := r.Schedule(t.Context(), pong{}, time.Now(), msgflux.WithID(id))
		is(t, err, msgflux.ErrDuplicate)
		pass(3 * time.Minute)
		got.want(t, 3)
		equal(t, "cancelled too late", r.cancel(id), false)
		_, err = r.Schedule(t.Context(), ping{4}, time.Now(), msgflux.WithID(id))
		is(t, err, msgflux.ErrDuplicate)
	})
}

func TestScheduleRefusals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.collect("c", durably)
		on(r, "memory", msgflux.AtMostOnce, nothing[pong])
		r.start()
		for at, part := range map[time.Time]string{
			{}: "not set", time.Unix(1<<62, 0): "years 1 to 9999", time.Unix(-1<<40, 0): "years 1 to 9999",
			time.Date(9999, 12, 31, 23, 59, 59, 999_999_999, time.UTC): "years 1 to 9999",
		} {
			_, err := r.Schedule(t.Context(), ping{}, at)
			says(t, err, part)
			is(t, err, msgflux.ErrInvalid)
		}
		_, err := r.Schedule(t.Context(), pong{}, time.Now())
		is(t, err, msgflux.ErrNoConsumers)
		_, err = rigOn(t, nil).start().Schedule(t.Context(), ping{}, time.Now())
		is(t, err, msgflux.ErrNoConsumers)
		_, err = r.CancelScheduled(t.Context(), "\x00")
		says(t, err, "NUL")
	})
}
