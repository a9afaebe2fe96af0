package sqlitestore

import (
	"slices"

	"github.com/msgflux-go/msgflux/store"
)

// sieveBatch bounds the deliveries that one claim ends for one consumer, and so the time
// for which it holds the lock.
const sieveBatch = 2000

// sieve ends the deliveries that a claim meets and must not lease: those that have
// expired, and those that an operator has marked.
type sieve struct {
	consumer int64
	want     store.Want
	marks    marks
	anyTTL   bool // some message in the file has one
	// dueOf lists a tenant's due deliveries. Only a fair consumer needs it.
	dueOf func(s *session, tenant string, n int) []candidate

	spent, expired int
}

func newSieve(s *session, consumer int64, want store.Want) *sieve {
	return &sieve{consumer: consumer, want: want, marks: loadMarks(s, consumer), anyTTL: s.exists(selectAnyTTL)}
}

// sift calls choose until every pick can be leased. If that takes too long, it returns
// an unfinished round of those that can.
func (v *sieve) sift(s *session, res *store.ClaimResult, choose func() round) round {
	for {
		r := choose()
		unfit := v.unfit(s, r.picks)
		if len(unfit) > 0 && v.spent < sieveBatch {
			v.end(s, firstOf(unfit, sieveBatch-v.spent))
			v.lookAhead(s, unfit)
			v.spent += len(r.picks) / 8 // choosing again has its cost too
			continue
		}
		if len(unfit) > 0 {
			r.picks, r.unfinished = without(r.picks, unfit), true
		}
		if placeLapsed(s, r.picks) {
			continue
		}
		if v.expired > 0 {
			if res.Expired == nil {
				res.Expired = map[string]int{}
			}
			res.Expired[v.want.Consumer] = v.expired
		}
		return r
	}
}

// unfit returns the candidates that must be ended, in their order.
func (v *sieve) unfit(s *session, candidates []candidate) (unfit []candidate) {
	if !v.anyTTL && len(v.marks) == 0 {
		return nil
	}
	for run := range runs(candidates, consecutive) {
		var expired []int64
		if v.anyTTL {
			expired = collect(s.rows(selectExpired, run[0].seq, run[len(run)-1].seq, v.consumer, s.now), scanInteger)
		}
		for _, c := range run {
			if _, found := slices.BinarySearch(expired, c.seq); found || v.marks[c.seq] != unmarked {
				unfit = append(unfit, c)
			}
		}
	}
	return unfit
}

// lookAhead ends what is unfit among the deliveries that follow some which were. It looks
// the further the more it has ended, so that a small claim still clears a large backlog fast.
func (v *sieve) lookAhead(s *session, ended []candidate) {
	reach := min(4*v.expired, sieveBatch-v.spent) / len(ended)
	counts := map[*contender]int{}
	for _, c := range ended {
		counts[c.tenant]++
	}
	for tenant, count := range counts {
		switch n := reach * count; {
		case n == 0:
		case tenant == nil:
			v.end(s, v.unfit(s, firstOf(longestDue(s, v.want, n), n)))
		default:
			v.end(s, v.unfit(s, firstOf(v.dueOf(s, tenant.name, n), n)))
		}
	}
}

func (v *sieve) end(s *session, unfit []candidate) {
	v.spent += len(unfit)
	isMarked := func(c candidate) bool { return v.marks[c.seq] != unmarked }
	for run := range runs(unfit, func(a, b candidate) bool { return consecutive(a, b) && !isMarked(a) && !isMarked(b) }) {
		if first := run[0]; isMarked(first) {
			v.marks[first.seq].enforce(s, first.seq, v.consumer)
			continue
		}
		expireRun(s, v.consumer, run[0].seq, run[len(run)-1].seq)
		v.expired += len(run)
	}
}

// without removes some picks, which are in the same order. A batch that loses its first
// member is led by the next.
func without(picks, some []candidate) (rest []candidate) {
	leaderless := false
	for _, pick := range picks {
		if len(some) > 0 && some[0].seq == pick.seq {
			some, leaderless = some[1:], leaderless || !pick.joins
			continue
		}
		pick.joins, leaderless = pick.joins && !leaderless, false
		rest = append(rest, pick)
	}
	return rest
}
