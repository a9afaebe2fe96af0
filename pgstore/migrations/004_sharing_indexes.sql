-- These indexes have a version of their own, so that their columns exist while they are
-- built concurrently. As in version 2, each statement matches the condition of only one.

-- A claimable or leased run is in exactly one of these two.
CREATE INDEX IF NOT EXISTS deliveries_unsorted ON {schema}.deliveries (consumer, type, due, seq, id) WHERE state + 0 <= 2 AND due IS DISTINCT FROM sorted;
CREATE INDEX IF NOT EXISTS deliveries_sorted ON {schema}.deliveries (consumer, type, tenant, due, seq, id) WHERE state + 0 <= 2 AND due IS NOT DISTINCT FROM sorted;

CREATE INDEX IF NOT EXISTS deliveries_permits ON {schema}.deliveries (token, consumer) WHERE permit AND token IS NOT NULL;
