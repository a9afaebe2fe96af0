-- Written by `go test ./integration/formats -update`, with its times moved back to 2020. Do not edit.

PRAGMA journal_mode = WAL;
BEGIN;

CREATE TABLE msgflux_sequence (
    id   INTEGER PRIMARY KEY CHECK (id = 1),
    last INTEGER NOT NULL
);
CREATE TABLE msgflux_consumers (
    id       INTEGER PRIMARY KEY,
    name     TEXT    NOT NULL UNIQUE,
    ordering INTEGER NOT NULL DEFAULT 0, -- 0 none, 1 ordered, 2 ordered past dead letters, 3 latest only
    paused   INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE msgflux_routes (
    id         INTEGER PRIMARY KEY,
    consumer   INTEGER NOT NULL,
    type       TEXT    NOT NULL,
    subscribed INTEGER NOT NULL DEFAULT 1,
    UNIQUE (type, consumer)
);
CREATE TABLE msgflux_messages (
    seq          INTEGER PRIMARY KEY,
    stored_at    INTEGER NOT NULL,
    consumers    TEXT    NOT NULL, -- JSON array of those that got a delivery
    id           TEXT    NOT NULL UNIQUE,
    type         TEXT    NOT NULL,
    key          TEXT,
    nonce        INTEGER NOT NULL,
    published_at INTEGER NOT NULL,
    encoding     INTEGER NOT NULL,
    headers      BLOB,
    payload      BLOB
);
CREATE INDEX msgflux_messages_key ON msgflux_messages (key) WHERE key IS NOT NULL;
CREATE TABLE msgflux_deliveries (
    seq        INTEGER NOT NULL,
    consumer   INTEGER NOT NULL,
    route      INTEGER NOT NULL,
    state      INTEGER NOT NULL, -- 1 pending, 2 failed, 3 leased, 4 dead and first in line, 5 dead, 6 blocked
    due        INTEGER,          -- when it can be claimed, which for a lease is its end; NULL from state 4 up
    token      INTEGER,          -- set while leased
    attempts   INTEGER NOT NULL DEFAULT 0,
    failures   INTEGER NOT NULL DEFAULT 0,
    lapses     INTEGER NOT NULL DEFAULT 0,
    last_error INTEGER,
    ordering   INTEGER NOT NULL, -- the consumer's when the delivery was made; 0 without a key
    key        TEXT,             -- NULL unless ordering is set
    PRIMARY KEY (seq, consumer)
) WITHOUT ROWID;
CREATE INDEX msgflux_deliveries_due ON msgflux_deliveries (route, due, seq, state);
CREATE INDEX msgflux_deliveries_line ON msgflux_deliveries (consumer, key, state, seq) WHERE key IS NOT NULL;
CREATE INDEX msgflux_deliveries_latest ON msgflux_deliveries (route, key, seq) WHERE ordering = 3;
CREATE INDEX msgflux_deliveries_dead ON msgflux_deliveries (seq, consumer, route, last_error, attempts, state)
    WHERE state IN (4, 5);
CREATE TABLE msgflux_finished (
    seq      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    state    TEXT    NOT NULL,
    attempts INTEGER NOT NULL,
    PRIMARY KEY (seq, consumer)
) WITHOUT ROWID;
CREATE TABLE msgflux_errors (
    id       INTEGER PRIMARY KEY,
    seq      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    at       INTEGER NOT NULL,
    error    TEXT    NOT NULL
);
CREATE INDEX msgflux_errors_delivery ON msgflux_errors (seq, consumer);
CREATE TABLE msgflux_schedules (
    id           TEXT PRIMARY KEY,
    type         TEXT    NOT NULL,
    seq          INTEGER NOT NULL, -- keeps those that are due together in their order
    due          INTEGER,
    cancelled_at INTEGER
) WITHOUT ROWID;
CREATE INDEX msgflux_schedules_due ON msgflux_schedules (due, id, type) WHERE due IS NOT NULL;
CREATE INDEX msgflux_schedules_type ON msgflux_schedules (type, due, seq) WHERE due IS NOT NULL;
CREATE INDEX msgflux_schedules_cancelled ON msgflux_schedules (cancelled_at) WHERE cancelled_at IS NOT NULL;
CREATE TABLE msgflux_periodic (
    name TEXT PRIMARY KEY,
    spec TEXT    NOT NULL,
    mark INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE msgflux_receipts (
    at     INTEGER NOT NULL,
    issuer INTEGER NOT NULL,
    number INTEGER NOT NULL,
    PRIMARY KEY (at, issuer, number)
) WITHOUT ROWID;
CREATE TABLE msgflux_wakeups (
    consumer TEXT PRIMARY KEY,
    tick     INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE msgflux_announcements (
    process  TEXT    NOT NULL,
    consumer TEXT    NOT NULL,
    type     TEXT    NOT NULL,
    until    INTEGER NOT NULL,
    PRIMARY KEY (process, consumer, type)
) WITHOUT ROWID;
CREATE TABLE msgflux_migrations (
    version INTEGER PRIMARY KEY,
    oldest  INTEGER NOT NULL DEFAULT 1
);
CREATE TABLE msgflux_declarations (
    process   TEXT    NOT NULL,
    consumer  INTEGER NOT NULL,
    ordering  INTEGER NOT NULL,
    retention INTEGER NOT NULL, -- microseconds
    until     INTEGER NOT NULL,
    PRIMARY KEY (process, consumer)
) WITHOUT ROWID;
CREATE INDEX msgflux_declarations_consumer ON msgflux_declarations (consumer);
CREATE INDEX msgflux_announcements_consumer ON msgflux_announcements (consumer, type, until);
CREATE TABLE msgflux_retentions (
    consumer  INTEGER PRIMARY KEY,
    retention INTEGER NOT NULL -- microseconds
);
CREATE TABLE msgflux_periodic_owners (
    name TEXT PRIMARY KEY,
    type TEXT NOT NULL
) WITHOUT ROWID;
CREATE TABLE msgflux_lineups (
    route INTEGER PRIMARY KEY,
    due   INTEGER NOT NULL,
    seq   INTEGER NOT NULL
);
CREATE TABLE msgflux_purgeable (
    consumers TEXT    NOT NULL,
    stored_at INTEGER NOT NULL,
    seq       INTEGER NOT NULL,
    PRIMARY KEY (consumers, stored_at, seq)
) WITHOUT ROWID;
CREATE TABLE msgflux_backfill (
    id  INTEGER PRIMARY KEY CHECK (id = 1),
    seq INTEGER NOT NULL
);
CREATE INDEX msgflux_deliveries_dead_route ON msgflux_deliveries (route, seq, last_error, attempts, state)
    WHERE state IN (4, 5);
CREATE INDEX msgflux_schedules_cancelled_type ON msgflux_schedules (type, cancelled_at)
    WHERE cancelled_at IS NOT NULL;
CREATE TABLE msgflux_attributes (
    seq    INTEGER PRIMARY KEY,
    tenant TEXT
);
CREATE TABLE msgflux_shares (
    consumer           INTEGER PRIMARY KEY,
    epoch              INTEGER NOT NULL,
    fair               INTEGER NOT NULL,
    concurrency        INTEGER NOT NULL,
    per_second         REAL    NOT NULL,
    burst              INTEGER NOT NULL,
    tenant_concurrency INTEGER NOT NULL,
    tenant_per_second  REAL    NOT NULL,
    tenant_burst       INTEGER NOT NULL,
    tokens             REAL    NOT NULL, -- in the consumer's bucket at the time tokens_at
    tokens_at          INTEGER NOT NULL, -- zero for a full bucket
    turns              INTEGER NOT NULL, -- the number of the latest turn
    review_from        TEXT              -- the first tenant whose wait is still that of an earlier rate
);
CREATE TABLE msgflux_past_epochs (
    epoch    INTEGER PRIMARY KEY,
    consumer INTEGER NOT NULL
);
CREATE TABLE msgflux_queues (
    epoch  INTEGER NOT NULL,
    tenant TEXT    NOT NULL,
    route  INTEGER NOT NULL,
    due    INTEGER NOT NULL,
    seq    INTEGER NOT NULL,
    state  INTEGER NOT NULL,
    PRIMARY KEY (epoch, tenant, route, due, seq, state)
) WITHOUT ROWID;
CREATE INDEX msgflux_queues_leased ON msgflux_queues (epoch, due) WHERE state = 3;
CREATE TABLE msgflux_sortings (
    route INTEGER PRIMARY KEY,
    due   INTEGER NOT NULL,
    seq   INTEGER NOT NULL
);
CREATE TABLE msgflux_turns (
    epoch  INTEGER NOT NULL,
    tenant TEXT    NOT NULL,
    route  INTEGER NOT NULL,
    wake   INTEGER,          -- it has nothing to give before this time; NULL once a claim has woken it
    turn   INTEGER NOT NULL, -- the tenant's last turn; before its first, a negative number that rises with seq
    PRIMARY KEY (epoch, tenant, route)
) WITHOUT ROWID;
CREATE INDEX msgflux_turns_next ON msgflux_turns (epoch, route, wake, turn);
CREATE TABLE msgflux_tenants (
    epoch      INTEGER NOT NULL,
    tenant     TEXT    NOT NULL,
    turn       INTEGER,
    tokens     REAL    NOT NULL,
    tokens_at  INTEGER NOT NULL,
    next_token INTEGER NOT NULL, -- when the bucket holds a whole token
    keep_until INTEGER NOT NULL,
    PRIMARY KEY (epoch, tenant)
) WITHOUT ROWID;
CREATE INDEX msgflux_tenants_kept ON msgflux_tenants (keep_until);
CREATE TABLE msgflux_holds (
    consumer    INTEGER NOT NULL,
    epoch       INTEGER NOT NULL,
    tenant      TEXT    NOT NULL,
    since       INTEGER NOT NULL,
    until       INTEGER NOT NULL,
    span        INTEGER NOT NULL, -- microseconds that a renewal lasts
    probe_seq   INTEGER,          -- the lease of the latest probe
    probe_token INTEGER,
    error       TEXT    NOT NULL,
    PRIMARY KEY (consumer, epoch, tenant)
) WITHOUT ROWID;
CREATE INDEX msgflux_holds_until ON msgflux_holds (until);

INSERT INTO msgflux_backfill (id, seq) VALUES
  (1, 0);

INSERT INTO msgflux_consumers (id, name, ordering, paused) VALUES
  (1, 'ordered', 1, 0),
  (2, 'latest', 3, 0),
  (3, 'plain', 0, 0),
  (4, 'paused', 0, 1),
  (5, 'second', 0, 0);

INSERT INTO msgflux_declarations (process, consumer, ordering, retention, until) VALUES
  ('author', 1, 1, 0, 1590969660678760),
  ('author', 2, 3, 0, 1590969660678760),
  ('author', 3, 0, 7884000000000000, 1590969660678760);

INSERT INTO msgflux_deliveries (seq, consumer, route, state, due, token, attempts, failures, lapses, last_error, ordering, key) VALUES
  (1590969600683063, 3, 1, 3, 9682607237683972, 1, 0, 0, 0, NULL, 0, NULL),
  (1590969600686042, 3, 1, 3, 1590969660688479, 2, 0, 0, 0, NULL, 0, NULL),
  (1590969600686585, 3, 1, 2, 1590969660688870, NULL, 4, 1, 0, 1, 0, NULL),
  (1590969600687021, 3, 1, 2, 9682607237688870, NULL, 4, 1, 0, 2, 0, NULL),
  (1590969600687438, 3, 1, 5, NULL, NULL, 4, 1, 0, 3, 0, NULL),
  (1590969600691033, 1, 3, 4, NULL, NULL, 1, 1, 0, 5, 1, 'a'),
  (1590969600691799, 1, 3, 2, 1590969660694183, NULL, 1, 1, 0, 6, 1, 'b'),
  (1590969600692270, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'a'),
  (1590969600692733, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'b'),
  (1590969600693184, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'b'),
  (1590969600695147, 2, 4, 1, 1590969600695146, NULL, 0, 0, 0, NULL, 3, 'sku'),
  (1590969600696352, 3, 1, 1, 1590969600696351, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600697578, 3, 1, 1, 1590969600697577, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600698844, 3, 1, 1, 1590969600698843, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600699418, 3, 1, 1, 1590969600699417, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600700344, 3, 1, 1, 1590969600700343, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600700345, 3, 1, 1, 1590969600700343, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600700346, 3, 1, 1, 1590969600700343, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600701132, 3, 1, 1, 1590969600701131, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600704481, 4, 5, 1, 1590969600704480, NULL, 0, 0, 0, NULL, 0, NULL);

INSERT INTO msgflux_errors (id, seq, consumer, at, error) VALUES
  (1, 1590969600686585, 3, 1590969600688870, 'try again'),
  (2, 1590969600687021, 3, 1590969600688870, 'not for ages'),
  (3, 1590969600687438, 3, 1590969600688870, 'it''s « broken »'),
  (4, 1590969600687938, 3, 1590969600688870, 'hopeless'),
  (5, 1590969600691033, 1, 1590969600694183, 'holds its key'),
  (6, 1590969600691799, 1, 1590969600694183, 'try again');

INSERT INTO msgflux_finished (seq, consumer, state, attempts) VALUES
  (1590969600685175, 3, 'completed', 4),
  (1590969600687938, 3, 'discarded', 4),
  (1590969600694449, 2, 'superseded', 0);

INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, key, nonce, published_at, encoding, headers, payload) VALUES
  (-1590969600703279, 1590969600703278, '[]', 'cancelled', 'parcel', NULL, 8491600241246545252, 1590969600703256, 0, NULL, X'7B224C6162656C223A2263616E63656C6C6564222C2246696C6C6572223A22227D'),
  (-1590969600702901, 1590969600702900, '[]', 'scheduled-due', 'parcel', NULL, 6812449971193349914, 1590969600702874, 0, NULL, X'7B224C6162656C223A227363686564756C65642D647565222C2246696C6C6572223A22227D'),
  (-1590969600702158, 1590969600702157, '[]', 'scheduled-later', 'parcel', NULL, 2828016387985033454, 1590969600702119, 0, NULL, X'7B224C6162656C223A227363686564756C65642D6C61746572222C2246696C6C6572223A22227D'),
  (1590969600683063, 1590969600683062, '[3]', 'leased', 'parcel', NULL, 2722208533077851151, 1590969600682942, 0, NULL, X'7B224C6162656C223A226C6561736564222C2246696C6C6572223A22227D'),
  (1590969600684710, 1590969600684709, '[3]', 'completed', 'parcel', NULL, 1890958215254023626, 1590969600684667, 0, NULL, X'7B224C6162656C223A22636F6D706C65746564222C2246696C6C6572223A22227D'),
  (1590969600685175, 1590969600685174, '[3]', 'completed-late', 'parcel', NULL, 4176572161092467784, 1590969600685142, 0, NULL, X'7B224C6162656C223A22636F6D706C657465642D6C617465222C2246696C6C6572223A22227D'),
  (1590969600685614, 1590969600685613, '[3]', 'completed-in-tx', 'parcel', NULL, 3051517527737221805, 1590969600685582, 0, NULL, X'7B224C6162656C223A22636F6D706C657465642D696E2D7478222C2246696C6C6572223A22227D'),
  (1590969600686042, 1590969600686041, '[3]', 'lapsed', 'parcel', NULL, 2311143852358566747, 1590969600686014, 0, NULL, X'7B224C6162656C223A226C6170736564222C2246696C6C6572223A22227D'),
  (1590969600686585, 1590969600686584, '[3]', 'failed-due', 'parcel', NULL, 2726098015600847375, 1590969600686441, 0, NULL, X'7B224C6162656C223A226661696C65642D647565222C2246696C6C6572223A22227D'),
  (1590969600687021, 1590969600687020, '[3]', 'failed-later', 'parcel', NULL, 3787660636318565203, 1590969600686996, 0, NULL, X'7B224C6162656C223A226661696C65642D6C61746572222C2246696C6C6572223A22227D'),
  (1590969600687438, 1590969600687437, '[3]', 'dead', 'parcel', NULL, 4363229275872490708, 1590969600687408, 0, NULL, X'7B224C6162656C223A2264656164222C2246696C6C6572223A22227D'),
  (1590969600687938, 1590969600687937, '[3]', 'discarded', 'parcel', NULL, 4044271661407734205, 1590969600687872, 0, NULL, X'7B224C6162656C223A22646973636172646564222C2246696C6C6572223A22227D'),
  (1590969600691033, 1590969600691032, '[1]', 'a1', 'step', 'a', 1112858452606287014, 1590969600690926, 0, NULL, X'7B224C6162656C223A226131222C2246696C6C6572223A22227D'),
  (1590969600691799, 1590969600691798, '[1]', 'b1', 'step', 'b', 1544963277100512259, 1590969600691772, 0, NULL, X'7B224C6162656C223A226231222C2246696C6C6572223A22227D'),
  (1590969600692270, 1590969600692269, '[1]', 'a2', 'step', 'a', 4114296442733886655, 1590969600692247, 0, NULL, X'7B224C6162656C223A226132222C2246696C6C6572223A22227D'),
  (1590969600692733, 1590969600692732, '[1]', 'b2', 'step', 'b', 1904690971052012449, 1590969600692711, 0, NULL, X'7B224C6162656C223A226232222C2246696C6C6572223A22227D'),
  (1590969600693184, 1590969600693183, '[1]', 'b3', 'step', 'b', 7129784564179395747, 1590969600693162, 0, NULL, X'7B224C6162656C223A226233222C2246696C6C6572223A22227D'),
  (1590969600694449, 1590969600694448, '[2]', 'superseded', 'level', 'sku', 4553939065516213059, 1590969600694375, 0, NULL, X'7B224C6162656C223A2273757065727365646564222C2246696C6C6572223A22227D'),
  (1590969600695147, 1590969600695146, '[2]', 'newest', 'level', 'sku', 7845103614544259857, 1590969600695103, 0, NULL, X'7B224C6162656C223A226E6577657374222C2246696C6C6572223A22227D'),
  (1590969600696352, 1590969600696351, '[3]', 'pending', 'parcel', NULL, 2855201627332865206, 1590969600696233, 0, NULL, X'7B224C6162656C223A2270656E64696E67222C2246696C6C6572223A22227D'),
  (1590969600697578, 1590969600697577, '[3]', 'compressed', 'parcel', NULL, 2684857630820049518, 1590969600696793, 1, NULL, X'00002B1ABEC954928B8C150080AAAAAAEAFF7455A0B31D4E0A773BE9E5620B1D0C4014CC4C05EC6206060770F12B4DA4B8C30E608D4FF9D196D5A0B29DFD1A66BA33311F110E2A793FFA5ABA252F150120FF'),
  (1590969600698844, 1590969600698843, '[3]', 'headers', 'parcel', 'clé', 3885225113088652517, 1590969600698721, 0, X'7B2274656E616E74223A22636166C3A9227D', X'7B224C6162656C223A2268656164657273222C2246696C6C6572223A22227D'),
  (1590969600699418, 1590969600699417, '[3]', 'published-in-tx', 'parcel', NULL, 4196126166326346201, 1590969600699402, 0, NULL, X'7B224C6162656C223A227075626C69736865642D696E2D7478222C2246696C6C6572223A22227D'),
  (1590969600700344, 1590969600700343, '[3]', '01a2c558-7244-743c-8bfb-e36e4b9b6c29', 'parcel', NULL, 0, 1590969600700277, 0, NULL, X'7B224C6162656C223A2262617463682D31222C2246696C6C6572223A22227D'),
  (1590969600700345, 1590969600700343, '[3]', '01a2c558-7244-743d-b2d0-f9843f3d1066', 'parcel', NULL, 0, 1590969600700277, 0, NULL, X'7B224C6162656C223A2262617463682D32222C2246696C6C6572223A22227D'),
  (1590969600700346, 1590969600700343, '[3]', '01a2c558-7244-743e-b42a-7ec109316ca6', 'parcel', NULL, 0, 1590969600700277, 0, NULL, X'7B224C6162656C223A2262617463682D33222C2246696C6C6572223A22227D'),
  (1590969600701132, 1590969600701131, '[3,5]', 'half-done', 'parcel', NULL, 7281256036301846847, 1590969600701103, 0, NULL, X'7B224C6162656C223A2268616C662D646F6E65222C2246696C6C6572223A22227D'),
  (1590969600704481, 1590969600704480, '[4]', 'paused', 'note', NULL, 4120577390483534352, 1590969600704372, 0, NULL, X'7B224C6162656C223A22706175736564222C2246696C6C6572223A22227D');

INSERT INTO msgflux_migrations (version, oldest) VALUES
  (1, 1),
  (2, 1),
  (3, 1);

INSERT INTO msgflux_periodic (name, spec, mark) VALUES
  ('new-year', 'TZ=UTC @yearly', 1590969600682547),
  ('owned', 'never', 1590969600679586);

INSERT INTO msgflux_periodic_owners (name, type) VALUES
  ('new-year', 'tick'),
  ('owned', 'tick');

INSERT INTO msgflux_purgeable (consumers, stored_at, seq) VALUES
  ('[2]', 1590969600694448, 1590969600694449),
  ('[3]', 1590969600684709, 1590969600684710),
  ('[3]', 1590969600685174, 1590969600685175),
  ('[3]', 1590969600685613, 1590969600685614),
  ('[3]', 1590969600687937, 1590969600687938);

INSERT INTO msgflux_receipts (at, issuer, number) VALUES
  (1590969600699417, 1471238387999674344, 1);

INSERT INTO msgflux_retentions (consumer, retention) VALUES
  (1, 0),
  (2, 0),
  (3, 7884000000000000);

INSERT INTO msgflux_routes (id, consumer, type, subscribed) VALUES
  (1, 3, 'parcel', 1),
  (2, 3, 'tick', 1),
  (3, 1, 'step', 1),
  (4, 2, 'level', 1),
  (5, 4, 'note', 1),
  (6, 5, 'parcel', 1);

INSERT INTO msgflux_schedules (id, type, seq, due, cancelled_at) VALUES
  ('cancelled', 'parcel', 1590969600703279, NULL, 1590969600703668),
  ('scheduled-due', 'parcel', 1590969600702901, 1590973200702118, NULL),
  ('scheduled-later', 'parcel', 1590969600702158, 221845392000000000, NULL);

INSERT INTO msgflux_sequence (id, last) VALUES
  (1, 1590969600704481);

INSERT INTO msgflux_wakeups (consumer, tick) VALUES
  ('latest', 6),
  ('ordered', 5),
  ('paused', 9),
  ('plain', 9),
  ('second', 9);

CREATE TRIGGER msgflux_purgeable_add AFTER DELETE ON msgflux_deliveries
WHEN NOT EXISTS (SELECT 1 FROM msgflux_deliveries WHERE seq = old.seq)
BEGIN
    INSERT OR IGNORE INTO msgflux_purgeable (consumers, stored_at, seq)
    SELECT consumers, stored_at, seq FROM msgflux_messages WHERE seq = old.seq;
END;
CREATE TRIGGER msgflux_purgeable_remove AFTER DELETE ON msgflux_messages
BEGIN
    DELETE FROM msgflux_purgeable WHERE consumers = old.consumers AND stored_at = old.stored_at AND seq = old.seq;
END;
CREATE TRIGGER msgflux_attributes_move AFTER UPDATE OF seq ON msgflux_messages
BEGIN
    UPDATE msgflux_attributes SET seq = new.seq WHERE seq = old.seq;
END;
CREATE TRIGGER msgflux_attributes_remove AFTER DELETE ON msgflux_messages
BEGIN
    DELETE FROM msgflux_attributes WHERE seq = old.seq;
END;
CREATE TRIGGER msgflux_turns_add AFTER INSERT ON msgflux_queues
WHEN NOT EXISTS (
    SELECT 1 FROM msgflux_turns
    WHERE epoch = new.epoch AND tenant = new.tenant AND route = new.route AND coalesce(wake, 0) <= new.due)
BEGIN
    INSERT INTO msgflux_turns (epoch, tenant, route, wake, turn)
    VALUES (new.epoch, new.tenant, new.route,
        max(new.due,
            coalesce((SELECT next_token FROM msgflux_tenants WHERE epoch = new.epoch AND tenant = new.tenant), 0),
            coalesce((
                SELECT until FROM msgflux_holds
                WHERE consumer = (SELECT consumer FROM msgflux_routes WHERE id = new.route)
                    AND epoch = new.epoch AND tenant = new.tenant), 0)),
        coalesce((SELECT turn FROM msgflux_tenants WHERE epoch = new.epoch AND tenant = new.tenant), new.seq - (1 << 62)))
    ON CONFLICT DO UPDATE SET wake = excluded.wake WHERE excluded.wake < wake;
END;
CREATE TRIGGER msgflux_turns_remove AFTER DELETE ON msgflux_queues
WHEN NOT EXISTS (
    SELECT 1 FROM msgflux_queues INDEXED BY sqlite_autoindex_msgflux_queues_1
    WHERE epoch = old.epoch AND tenant = old.tenant AND route = old.route)
BEGIN
    DELETE FROM msgflux_turns WHERE epoch = old.epoch AND tenant = old.tenant AND route = old.route;
END;

COMMIT;
