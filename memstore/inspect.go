package memstore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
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

func (s admin) typeStatuses(c *consumer, now time.Time) []store.TypeStatus {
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
		}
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

	var found []*message
	if m := s.messages[req.ID]; m != nil {
		found = append(found, m)
	} else if req.Key != "" {
		for _, m := range s.messages {
			if m.Key == req.Key {
				found = append(found, m)
			}
		}
	}
	slices.SortFunc(found, func(a, b *message) int {
		return cmp.Or(cmp.Compare(b.kind, a.kind), cmp.Compare(b.seq, a.seq)) // inserted is the lowest kind
	})

	var statuses []store.MessageStatus
	for _, m := range page(found, req.Limit) {
		statuses = append(statuses, m.status(now))
	}
	return statuses, nil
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

func (s admin) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	letters, err := s.deadLetters(ctx, req.Filter)
	letters = slices.DeleteFunc(letters, func(l store.DeadLetter) bool { return compareRefs(l.Ref, req.After) <= 0 })
	return page(letters, req.Limit), err
}

func (s admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	letters, err := s.deadLetters(ctx, req.Filter)

	var groups []store.DeadGroup
	index := map[[3]string]int{}
	for _, l := range letters {
		alike, died := [3]string{l.Ref.Consumer, l.Type, l.Failure.Error}, l.Failure.At
		if _, known := index[alike]; !known {
			index[alike] = len(groups)
			groups = append(groups, store.DeadGroup{Consumer: alike[0], Type: alike[1], Error: alike[2], First: died, Last: died})
		}
		g := &groups[index[alike]]
		g.Count++
		if died.Before(g.First) {
			g.First = died
		}
		if died.After(g.Last) {
			g.Last = died
		}
	}
	slices.SortStableFunc(groups, func(a, b store.DeadGroup) int { return cmp.Compare(b.Count, a.Count) })
	return page(groups, req.Limit), err
}

// deadLetters lists all that match, in the order of their refs.
func (s admin) deadLetters(ctx context.Context, filter store.DeadFilter) ([]store.DeadLetter, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	var letters []store.DeadLetter
	for _, c := range s.consumers {
		for seq, d := range c.open {
			if d.state != store.DeadLettered {
				continue
			}
			l := store.DeadLetter{
				Ref: store.DeliveryRef{Seq: seq, Consumer: c.name},
				ID:  d.message.ID, Type: d.message.Type, Key: d.message.Key,
				Attempts: d.counts.Attempts,
				Failure:  d.errors[len(d.errors)-1],
			}
			if matches(filter, l) {
				letters = append(letters, l)
			}
		}
	}
	slices.SortFunc(letters, func(a, b store.DeadLetter) int { return compareRefs(a.Ref, b.Ref) })
	return letters, nil
}

func matches(f store.DeadFilter, l store.DeadLetter) bool {
	return selects(f.ID, l.ID) && selects(f.Consumer, l.Ref.Consumer) && selects(f.Type, l.Type) &&
		strings.Contains(l.Failure.Error, f.ErrorContains) &&
		!l.Failure.At.Before(f.Since) && (f.Until.IsZero() || l.Failure.At.Before(f.Until))
}

func compareRefs(a, b store.DeliveryRef) int {
	return cmp.Or(cmp.Compare(a.Seq, b.Seq), cmp.Compare(a.Consumer, b.Consumer))
}

func (s admin) Schedules(ctx context.Context, req store.SchedulesRequest) ([]store.Schedule, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()

	after := store.Schedule{ID: req.AfterID, At: req.AfterAt}
	var schedules []store.Schedule
	for _, m := range s.messages {
		schedule := store.Schedule{ID: m.ID, Type: m.Type, Key: m.Key, At: m.at}
		if m.kind == scheduled && selects(req.Type, m.Type) && (after.ID == "" || compareSchedules(schedule, after) > 0) {
			schedules = append(schedules, schedule)
		}
	}
	slices.SortFunc(schedules, compareSchedules)
	return page(schedules, req.Limit), nil
}

func compareSchedules(a, b store.Schedule) int {
	return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.ID, b.ID))
}

func page[T any](all []T, limit int) []T {
	return all[:max(0, min(limit, len(all)))]
}
