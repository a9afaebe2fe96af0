package admin

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Trouble is a reason for an operator to look at a consumer. The words never change.
type Trouble string

// The troubles, most pressing first. A consumer that is paused, held or without any
// process is not called Failing or Behind, since it is not being tried.
const (
	// Dying is a consumer that has given messages up in the last five minutes, and has dead letters.
	Dying Trouble = "dying"
	// Failing is one that has unfinished work, and has had a failure for every ten completions
	// in the last five minutes. It is also one that has at least as many messages retrying as
	// it has running, and as it completes in three seconds.
	Failing Trouble = "failing"
	// Unserved is one with a type that no live process handles. Broadcasts do not count.
	Unserved Trouble = "unserved"
	// Held is one that is held as a whole, and not just for some of its tenants.
	Held Trouble = "held"
	// Blocked is one with a dead letter that holds its key.
	Blocked Trouble = "blocked"
	// Behind is one with a message that has been due for a minute.
	Behind Trouble = "behind"
)

var byUrgency = []Trouble{Dying, Failing, Unserved, Held, Blocked, Behind}

// recent is how far back failures and deaths count.
const recent = 5 * time.Minute

// Health is a consumer's state, and what it means.
type Health struct {
	store.ConsumerStatus
	// Troubles has the most pressing first. A pause is none, since an operator chose it.
	Troubles []Trouble
	// UnservedTypes are those of its types that make it [Unserved].
	UnservedTypes []string
	// Completions, Failures and Deaths count those of the last five minutes.
	Completions, Failures, Deaths int64
	Flow                          Flow
}

// Overview is the answer of [Client.Overview].
type Overview struct {
	// Consumers has those in trouble first, the most pressing at the top, then those
	// that are paused. Equals are by name.
	Consumers []Health
	// Incomplete is why history or the latest deaths could not be read, or nil. The
	// consumers are then judged without them. A store that keeps no history is no cause.
	Incomplete error
}

// Overview judges every consumer by its present state and its last few minutes. It makes
// three store calls, side by side where it can.
func (c *Client) Overview(ctx context.Context) (Overview, error) {
	var (
		wg                 sync.WaitGroup
		past               store.HistoryResult
		groups             []store.DeadGroup
		pastErr, deathsErr error
	)
	wg.Go(func() {
		// History lags by up to a minute, and the dead letters themselves do not.
		now := time.Now()
		if past, pastErr = c.readHistory(ctx, "", time.Minute, int(recent/time.Minute)); pastErr == nil {
			now = past.Now
		} else if errors.Is(pastErr, errors.ErrUnsupported) {
			pastErr = nil
		}
		groups, deathsErr = c.groups(ctx, selection{filter: store.DeadFilter{Since: now.Add(-recent)}}, maxLimit)
	})
	consumers, err := c.Consumers(ctx)
	if err != nil {
		wg.Wait()
		return Overview{}, err
	}
	before, age := c.looks.note(consumers)
	wg.Wait()

	points, deaths := map[string][]store.Point{}, map[string]int64{}
	for _, p := range past.Points {
		points[p.Consumer] = append(points[p.Consumer], p)
	}
	for _, g := range groups {
		deaths[g.Consumer] += g.Count
	}
	all := make([]Health, len(consumers))
	for i, status := range consumers {
		h := Health{ConsumerStatus: status}
		for _, p := range points[h.Name] {
			h.Completions += p.Tally.Completed
			h.Failures += p.Tally.Failed
			h.Deaths += p.Tally.Dead
		}
		h.Deaths = max(h.Deaths, deaths[h.Name])
		h.Flow = flowOf(unfinished(status), points[h.Name], past.Now, earlier{before[h.Name], age})
		h.judge()
		all[i] = h
	}
	slices.SortStableFunc(all, func(a, b Health) int { return cmp.Compare(a.rank(), b.rank()) })
	return Overview{Consumers: all, Incomplete: cmp.Or(pastErr, deathsErr)}, nil
}

// unfinished is what history counts as the backlog.
func unfinished(c store.ConsumerStatus) int64 { return c.Pending + c.Blocked + c.Processing + c.Failed }

func (h *Health) judge() {
	served := false
	for _, t := range h.Types {
		if t.Broadcast {
			continue
		}
		if served = served || t.Processes > 0; t.Processes == 0 {
			h.UnservedTypes = append(h.UnservedTypes, t.Name)
		}
	}
	tried := served && !h.Paused && h.Hold == nil
	if !tried {
		h.Flow.ClearIn = 0
	}
	often := h.Failures > 0 && 10*h.Failures >= h.Completions && unfinished(h.ConsumerStatus) > 0
	// This shows an outage within seconds, long before it weighs in the history.
	piling := float64(h.Failed) >= max(1, float64(h.Processing), 3*float64(h.Completions)/recent.Seconds())
	has := map[Trouble]bool{
		Dying:    h.Deaths > 0 && h.Dead > 0,
		Failing:  tried && (often || piling),
		Unserved: len(h.UnservedTypes) > 0 || len(h.Types) == 0,
		Held:     h.Hold != nil,
		Blocked:  h.KeysHeld > 0,
		Behind:   tried && h.OldestDue >= time.Minute,
	}
	for _, trouble := range byUrgency {
		if has[trouble] {
			h.Troubles = append(h.Troubles, trouble)
		}
	}
}

func (h *Health) rank() int {
	switch {
	case len(h.Troubles) > 0:
		return slices.Index(byUrgency, h.Troubles[0])
	case h.Paused:
		return len(byUrgency)
	}
	return len(byUrgency) + 1
}
