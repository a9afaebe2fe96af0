-- These triggers keep msgflux_queues right, whichever release writes to the file.
-- A trigger costs every delivery something even when it does nothing, so they are
-- no part of a migration. They exist only while some consumer has a share.

CREATE TRIGGER IF NOT EXISTS msgflux_queues_add AFTER INSERT ON msgflux_deliveries
WHEN new.due IS NOT NULL AND (SELECT fair OR new.state = 3 FROM msgflux_shares WHERE consumer = new.consumer)
BEGIN
    INSERT INTO msgflux_queues (epoch, tenant, route, due, seq, state)
    VALUES ((SELECT epoch FROM msgflux_shares WHERE consumer = new.consumer),
        coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = new.seq), ''),
        new.route, new.due, new.seq, new.state);
END;

-- A delivery must be removed before its message, which knows the tenant.
CREATE TRIGGER IF NOT EXISTS msgflux_queues_remove AFTER DELETE ON msgflux_deliveries
WHEN old.due IS NOT NULL AND (SELECT fair OR old.state = 3 FROM msgflux_shares WHERE consumer = old.consumer)
BEGIN
    DELETE FROM msgflux_queues
    WHERE epoch = (SELECT epoch FROM msgflux_shares WHERE consumer = old.consumer)
        AND tenant = coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = old.seq), '')
        AND route = old.route AND due = old.due AND seq = old.seq AND state = old.state;
END;

-- A change takes two triggers, of which at most one runs. With one, the insert would need
-- a SELECT for its condition, and SQLite would make a temporary table for each row.
CREATE TRIGGER IF NOT EXISTS msgflux_queues_leave AFTER UPDATE OF due, state ON msgflux_deliveries
WHEN old.due IS NOT NULL AND (
    SELECT (fair OR old.state = 3) AND NOT (new.due IS NOT NULL AND (fair OR new.state = 3))
    FROM msgflux_shares WHERE consumer = old.consumer)
BEGIN
    DELETE FROM msgflux_queues
    WHERE epoch = (SELECT epoch FROM msgflux_shares WHERE consumer = old.consumer)
        AND tenant = coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = old.seq), '')
        AND route = old.route AND due = old.due AND seq = old.seq AND state = old.state;
END;

-- A lease that is renewed keeps its token, and stays in its batch.
CREATE TRIGGER IF NOT EXISTS msgflux_queues_enter AFTER UPDATE OF due, state ON msgflux_deliveries
WHEN new.due IS NOT NULL AND (SELECT fair OR new.state = 3 FROM msgflux_shares WHERE consumer = new.consumer)
    AND (new.due IS NOT old.due OR new.state <> old.state)
BEGIN
    INSERT INTO msgflux_queues (epoch, tenant, route, due, seq, state, joins)
    VALUES ((SELECT epoch FROM msgflux_shares WHERE consumer = new.consumer),
        coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = new.seq), ''),
        new.route, new.due, new.seq, new.state,
        CASE WHEN new.token = old.token THEN EXISTS (
            SELECT 1 FROM msgflux_queues INDEXED BY sqlite_autoindex_msgflux_queues_1
            WHERE epoch = (SELECT epoch FROM msgflux_shares WHERE consumer = old.consumer)
                AND tenant = coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = old.seq), '')
                AND route = old.route AND due = old.due AND seq = old.seq AND joins) ELSE 0 END);
    DELETE FROM msgflux_queues
    WHERE epoch = (SELECT epoch FROM msgflux_shares WHERE consumer = old.consumer)
        AND tenant = coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = old.seq), '')
        AND route = old.route AND due = old.due AND seq = old.seq AND state = old.state;
END;
