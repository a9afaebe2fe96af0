-- These triggers keep msgflux_queues right, whichever release writes to the file.
-- A trigger costs every delivery something even when it does nothing, so they are
-- no part of a migration. They exist only while some consumer has a share.

CREATE TRIGGER IF NOT EXISTS msgflux_queues_add AFTER INSERT ON msgflux_deliveries
WHEN new.due IS NOT NULL
BEGIN
    INSERT INTO msgflux_queues (epoch, tenant, route, due, seq, state)
    SELECT epoch, coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = new.seq), ''), new.route, new.due, new.seq, new.state
    FROM msgflux_shares WHERE consumer = new.consumer AND (fair OR new.state = 3);
END;

-- The new row comes first, so that the tenant keeps its row in msgflux_turns.
CREATE TRIGGER IF NOT EXISTS msgflux_queues_move AFTER UPDATE OF due, state ON msgflux_deliveries
WHEN EXISTS (SELECT 1 FROM msgflux_shares WHERE consumer = new.consumer) AND (new.due IS NOT old.due OR new.state <> old.state)
BEGIN
    INSERT INTO msgflux_queues (epoch, tenant, route, due, seq, state)
    SELECT epoch, coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = new.seq), ''), new.route, new.due, new.seq, new.state
    FROM msgflux_shares WHERE consumer = new.consumer AND (fair OR new.state = 3) AND new.due IS NOT NULL;

    DELETE FROM msgflux_queues
    WHERE epoch = (SELECT epoch FROM msgflux_shares WHERE consumer = old.consumer)
        AND tenant = coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = old.seq), '')
        AND route = old.route AND due = old.due AND seq = old.seq AND state = old.state;
END;

-- A delivery must be removed before its message, which knows the tenant.
CREATE TRIGGER IF NOT EXISTS msgflux_queues_remove AFTER DELETE ON msgflux_deliveries
WHEN EXISTS (SELECT 1 FROM msgflux_shares WHERE consumer = old.consumer)
BEGIN
    DELETE FROM msgflux_queues
    WHERE epoch = (SELECT epoch FROM msgflux_shares WHERE consumer = old.consumer)
        AND tenant = coalesce((SELECT tenant FROM msgflux_attributes WHERE seq = old.seq), '')
        AND route = old.route AND due = old.due AND seq = old.seq AND state = old.state;
END;
