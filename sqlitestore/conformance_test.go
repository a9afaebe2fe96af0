package sqlitestore_test

import (
	"regexp"
	"testing"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
	"github.com/msgflux-go/msgflux/store/storetest"
)

// heavyRules matches the rules that a short run leaves out.
var heavyRules = regexp.MustCompile(`/(Cancellation|Model)/|/(Large|BehindABacklog)`)

func TestConformance(t *testing.T) {
	t.Parallel()
	storetest.Run(t, storetest.Harness{
		New: func(t *testing.T) store.Store {
			if testing.Short() && heavyRules.MatchString(t.Name()) {
				t.Skip("it makes many calls")
			}
			return emptyStore(t)
		},
		Begin: func(t *testing.T, s store.Store) storetest.Tx {
			st := s.(*sqlitestore.Store)
			tx := begin(t, st.DB())
			return storetest.Tx{
				Tx: st.Tx(tx), Commit: tx.Commit, Rollback: tx.Rollback,
				Exec: func(statement string) error {
					_, err := tx.Exec(statement)
					return err
				},
			}
		},
		Another:      func(t *testing.T, s store.Store) store.Store { return sibling(t, s.(*sqlitestore.Store)) },
		SingleWriter: true,
	})
}
