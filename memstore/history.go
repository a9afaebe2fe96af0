package memstore

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

type history struct{ *Store }

// series is the history at one step: a minute or an hour.
type series struct {
	step, life time.Duration
	points     map[int64]map[string]*store.Point // by the Unix time of their start, and then by consumer
}

func newSeries(step, life time.Duration) series {
	return series{step: step, life: life, points: map[int64]map[string]*store.Point{}}
}

// point returns the consumer's point that covers a time, which it adds if need be.
func (r series) point(consumer string, at time.Time) *store.Point {
	start := at.Truncate(r.step)
	if r.points[start.Unix()] == nil {
		r.points[start.Unix()] = map[string]*store.Point{}
	}
	points := r.points[start.Unix()]
	if points[consumer] == nil {
		points[consumer] = &store.Point{Consumer: consumer, Start: start}
	}
	return points[consumer]
}

func (r series) forgetOld(now time.Time) {
	oldest := now.Add(-r.life).Unix()
	maps.DeleteFunc(r.points, func(start int64, _ map[string]*store.Point) bool { return start < oldest })
}

func (s history) Record(ctx context.Context, req store.RecordRequest) error {
	if err := s.lock(ctx); err != nil {
		return err
	}
	defer s.mu.Unlock()
	now := time.Now()

	for _, r := range s.series {
		for name, tally := range req.Tallies {
			addTally(&r.point(name, now.Add(-req.Ago)).Tally, tally)
		}
	}
	if minute := now.Truncate(time.Minute); !minute.Equal(s.countedMinute) {
		s.countedMinute = minute
		s.countBacklogs(now)
		for _, r := range s.series {
			r.forgetOld(now)
		}
	}
	return nil
}

func (s history) countBacklogs(now time.Time) {
	for name, c := range s.consumers {
		if len(c.open) == 0 && len(s.typeStatuses(c, now)) == 0 {
			continue
		}
		for _, r := range s.series {
			p := r.point(name, now)
			p.Backlog, p.CountedAt = int64(len(c.open)-len(c.dead)), now
		}
	}
}

func addTally(sum *store.Tally, t store.Tally) {
	sum.Completed += t.Completed
	sum.Failed += t.Failed
	sum.Dead += t.Dead
	sum.Expired += t.Expired
	sum.Dispatches += t.Dispatches
	sum.Waited += t.Waited
	sum.Ran += t.Ran
}

func (s history) Read(ctx context.Context, req store.HistoryRequest) (store.HistoryResult, error) {
	var res store.HistoryResult
	if err := s.lock(ctx); err != nil {
		return res, err
	}
	defer s.mu.Unlock()

	i := slices.IndexFunc(s.series, func(r series) bool { return r.step == req.Step })
	if i < 0 {
		return res, fmt.Errorf("memstore: history is kept by the minute and by the hour, not by %v: %w", req.Step, store.ErrRejected)
	}
	res.Now = time.Now()
	for start, points := range s.series[i].points {
		if stepsAgo := res.Now.Sub(time.Unix(start, 0)) / req.Step; int(stepsAgo) >= req.Steps {
			continue
		}
		for name, p := range points {
			if selects(req.Consumer, name) {
				res.Points = append(res.Points, *p)
			}
		}
	}
	slices.SortFunc(res.Points, func(a, b store.Point) int {
		return cmp.Or(cmp.Compare(a.Consumer, b.Consumer), a.Start.Compare(b.Start))
	})
	return res, nil
}
