package storetest

import (
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// model is the contract at its plainest, with no clock and no index. It knows
// what may be claimed, and leaves the choice among those to the store.
type model struct {
	subscriptions []store.Subscription
	orders        map[string]store.Order
	shares        map[string]store.Share
	holds         map[store.Scope]*modelHold
	messages      map[string]*modelMessage
	deliveries    []*modelDelivery // in Seq order
}

type modelMessage struct {
	store.Message
	waiting bool // a schedule that is neither promoted nor cancelled
	dueRank int  // for a waiting schedule: its place among the due ones, or 0 if it is not due
	planned bool // a schedule that was never promoted
}

type modelDelivery struct {
	message  *modelMessage
	consumer string
	state    store.State // Pending, Processing, Failed (not due), DeadLettered or Completed
	lease    store.Lease // the last one
	lapsed   bool
	counts   store.Counts
}

func (m *model) subscribers(typ string) []string {
	var names []string
	for _, s := range m.subscriptions {
		if s.Type == typ {
			names = append(names, s.Consumer)
		}
	}
	return names
}

func (m *model) insert(msg store.Message) string {
	subscribers := m.subscribers(msg.Type)
	switch {
	case len(subscribers) == 0:
		return unrouted
	case m.messages[msg.ID] != nil:
		return duplicate
	}
	m.messages[msg.ID] = &modelMessage{Message: msg}
	for _, name := range subscribers {
		m.deliveries = append(m.deliveries, &modelDelivery{message: m.messages[msg.ID], consumer: name, state: store.Pending})
	}
	return stored
}

func (m *model) inLine(d *modelDelivery) bool {
	return d.message.Key != "" && m.orders[d.consumer] == store.Ordered
}

// claimable returns what the want may get, by message id, if no limit or hold keeps it back.
func (m *model) claimable(w store.Want) map[string]*modelDelivery {
	due, taken := map[string]*modelDelivery{}, map[string]bool{}
	for _, d := range m.deliveries {
		if d.consumer != w.Consumer || d.state == store.Completed {
			continue
		}
		blocked := m.inLine(d) && taken[d.message.Key]
		taken[d.message.Key] = true
		if !blocked && slices.Contains(w.Types, d.message.Type) && (d.state == store.Pending || d.state == store.Processing && d.lapsed) {
			due[d.message.ID] = d
		}
	}
	return due
}

// held returns the delivery if the lease is current, or else nil.
func (m *model) held(lease store.Lease) *modelDelivery {
	for _, d := range m.deliveries {
		if d.state == store.Processing && d.lease == lease {
			return d
		}
	}
	return nil
}

// takenOver reports whether the lease's delivery is now leased under another token.
func (m *model) takenOver(lease store.Lease) bool {
	return slices.ContainsFunc(m.deliveries, func(d *modelDelivery) bool {
		return d.state == store.Processing && d.lease.Consumer == lease.Consumer && d.lease.Seq == lease.Seq && d.lease != lease
	})
}

// settle reports whether the outcome's lease was current.
func (m *model) settle(o store.Outcome) bool {
	d := m.held(o.Lease)
	if d == nil {
		return false
	}
	d.counts = o.Counts
	switch {
	case o.Action == store.Complete:
		d.state = store.Completed
	case o.Action == store.Bury:
		d.state = store.DeadLettered
	case o.Action == store.Fail && o.Delay == long:
		d.state = store.Failed
	case o.Action != store.Keep:
		d.state = store.Pending
	}
	return true
}

func (m *model) purge() int {
	needed := map[*modelMessage]bool{}
	for _, d := range m.deliveries {
		needed[d.message] = needed[d.message] || d.state != store.Completed
	}
	m.deliveries = slices.DeleteFunc(m.deliveries, func(d *modelDelivery) bool { return !needed[d.message] })
	removed := 0
	for id, msg := range m.messages {
		if !needed[msg] && !msg.waiting {
			delete(m.messages, id)
			removed++
		}
	}
	return removed
}

func (m *model) schedule(msg store.Message, dueRank int) string {
	if old := m.messages[msg.ID]; old != nil && (!old.planned || old.waiting && old.Type != msg.Type) {
		return duplicate
	}
	m.messages[msg.ID] = &modelMessage{Message: msg, waiting: true, planned: true, dueRank: dueRank}
	return stored
}

func (m *model) cancel(id string) bool {
	msg := m.messages[id]
	if msg == nil || !msg.waiting {
		return false
	}
	msg.waiting = false
	return true
}

func (m *model) promote() int {
	var due []*modelMessage
	for _, msg := range m.messages {
		if msg.waiting && msg.dueRank > 0 && len(m.subscribers(msg.Type)) > 0 {
			due = append(due, msg)
		}
	}
	slices.SortFunc(due, func(a, b *modelMessage) int { return a.dueRank - b.dueRank })
	for _, msg := range due {
		delete(m.messages, msg.ID)
		m.insert(msg.Message)
	}
	return len(due)
}
