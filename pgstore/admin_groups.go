package pgstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Counting a million dead letters is quick while they fall into few groups. If they have
// nearly as many causes, only a sample of them is grouped.
const (
	// manyGroups is how many groups the first ExactUpTo dead letters must have for that.
	manyGroups = store.ExactUpTo / 10
	// groupStride says that the sample is one in so many.
	groupStride = 10
)

// deadGroupsSQL groups one in @stride of the matching dead letters, and no more than @most if
// that is set. Every row also says how many it went through, and how many groups they have.
const deadGroupsSQL = `
	SELECT name, type, cause, (SELECT errors[1] FROM {schema}.history h WHERE h.seq = g.seq AND h.consumer = g.consumer),
		n, first, last, letters::bigint, groups
	FROM (
		SELECT consumer, type, cause, max(seq) AS seq, count(*) AS n, min(at) AS first, max(at) AS last,
			sum(count(*)) OVER () AS letters, count(*) OVER () AS groups
		FROM (
			SELECT h.consumer, h.type, h.seq, ` + deadCause + ` AS cause, h.errors_at[1] AS at FROM {schema}.history h
			WHERE (@stride::int = 1 OR hashint8(h.seq) % @stride::int = 0) AND h.ending = 'dead' AND ` + deadMatches + `
				AND (@id::text = '' OR h.seq = (SELECT seq FROM {schema}.messages WHERE id = @id::text))
			LIMIT @most::bigint
		) h
		GROUP BY 1, 2, 3
	) g
	JOIN {schema}.consumers c ON c.id = g.consumer
	ORDER BY g.n DESC, c.name, g.type, g.cause LIMIT @limit::int`

func (s admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	list, letters, groups, err := s.group(ctx, req, 1, new(int64(store.ExactUpTo+1)))
	if err != nil || letters <= store.ExactUpTo {
		return list, err
	}
	stride := int64(1)
	if groups > manyGroups {
		stride = groupStride
	}
	list, _, _, err = s.group(ctx, req, stride, nil)
	return list, err
}

func (s admin) group(ctx context.Context, req store.DeadGroupsRequest, stride int64, most *int64) (list []store.DeadGroup, letters, groups int64, err error) {
	g := store.DeadGroup{Estimated: stride > 1}
	var sampled, first, last int64
	p := filterParams(req.Filter, req.Limit)
	p["stride"], p["most"] = stride, most
	t := s.begin(hashing)
	each(t.add(deadGroupsSQL, p), []any{&g.Consumer, &g.Type, &g.Cause, &g.Error, &sampled, &first, &last, &letters, &groups}, func() {
		// A group that the sample met once most likely has no other member.
		g.Count, g.First, g.Last = 1+(sampled-1)*stride, time.UnixMicro(first), time.UnixMicro(last)
		list = append(list, g)
	})
	err = t.commit(ctx, s.pool, "group dead letters")
	return list, letters, groups, err
}
