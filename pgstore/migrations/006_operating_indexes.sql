-- The dead letters that a purge has yet to give a cause. As in version 4, the index has a
-- version of its own, and its condition is spelled so that only one statement matches it.
CREATE INDEX IF NOT EXISTS history_without_cause ON {schema}.history (seq) WHERE '' || ending = 'dead' AND cause_at IS DISTINCT FROM errors_at[1];
