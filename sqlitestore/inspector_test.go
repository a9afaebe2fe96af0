package sqlitestore_test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/msgflux-go/msgflux/store"
)

func TestDeliveriesOfALargeKey(t *testing.T) {
	t.Parallel()
	st := newStore(t)
	// The key's messages begin just before the end of the first 10,000 that are pending.
	const others, all = 9_999, 20_100
	ids := make([]string, all)
	for i := range ids {
		ids[i] = strconv.Itoa(i)
	}
	req := messages(ids...)
	for i := others; i < all; i++ {
		req.Messages[i].Key = "large"
	}
	_, err := st.Insert(t.Context(), req)
	check(t, err)
	claim(t, st, 1)

	for state, want := range map[store.State][]string{store.Pending: ids[others : others+5], store.Processing: nil} {
		open, err := st.Capabilities().Inspector.Deliveries(t.Context(), store.DeliveriesRequest{Key: "large", State: state, Limit: 5})
		check(t, err)
		var got []string
		for _, d := range open {
			got = append(got, d.ID)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %v, want %v", state, got, want)
		}
	}
}
