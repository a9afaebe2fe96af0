package pgstore

import (
	"context"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// groupStride says that one in so many dead letters is counted, where more than ExactUpTo match.
// Grouping a million takes over a second, and far longer if each has a cause of its own.
const groupStride = 10

// Both statements group one in @stride of the matching dead letters. Every row also says how
// many they went through. The first stops just past ExactUpTo. The second has no limit,
// since one keeps parallel workers from sharing the grouping.
const (
	firstDeadGroupsSQL = deadGroupsHead + ` LIMIT {exact_up_to} + 1` + deadGroupsTail
	deadGroupsSQL      = deadGroupsHead + deadGroupsTail
)

const deadGroupsHead = `
	SELECT name, type, cause, (SELECT errors[1] FROM {schema}.history h WHERE h.seq = g.seq AND h.consumer = g.consumer),
		n, first, last, letters::bigint
	FROM (
		SELECT consumer, type, cause, max(seq) AS seq, count(*) AS n, min(at) AS first, max(at) AS last,
			sum(count(*)) OVER () AS letters
		FROM (
			SELECT h.consumer, h.type, h.seq, ` + deadCause + ` AS cause, h.errors_at[1] AS at FROM {schema}.history h
			WHERE (@stride::int = 1 OR hashint8(h.seq) % @stride::int = 0) AND h.ending = 'dead' AND ` + deadMatches + `
				AND (@id::text = '' OR h.seq = (SELECT seq FROM {schema}.messages WHERE id = @id::text))`

const deadGroupsTail = `
		) h
		GROUP BY 1, 2, 3
	) g
	JOIN {schema}.consumers c ON c.id = g.consumer
	ORDER BY g.n DESC, c.name, g.type, g.cause LIMIT @limit::int`

func (s admin) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	list, letters, err := s.group(ctx, firstDeadGroupsSQL, req, 1)
	if err != nil || letters <= store.ExactUpTo {
		return list, err
	}
	list, _, err = s.group(ctx, deadGroupsSQL, req, groupStride)
	return list, err
}

func (s admin) group(ctx context.Context, template string, req store.DeadGroupsRequest, stride int64) (list []store.DeadGroup, letters int64, err error) {
	g := store.DeadGroup{Estimated: stride > 1}
	var sampled, first, last int64
	p := filterParams(req.Filter, req.Limit)
	p["stride"] = stride
	t := s.begin(hashing)
	each(t.add(template, p), []any{&g.Consumer, &g.Type, &g.Cause, &g.Error, &sampled, &first, &last, &letters}, func() {
		// A group that the sample met once most likely has no other member.
		g.Count, g.First, g.Last = 1+(sampled-1)*stride, time.UnixMicro(first), time.UnixMicro(last)
		list = append(list, g)
	})
	err = t.commit(ctx, s.pool, "group dead letters")
	return list, letters, err
}
