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
		SELECT tenant FROM {schema}.tenants
		WHERE (SELECT fair AND moves_tenants FROM wanted) AND consumer = @consumer::bigint AND types <> '{}' AND place > {clock} ORDER BY place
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
			t.lockGate(name)
			t.add(setShareSQL, p)
			t.placeTenants(p)
		}
	})
}

// spendSQL takes a token from the consumer's bucket and returns its debt, in
// microseconds. It leaves the tenant's token to placeSQL.
const spendSQL = `
	WITH rules AS MATERIALIZED (
		SELECT (share -> 'rate')::float8 / 1e6 AS rate, (share -> 'capacity')::float8 AS capacity, share -> 'tenant_rate' IS NOT NULL AS by_tenant
		FROM {schema}.consumers WHERE id = @consumer::bigint
	), old AS MATERIALIZED (
		SELECT ctid AS tid, * FROM {schema}.gates WHERE consumer = @consumer::bigint ORDER BY version DESC LIMIT 1
	), written AS (
		INSERT INTO {schema}.gates (consumer, version, turn, front, tokens, filled, claims)
		SELECT @consumer::bigint, greatest(version + 1, {clock}), coalesce(turn, 0), coalesce(front, 0),
			least(capacity, tokens + greatest({clock} - filled, 0) * rate) - 1, {clock}, coalesce(claims, '{}')
		FROM rules LEFT JOIN old ON true WHERE rate IS NOT NULL
		RETURNING tokens
	), replaced AS (
		DELETE FROM {schema}.gates WHERE ctid = (SELECT tid FROM old, written)
	)
	SELECT ceil(least(greatest((SELECT -tokens / rate FROM written, rules), 0), {longest_wait}))::bigint
	WHERE set_config('msgflux.tenants', CASE WHEN (SELECT by_tenant FROM rules)
		THEN json_build_array(json_build_object('tenant', @tenant::text, 'spent', 1))::text ELSE '[]' END, true) IS NOT NULL`

func (s sharing) Spend(ctx context.Context, req store.SpendRequest) (time.Duration, error) {
	var ofConsumer, ofTenant int64
	p := params{"consumer": hash(req.Consumer), "tenant": req.Tenant}
	t := s.begin(relaxed)
	t.lockGate(req.Consumer)
	into(t.add(spendSQL, p), &ofConsumer)
	into(t.add(placeSQL, p), &ofTenant)
	if err := t.commit(ctx, s.own, "spend a token"); err != nil {
		return 0, err
	}
	return time.Duration(max(ofConsumer, ofTenant)) * time.Microsecond, nil
}
