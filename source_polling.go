package msgflux

import (
	"context"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

const (
	maxClaimBytes = 16 << 20
	maxStrain     = 4
)

// pollingSource claims work from the store for all of this process's
// at-least-once consumers, and puts it in their feeds. Wake-ups make it prompt;
// the poll, which needs none of them, makes it certain.
type pollingSource struct {
	store    store.Store
	interval time.Duration
	lease    time.Duration
	outage   *outage
	// paused holds claims back while outcomes cannot be written. After an outage
	// this process would otherwise take over, as lapsed, the work that it has done.
	paused func() bool

	feeds  []*feed
	byName map[string]*feed
	byType map[string][]*feed
	nudge  wakeSignal // a feed may want a claim
	// strain rises with each claim that times out though the store answers a ping.
	// It makes claims smaller and gives them longer, so that large messages get
	// through a slow link.
	strain int
	ping   func(context.Context) error
}

func (s *pollingSource) add(f *feed) {
	s.feeds = append(s.feeds, f)
	s.byName[f.consumer.name] = f
	for _, name := range f.types {
		s.byType[name] = append(s.byType[name], f)
	}
}

// run claims until stopping ends. A claim under way is then seen through, under
// ctx, so that what it took can be handed back.
func (s *pollingSource) run(ctx, stopping context.Context) {
	var poll time.Time
	for stopping.Err() == nil {
		if s.paused() {
			sleep(stopping, 100*time.Millisecond)
			continue
		}
		now := time.Now()
		polling := !now.Before(poll)
		if polling {
			poll = now.Add(s.interval)
		}
		next := poll
		var wants []store.Want
		for _, f := range s.feeds {
			want, again := f.want(now, polling)
			if want.Limit > 0 {
				wants = append(wants, want)
			}
			if !again.IsZero() && again.Before(next) {
				next = again
			}
		}

		if len(wants) == 0 {
			s.outage.idle()
			s.nudge.wait(stopping, time.Until(next))
		} else if wait := s.outage.note(ctx, s.claim(ctx, wants)); wait > 0 {
			sleep(stopping, wait)
		}
	}
}

func (s *pollingSource) claim(ctx context.Context, wants []store.Want) error {
	for i := range wants {
		wants[i].MaxBytes = min(wants[i].MaxBytes, maxClaimBytes>>(2*s.strain))
	}
	timeout, sent := storeTimeout*time.Duration(2+s.strain)/2+time.Duration(len(wants)/100)*time.Second, time.Now()
	var res store.ClaimResult
	err := within(ctx, timeout, func(ctx context.Context) (err error) {
		res, err = s.store.Claim(ctx, store.ClaimRequest{Token: newToken(), Duration: s.lease, Wants: wants})
		return err
	})
	took := time.Since(sent)
	if err != nil {
		res = store.ClaimResult{}
	}
	jobs := map[string][]*job{}
	for _, d := range res.Deliveries {
		name := d.Lease.Consumer
		jobs[name] = append(jobs[name], s.byName[name].newJob(new(d.Message), d.Lease, d.Counts))
	}
	for _, want := range wants {
		f := s.byName[want.Consumer]
		f.claimed(err != nil || slices.Contains(res.More, want.Consumer))
		f.accept(jobs[want.Consumer], want.Limit, sent)
	}

	if err != nil && took >= timeout && within(ctx, healthTimeout, s.ping) == nil {
		s.strain = min(s.strain+1, maxStrain)
	} else if len(res.More) > 0 && took < storeTimeout/8 {
		s.strain = max(s.strain-1, 0)
	}
	return err
}

// wake notes that the named consumers, or all if none is named, may have work.
func (s *pollingSource) wake(consumers []string) {
	if len(consumers) == 0 {
		for _, f := range s.feeds {
			f.wake()
		}
	}
	for _, name := range consumers {
		if f := s.byName[name]; f != nil {
			f.wake()
		}
	}
}

// offer reserves room in the feeds for deliveries of messages that are about to
// be inserted. Each offer must be followed by its feed's accept.
func (s *pollingSource) offer(msgs []store.Message) (offers []store.Offer) {
	candidates := map[*feed][]int{}
	for i := range msgs {
		for _, f := range s.byType[msgs[i].Type] {
			if msgs[i].Key == "" || !f.ordered.Load() {
				candidates[f] = append(candidates[f], i)
			}
		}
	}
	for f, indexes := range candidates {
		if n := f.reserve(msgs, indexes); n > 0 {
			offers = append(offers, store.Offer{Consumer: f.consumer.name, Messages: indexes[:n]})
		}
	}
	return offers
}
