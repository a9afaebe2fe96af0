package pgstore

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/msgflux-go/msgflux/store"
)

// shareJSON is the form of consumers.share. A limit that is not set is left out, so
// that statements read it as null.
type shareJSON struct {
	Fair              bool    `json:"fair,omitzero"`
	Concurrency       int     `json:"concurrency,omitzero"`
	Rate              float64 `json:"rate,omitzero"`
	Burst             int     `json:"burst,omitzero"`
	Capacity          float64 `json:"capacity,omitzero"`
	TenantConcurrency int     `json:"tenant_concurrency,omitzero"`
	TenantRate        float64 `json:"tenant_rate,omitzero"`
	TenantBurst       int     `json:"tenant_burst,omitzero"`
	TenantCapacity    float64 `json:"tenant_capacity,omitzero"`
}

// encodeShare returns the empty string for the zero share.
func encodeShare(s store.Share) (string, error) {
	if s == (store.Share{}) {
		return "", nil
	}
	all, each := s.Consumer, s.Tenant
	text, err := json.Marshal(shareJSON{
		Fair: s.Fair, Concurrency: all.Concurrency, Rate: all.PerSecond, Burst: all.Burst, Capacity: all.Capacity(),
		TenantConcurrency: each.Concurrency, TenantRate: each.PerSecond, TenantBurst: each.Burst, TenantCapacity: each.Capacity(),
	})
	return string(text), err
}

// storedShare scans the text of consumers.share.
type storedShare store.Share

func (s *storedShare) Scan(src any) error {
	var j shareJSON
	if text, ok := src.(string); ok {
		if err := json.Unmarshal([]byte(text), &j); err != nil {
			return err
		}
	}
	*s = storedShare{
		Fair:     j.Fair,
		Consumer: store.Limit{Concurrency: j.Concurrency, PerSecond: j.Rate, Burst: j.Burst},
		Tenant:   store.Limit{Concurrency: j.TenantConcurrency, PerSecond: j.TenantRate, Burst: j.TenantBurst},
	}
	return nil
}

const changedSharesSQL = `
	SELECT n FROM unnest(@consumers::bigint[], @shares::text[]) WITH ORDINALITY wanted(consumer, share, n)
	WHERE nullif(share, '')::jsonb IS DISTINCT FROM (SELECT c.share FROM {schema}.consumers c WHERE c.id = wanted.consumer)
	ORDER BY n`

// setShareSQL has the tenants placed anew that wait for a token or a hold, if the reason
// for that wait may have changed.
const setShareSQL = `
	WITH wanted AS MATERIALIZED (
		SELECT new AS share, new -> 'fair' IS NOT NULL AS fair,
			(new -> 'fair', new -> 'tenant_rate') IS DISTINCT FROM (c.share -> 'fair', c.share -> 'tenant_rate') AS moves_tenants
		FROM {schema}.consumers c, CAST(nullif(@share::text, '') AS jsonb) new WHERE c.id = @consumer::bigint
	), changed AS (
		UPDATE {schema}.consumers c SET share = w.share, has_queues = has_queues OR w.fair FROM wanted w WHERE c.id = @consumer::bigint
	), lifted AS (
		DELETE FROM {schema}.holds WHERE (SELECT NOT fair FROM wanted) AND consumer = @consumer::bigint AND of_tenant
	)
	SELECT set_config('msgflux.tenants', coalesce(json_agg(parked), '[]')::text, true) IS NULL FROM (
		SELECT ARRAY(
			SELECT tenant FROM {schema}.tenants
			WHERE (SELECT fair AND moves_tenants FROM wanted) AND consumer = @consumer::bigint AND types <> '{}' AND place > {clock} ORDER BY place
		) AS tenants
	) parked`

type sharing struct{ *Store }

func (s sharing) SetShares(ctx context.Context, shares map[string]store.Share) error {
	const doing = "record shares"
	if len(shares) == 0 {
		return nil
	}
	names := slices.Sorted(maps.Keys(shares))
	encoded := make(map[string]string, len(names))
	for _, name := range names {
		var err error
		if encoded[name], err = encodeShare(shares[name]); err != nil {
			return fmt.Errorf("pgstore: %w: the share of %q: %w", store.ErrRejected, name, err)
		} else if shares[name].Fair {
			s.methodOf(name).Store(int32(byTurn))
		} else if shares[name].Limited() {
			s.methodOf(name).Store(int32(byDue))
		}
	}

	// Nearly every call changes nothing, and then takes no lock.
	var changed []string
	var n int
	t := s.begin(durable)
	p := params{"consumers": column(names, hash), "shares": column(names, func(name string) string { return encoded[name] })}
	each(t.add(changedSharesSQL, p), []any{&n}, func() { changed = append(changed, names[n-1]) })
	if err := t.confirm(ctx, s.own, doing); err != nil || len(changed) == 0 {
		return err
	}
	if err := s.addConsumers(ctx, changed); err != nil {
		return err
	}
	return s.changeRoutes(ctx, doing, func(t *transaction) {
		for _, name := range changed {
			p := params{"consumer": hash(name), "share": encoded[name]}
			t.lockSorting(name)
			t.lockGate(name)
			t.add(setShareSQL, p)
			t.placeTenants(p)
		}
	})
}

// spendSQL takes a token from the consumer's bucket, and leaves the tenant's to placeSQL. The
// tenant also loses what its bucket would spill while the call waits for the consumer's token.
// It returns the wait, in microseconds, and whether it has left the call unpaid.
const spendSQL = `
	WITH old AS MATERIALIZED (
		SELECT ctid AS tid, * FROM {schema}.gates WHERE consumer = @consumer::bigint ORDER BY version DESC LIMIT 1
	), buckets AS MATERIALIZED (
		SELECT s.rate / 1e6 AS rate, s.tenant_rate / 1e6 AS tenant_rate, s.tenant_capacity,
			least(s.capacity, old.tokens + greatest({clock} - old.filled, 0) * s.rate / 1e6) AS tokens,
			least(s.tenant_capacity, t.tokens + greatest({clock} - t.filled, 0) * s.tenant_rate / 1e6) AS tenant_tokens
		FROM jsonb_to_record(coalesce((SELECT share FROM {schema}.consumers WHERE id = @consumer::bigint), '{}'))
			s(rate float8, capacity float8, tenant_rate float8, tenant_capacity float8)
		LEFT JOIN old ON true
		LEFT JOIN (
			SELECT tokens, filled FROM {schema}.tenants WHERE tenant = @tenant::text AND consumer = @consumer::bigint ORDER BY version DESC LIMIT 1
		) t ON true
	), waits AS MATERIALIZED (
		SELECT *, rate IS NOT NULL AND tenant_wait > wait + @lead::bigint AS unpaid
		FROM (SELECT *, greatest((1 - tokens) / rate, 0) AS wait, greatest((1 - tenant_tokens) / tenant_rate, 0) AS tenant_wait FROM buckets) b
	), written AS (
		INSERT INTO {schema}.gates (consumer, version, turn, front, tokens, filled, claims)
		SELECT @consumer::bigint, greatest(version + 1, {clock}), coalesce(turn, 0), coalesce(front, 0), w.tokens - 1, {clock}, coalesce(claims, '{}')
		FROM waits w LEFT JOIN old ON true WHERE rate IS NOT NULL AND NOT unpaid
		RETURNING 1
	), replaced AS (
		DELETE FROM {schema}.gates WHERE ctid = (SELECT tid FROM old, written)
	)
	SELECT ceil(least(CASE WHEN unpaid THEN tenant_wait - @lead::bigint ELSE greatest(wait, tenant_wait) END, {longest_wait}))::bigint, unpaid
	FROM waits
	WHERE set_config('msgflux.tenants', CASE WHEN tenant_rate IS NULL OR unpaid THEN '[]' ELSE json_build_array(json_build_object(
		'tenants', ARRAY[@tenant::text], 'spent', 1 + greatest(tenant_tokens + wait * tenant_rate - tenant_capacity, 0)))::text END, true) IS NOT NULL`

func (s sharing) Spend(ctx context.Context, req store.SpendRequest) (res store.SpendResult, err error) {
	var wait int64
	p := params{"consumer": hash(req.Consumer), "tenant": req.Tenant, "lead": micros(store.SpendLead)}
	t := s.begin(relaxed)
	t.lockGate(req.Consumer)
	into(t.add(spendSQL, p), &wait, &res.Unpaid)
	t.placeTenants(p)
	if err := t.commit(ctx, s.own, "spend a token"); err != nil {
		return store.SpendResult{}, err
	}
	res.Wait = time.Duration(wait) * time.Microsecond
	return res, nil
}
