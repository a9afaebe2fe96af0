package memstore

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// inspector scans, as the reads of [admin] do. Its counts are always exact.
type inspector struct{ *Store }

func (s inspector) Deliveries(ctx context.Context, req store.DeliveriesRequest) ([]store.OpenDelivery, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	found := newPage(req.Limit, compareRefs)
	for name, c := range s.consumers {
		if !selects(req.Consumer, name) {
			continue
		}
		for seq, d := range c.open {
			ref := store.DeliveryRef{Seq: seq, Consumer: name}
			if !found.wants(ref) || compareRefs(ref, req.After) <= 0 {
				continue
			}
			if selects(req.State, d.shownState(now)) && selects(req.Key, d.message.Key) && !d.erased() {
				found.add(ref)
			}
		}
	}
	var listed []store.OpenDelivery
	for _, ref := range found.sorted() {
		d := s.unfinished(ref.Consumer, ref.Seq)
		m, status := d.message, d.status(now)
		listed = append(listed, store.OpenDelivery{
			Ref: ref,
			ID:  m.ID, Type: m.Type, Key: m.Key, Tenant: m.Tenant, PublishedAt: m.PublishedAt,
			State: status.State, Attempts: status.Attempts, Due: status.Due,
			Failure: d.lastFailure(),
		})
	}
	return listed, nil
}

func (s inspector) CountSchedules(ctx context.Context, messageType string) (store.Count, error) {
	var count store.Count
	if err := s.lock(ctx); err != nil {
		return count, err
	}
	defer s.mu.Unlock()

	for _, m := range s.messages {
		if m.kind == scheduled && selects(messageType, m.Type) {
			count.N++
		}
	}
	return count, nil
}

func (s inspector) Tenants(ctx context.Context, req store.TenantsRequest) ([]store.TenantBacklog, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	c := s.consumers[req.Consumer]
	if c == nil {
		return nil, nil
	}
	waiting := map[string]int64{}
	for _, d := range c.open {
		if state := d.shownState(now); state != store.Processing && state != store.DeadLettered && !d.erased() {
			waiting[d.message.Tenant]++
		}
	}
	largest := newPage(req.Limit, func(a, b store.TenantBacklog) int {
		return cmp.Or(cmp.Compare(b.Waiting.N, a.Waiting.N), cmp.Compare(a.Tenant, b.Tenant))
	})
	for name, n := range waiting {
		largest.add(store.TenantBacklog{Tenant: name, Waiting: store.Count{N: n}})
	}
	return largest.sorted(), nil
}

func (s inspector) Periodics(ctx context.Context) ([]store.PeriodicStatus, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	var all []store.PeriodicStatus
	for _, name := range slices.Sorted(maps.Keys(s.marks)) {
		m := s.marks[name]
		state := store.PeriodicState{Mark: m.at, Now: now, Type: m.owner}
		all = append(all, store.PeriodicStatus{Name: name, Spec: m.spec, PeriodicState: state, Fired: m.fired})
	}
	return all, nil
}

func (s inspector) Processes(ctx context.Context) ([]store.Process, error) {
	if err := s.lock(ctx); err != nil {
		return nil, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	var all []store.Process
	for _, name := range slices.Sorted(maps.Keys(s.announcements)) {
		if a := s.announcements[name]; a.current(now) && len(a.serves) > 0 {
			serves := slices.SortedFunc(slices.Values(a.serves), compareSubscriptions)
			all = append(all, store.Process{Name: name, Serves: slices.Compact(serves), Until: a.until})
		}
	}
	return all, nil
}

func compareSubscriptions(a, b store.Subscription) int {
	return cmp.Or(cmp.Compare(a.Consumer, b.Consumer), cmp.Compare(a.Type, b.Type))
}
