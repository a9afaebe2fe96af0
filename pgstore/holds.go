package pgstore

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// changeHoldSQL applies one change. A lift with @by_operator needs no probe.
//
// The error is stored only while its message exists. The lock on that message makes an
// erase come wholly before the change or after it.
const changeHoldSQL = `
	WITH reason AS MATERIALIZED (
		SELECT CASE WHEN @by_operator::boolean OR EXISTS (SELECT FROM {schema}.messages WHERE seq = @probe_seq::bigint FOR KEY SHARE)
			THEN @error::text ELSE @erased_error::text END AS error
	), raised AS (
		INSERT INTO {schema}.holds AS h (consumer, of_tenant, tenant, since, until, span, error, error_seq)
		SELECT c.id, @of_tenant::boolean, @tenant::text, {clock}, {clock} + @span::bigint, @span::bigint, (SELECT error FROM reason), @probe_seq::bigint
		FROM {schema}.consumers c
		WHERE @action::int = {raise} AND c.id = @consumer::bigint AND (NOT @of_tenant::boolean OR (c.share -> 'fair')::boolean)
			AND EXISTS (SELECT FROM {schema}.subscriptions WHERE consumer = @consumer::bigint)
		ON CONFLICT (consumer, of_tenant, tenant) DO UPDATE
		SET until = greatest(h.until, excluded.until), span = excluded.span, error = excluded.error, error_seq = excluded.error_seq
	), renewed AS (
		UPDATE {schema}.holds SET until = greatest(until, {clock} + span), error = (SELECT error FROM reason), error_seq = @probe_seq::bigint
		WHERE @action::int = {renew} AND consumer = @consumer::bigint AND of_tenant = @of_tenant::boolean AND tenant = @tenant::text
			AND probe_seq = @probe_seq::bigint AND probe_token = @probe_token::bigint
	)
	DELETE FROM {schema}.holds
	WHERE @action::int = {lift} AND consumer = @consumer::bigint AND of_tenant = @of_tenant::boolean AND tenant = @tenant::text
		AND (@by_operator::boolean OR probe_seq = @probe_seq::bigint AND probe_token = @probe_token::bigint)`

const noteTenantsSQL = `
	SELECT set_config('msgflux.tenants', coalesce(json_agg(changed), '[]')::text, true) IS NULL
	FROM (SELECT ARRAY(SELECT DISTINCT unnest(@tenants::text[])) AS tenants) changed`

// endHoldsSQL ends the holds of a consumer that has no subscription left.
const endHoldsSQL = `
	WITH ended AS (
		DELETE FROM {schema}.holds
		WHERE consumer = @consumer::bigint AND NOT EXISTS (SELECT FROM {schema}.subscriptions WHERE consumer = @consumer::bigint)
		RETURNING of_tenant, tenant
	)
	SELECT set_config('msgflux.tenants', coalesce(json_agg(freed), '[]')::text, true) IS NULL
	FROM (SELECT array_agg(tenant) AS tenants FROM ended WHERE of_tenant) freed`

type holds struct{ *Store }

func (s holds) Change(ctx context.Context, changes []store.HoldChange) error {
	const doing = "change holds"
	if len(changes) == 0 {
		return nil
	}
	byConsumer := map[string][]store.HoldChange{}
	for _, c := range changes {
		byConsumer[c.Scope.Consumer] = append(byConsumer[c.Scope.Consumer], c)
	}
	apply := func(t *transaction) {
		for _, consumer := range slices.Sorted(maps.Keys(byConsumer)) {
			t.changeHolds(consumer, byConsumer[consumer])
		}
	}
	if slices.ContainsFunc(changes, func(c store.HoldChange) bool { return !c.Scope.OfTenant && c.Action != store.RenewHold }) {
		return s.changeRoutes(ctx, doing, apply)
	}
	t := s.begin(durable)
	apply(t)
	return t.confirm(ctx, s.own, doing)
}

func (t *transaction) changeHolds(consumer string, changes []store.HoldChange) {
	t.lockGate(consumer)
	var tenants []string
	for _, c := range changes {
		p := params{
			"consumer": hash(consumer), "of_tenant": c.Scope.OfTenant, "tenant": tenantOf(c.Scope), "action": int32(c.Action),
			"span": micros(c.For), "error": c.Error, "by_operator": c.Probe == store.Lease{}, "probe_seq": c.Probe.Seq, "probe_token": c.Probe.Token,
			"erased_error": store.ErasedError,
		}
		if c.Probe.Consumer != consumer {
			p["probe_token"] = nil
		}
		t.add(changeHoldSQL, p)
		if c.Scope.OfTenant {
			tenants = append(tenants, c.Scope.Tenant)
		}
	}
	if len(tenants) > 0 {
		p := params{"consumer": hash(consumer), "tenants": tenants}
		t.add(noteTenantsSQL, p)
		t.placeTenants(p)
	}
}

// tenantOf returns a scope's value of holds.tenant.
func tenantOf(scope store.Scope) string {
	if !scope.OfTenant {
		return ""
	}
	return scope.Tenant
}

// checkHoldsSQL returns the positions of the scopes that are held or paused, or whose consumers
// have leased deliveries that are marked, with the numbers of those.
const checkHoldsSQL = `
	SELECT * FROM (
		SELECT n,
			EXISTS (SELECT FROM {schema}.holds h WHERE h.consumer = s.consumer AND h.of_tenant = s.of_tenant AND h.tenant = s.tenant OFFSET 0) AS held,
			NOT of_tenant AND EXISTS (SELECT FROM {schema}.consumers c WHERE c.id = s.consumer AND c.paused OFFSET 0) AS paused,
			ARRAY(
				SELECT k.seq FROM {schema}.cancellations k
				WHERE NOT s.of_tenant AND k.consumer = s.consumer AND EXISTS (
					SELECT FROM {schema}.deliveries d
					WHERE d.seq BETWEEN k.seq & -64 AND k.seq AND d.consumer + 0 = k.consumer AND d.state::int = {leased}
						AND (d.mask >> (k.seq & 63)::int) & 1 = 1 OFFSET 0
				) AND NOT EXISTS (SELECT FROM {schema}.tx_completions x WHERE x.seq = k.seq AND x.consumer = k.consumer OFFSET 0)
			) AS marked
		FROM unnest(@consumers::bigint[], @of_tenants::boolean[], @tenants::text[]) WITH ORDINALITY s(consumer, of_tenant, tenant, n)
		OFFSET 0
	) scopes WHERE held OR paused OR marked <> '{}'`

func (s holds) Check(ctx context.Context, req store.CheckRequest) (res store.CheckResult, err error) {
	var n int
	var held, paused bool
	var marked []int64
	t := s.begin(relaxed)
	each(t.add(checkHoldsSQL, params{
		"consumers":  column(req.Scopes, func(scope store.Scope) int64 { return hash(scope.Consumer) }),
		"of_tenants": column(req.Scopes, func(scope store.Scope) bool { return scope.OfTenant }),
		"tenants":    column(req.Scopes, tenantOf),
	}), []any{&n, &held, &paused, &marked}, func() {
		for _, seq := range marked {
			res.Cancelled = append(res.Cancelled, store.DeliveryRef{Seq: seq, Consumer: req.Scopes[n-1].Consumer})
		}
		if held {
			res.Held = append(res.Held, req.Scopes[n-1])
		}
		if paused {
			res.Paused = append(res.Paused, req.Scopes[n-1].Consumer)
		}
	})
	err = t.commit(ctx, s.own, "check for holds")
	return res, err
}

const heldTenantsSQL = `
	SELECT tenant, since, until, error FROM {schema}.holds
	WHERE consumer = @consumer::bigint AND of_tenant AND tenant >= @from::text ORDER BY tenant LIMIT @limit::int`

func (s holds) Tenants(ctx context.Context, req store.HeldTenantsRequest) (list []store.Hold, err error) {
	h := store.Hold{Scope: store.Scope{Consumer: req.Consumer, OfTenant: true}}
	var since, until int64
	t := s.begin(relaxed)
	q := t.add(heldTenantsSQL, params{"consumer": hash(req.Consumer), "from": req.From, "limit": req.Limit})
	each(q, []any{&h.Scope.Tenant, &since, &until, &h.Error}, func() {
		h.Since, h.Until = time.UnixMicro(since), time.UnixMicro(until)
		list = append(list, h)
	})
	err = t.commit(ctx, s.pool, "list held tenants")
	return list, err
}
