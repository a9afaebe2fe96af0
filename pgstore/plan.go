package pgstore

import (
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// plan is the rows of one insert. A message's place is its position among those
// that are written; the database turns it into a number by adding a block.
type plan struct {
	req    store.LeasedInsertRequest
	routes *routes
	due    *time.Time // the messages' DueAt, if that is not the time of the insert
	res    store.LeasedInsertResult

	stored []placed
	runs   []run
	heard  []string // the stored types that have broadcast consumers
}

type placed struct {
	index int // in the request
	place int32
	to    *fanout
}

type run struct {
	runKey
	place int32 // of its first message
	mask  int64
	size  int32
}

type runKey struct {
	to       *fanout
	consumer int64
	state    state
	typ      string
	ttl      time.Duration
}

func newPlan(req store.LeasedInsertRequest, r *routes, duplicates map[string]holder) *plan {
	p := &plan{req: req, routes: r, stored: make([]placed, 0, len(req.Messages))}
	p.res.Placements = make([]store.Placement, len(req.Messages))
	for i := range req.Messages {
		msg := &req.Messages[i]
		if to := r.byType[msg.Type]; to == nil {
			p.res.Placements[i].Status = store.Unrouted
		} else if h, ok := duplicates[msg.ID]; ok {
			p.res.Placements[i] = h.placement()
			p.res.Placements[i].Holder = &h.Message
		} else {
			p.stored = append(p.stored, placed{index: i, place: int32(len(p.stored)), to: to})
		}
	}
	p.makeRuns()
	p.findListeners()
	return p
}

func (p *plan) findListeners() {
	for _, m := range p.stored {
		if typ := p.req.Messages[m.index].Type; len(m.to.listeners) > 0 && !slices.Contains(p.heard, typ) {
			p.heard = append(p.heard, typ)
			for _, name := range m.to.listeners {
				if !slices.Contains(p.res.Waiting, name) {
					p.res.Waiting = append(p.res.Waiting, name)
				}
			}
		}
	}
}

// delivered is what a plan gives one consumer.
type delivered struct {
	offered []int // those not yet reached
	leased  []int
	waiting bool
	last    int // its latest run, which the next message usually joins
}

func (p *plan) makeRuns() {
	consumers := map[string]*delivered{}
	for _, offer := range p.req.Offers {
		consumers[offer.Consumer] = &delivered{offered: offer.Messages}
	}
	blockStart := 0 // in p.runs
	for _, m := range p.stored {
		if m.place%blockSize == 0 {
			blockStart = len(p.runs)
		}
		msg := &p.req.Messages[m.index]
		for _, to := range m.to.targets {
			d := consumers[to.name]
			if d == nil {
				d = new(delivered)
				consumers[to.name] = d
			}
			key := runKey{to: m.to, consumer: to.id, state: d.stateOf(m.index, msg, to), typ: msg.Type, ttl: msg.TTL}
			if key.state == stateLeased {
				d.leased = append(d.leased, m.index)
			} else if !d.waiting {
				d.waiting, p.res.Waiting = true, append(p.res.Waiting, to.name)
			}

			if d.last < blockStart || d.last >= len(p.runs) || p.runs[d.last].runKey != key {
				i := slices.IndexFunc(p.runs[blockStart:], func(r run) bool { return r.runKey == key })
				if d.last = blockStart + i; i < 0 {
					d.last, p.runs = len(p.runs), append(p.runs, run{runKey: key, place: m.place})
				}
			}
			r := &p.runs[d.last]
			r.mask, r.size = r.mask|bitOf(int64(m.place)), max(r.size, int32(len(msg.Payload)))
		}
	}
	for _, offer := range p.req.Offers {
		if leased := consumers[offer.Consumer].leased; len(leased) > 0 {
			p.res.Leased = append(p.res.Leased, store.Offer{Consumer: offer.Consumer, Messages: leased})
		}
	}
}

func (d *delivered) stateOf(index int, msg *store.Message, to target) state {
	for len(d.offered) > 0 && d.offered[0] < index {
		d.offered = d.offered[1:]
	}
	switch {
	case to.keyed && msg.Key != "":
		return stateArrived
	case !to.closed && len(d.offered) > 0 && d.offered[0] == index:
		return stateLeased
	}
	return stateWaiting
}

// result numbers the stored messages by the blocks that the insert took.
func (p *plan) result(blockList string) (store.LeasedInsertResult, error) {
	blocks, err := parseBlocks(blockList)
	if err != nil {
		return store.LeasedInsertResult{}, err
	}
	for _, m := range p.stored {
		p.res.Placements[m.index] = store.Placement{Status: store.Stored, Seq: blocks[m.place/blockSize] + int64(m.place%blockSize)}
	}
	return p.res, nil
}
