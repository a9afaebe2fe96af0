package admin

import (
	"slices"
	"sync"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Flow is how fast a consumer's work comes and goes, in messages a second.
type Flow struct {
	// Known is false until there is history, or an earlier overview, to compare with.
	Known bool
	// Out is the rate at which messages were completed, given up or expired, over the last
	// three minutes that every process has reported. In is that plus the growth of the
	// unfinished work. Each is raised to what Growth proves, so a sudden change shows at once.
	In, Out float64
	// Growth is how fast the unfinished work has grown since it was last counted, by the
	// history or by this client's overviews. It is negative while that work shrinks.
	Growth float64
	// ClearIn is how long the unfinished work lasts at that pace. It is zero unless that
	// work shrinks, and while the consumer is paused, held or without a process.
	ClearIn time.Duration
}

const (
	// A process reports once a minute, for the middle of the time since its last report.
	// So a minute's figures are whole this long after its end.
	reportLag = 30 * time.Second
	rateSpan  = 3 * time.Minute
	// Growth is measured against a count whose age is between these.
	youngestCount, oldestCount = 5 * time.Second, 3 * time.Minute
	longestForecast            = 100 * 365 * 24 * time.Hour
)

// earlier is a count of one consumer's unfinished work.
type earlier struct {
	n   int64
	age time.Duration
}

func (e earlier) usable() bool { return e.age >= youngestCount && e.age <= oldestCount }

func flowOf(unfinished int64, points []store.Point, now time.Time, look earlier) Flow {
	f, base := averageFlow(points, now), look
	for _, p := range points {
		// A slow consumer may show no change between two overviews, and yet be moving.
		counted := earlier{p.Backlog, now.Sub(p.CountedAt)}
		if counted.usable() && (!look.usable() || look.n == unfinished || counted.age < look.age) {
			base = counted
		}
	}
	if !base.usable() {
		return f
	}
	f.Known, f.Growth = true, float64(unfinished-base.n)/base.age.Seconds()
	f.In, f.Out = max(f.In, f.Growth), max(f.Out, -f.Growth)
	if f.Growth < 0 {
		f.ClearIn = time.Duration(min(float64(unfinished)/-f.Growth, longestForecast.Seconds()) * float64(time.Second))
	}
	return f
}

// averageFlow takes one consumer's minutes. It leaves out the idle ones at the start, or a
// consumer that has just begun would seem slow.
func averageFlow(points []store.Point, now time.Time) Flow {
	end := now.Add(-reportLag).Truncate(time.Minute)
	points = slices.DeleteFunc(slices.Clone(points), func(p store.Point) bool {
		return p.Start.Before(end.Add(-rateSpan)) || p.Start.After(end)
	})
	if busy := slices.IndexFunc(points, func(p store.Point) bool { return p.Tally != store.Tally{} }); busy > 0 && points[busy].Start.Before(end) {
		points = points[busy:]
	}
	if len(points) == 0 || !points[0].Start.Before(end) {
		return Flow{}
	}
	var ended int64
	var counts []store.Point
	for _, p := range points {
		if p.Start.Before(end) {
			ended += p.Tally.Completed + p.Tally.Dead + p.Tally.Expired
		}
		if !p.CountedAt.IsZero() {
			counts = append(counts, p)
		}
	}
	out := float64(ended) / end.Sub(points[0].Start).Seconds()
	in := out
	if len(counts) > 1 {
		first, last := counts[0], counts[len(counts)-1]
		in += float64(last.Backlog-first.Backlog) / max(last.CountedAt.Sub(first.CountedAt), youngestCount).Seconds()
	}
	return Flow{Known: true, In: max(in, 0), Out: out}
}

// looks remembers two of a client's overviews. A page that is kept open thus follows
// a change within seconds, where the history has only one count a minute.
type looks struct {
	mu           sync.Mutex
	older, newer look
}

type look struct {
	at         time.Time
	unfinished map[string]int64
}

// note takes in the present counts, and returns earlier ones with their age.
func (l *looks) note(consumers []store.ConsumerStatus) (map[string]int64, time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if time.Since(l.newer.at) >= youngestCount {
		l.older, l.newer = l.newer, look{time.Now(), make(map[string]int64, len(consumers))}
		for _, c := range consumers {
			l.newer.unfinished[c.Name] = unfinished(c)
		}
	}
	return l.older.unfinished, time.Since(l.older.at)
}
