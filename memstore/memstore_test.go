package memstore_test

import (
	"testing"

	"github.com/msgflux-go/msgflux/memstore"
	"github.com/msgflux-go/msgflux/store"
	"github.com/msgflux-go/msgflux/store/storetest"
)

func TestConformance(t *testing.T) {
	t.Parallel()
	storetest.Run(t, storetest.Harness{
		New:         func(*testing.T) store.Store { return memstore.New() },
		NoDeadlocks: true,
		Begin: func(_ *testing.T, s store.Store) storetest.Tx {
			tx := s.(*memstore.Store).Begin()
			return storetest.Tx{Tx: tx, Commit: tx.Commit, Rollback: tx.Rollback}
		},
	})
}
