package memstore

// TenantsKept counts all that a Fair consumer keeps about its tenants, apart from holds.
func (s *Store) TenantsKept(consumer string) int {
	sh := s.consumers[consumer].share
	kept := len(sh.tenants) + len(sh.touched) + len(sh.reviews.entries) + len(sh.idle.entries) + len(sh.leases.entries) + len(sh.leaseOf)
	for _, q := range sh.ready {
		if q.First() != nil {
			kept++
		}
	}
	return kept
}
