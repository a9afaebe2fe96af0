package memstore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// The reads of [store.Admin]. Unlike the hot calls they scan: they are rare, and
// an index for each would hide what they mean.

func (s admin) Consumers(ctx context.Context) ([]store.ConsumerStatus, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	var all []store.ConsumerStatus
	for _, name := range slices.Sorted(maps.Keys(s.consumers)) {
		c := s.consumers[name]
		status := c.status(now)
		status.Types = s.typeStatuses(c, now)
		if len(status.Types) > 0 || len(c.open) > 0 {
			all = append(all, status)
		}
	}
	return all, nil
}

func (s *Store) typeStatuses(c *consumer, now time.Time) []store.TypeStatus {
	var types []store.TypeStatus
	for _, typ := range s.routes.typesOf(c) {
		types = append(types, store.TypeStatus{Name: typ})
	}
	for _, typ := range s.broadcastRoutes.typesOf(c) {
		types = append(types, store.TypeStatus{Name: typ, Broadcast: true})
	}
	for i, t := range types {
		types[i].Processes = s.serving(store.Subscription{Consumer: c.name, Type: t.Name}, now)
	}
	slices.SortStableFunc(types, func(a, b store.TypeStatus) int { return cmp.Compare(a.Name, b.Name) })
	return types
}

func (c *consumer) status(now time.Time) store.ConsumerStatus {
	status := store.ConsumerStatus{Name: c.name, Order: c.order, Paused: c.paused, Share: c.shareInForce(), Debounce: c.debounce}
	for scope, h := range c.holds {
		if scope.OfTenant {
			status.HeldTenants++
		} else {
			status.Hold = new(h.Hold)
		}
	}
	for _, d := range c.open {
		switch d.shownState(now) {
		case store.Pending:
			status.Pending++
		case store.Blocked:
			status.Blocked++
		case store.Processing:
			status.Processing++
		case store.Failed:
			status.Failed++
		case store.DeadLettered:
			status.Dead++
			if l := d.line(); l != nil && l.first == d {
				status.KeysHeld++
			}
			continue
		}
		status.Oldest = max(status.Oldest, now.Sub(d.made))
	}
	for _, age := range c.longestDue(now) {
		status.OldestDue = max(status.OldestDue, age)
	}
	return status
}

// longestDue returns, for each type that has a due delivery, how long the first has been due.
func (c *consumer) longestDue(now time.Time) map[string]time.Duration {
	ages := map[string]time.Duration{}
	for _, q := range c.dueQueues() {
		if e := q.firstBy(now); e != nil {
			typ := e.value.message.Type
			ages[typ] = max(ages[typ], now.Sub(e.at))
		}
	}
	return ages
}

func (d *delivery) shownState(now time.Time) store.State {
	if d.state == store.Processing && !d.due.After(now) {
		return store.Pending
	}
	return d.state
}

// serving counts the processes with a current announcement for sub.
func (s *Store) serving(sub store.Subscription, now time.Time) int {
	processes := 0
	for _, a := range s.announcements {
		if a.current(now) && slices.Contains(a.serves, sub) {
			processes++
		}
	}
	return processes
}

func (s admin) Find(ctx context.Context, req store.FindRequest) ([]store.MessageStatus, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	found := newPage(req.Limit, newestFirst)
	for _, m := range s.withIDOrKey(req.ID, req.Key) {
		if req.Before == 0 || m.kind == inserted && m.seq < req.Before {
			found.add(m)
		}
	}
	var statuses []store.MessageStatus
	for _, m := range found.sorted() {
		statuses = append(statuses, m.status(now))
	}
	return statuses, nil
}

// withIDOrKey lists the holder of id, or if key is set, the messages that have it.
func (s *Store) withIDOrKey(id, key string) []*message {
	var found []*message
	if m := s.messages[id]; m != nil {
		found = append(found, m)
	} else if key != "" {
		for _, m := range s.messages {
			if m.Key == key {
				found = append(found, m)
			}
		}
	}
	return found
}

// newestFirst puts those that have not been promoted first, and then goes by falling Seq.
func newestFirst(a, b *message) int {
	return cmp.Or(cmp.Compare(b.kind, a.kind), cmp.Compare(b.seq, a.seq)) // inserted is the lowest kind
}

func (m *message) status(now time.Time) store.MessageStatus {
	status := store.MessageStatus{Message: m.Message, Seq: m.shownSeq(), Cancelled: m.kind == cancelled}
	if m.kind == scheduled {
		status.ScheduledFor = m.at
	}
	for _, d := range m.deliveries {
		status.Deliveries = append(status.Deliveries, d.status(now))
	}
	slices.SortFunc(status.Deliveries, func(a, b store.DeliveryStatus) int { return cmp.Compare(a.Consumer, b.Consumer) })
	return status
}

func (d *delivery) status(now time.Time) store.DeliveryStatus {
	status := store.DeliveryStatus{
		Consumer: d.consumer.name,
		State:    d.shownState(now),
		Attempts: d.counts.Attempts,
		Errors:   slices.Clone(d.errors),
	}
	switch d.state {
	case store.Failed:
		status.Due = d.due
	case store.Completed:
		status.Attempts = max(1, status.Attempts)
	}
	return status
}

func (d *delivery) ref() store.DeliveryRef {
	return store.DeliveryRef{Seq: d.message.seq, Consumer: d.consumer.name}
}

func compareDeliveries(a, b *delivery) int { return compareRefs(a.ref(), b.ref()) }

func compareRefs(a, b store.DeliveryRef) int {
	if a.Seq != b.Seq {
		return cmp.Compare(a.Seq, b.Seq)
	}
	return cmp.Compare(a.Consumer, b.Consumer)
}

func (s admin) Schedules(ctx context.Context, req store.SchedulesRequest) ([]store.Schedule, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	after := store.Schedule{ID: req.AfterID, At: req.AfterAt}
	schedules := newPage(req.Limit, compareSchedules)
	for _, m := range s.messages {
		schedule := store.Schedule{ID: m.ID, Type: m.Type, Key: m.Key, At: m.at}
		if m.kind == scheduled && selects(req.Type, m.Type) && (after.ID == "" || compareSchedules(schedule, after) > 0) {
			schedules.add(schedule)
		}
	}
	return schedules.sorted(), nil
}

func compareSchedules(a, b store.Schedule) int {
	return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.ID, b.ID))
}
