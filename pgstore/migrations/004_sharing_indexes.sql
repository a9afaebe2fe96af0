-- These indexes have a version of their own, so that their columns exist while they are
-- built concurrently. As in version 2, each statement matches the condition of only one.

-- A claimable or leased run is in exactly one of these two.
CREATE INDEX IF NOT EXISTS deliveries_unsorted ON {schema}.deliveries (consumer, type, due, seq, id) WHERE state + 0 <= 2 AND due IS DISTINCT FROM sorted;
CREATE INDEX IF NOT EXISTS deliveries_sorted ON {schema}.deliveries (consumer, type, tenant, due, seq, id) WHERE state + 0 <= 2 AND due IS NOT DISTINCT FROM sorted;

CREATE INDEX IF NOT EXISTS deliveries_permits ON {schema}.deliveries (token, consumer) WHERE permit AND token IS NOT NULL;

-- The claimable, leased and queued runs that have a TTL, by when a claim may end them.
CREATE INDEX IF NOT EXISTS deliveries_expiring ON {schema}.deliveries (consumer, type, greatest(due, expires), seq, id) WHERE expires IS NOT NULL AND state + 0 IN (0, 1, 2, 4);
