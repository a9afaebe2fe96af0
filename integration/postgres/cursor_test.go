package postgres_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/msgflux-go/msgflux/internal/pgtest"
	"github.com/msgflux-go/msgflux/pgstore"
	"github.com/msgflux-go/msgflux/store"
)

// pair is two stores on one database: one that claims and promotes, and so moves its
// cursors, and another whose writes land behind them.
type pair struct {
	t             *testing.T
	reader, other *pgstore.Store
	pool          *pgxpool.Pool
}

func newPair(t *testing.T, order store.Order) pair {
	url := pgtest.URL(t)
	p := pair{t: t, reader: open(t, url), other: open(t, url), pool: newPool(t, url, 2)}
	p.setOrder(order)
	must(p.other.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "job"}}}))
	return p
}

func (p pair) setOrder(order store.Order) {
	check(p.t, p.other.Capabilities().Keys.SetOrders(p.t.Context(), map[string]store.Order{"c": order}))
}

func jobs(ids ...string) (req store.InsertRequest) {
	for _, id := range ids {
		req.Messages = append(req.Messages, store.Message{ID: id, Type: "job", Key: "k"})
	}
	return req
}

// claim promotes and claims for as long as the store says that there is more.
func (p pair) claim(st *pgstore.Store) (ds []store.Delivery) {
	for must(st.Capabilities().Scheduler.Promote(p.t.Context(), store.PromoteRequest{Limit: 10})).Next == time.Microsecond {
		continue
	}
	for more := true; more; {
		res := must(p.claimOnce(st, 1+rand.Int64N(1<<62), 10))
		ds, more = append(ds, res.Deliveries...), len(res.More) > 0
	}
	return ds
}

func (p pair) claimOnce(st *pgstore.Store, token int64, limit int) (store.ClaimResult, error) {
	return st.Claim(p.t.Context(), store.ClaimRequest{Token: token, Duration: time.Hour, Wants: []store.Want{
		{Consumer: "c", Types: []string{"job", "new"}, Limit: limit, MaxBytes: 1 << 20},
	}})
}

// expectInTurn claims and completes the messages one at a time.
func (p pair) expectInTurn(ids ...string) {
	p.t.Helper()
	for _, id := range ids {
		p.settle(store.Complete, p.expect(id)[0])
	}
	p.expect()
}

func (p pair) expect(ids ...string) []store.Delivery {
	p.t.Helper()
	ds := p.claim(p.reader)
	if !slices.EqualFunc(ds, ids, func(d store.Delivery, id string) bool { return d.Message.ID == id }) {
		p.t.Fatalf("claimed %v, want %q", ds, ids)
	}
	return ds
}

// idle lets the reader's cursors move past the present.
func (p pair) idle(rounds int) {
	p.t.Helper()
	for range rounds {
		time.Sleep(150 * time.Millisecond)
		p.expect()
	}
}

func (p pair) settle(action store.Action, d store.Delivery) {
	outcome := store.Outcome{Lease: d.Lease, Action: action, Counts: store.Counts{Attempts: 1}}
	must(p.other.Settle(p.t.Context(), store.SettleRequest{Outcomes: []store.Outcome{outcome}}))
}

func (p pair) schedule(id, typ string) {
	req := store.ScheduleRequest{Message: store.Message{ID: id, Type: typ}, At: time.Now().Add(-time.Hour)}
	must(p.other.Capabilities().Scheduler.Schedule(p.t.Context(), req))
}

// insertOpen inserts in a transaction, and returns what commits it.
func (p pair) insertOpen(id string) (commit func()) {
	tx := must(p.pool.Begin(p.t.Context()))
	_, _, err := must(p.other.Capabilities().Transactions.Bind(p.other.Tx(tx))).Insert(p.t.Context(), jobs(id))
	check(p.t, err)
	return func() { check(p.t, tx.Commit(p.t.Context())) }
}

func TestTheNextClaimFindsWorkThatLandsInThePast(t *testing.T) {
	t.Parallel()
	for name, scenario := range map[string]func(p pair){
		"a late commit": func(p pair) {
			commit := p.insertOpen("a")
			p.idle(5)
			commit()
		},
		"a commit so late that cursors have passed it": func(p pair) {
			commit := p.insertOpen("a")
			p.idle(40)
			commit()
		},
		"a release": func(p pair) {
			must(p.other.Insert(p.t.Context(), jobs("a")))
			d := p.claim(p.other)[0]
			p.idle(5)
			p.settle(store.Release, d)
		},
		"a replay": func(p pair) {
			must(p.other.Insert(p.t.Context(), jobs("a")))
			d := p.expect("a")[0]
			p.settle(store.Bury, d)
			p.idle(5)
			must(p.other.Capabilities().Admin.Replay(p.t.Context(), []store.DeliveryRef{{Seq: d.Lease.Seq, Consumer: "c"}}))
		},
		"a resumed consumer's backlog": func(p pair) {
			must(p.other.Capabilities().Admin.SetPaused(p.t.Context(), "c", true))
			must(p.other.Insert(p.t.Context(), jobs("a")))
			p.idle(5)
			must(p.other.Capabilities().Admin.SetPaused(p.t.Context(), "c", false))
		},
		"a schedule for a past time": func(p pair) {
			p.idle(5)
			p.schedule("a", "job")
		},
		"the schedules of a new subscription": func(p pair) {
			p.schedule("a", "new")
			p.idle(5)
			must(p.other.Subscribe(p.t.Context(), store.SubscribeRequest{Add: []store.Subscription{{Consumer: "c", Type: "new"}}}))
		},
	} {
		for _, order := range []store.Order{store.Unordered, store.OrderedPastDead, store.LatestOnly} {
			t.Run(fmt.Sprint(name, " under order ", order), func(t *testing.T) {
				t.Parallel()
				p := newPair(t, order)
				p.idle(2)
				scenario(p)
				p.expect("a")
			})
		}
	}
}

func TestTheNextOfAKeyIsFoundHoweverLongItWaited(t *testing.T) {
	t.Parallel()
	for _, order := range []store.Order{store.Ordered, store.LatestOnly} {
		p := newPair(t, order)
		must(p.other.Insert(t.Context(), jobs("a")))
		first := p.expect("a")[0]
		must(p.other.Insert(t.Context(), jobs("b")))
		p.idle(5)
		p.settle(store.Complete, first)
		p.expect("b")
	}
}

// A crash that undoes a claim leaves such a row, and so does a release of schema version 1.
func TestWorkBehindACursorIsFoundWithoutARewind(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	must(p.other.Insert(t.Context(), jobs("a")))
	p.expect("a")
	p.schedule("b", "unheard")
	p.idle(5)
	must(p.pool.Exec(t.Context(), `
		UPDATE msgflux.deliveries SET state = 0, token = NULL, due = since;
		UPDATE msgflux.messages SET type = 'job'`))
	found := 0
	eventually(t, "both are claimed", func() bool { found += len(p.claim(p.reader)); return found == 2 })
}

func TestAVeryLateCommitGoesBeforeTheNextOfItsKey(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Ordered)
	p.idle(2)
	commit := p.insertOpen("a")
	must(p.other.Insert(t.Context(), jobs("meanwhile")))
	p.settle(store.Complete, p.expect("meanwhile")[0])
	p.idle(40)
	commit()
	must(p.other.Insert(t.Context(), jobs("b")))
	if ds := must(p.claimOnce(p.reader, 1, 10)).Deliveries; len(ds) != 1 || ds[0].Message.ID != "a" {
		t.Errorf("claimed %v, want a", ds)
	}
}

func TestATransactionOnAnotherDatabaseIsRefused(t *testing.T) {
	t.Parallel()
	own, copied := newPair(t, store.Unordered), newPair(t, store.Unordered)
	must(copied.other.Insert(t.Context(), jobs("leased")))
	lease := copied.expect("leased")[0].Lease
	copied.schedule("waiting", "unheard")

	tx := must(copied.pool.Begin(t.Context()))
	w := must(own.reader.Capabilities().Transactions.Bind(own.reader.Tx(tx)))
	errs := map[string]error{}
	_, _, errs["Insert of one"] = w.Insert(t.Context(), jobs("a"))
	_, _, errs["Insert of two"] = w.Insert(t.Context(), jobs("b", "c"))
	_, errs["Schedule"] = w.Schedule(t.Context(), store.ScheduleRequest{Message: jobs("d").Messages[0], At: time.Now()})
	_, errs["Cancel"] = w.Cancel(t.Context(), "waiting")
	_, errs["Complete"] = w.Complete(t.Context(), store.CompleteRequest{Lease: lease})
	for call, err := range errs {
		if !errors.Is(err, store.ErrRejected) || !strings.Contains(err.Error(), "another database") {
			t.Errorf("%s returned %v", call, err)
		}
	}
	var seqscan string
	check(t, tx.QueryRow(t.Context(), `SHOW enable_seqscan`).Scan(&seqscan))
	check(t, tx.Commit(t.Context()))
	unchanged := count(t, copied.pool, `SELECT count(*) FROM msgflux.overview WHERE state IN ('processing', 'scheduled')`)
	if all := count(t, copied.pool, `SELECT count(*) FROM msgflux.messages`); all != 2 || unchanged != 2 || seqscan != "on" {
		t.Errorf("the other database has %d messages, %d of them unchanged, and enable_seqscan was left %s", all, unchanged, seqscan)
	}
}

// The version must advance in the transaction that makes the change, since the
// process that makes it may die before its next.
func TestAPublisherSeesAPauseWhoseProcessDiesAtTheCommit(t *testing.T) {
	t.Parallel()
	p := newPair(t, store.Unordered)
	must(p.reader.Insert(t.Context(), jobs("before")))
	must(p.pool.Exec(t.Context(), `
		CREATE TABLE at_commit (version bigint);
		CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
			$$ BEGIN INSERT INTO public.at_commit SELECT last_value FROM msgflux.routes_version; RETURN NULL; END $$;
		CREATE CONSTRAINT TRIGGER note AFTER UPDATE ON msgflux.consumers INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()`))
	must(p.other.Capabilities().Admin.SetPaused(t.Context(), "c", true))
	// This undoes whatever came after that commit.
	must(p.pool.Exec(t.Context(), `SELECT setval('msgflux.routes_version', version) FROM at_commit`))

	res := must(p.reader.Capabilities().Leaser.InsertLeased(t.Context(), store.LeasedInsertRequest{
		InsertRequest: jobs("after"), Token: 1, Duration: time.Hour, Offers: []store.Offer{{Consumer: "c", Messages: []int{0}}},
	}))
	if len(res.Leased) > 0 {
		t.Error("the publisher leased a paused consumer's delivery")
	}
}
