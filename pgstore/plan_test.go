package pgstore

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/msgflux-go/msgflux/store"
)

var (
	plain, ordered = target{id: 1, name: "plain"}, target{id: 2, name: "ordered", keyed: true}
	paused         = target{id: 3, name: "paused", closed: true}
	testRoutes     = &routes{byType: map[string]*fanout{
		"placed":  {targets: []target{plain, ordered, paused}},
		"shipped": {targets: []target{plain}},
	}}
)

func randomInsert(random *rand.Rand) (req store.LeasedInsertRequest, duplicates map[string]holder) {
	duplicates = map[string]holder{}
	req.Offers = []store.Offer{{Consumer: plain.name}, {Consumer: ordered.name}, {Consumer: paused.name}}
	for i := range 1 + random.IntN(200) {
		m := store.Message{
			ID: fmt.Sprint(i), Type: []string{"placed", "shipped", "unheard"}[random.IntN(3)],
			Key: []string{"", "k"}[random.IntN(2)], Payload: make([]byte, random.IntN(50)),
		}
		req.Messages = append(req.Messages, m)
		if random.IntN(10) == 0 {
			duplicates[m.ID] = holder{Message: m, Seq: 7}
		}
		for o := range req.Offers {
			if random.IntN(2) == 0 {
				req.Offers[o].Messages = append(req.Offers[o].Messages, i)
			}
		}
	}
	return req, duplicates
}

func TestAPlanGivesEachDeliveryOnePlaceInTheRightState(t *testing.T) {
	type delivery struct{ seq, consumer int64 }
	random := rand.New(rand.NewPCG(3, 4))
	blocks := []int64{640, 1280, 1344, 6400}
	for range 200 {
		req, duplicates := randomInsert(random)
		p := newPlan(req, testRoutes, duplicates)
		res, err := p.result(strings.Trim(fmt.Sprint(blocks), "[]"))
		if err != nil {
			t.Fatal(err)
		}

		want, messages, leased := map[delivery]state{}, map[int64]store.Message{}, map[string][]int{}
		for i, m := range req.Messages {
			to, status := testRoutes.byType[m.Type], store.Stored
			if _, held := duplicates[m.ID]; to == nil {
				status = store.Unrouted
			} else if held {
				status = store.Duplicate
			}
			if got := res.Placements[i].Status; got != status {
				t.Fatalf("message %d has the status %d, want %d", i, got, status)
			} else if status != store.Stored {
				continue
			}
			messages[res.Placements[i].Seq] = m
			for _, c := range to.targets {
				d := delivery{res.Placements[i].Seq, c.id}
				if want[d] = stateWaiting; c.keyed && m.Key != "" {
					want[d] = stateArrived
				} else if !c.closed && slices.Contains(req.Offers[c.id-1].Messages, i) {
					want[d], leased[c.name] = stateLeased, append(leased[c.name], i)
				}
			}
		}

		got := map[delivery]state{}
		for _, r := range p.runs {
			for seq := range seqsOf(blocks[r.place/blockSize], r.mask) {
				_, twice := got[delivery{seq, r.consumer}]
				if m := messages[seq]; twice || m.Type != r.typ || len(m.Payload) > int(r.size) {
					t.Fatalf("message %d does not belong in the run %+v", seq, r)
				}
				got[delivery{seq, r.consumer}] = r.state
			}
		}
		if !maps.Equal(got, want) {
			t.Fatalf("the runs hold %v, want %v", got, want)
		}
		reported := map[string][]int{}
		for _, offer := range res.Leased {
			reported[offer.Consumer] = offer.Messages
		}
		if !maps.EqualFunc(reported, leased, slices.Equal) {
			t.Fatalf("it reports %v as leased, want %v", reported, leased)
		}
	}
}

func TestMessagesThatFareAlikeShareOneRunForEachBlock(t *testing.T) {
	var req store.LeasedInsertRequest
	for i := range 2*blockSize + 1 {
		req.Messages = append(req.Messages, store.Message{ID: fmt.Sprint(i), Type: "shipped"})
	}
	p := newPlan(req, testRoutes, nil)
	if masks := column(p.runs, func(r run) int64 { return r.mask }); !slices.Equal(masks, []int64{-1, -1, 1}) {
		t.Errorf("the masks are %x", masks)
	}
	if types := p.params()["types"].([]string); len(types) != 1 {
		t.Errorf("one type is sent as %d values", len(types))
	}
}

func TestOutcomesShareAGroupAndEventfulOnesHaveAPartEach(t *testing.T) {
	outcome := func(seq int64, action store.Action, attempts int) store.Outcome {
		return store.Outcome{Lease: store.Lease{Consumer: "c", Seq: seq, Token: 1}, Action: action, Counts: store.Counts{Attempts: attempts}}
	}
	groups := groupOutcomes([]store.Outcome{
		outcome(128, store.Complete, 1), outcome(64, store.Complete, 1), outcome(65, store.Complete, 1),
		outcome(66, store.Complete, 2), outcome(67, store.Bury, 1), outcome(68, store.Bury, 1),
	})
	got := column(groups, func(g *group) string {
		return fmt.Sprint(slices.Collect(seqsOf(g.block, g.mask)), g.hasHistory, len(g.parts))
	})
	if want := []string{"[64 65] false 1", "[66] true 1", "[67 68] true 2", "[128] false 1"}; !slices.Equal(got, want) {
		t.Errorf("the groups are %q, want %q", got, want)
	}
}

func TestParametersAreNumberedByFirstUse(t *testing.T) {
	sql, args := newSchema("a@b").bind(`SELECT @x, @why, @x FROM {schema}.t WHERE state = {dead}`, params{"why": 2, "x": 1, "other": 3})
	if want := `SELECT $1, $2, $1 FROM "a@b".t WHERE state = 5`; sql != want || fmt.Sprint(args) != "[1 2]" {
		t.Errorf("got %s with %v, want %s with [1 2]", sql, args, want)
	}
}
