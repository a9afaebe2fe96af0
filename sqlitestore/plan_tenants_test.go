package sqlitestore_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/msgflux-go/msgflux/sqlitestore"
	"github.com/msgflux-go/msgflux/store"
)

// The consumer "hooks" has tenants that cannot be served, and "crowded" has ones that
// can. Each has a type of its own name.
const (
	hooks   = "hooks"
	crowded = "crowded"
)

var (
	ampleLimit = store.Limit{Concurrency: 1000, PerSecond: 1e6, Burst: 1000}
	ampleShare = store.Share{Fair: true, Consumer: ampleLimit, Tenant: ampleLimit}
)

func prepareTenantBallast(t testing.TB, st *sqlitestore.Store) {
	t.Helper()
	_, err := st.Subscribe(t.Context(), store.SubscribeRequest{Add: []store.Subscription{
		{Consumer: hooks, Type: hooks}, {Consumer: hooks, Type: "unwanted"}, {Consumer: crowded, Type: crowded},
	}})
	check(t, err)
	setShare(t, st, hooks, ampleShare)
	setShare(t, st, crowded, ampleShare)
}

// addTenantBallast brings each kind of tenant from one number up to another.
func addTenantBallast(t testing.TB, st *sqlitestore.Store, from, to int) {
	t.Helper()
	const (
		own      = `format('$kind %d', value)`
		tenant   = `INSERT INTO msgflux_tenants (epoch, tenant, turn, tokens, tokens_at, next_token, keep_until) SELECT epoch, $tenant, 1, `
		hold     = `INSERT INTO msgflux_holds (consumer, epoch, tenant, since, until, span, error) SELECT r.consumer, epoch, $tenant, 1, 4e15, 1, 'no'`
		label    = `INSERT INTO msgflux_attributes (seq, tenant) SELECT $seq, $tenant`
		delivery = `INSERT INTO msgflux_deliveries (seq, consumer, route, ordering, state, due) SELECT $seq, r.consumer, r.id, 0, `
		message  = `
			INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, nonce, published_at, encoding)
			SELECT $seq, 1, json_array(r.consumer), $seq, r.type, 0, 0, 0`
	)
	for i, kind := range []struct {
		name, messageType, tenant string
		rows                      []string
	}{
		{"idle", hooks, own, []string{tenant + `0, 0, 0, 4e15`}},
		{"out of tokens", hooks, own, []string{tenant + `-1e17, 1, 4e15, 4e15`, label, message, delivery + `1, 1`}},
		{"held", hooks, own, []string{hold, label, message, delivery + `1, 1`}},
		{"retrying later", hooks, own, []string{label, message, delivery + `2, 4e15`}},
		{"of another type", "unwanted", own, []string{label, message, delivery + `1, 1`}},
		{"waiting", crowded, own, []string{label, message, delivery + `1, 1`}},
		{"one large", crowded, `'large'`, []string{label, message, delivery + `1, 1`}},
	} {
		fill := strings.NewReplacer("$seq", fmt.Sprintf("(%d + value)", (i+20)*10_000_000),
			"$tenant", strings.ReplaceAll(kind.tenant, "$kind", kind.name))
		for _, insert := range kind.rows {
			execute(t, st, fill.Replace(insert)+fmt.Sprintf(`
				FROM msgflux_routes r JOIN msgflux_shares s ON s.consumer = r.consumer CROSS JOIN generate_series(%d, %d)
				WHERE r.type = '%s'`, from+1, to, kind.messageType))
		}
	}
	// Claims do this once for each tenant that has something new, a batch at a time.
	execute(t, st, `UPDATE msgflux_turns SET wake = NULL WHERE wake = 1`)
}

// share serves tenants beside the ballast.
func (w workload) share() {
	t := w.t
	w.insert(hooks, "a/1", "a/2", "b/1")
	held := w.claim(hooks, hooks, time.Hour, 3)
	must(t, w.st.Renew, store.RenewRequest{Leases: []store.Lease{held[0].Lease}, Duration: time.Hour})
	must(t, w.caps.Sharing.Spend, store.SpendRequest{Consumer: hooks, Tenant: "a"})
	w.claim(hooks, hooks, time.Hour, 0)
	settle(t, w.st, store.Complete, 1, held)

	if some := ask(t, w.st, crowded, 10, crowded).Deliveries; len(some) > 0 {
		settle(t, w.st, store.Release, 0, some)
	}
}

// hold takes a tenant and a whole consumer through a hold's life.
func (w workload) hold() {
	t := w.t
	scopes := []store.Scope{{Consumer: hooks}, {Consumer: hooks, OfTenant: true, Tenant: "c"}}
	for _, scope := range scopes {
		w.insert(hooks, "c/1"+scope.Tenant, "c/2"+scope.Tenant)
		change(t, w.st, store.HoldChange{Scope: scope, Action: store.RaiseHold, For: time.Hour})
		w.claim(hooks, hooks, time.Hour, 0)
		must(t, w.caps.Holds.Check, store.CheckRequest{Scopes: scopes})
		must(t, w.caps.Holds.Tenants, store.HeldTenantsRequest{Consumer: hooks, Limit: 2})
		change(t, w.st, store.HoldChange{Scope: scope, Action: store.LiftHold})

		change(t, w.st, store.HoldChange{Scope: scope, Action: store.RaiseHold, For: time.Nanosecond})
		probe := w.claim(hooks, hooks, time.Hour, 1)
		change(t, w.st, store.HoldChange{Scope: scope, Action: store.RenewHold, Probe: probe[0].Lease})
		change(t, w.st, store.HoldChange{Scope: scope, Action: store.LiftHold, Probe: probe[0].Lease})
		settle(t, w.st, store.Complete, 1, append(probe, w.claim(hooks, hooks, time.Hour, 1)...))
	}
}

// changeShares takes a consumer with a backlog through each kind of share, and then removes it.
func (w workload) changeShares() {
	const name = "changing"
	t := w.t
	must(t, w.st.Subscribe, store.SubscribeRequest{Add: []store.Subscription{{Consumer: name, Type: name}}})
	w.insert(name, "d/1", "d/2", "e/1", "f/1")
	setShare(t, w.st, name, store.Share{Consumer: store.Limit{Concurrency: 1}})
	w.claim(name, name, time.Hour, 1)
	setShare(t, w.st, name, ampleShare)
	w.claim(name, name, time.Hour, 3)
	setShare(t, w.st, name, store.Share{Fair: true})
	w.claim(name, name, time.Hour, 0)
	change(t, w.st, store.HoldChange{Scope: store.Scope{Consumer: name, OfTenant: true}, Action: store.RaiseHold, For: time.Hour})
	must(t, w.caps.Admin.Unsubscribe, store.UnsubscribeRequest{Consumer: name})
	setShare(t, w.st, name, store.Share{})
	execute(t, w.st, `UPDATE msgflux_tenants SET keep_until = 1 WHERE keep_until < 4e15 AND length(tenant) = 1`)

	// The sorting of the crowded backlog, and a review of the idle tenants, go on for one batch.
	execute(t, w.st, `
		INSERT INTO msgflux_sortings SELECT id, 0, 0 FROM msgflux_routes WHERE type = 'crowded';
		UPDATE msgflux_shares SET review_from = '' WHERE consumer = (SELECT id FROM msgflux_consumers WHERE name = 'hooks')`)
	if some := ask(t, w.st, crowded, 1, crowded).Deliveries; len(some) > 0 {
		settle(t, w.st, store.Release, 0, some)
	}
	w.claim(hooks, hooks, time.Hour, 0)
	execute(t, w.st, `DELETE FROM msgflux_sortings; UPDATE msgflux_shares SET review_from = NULL`)
}
