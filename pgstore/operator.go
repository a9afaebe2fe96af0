package pgstore

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// An action on messages locks them and their runs, and waits for neither. It cannot
// take part in a deadlock with claims and outcomes, whose locks come in other orders.
// Where a row is busy, or has changed since it was read, the action is tried again.
//
// Its statements pass their findings on in settings of the transaction:
//
//	msgflux.messages    the id and seq of each message that the action may change
//	msgflux.deliveries  their unfinished deliveries, with the runs that hold them
//	msgflux.ending      for endCancelledSQL: the deliveries to end

// lockMessagesSQL locks the message with an id, or the newest with a key. It stops at
// the first that is busy, and reports whether one was.
const lockMessagesSQL = `
	WITH seen AS MATERIALIZED (
		SELECT *, row_number() OVER (ORDER BY seq DESC) AS n FROM (
			(SELECT ctid AS tid, id, seq FROM {schema}.messages WHERE id = @id::text)
			UNION ALL
			(SELECT ctid, id, seq FROM {schema}.messages WHERE @id::text = '' AND key = @key::text ORDER BY seq DESC LIMIT @limit::int)
		) m
	), busy AS MATERIALIZED (
		SELECT min(n) AS n FROM seen p
		WHERE p.tid IS DISTINCT FROM (SELECT ctid FROM {schema}.messages m WHERE m.ctid = p.tid FOR UPDATE SKIP LOCKED)
	)
	SELECT n IS NOT NULL FROM busy
	WHERE set_config('msgflux.messages', (
		SELECT coalesce(json_agg(m), '[]')::text FROM (SELECT id, seq FROM seen WHERE seen.n >= busy.n IS NOT true) m), true) IS NOT NULL`

// lockRunsSQL locks the runs of those messages. If any is busy it reports that, and keeps
// only the messages that are newer than all of that run's.
const lockRunsSQL = `
	WITH messages AS MATERIALIZED (
		SELECT * FROM json_to_recordset(current_setting('msgflux.messages')::json) m(id text, seq bigint)
	), seen AS MATERIALIZED (
		SELECT d.*, blocks.block, d.mask & blocks.mask AS wanted
		FROM (SELECT seq & -64 AS block, bit_or(1::bigint << (seq & 63)::int) AS mask FROM messages GROUP BY 1) blocks, LATERAL (
			SELECT ctid AS tid, seq, id, mask, consumer, state, token, due FROM {schema}.deliveries d
			WHERE d.seq BETWEEN blocks.block AND blocks.block + 63 OFFSET 0
		) d
		WHERE d.mask & blocks.mask <> 0 AND (@any_consumer::boolean OR d.consumer = @consumer::bigint)
	), busy AS MATERIALIZED (
		SELECT max(block + 64 - position(B'1' IN wanted::bit(64))) AS seq FROM seen p
		WHERE p.tid IS DISTINCT FROM (SELECT ctid FROM {schema}.deliveries d WHERE d.ctid = p.tid FOR UPDATE SKIP LOCKED)
	), deliveries AS (
		SELECT block + b AS seq, consumer, seen.seq AS run_seq, id AS run_id, state, token, state = {leased} AND due > {now} AS running
		FROM seen, generate_series(0, 63) b WHERE (wanted >> b) & 1 = 1 AND block + b <= (SELECT seq FROM busy) IS NOT true
	)
	SELECT seq IS NOT NULL FROM busy
	WHERE set_config('msgflux.deliveries', (SELECT coalesce(json_agg(d), '[]')::text FROM deliveries d), true) IS NOT NULL
		AND set_config('msgflux.messages', (SELECT coalesce(json_agg(m), '[]')::text FROM messages m WHERE m.seq <= busy.seq IS NOT true), true) IS NOT NULL`

// The pause before an action is tried again doubles from the first of these to the second.
const firstPause, longestPause = time.Millisecond, 100 * time.Millisecond

// action is one try of an operator's action.
type action struct {
	*transaction
	params params
	busy   bool
}

// guard queues a statement that reports whether it met a busy row.
func (a *action) guard(template string) {
	var busy bool
	each(a.add(template, a.params), []any{&busy}, func() { a.busy = a.busy || busy })
}

func (a *action) lockMessages() {
	a.guard(lockMessagesSQL)
	a.guard(lockRunsSQL)
}

type operator struct{ *Store }

// act runs the statements that queue adds. It repeats them while rows are busy,
// until progress says that the action got somewhere in spite of them.
func (s operator) act(ctx context.Context, doing string, p params, queue func(*action), progress func() bool) error {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		a := &action{transaction: s.begin(durable), params: p}
		queue(a)
		if err := a.confirm(ctx, s.pool, doing); err != nil || !a.busy || progress() {
			return err
		}
		if err := sleep(ctx, pause/2+rand.N(pause)); err != nil {
			return wrap(doing+": another transaction holds the message", err)
		}
	}
}

// actOnOne is act for one message, of which a try changes either all or nothing.
func (s operator) actOnOne(ctx context.Context, doing string, req store.ActRequest, queue func(*action, *store.ActResult)) (store.ActResult, error) {
	var res store.ActResult
	p := params{"id": req.ID, "key": nil, "limit": 1, "any_consumer": req.Consumer == "", "consumer": hash(req.Consumer), "erase": false}
	err := s.act(ctx, doing, p, func(a *action) {
		a.lockMessages()
		queue(a, &res)
	}, func() bool { return false })
	if err != nil {
		return store.ActResult{}, err
	}
	return res, nil
}

// stopSQL marks the locked deliveries that are running, and leaves the others to be ended.
// Unless it is to @erase them, it passes over those that are dead or completed. It returns
// each consumer that it met, and whether that had a delivery running.
const stopSQL = `
	WITH stopped AS MATERIALIZED (
		SELECT d.*, @erase::boolean AS erased FROM json_to_recordset(current_setting('msgflux.deliveries')::json)
			d(seq bigint, consumer bigint, run_seq bigint, run_id bigint, state int, token bigint, running boolean)
		WHERE @erase::boolean OR state NOT IN ({dead_holding}, {dead})
			AND NOT EXISTS (SELECT FROM {schema}.tx_completions x WHERE x.seq = d.seq AND x.consumer = d.consumer OFFSET 0)
	), marked AS (
		INSERT INTO {schema}.cancellations (consumer, seq, token, erased) SELECT consumer, seq, token, erased FROM stopped WHERE running
		ON CONFLICT (consumer, seq) DO UPDATE SET token = excluded.token, erased = excluded.erased
	), passed_on AS MATERIALIZED (
		SELECT set_config('msgflux.ending', coalesce(json_agg(stopped), '[]')::text, true) FROM stopped WHERE NOT running
	)
	SELECT (SELECT name FROM {schema}.consumers c WHERE c.id = met.consumer), coalesce(met.running, false)
	FROM passed_on LEFT JOIN (SELECT consumer, bool_or(running) AS running FROM stopped GROUP BY consumer) met ON true ORDER BY 1`

// stop ends or marks the action's deliveries, and calls met for each of their consumers.
func (a *action) stop(met func(consumer string, running bool)) {
	var name *string
	var running bool
	each(a.add(stopSQL, a.params), []any{&name, &running}, func() {
		if name != nil {
			met(*name, running)
		}
	})
	a.add(endCancelledSQL, nil)
}

func (s operator) Cancel(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	return s.actOnOne(ctx, "cancel a message", req, func(a *action, res *store.ActResult) {
		a.stop(func(consumer string, running bool) {
			if running {
				res.Marked = append(res.Marked, consumer)
			} else {
				res.Changed = append(res.Changed, consumer)
			}
		})
	})
}

// runNowSQL can change a whole run, since a delivery that has failed has one of its own.
// For a schedule's due_at, see promoteSQL.
const runNowSQL = `
	WITH retries AS (
		UPDATE {schema}.deliveries d SET due = least(d.due, {now})
		FROM json_to_recordset(current_setting('msgflux.deliveries')::json) p(run_seq bigint, run_id bigint, state int)
		WHERE p.state = {failed} AND d.seq BETWEEN p.run_seq AND p.run_seq AND d.id BETWEEN p.run_id AND p.run_id
		RETURNING d.consumer
	), schedules AS (
		UPDATE {schema}.messages m SET at = least(m.at, {now}), due_at = CASE WHEN m.due_at = m.at THEN least(m.at, {now}) END
		FROM json_to_recordset(current_setting('msgflux.messages')::json) p(id text, seq bigint)
		WHERE @any_consumer::boolean AND p.seq IS NULL AND m.id BETWEEN p.id AND p.id AND m.cancelled::int = 0
		RETURNING 1
	)
	SELECT ARRAY(SELECT name FROM {schema}.consumers WHERE id = ANY (ARRAY(SELECT consumer FROM retries)) ORDER BY name), EXISTS (SELECT FROM schedules)`

func (s operator) RunNow(ctx context.Context, req store.ActRequest) (store.ActResult, error) {
	return s.actOnOne(ctx, "run a message now", req, func(a *action, res *store.ActResult) {
		into(a.add(runNowSQL, a.params), &res.Changed, &res.Schedule)
	})
}
