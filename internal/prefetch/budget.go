// Package prefetch decides how much durable work a process takes from the store, and
// holds that work until a handler starts on it.
//
// There is one budget for the process:
//
//	free slots + recent turnover - queued - reserved
//
// Turnover is what the handlers got through in the last moment, and each consumer may
// hold its own. So a fast consumer never waits for a claim, and a slow one holds
// nothing in advance. The free slots are shared in turn among the consumers that have
// work, alike for claims and for leases taken while inserting. What a process cannot
// start soon thus stays in the store for others, and a surplus is handed back.
//
// Room is reserved before a request is sent, and every [Want] must be followed by its
// queue's Accept. One lock covers the budget and all its queues. It is held while a
// [Lane], FreeSlots or an item's Tenant are read, and otherwise only where
// a method says so.
package prefetch

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/internal/loop"
	"github.com/msgflux-go/msgflux/internal/spin"
	"github.com/msgflux-go/msgflux/store"
)

// maxClaim keeps one claim short, since other consumers wait behind it.
const maxClaim = 2048

// Config describes the process.
type Config struct {
	Slots     int
	FreeSlots func() int
	// SharesSlots says that work from elsewhere competes for the slots.
	SharesSlots bool
	// PollInterval is how often a consumer is claimed for without a wake-up.
	PollInterval time.Duration
}

// Track is a sequence of claims. Consumers whose claims are slow are moved to a track
// of their own, so that the others do not wait with them.
type Track int

// The tracks.
const (
	Together Track = iota // one claim serves all its consumers
	Apart                 // each claim serves one consumer
)

// Budget is safe for concurrent use once its queues have been added.
type Budget struct {
	cfg     Config
	changed [2]loop.Signal // by track: a claim may have become worth making

	mu       spin.Mutex
	queues   []*Queue
	turn     int64     // counts the grants of free slots
	starving bool      // a consumer that holds nothing found no slot to claim for
	nextPoll time.Time // when every consumer is claimed for
	nextTrim time.Time // when to look for a surplus again, or zero
}

// New returns a budget with no queues.
func New(cfg Config) *Budget {
	return &Budget{cfg: cfg, changed: [2]loop.Signal{loop.NewSignal(), loop.NewSignal()}}
}

// Want is room that is reserved for one consumer.
type Want struct {
	Queue           *Queue
	Limit, MaxBytes int // Limit is in items
	// Messages has, for an insert, the indexes of the messages to lease.
	Messages []int
}

// Plan reserves room for the claim that is worth making now on a track. If there is
// none, it returns how long to Wait before asking again.
func (b *Budget) Plan(track Track) (wants []Want, wait time.Duration) {
	now := time.Now()
	b.mu.Lock()
	var surplus []Item
	if wait = loop.Forever; track == Together {
		surplus = b.trim(now)
		wait = b.ringAlarms(now).Sub(now)
	}

	var known, guessed []Want // for work that is known to be there, and for polls
	for _, q := range b.queues {
		if q.track != track || q.work == noWork {
			continue
		}
		if q.yielding(now) && b.cfg.FreeSlots() == 0 {
			wait = min(wait, q.until.Sub(now))
			continue
		}
		// Waiting until the queue is half empty makes claims few and large.
		room := q.room(now)
		if want := (Want{Queue: q, Limit: min(room, max(maxClaim/q.batch, 1)), MaxBytes: q.maxBytes - q.bytes}); room <= 0 || room < q.items.Len() {
			q.behind = true
		} else if q.work == knownWork {
			known = append(known, want)
		} else {
			guessed = append(guessed, want)
		}
	}
	if len(known)+len(guessed) > 0 {
		spare := b.spare(now)
		b.share(guessed, b.share(known, spare, now), now)
		// Most polls find nothing. Letting each ask for one message, beyond the budget,
		// keeps a poll to one claim however many consumers there are.
		for i := range guessed {
			guessed[i].Limit = max(guessed[i].Limit, min(spare, 1))
		}
		wants = slices.DeleteFunc(append(known, guessed...), func(w Want) bool {
			if q := w.Queue; w.Limit == 0 {
				q.behind, b.starving = q.behind || q.work == knownWork, b.starving || q.pending() == 0
			}
			return w.Limit == 0
		})
	}
	if track == Apart && len(wants) > 0 {
		wants = wants[:1]
	}
	for _, w := range wants {
		b.reserve(w)
		w.Queue.work = noWork
	}
	b.mu.Unlock()
	release(surplus)
	return wants, wait
}

// Wait returns when a claim may have become worth making, after d, or when ctx ends.
func (b *Budget) Wait(ctx context.Context, track Track, d time.Duration) {
	b.changed[track].Wait(ctx, d)
}

// Offer reserves room for leasing messages while they are inserted. It takes each
// consumer's Messages, and returns the leading ones that this process should lease.
// Those are none while older work waits in the store, and none for a slow consumer,
// whose work is better spread over all processes. Under a share, only a claim can say whose
// turn it is, and only a claim makes full batches.
func (b *Budget) Offer(msgs []store.Message, wants []Want) []Want {
	now := time.Now()
	b.mu.Lock()
	defer b.mu.Unlock()
	wants = slices.DeleteFunc(wants, func(w Want) bool {
		return w.Queue.behind || w.Queue.meter.slow() || w.Queue.limited || w.Queue.fair != nil || w.Queue.batch > 1
	})
	for i := range wants {
		w, q := &wants[i], wants[i].Queue
		for room, bytes := min(q.room(now), len(w.Messages)), q.bytes; w.Limit < room && bytes < q.maxBytes; w.Limit++ {
			bytes += len(msgs[w.Messages[w.Limit]].Payload)
		}
	}
	b.share(wants, b.spare(now), now)
	for i, w := range wants {
		b.reserve(w)
		w.Queue.behind, wants[i].Messages = w.Limit < len(w.Messages), w.Messages[:w.Limit]
	}
	return slices.DeleteFunc(wants, func(w Want) bool { return w.Limit == 0 })
}

// reserve also sends the consumer to the back of the line for free slots.
func (b *Budget) reserve(w Want) {
	if w.Limit > 0 {
		b.turn++
		w.Queue.reserved, w.Queue.lastTurn = w.Queue.reserved+w.Limit, b.turn
	}
}

// share lowers each want to its consumer's own read-ahead and an equal part of the
// spare slots, and returns the slots that are left. If there are too few to go round,
// they go to those who have waited longest.
func (b *Budget) share(wants []Want, spare int, now time.Time) int {
	slices.SortStableFunc(wants, func(v, w Want) int { return cmp.Compare(v.Queue.lastTurn, w.Queue.lastTurn) })
	for i := range wants {
		w, others := &wants[i], len(wants)-i-1
		own := min(w.Limit, max(0, w.Queue.readAhead(now)-w.Queue.pending()))
		slots := min(w.Limit-own, (spare+others)/(others+1))
		w.Limit, spare = own+slots, spare-slots
	}
	return spare
}

// openings is the number of slots to fetch work for: those that are free. But while a
// channel or a fast consumer has work ready, it takes each slot as soon as that frees,
// and none is ever seen free. One message is then fetched anyway, to wait for its turn.
func (b *Budget) openings(now time.Time) int {
	free := b.cfg.FreeSlots()
	if free == 0 && (b.cfg.SharesSlots || slices.ContainsFunc(b.queues, func(q *Queue) bool { return q.turnover(now) > 0 })) {
		return 1
	}
	return free
}

// spare is the openings that no work has been fetched for yet. Work that its own
// consumer's limits keep from starting takes none, and nor does a slow claim.
func (b *Budget) spare(now time.Time) int {
	spare := b.openings(now)
	for _, q := range b.queues {
		pending := q.pending()
		if q.track == Apart {
			pending = q.items.Len()
		}
		if pending > 0 {
			spare -= min(max(0, pending-q.readAhead(now)), q.lane.Startable())
		}
	}
	return max(spare, 0)
}

// slack is how many items may be queued beyond the budget before any is handed back.
func (b *Budget) slack() int { return max(1, b.cfg.Slots/4) }

// trim removes what will not start soon, as when handlers have turned slow.
func (b *Budget) trim(now time.Time) (surplus []Item) {
	openings, slack, queued, scarce := b.openings(now), b.slack(), 0, false
	for _, q := range b.queues {
		if q.items.Len() == 0 {
			continue
		}
		if q.parked(now) {
			surplus = append(surplus, q.popAll()...)
			q.yield(now)
			continue
		}
		scarce = scarce || q.scarce
		excess := max(0, q.items.Len()-2*q.readAhead(now))
		starting := min(excess, q.lane.Startable(), openings)
		kept := min(excess-starting, slack)
		if q.exact(now) {
			kept = 0
		}
		openings, slack = openings-starting, slack-kept
		for range excess - starting - kept {
			surplus, q.behind = append(surplus, q.items.PopBack()), true
		}
		queued += q.items.Len()
	}
	if !now.Before(b.nextTrim) {
		if b.nextTrim = (time.Time{}); queued > b.slack() || scarce {
			b.nextTrim = now.Add(horizon)
		}
	}
	return surplus
}

// ringAlarms acts on the poll and the alarms that are due, and returns when the next is.
func (b *Budget) ringAlarms(now time.Time) (next time.Time) {
	polling := !now.Before(b.nextPoll)
	if polling {
		b.nextPoll = now.Add(b.cfg.PollInterval)
	}
	if next = b.nextPoll; !b.nextTrim.IsZero() && b.nextTrim.Before(next) {
		next = b.nextTrim
	}
	for _, q := range b.queues {
		rung, _ := slices.BinarySearchFunc(q.alarms, now.Add(1), time.Time.Compare)
		if q.alarms = slices.Delete(q.alarms, 0, rung); rung > 0 {
			q.work = knownWork
		} else if polling {
			q.work = max(q.work, possibleWork)
		}
		if !q.reopens.IsZero() && !now.Before(q.reopens) {
			q.work, q.reopens = knownWork, time.Time{}
		} else if !q.reopens.IsZero() && q.reopens.Before(next) {
			next = q.reopens
		}
		if len(q.alarms) > 0 && q.alarms[0].Before(next) {
			next = q.alarms[0]
		}
	}
	return next
}

// Poll has every consumer claimed for, without waiting for the interval.
func (b *Budget) Poll() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.nextPoll = time.Time{}
	b.changed[Together].Poke()
}

func release(items []Item) {
	for _, item := range items {
		item.Release()
	}
}
