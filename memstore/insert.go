package memstore

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// message is the holder of an id. Its kind never changes: promoting, cancelling
// or replacing a schedule puts a new message in its place, so a transaction can
// tell by the pointer whether someone else has touched the id.
//
// Every write has two steps. A draft function looks at the id's holder and
// builds the message, and [Store.put] makes it real. A plain call does one
// straight after the other; a transaction puts at its commit.
type message struct {
	store.Message
	kind      kind
	broadcast bool // its type had a broadcast subscription when it was drafted
	erased    bool // see [Store.erase]
	// seq is the Seq of an inserted message. A schedule has one too, never shown,
	// so that those due at the same time keep their order.
	seq        int64
	at         time.Time // when a schedule is due; for the other kinds, when it was put
	deliveries []*delivery
	unfinished int              // how many of the deliveries are
	entry      *entry[*message] // in Store.future, ripe or finished
}

type kind uint8

const (
	inserted kind = iota
	scheduled
	cancelled
)

// Insert implements [store.Store].
func (s *Store) Insert(ctx context.Context, req store.InsertRequest) (store.InsertResult, error) {
	res, err := leaser{s}.InsertLeased(ctx, store.LeasedInsertRequest{InsertRequest: req})
	return res.InsertResult, err
}

type leaser struct{ *Store }

func (s leaser) InsertLeased(ctx context.Context, req store.LeasedInsertRequest) (store.LeasedInsertResult, error) {
	var res store.LeasedInsertResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()
	now := time.Now()

	stored := make([]*message, len(req.Messages))
	res.Placements = make([]store.Placement, len(req.Messages))
	for i, msg := range req.Messages {
		stored[i], res.Placements[i] = s.draftInsert(dueNow(msg, now), s.messages[msg.ID])
		s.put(stored[i], now)
	}

	for _, offer := range req.Offers {
		c := s.consumers[offer.Consumer]
		if c == nil || c.paused || c.gated() {
			continue
		}
		taken := store.Offer{Consumer: c.name}
		for _, i := range offer.Messages {
			if stored[i] == nil {
				continue
			}
			if d := c.open[stored[i].seq]; d != nil && d.order == store.Unordered {
				d.lease(req.Token, now.Add(req.Duration))
				taken.Messages = append(taken.Messages, i)
			}
		}
		if len(taken.Messages) > 0 {
			res.Leased = append(res.Leased, taken)
		}
	}
	res.Waiting = s.waiting(stored...)
	return res, nil
}

// draftInsert builds msg with its deliveries. It returns nil for a message that
// is to be skipped.
func (s *Store) draftInsert(msg store.Message, holder *message) (*message, store.Placement) {
	subscribers, broadcast := s.routes[msg.Type], len(s.broadcastRoutes[msg.Type]) > 0
	switch {
	case len(subscribers) == 0 && !broadcast:
		return nil, store.Placement{Status: store.Unrouted}
	case holder != nil:
		placement := holder.duplicate()
		if holder.Nonce != msg.Nonce {
			held := holder.Message
			placement.Holder = &held
		}
		return nil, placement
	}
	m := &message{Message: msg, kind: inserted, broadcast: broadcast, seq: s.nextSeq(), unfinished: len(subscribers)}
	for _, c := range subscribers {
		m.deliveries = append(m.deliveries, &delivery{message: m, consumer: c})
	}
	return m, store.Placement{Status: store.Stored, Seq: m.seq}
}

func (s *Store) nextSeq() int64 {
	s.lastSeq++
	return s.lastSeq
}

// duplicate is the answer to another message that asks for m's id.
func (m *message) duplicate() store.Placement {
	return store.Placement{
		Status: store.Duplicate, Seq: m.shownSeq(), HolderType: m.Type, HolderNonce: m.Nonce, HolderCancelled: m.kind == cancelled,
	}
}

func (m *message) shownSeq() int64 {
	if m.kind != inserted {
		return 0
	}
	return m.seq
}

// put makes a draft the holder of its id. It ignores nil.
func (s *Store) put(m *message, now time.Time) {
	if m == nil {
		return
	}
	if old := s.messages[m.ID]; old != nil {
		old.entry.remove()
	}
	s.messages[m.ID] = m

	switch m.kind {
	case scheduled:
		m.entry = s.future.push(m, m.at, m.seq)
	case cancelled:
		m.at = now
		s.retire(m)
	case inserted:
		m.at = now
		for _, d := range m.deliveries {
			s.admit(d, now)
		}
		if m.broadcast {
			s.log.messages = append(s.log.messages, m)
		}
		if len(m.deliveries) == 0 {
			s.retire(m)
		}
	}
}

// waiting names the consumers that have an unleased delivery of the messages,
// or get one as a broadcast. There may be nils among the messages.
func (s *Store) waiting(messages ...*message) []string {
	var names []string
	for _, m := range messages {
		if m == nil {
			continue
		}
		for _, d := range m.deliveries {
			if d.state != store.Processing && !slices.Contains(names, d.consumer.name) {
				names = append(names, d.consumer.name)
			}
		}
		for _, c := range s.broadcastRoutes[m.Type] {
			if !slices.Contains(names, c.name) {
				names = append(names, c.name)
			}
		}
	}
	return names
}
