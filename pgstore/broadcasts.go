package pgstore

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// Message numbers are taken before the commit, so they cannot tell a reader what is new.
// Snapshots can. Each row of the log names the transaction that wrote it, and a cursor has
// the snapshot of the last read. What is new is the rows that are visible now and were not then.
// Such a window is read by rising message number, in as many pages as it takes.

// logCursor is a reader's place in the log. Its times are in microseconds since 1970.
type logCursor struct {
	Database string // the value of {database}
	Seen     string // a snapshot, all of whose rows have been read
	SeenAt   int64

	// These are set between two pages of a window.
	UpTo        string `json:",omitzero"` // the snapshot that ends the window
	UpToAt      int64  `json:",omitzero"`
	After, Last int64  `json:",omitzero"` // the numbers that are left
}

// readLogSQL returns one page. A window's first page finds its numbers through the writers
// that the old snapshot had not seen: those that were running, and all later ones.
//
// A snapshot from the future was taken before a restore or a failover. The read then starts
// at the present, as for a new reader. A restore can also bring rows that name transactions which
// have yet to happen here. They are known by having been written before that transaction.
//
// There is a row for each broadcast, or one row with a seq of zero if there is none.
const readLogSQL = `
	WITH present AS MATERIALIZED (
		SELECT seen, coalesce(up_to, pg_current_snapshot()) AS up_to,
			pg_snapshot_xmax(coalesce(up_to, seen)) <= pg_snapshot_xmax(pg_current_snapshot()) AS follows
		FROM (SELECT nullif(@seen::text, '')::pg_snapshot AS seen, nullif(@up_to::text, '')::pg_snapshot AS up_to) given
	), span AS MATERIALIZED (
		SELECT coalesce(min(b.seq) - 1, @after::bigint) AS after, coalesce(max(b.seq), @last::bigint) AS last
		FROM present p, LATERAL (
			SELECT seq FROM {schema}.broadcasts
			WHERE xid >= pg_snapshot_xmax(p.seen) AND xid < pg_snapshot_xmax(p.up_to) AND type = ANY (@types::text[])
			UNION ALL
			SELECT b.seq FROM pg_snapshot_xip(p.seen) running(xid), LATERAL (
				SELECT seq FROM {schema}.broadcasts b WHERE b.xid = running.xid AND b.type = ANY (@types::text[]) OFFSET 0
			) b
			WHERE pg_visible_in_snapshot(running.xid, p.up_to)
			OFFSET 0
		) b
		WHERE p.follows AND @up_to::text = ''
	), page AS MATERIALIZED (
		SELECT *, row_number() OVER so_far <= @limit::int AND sum(size) OVER so_far - size < @max_bytes::bigint AS fits FROM (
			SELECT b.* FROM unnest(@types::text[]) wanted(type), LATERAL (
				SELECT *, coalesce(length(payload), 0) AS size FROM {schema}.broadcasts b
				WHERE b.type || '' = wanted.type AND b.seq + 0 > (SELECT after FROM span) AND b.seq + 0 <= (SELECT last FROM span)
					AND NOT pg_visible_in_snapshot(b.xid, (SELECT seen FROM present)) AND pg_visible_in_snapshot(b.xid, (SELECT up_to FROM present))
					AND age(b.xmin) <= age(b.xid::xid)
				ORDER BY b.seq + 0 LIMIT @limit::int + 1
			) b
			WHERE (SELECT follows FROM present)
			ORDER BY b.seq LIMIT @limit::int + 1
		) next
		WINDOW so_far AS (ORDER BY seq ROWS UNBOUNDED PRECEDING)
	)
	SELECT coalesce(m.published, 0), coalesce(m.nonce, 0), coalesce(m.encoding, 0)::smallint, coalesce(m.id, ''), coalesce(m.key, ''),
		coalesce(m.tenant, ''), m.headers, m.payload, coalesce(m.ttl, 0), (extract(epoch FROM m.due_at) * 1000000)::bigint,
		coalesce(m.type, ''), coalesce(m.seq, 0), (extract(epoch FROM m.due_at + m.ttl * {us} - {now}) * 1000000)::bigint,
		(SELECT {database}), (SELECT pg_current_snapshot()::text), (SELECT (extract(epoch FROM {now}) * 1000000)::bigint),
		(SELECT follows IS true FROM present), span.last, EXISTS (SELECT FROM page WHERE NOT fits)
	FROM span LEFT JOIN page m ON m.fits ORDER BY m.seq`

type broadcasts struct{ *Store }

// logPage is what readLogSQL says about the read as a whole.
type logPage struct {
	present       logCursor // for a reader that begins now
	follows, more bool
	reached, last int64
}

func (s broadcasts) Read(ctx context.Context, req store.ReadRequest) (res store.ReadResult, err error) {
	var from logCursor
	if req.Cursor != "" && (json.Unmarshal([]byte(req.Cursor), &from) != nil || from.Seen == "") {
		return res, fmt.Errorf("pgstore: %w: %.64q is not one of its broadcast cursors", store.ErrRejected, req.Cursor)
	}
	var m storedMessage
	var page logPage
	var expiresIn *int64
	t := s.begin(relaxed)
	q := t.add(readLogSQL, params{
		"seen": from.Seen, "up_to": from.UpTo, "after": from.After, "last": from.Last,
		"types": req.Types, "limit": req.Limit, "max_bytes": req.MaxBytes,
	})
	dest := append(m.columns(), &m.Type, &page.reached, &expiresIn,
		&page.present.Database, &page.present.Seen, &page.present.SeenAt, &page.follows, &page.last, &page.more)
	each(q, dest, func() {
		if page.reached != 0 {
			res.Broadcasts = append(res.Broadcasts, store.Broadcast{Message: m.message(), ExpiresIn: timeLeft(expiresIn)})
		}
	})
	if err := t.commit(ctx, s.pool, "read broadcasts"); err != nil {
		return store.ReadResult{}, err
	}

	// After a restart, the numbers of transactions that left no trace can be given out again.
	res.Gap = req.Cursor != "" && (!page.follows || from.Database != page.present.Database ||
		time.Duration(page.present.SeenAt-from.SeenAt) > store.BroadcastLife/time.Microsecond)
	// The last page of a window does not show what has come since its first.
	res.More = page.more || from.UpTo != ""
	next, err := json.Marshal(from.after(page, res.Gap))
	res.Cursor = string(next)
	return res, wrap("read broadcasts", err)
}

// after returns the cursor that follows a page.
func (c logCursor) after(page logPage, gap bool) logCursor {
	now := page.present
	if !page.follows {
		return now
	}
	if c.UpTo == "" {
		c.UpTo, c.UpToAt = now.Seen, now.SeenAt
	}
	if gap {
		c.SeenAt, c.UpToAt = now.SeenAt, now.SeenAt // so that it is reported once
	}
	if !page.more {
		return logCursor{Database: now.Database, Seen: c.UpTo, SeenAt: c.UpToAt}
	}
	c.Database, c.After, c.Last = now.Database, page.reached, page.last
	return c
}

// purgeLogSQL removes a page of the log, and reports whether there may be more.
//
// A row's age does not say how long it has been visible. So a purge notes which transactions
// have ended, and a later one removes their rows once that note is @life old. A note that was
// made on another database says nothing here. Rows that name a transaction of the future came
// with a restore, and go at once. While the log is empty, nothing is written.
const purgeLogSQL = `
	WITH present AS MATERIALIZED (
		SELECT pg_snapshot_xmin(pg_current_snapshot()) AS ended, pg_snapshot_xmax(pg_current_snapshot()) AS future
	), note AS MATERIALIZED (
		SELECT low, high, at <= {now} - @life::bigint * {us} AS ripe FROM {schema}.broadcast_purge WHERE database = {database}
	), gone AS (
		DELETE FROM {schema}.broadcasts WHERE ctid = ANY (ARRAY(
			SELECT * FROM (
				SELECT ctid FROM {schema}.broadcasts
				WHERE xid >= (SELECT low FROM note WHERE ripe) AND xid < (SELECT high FROM note) ORDER BY xid LIMIT @limit::int
			) old
			UNION ALL
			SELECT * FROM (SELECT ctid FROM {schema}.broadcasts WHERE xid >= (SELECT future FROM present) ORDER BY xid LIMIT @limit::int) restored))
		RETURNING xid
	), page AS MATERIALIZED (
		SELECT count(*) FILTER (WHERE xid < (SELECT high FROM note)) >= @limit::int AS full, count(*) >= @limit::int AS more,
			(SELECT xid FROM gone WHERE xid < (SELECT high FROM note) ORDER BY xid DESC LIMIT 1) AS last
		FROM gone
	), noted AS (
		INSERT INTO {schema}.broadcast_purge AS old (low, high, at, database)
		SELECT coalesce(CASE WHEN page.full THEN page.last ELSE note.high END, '0'), present.ended, {now}, {database}
		FROM present, page LEFT JOIN note ON true
		WHERE page.last IS NOT NULL OR note.ripe IS NOT false
			AND (SELECT xid FROM {schema}.broadcasts WHERE xid >= coalesce((SELECT high FROM note), '0') ORDER BY xid LIMIT 1) IS NOT NULL
		ON CONFLICT (only_row) DO UPDATE SET low = excluded.low, database = excluded.database,
			high = CASE WHEN (SELECT page.full FROM page) THEN old.high ELSE excluded.high END,
			at = CASE WHEN (SELECT page.full FROM page) THEN old.at ELSE excluded.at END
	)
	SELECT more FROM page`

// logLock is taken to remove rows from the log, which purges and erases do in different orders.
const logLock = "purge broadcasts"

func (t *transaction) purgeBroadcasts(limit int, more *bool) {
	t.lock(logLock)
	into(t.add(purgeLogSQL, params{"life": micros(store.BroadcastLife), "limit": limit}), more)
}
