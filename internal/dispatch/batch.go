package dispatch

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/msgflux-go/msgflux/internal/codec"
	"github.com/msgflux-go/msgflux/internal/usercode"
	"github.com/msgflux-go/msgflux/store"
)

// A batch is made of members, which are jobs of one route that never run themselves. A part
// is a job that calls the handler for some of the members, and ends them. A batch begins as one
// part. If that fails as a whole, its halves become parts, and so on down to a part of one, whose
// failure is its member's own. Each member belongs to one part at a time, and is ended once.

// MaxBatchBytes bounds the payloads of one handler call, once they are decompressed. A message
// that is larger runs alone.
const MaxBatchBytes = 16 << 20

// BatchHandler is how a [Route] calls a handler that takes many messages.
type BatchHandler struct {
	Decode func(context.Context, *store.Message) (any, error)
	// Invoke calls the handler with decoded messages. It returns the error of the whole call,
	// or else those of single messages by their index.
	Invoke func(context.Context, []any) (items map[int]error, err error)
}

// Batch is the members that were put together, and the parts that have yet to run.
type Batch struct {
	// Resume has a later part run, or interrupted if that cannot be.
	Resume func(part *Job)
	// Ended, if not nil, is told how each part has ended.
	Ended func(part *Job, r Result)
	// Limited says that the batch has one place under a shared limit, which is its first
	// member's. Its parts then run one after another, and that member ends last. They run from
	// the back, since a transaction that completes the first member gives up the place.
	Limited bool
	// Uncommitted is asked about members that a failed call has completed in its transaction.
	// It reports true only if that has not committed, so that they may be called again.
	Uncommitted func(members []*Job) bool

	first *Job

	mu          sync.Mutex
	later       []*part // the next to run is last
	open        int     // members that have not ended
	firstResult Result
}

// part is the [Origin] of a job that runs members.
type part struct {
	job       Job
	batch     *Batch
	members   []*Job
	size      int                    // the number of members when it began
	handed    atomic.Pointer[[]*Job] // the members that the handler has been given
	deadline  time.Time              // if set, it takes the place of a timeout of its own
	notBefore time.Time              // when its wait between two calls ends

	// These describe the last call.
	own        map[*Job]Result // the members' own failures
	unread     bool            // review has yet to see it
	delayed    *Result         // what the next call gives, in place of calling the handler
	named      bool            // the job's failure only stands for its members' own
	rolledBack bool            // it completed its members in a transaction that did not commit
}

// Start returns the first part of the batch.
func (b *Batch) Start(members []*Job) *Job {
	b.first, b.open = members[0], len(members)
	var groups [][]*Job
	from, bytes := 0, 0
	for i, m := range members {
		if bytes += m.Size(); bytes > MaxBatchBytes && i > from {
			groups, from, bytes = append(groups, members[from:i]), i, m.Size()
		}
	}
	b.addParts(append(groups, members[from:])...)
	return b.nextPart()
}

// Size returns the length of the job's payload once it is decompressed.
func (j *Job) Size() int { return codec.Size(j.Msg.Payload, j.Msg.Encoding) }

func (b *Batch) newPart(members []*Job) *part {
	p := &part{batch: b, members: members}
	var origin Origin = p
	if _, durable := members[0].Origin.(Leased); durable {
		origin = leasedPart{p}
	}
	p.job.Init(members[0].Msg, members[0].Route, origin, 0).part = p
	return p
}

// Batched reports whether the job runs a batch.
func (j *Job) Batched() bool { return j.part != nil }

// Members returns the jobs whose messages the handler has been given: j itself, unless it
// runs a batch. The caller must not change the slice.
func (j *Job) Members() []*Job {
	if j.part == nil {
		return []*Job{j}
	} else if handed := j.part.handed.Load(); handed != nil {
		return *handed
	}
	return nil
}

// Lead returns a job that stands for j's messages: j itself, or the first of its batch.
func (j *Job) Lead() *Job {
	if j.part == nil {
		return j
	}
	return j.part.batch.first
}

// end gives a member its result.
func (p *part) end(m *Job, r Result) {
	b := p.batch
	if r.Began = p.job.began; !r.Began.IsZero() {
		r.Took = time.Since(r.Began)
	}
	if m.runsIn.Store(nil); !b.Limited {
		m.Origin.Done(m, r)
		return
	}
	if m != b.first {
		m.Origin.Done(m, r)
	}
	b.mu.Lock()
	if b.open--; m == b.first {
		b.firstResult = r
	}
	last := b.open == 0
	b.mu.Unlock()
	if last {
		b.first.Origin.Done(b.first, b.firstResult)
	}
}

// addParts adds parts that run next: in the given order, or from the back if the batch is limited.
func (b *Batch) addParts(groups ...[]*Job) {
	if !b.Limited {
		slices.Reverse(groups)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, members := range groups {
		b.later = append(b.later, b.newPart(members))
	}
}

// nextPart takes the part that runs next, or returns nil.
func (b *Batch) nextPart() *Job {
	b.mu.Lock()
	defer b.mu.Unlock()
	n := len(b.later)
	if n == 0 {
		return nil
	}
	next := b.later[n-1]
	b.later = b.later[:n-1]
	return &next.job
}

// makeWay lets the next part run. A part does so when it ends, and unless the batch is limited,
// whenever it waits for a retry.
func (p *part) makeWay() {
	if next := p.batch.nextPart(); next != nil {
		p.batch.Resume(next)
	}
}

// sleep starts a wait between two calls. It returns a shorter one if a member expires meanwhile,
// so that this member ends on time and frees its key.
func (p *part) sleep(wait time.Duration) time.Duration {
	p.notBefore = time.Now().Add(wait)
	for _, m := range p.members {
		wait = m.untilExpiry(wait)
	}
	if !p.batch.Limited {
		p.makeWay()
	}
	return wait
}

// admit ends the members that must not be in a further call. It reports whether any is left, and
// the part's wait is over.
func (p *part) admit() bool {
	now := time.Now()
	p.members = slices.DeleteFunc(slices.Clone(p.members), func(m *Job) bool {
		m.runsIn.Store(&p.job)
		cause := m.ctx.interruption()
		if lease, durable := m.Origin.(Leased); durable && cause == nil {
			if cause = lease.Lost(now); cause == nil && lease.Stopped() {
				cause = ErrHeld
			}
		}
		if cause == nil && m.expired() {
			cause = ErrExpired
		}
		if cause != nil {
			p.end(m, p.lastFailure(m).interrupted(cause))
		}
		return cause != nil
	})
	if len(p.members) == 0 {
		p.job.failure = nil
		return false
	}
	p.job.unready = max(time.Until(p.notBefore), 0)
	return p.job.unready == 0
}

// lastFailure returns how the part's last call failed for a member.
func (p *part) lastFailure(m *Job) Result {
	if p.named {
		return m.result()
	}
	return p.job.result()
}

// headers returns those of each member that has any.
func (p *part) headers() (all []map[string]string) {
	for _, m := range p.members {
		if headers, _ := codec.UnpackHeaders(m.Msg.Headers); headers != nil {
			all = append(all, headers)
		}
	}
	return all
}

// prepare counts a call for each member, and reports false if the part only has to wait.
func (p *part) prepare() bool {
	if p.delayed != nil {
		p.job.fail(*p.delayed)
		p.delayed = nil
		return false
	}
	p.own, p.unread, p.named = map[*Job]Result{}, true, false
	p.handed.Store(nil)
	for _, m := range p.members {
		m.attempts.Add(1)
	}
	return true
}

// invoke decodes the members and calls the handler. It ends no member, since the call may have
// been abandoned by the time that it returns.
func (p *part) invoke(ctx context.Context) error {
	handler := p.job.Route.Batch
	handed, values := make([]*Job, 0, len(p.members)), make([]any, 0, len(p.members))
	for _, m := range p.members {
		if err := usercode.Protect(func() error {
			if _, err := codec.UnpackHeaders(m.Msg.Headers); err != nil {
				return Permanent(fmt.Errorf("msgflux: %w", err))
			}
			value, err := handler.Decode(ctx, m.Msg)
			if err == nil {
				handed, values = append(handed, m), append(values, value)
			}
			return err
		}); err != nil && ctx.Err() != nil {
			return err // the batch has run out of time or was stopped, which says nothing about this member
		} else if err != nil {
			p.own[m] = Failure(err)
		}
	}
	if len(handed) == 0 {
		return nil
	}
	p.handed.Store(&handed)
	items, err := handler.Invoke(ctx, values)
	for i, err := range items {
		p.own[handed[i]] = Failure(err)
	}
	return err
}

// review ends the members that the last call has decided, and leaves the rest to the job.
func (p *part) review() {
	if !p.unread {
		return
	}
	p.unread = false
	j, whole := &p.job, p.job.result()
	_, durable := j.Origin.(Leased)
	handlerFailed := j.failure != nil || slices.ContainsFunc(j.Members(), func(m *Job) bool { return p.own[m].Err != nil })
	inDoubt := handlerFailed && p.inDoubt()
	p.named = j.failure == nil || inDoubt || whole.Verdict == Postponed

	var left, innocent []*Job
	postponed := map[time.Duration][]*Job{}
	for _, m := range p.members {
		r, failed := p.own[m]
		switch {
		case inDoubt && inTx(m):
			if !failed {
				m.attempts.Add(-1) // the call may have failed for another member
			}
			p.end(m, whole.because(Interrupted, errInDoubt))
		case !failed && j.failure != nil:
			m.fail(whole)
			left = append(left, m)
		case !failed && p.rolledBack:
			m.attempts.Add(-1)
			innocent = append(innocent, m)
		case !failed:
			p.end(m, Result{})
		case r.Verdict == Failed:
			m.fail(r)
			left = append(left, m)
		case r.Verdict == Postponed && !durable:
			m.fail(r)
			postponed[r.Delay] = append(postponed[r.Delay], m)
		default:
			p.end(m, m.judge(r))
		}
	}
	if len(innocent) > 0 {
		p.batch.addParts(innocent)
	}
	for _, members := range postponed {
		waiting := p.batch.newPart(members)
		waiting.delayed, waiting.named, waiting.deadline = new(members[0].result()), true, j.ctx.deadline
		p.batch.Resume(&waiting.job)
	}
	switch p.members = left; {
	case len(left) == 0 && inDoubt:
		j.fail(whole.because(Interrupted, errInDoubt))
	case len(left) == 0:
		j.failure = nil
	case j.failure == nil || inDoubt:
		j.fail(left[0].result())
	}
}

// inDoubt must be called when a call has failed. It reports whether that call has completed several
// members in a transaction that may have committed. They then go back to the store, which knows.
func (p *part) inDoubt() bool {
	if len(p.members) < 2 || !slices.ContainsFunc(p.members, inTx) {
		return false
	}
	p.rolledBack = p.batch.Uncommitted(p.job.Members())
	return !p.rolledBack
}

func inTx(m *Job) bool {
	lease, durable := m.Origin.(Leased)
	return durable && lease.InTx()
}

var errInDoubt = errors.New("msgflux: the batch failed after CompleteInTx")

// Splits reports whether a result is a failure of several members together, which is not
// held against any of them.
func (j *Job) Splits(r Result) bool {
	p := j.part
	return p != nil && len(p.members) > 1 && (r.Verdict == Failed || r.Verdict == Rejected) && !p.named
}

// refund takes the last call out of the members' counts.
func (p *part) refund() {
	for _, m := range p.members {
		m.attempts.Add(-1)
	}
}

// Done ends the members that are left, or has them tried again in halves.
func (p *part) Done(j *Job, r Result) {
	if p.batch.Ended != nil {
		p.batch.Ended(j, r)
	}
	if n := len(p.members); j.Splits(r) {
		p.refund()
		p.batch.addParts(p.members[:n/2], p.members[n/2:])
		p.makeWay()
		return
	}
	for _, m := range p.members {
		result := r
		if p.named && r.Verdict != Interrupted {
			own := m.result()
			if r.Verdict == Failed && j.outOfTime() {
				own = own.because(Failed, timeoutError(j.Route.Timeout))
			}
			result.Err, result.Text, result.stack = own.Err, own.Text, own.stack
		}
		p.end(m, result)
	}
	p.makeWay()
}

// leasedPart is the origin of a part whose members are [Leased]. Those are all in one state, apart
// from what admit finds, so one can answer for the rest.
type leasedPart struct{ *part }

var _ Leased = leasedPart{}

func (p leasedPart) Lost(time.Time) error { return nil }
func (p leasedPart) Stopped() bool        { return p.batch.first.Origin.(Leased).Stopped() }
func (p leasedPart) InTx() bool           { return p.rolledBack || slices.ContainsFunc(p.members, inTx) }

// Judge asks the member whose half would run next. Calls that fail in a row because of one bad
// message are thus all judged by one member, and the breaker does not take them for an outage.
func (p leasedPart) Judge(r Result) Result {
	if p.batch.Limited {
		return p.members[len(p.members)-1].Origin.(Leased).Judge(r)
	}
	return p.members[0].Origin.(Leased).Judge(r)
}

func (p leasedPart) Admit() (time.Duration, error) {
	if p.batch.Limited {
		return p.batch.first.Origin.(Leased).Admit()
	}
	return p.members[0].Origin.(Leased).Admit()
}
