package admin_test

import (
	"context"
	"testing"

	"github.com/msgflux-go/msgflux/admin"
	"github.com/msgflux-go/msgflux/internal/seed"
	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
)

// metered counts the reads of dead letters that cost more as there are more of them.
type metered struct {
	store.Store
	store.Admin
	groupings, fromTheStart, rows int
}

func (m *metered) Capabilities() store.Capabilities { return store.Capabilities{Admin: m} }

func (m *metered) DeadGroups(ctx context.Context, req store.DeadGroupsRequest) ([]store.DeadGroup, error) {
	m.groupings++
	return m.Admin.DeadGroups(ctx, req)
}

func (m *metered) DeadLetters(ctx context.Context, req store.DeadLettersRequest) ([]store.DeadLetter, error) {
	letters, err := m.Admin.DeadLetters(ctx, req)
	m.rows += len(letters)
	if req.After == (store.DeliveryRef{}) {
		m.fromTheStart++
	}
	return letters, err
}

func TestReplayAndDiscardCostByTheRow(t *testing.T) {
	const letters = 2600
	type change func(*admin.Client, context.Context, admin.DeadFilter, func(done, total int64)) (int64, error)
	for verb, change := range map[string]change{"replay": (*admin.Client).Replay, "discard": (*admin.Client).Discard} {
		for name, tc := range map[string]struct {
			errors, passes int
			byGroup        bool
		}{
			"one error":     {errors: 1, passes: 1},
			"one group":     {errors: 2, passes: 1, byGroup: true},
			"an error each": {errors: letters, passes: 2}, // too many groups to count by, so one pass counts
		} {
			t.Run(verb+", "+name, func(t *testing.T) {
				st := seed.Store{Store: memstore.New()}
				st.Route("billing", "Order")
				st.Publish(seed.Numbered("m", "Order", letters)...)
				for i, d := range st.Take("billing", "Order", letters) {
					st.Bury([]store.Delivery{d}, "error "+seed.Word(i%tc.errors))
				}
				meter := &metered{Store: st, Admin: st.Capabilities().Admin}
				client, err := admin.New(meter)
				wantErr(t, err, nil)
				filter, want := admin.DeadFilter{All: true}, letters
				if tc.byGroup {
					groups, _, err := client.DeadGroups(t.Context(), filter, 1)
					wantErr(t, err, nil)
					filter.Group, want, meter.groupings = groups[0].ID, letters/tc.errors, 0
				}
				if n, err := change(client, t.Context(), filter, nil); err != nil || n != int64(want) {
					t.Fatalf("changed %d, %v; want %d", n, err, want)
				}
				if meter.groupings != 1 || meter.fromTheStart != tc.passes || meter.rows != tc.passes*want {
					t.Errorf("%d groupings, %d passes and %d rows; want 1, %d and %d", meter.groupings, meter.fromTheStart, meter.rows, tc.passes, tc.passes*want)
				}
			})
		}
	}
}
