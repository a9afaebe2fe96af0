-- The lowest schema version whose code may use this schema.
ALTER TABLE {schema}.migrations ADD COLUMN oldest integer NOT NULL DEFAULT 1;
