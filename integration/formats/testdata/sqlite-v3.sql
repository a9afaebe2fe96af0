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
    tenant TEXT,
    due_at INTEGER, -- when it was first due
    ttl    INTEGER  -- microseconds from due_at until it expires
);
CREATE INDEX msgflux_attributes_expiry ON msgflux_attributes (seq, due_at, ttl) WHERE ttl IS NOT NULL;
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
    joins  INTEGER NOT NULL DEFAULT 0, -- 1 if it was leased in another's batch, so that no limit counts it
    PRIMARY KEY (epoch, tenant, route, due, seq, state)
) WITHOUT ROWID;
CREATE INDEX msgflux_queues_leased ON msgflux_queues (epoch, joins, due) WHERE state = 3;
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
    error_seq   INTEGER,          -- the message from which the error came
    PRIMARY KEY (consumer, epoch, tenant)
) WITHOUT ROWID;
CREATE INDEX msgflux_holds_until ON msgflux_holds (until);
CREATE TABLE msgflux_exemptions (
    seq      INTEGER NOT NULL,
    consumer INTEGER NOT NULL,
    PRIMARY KEY (seq, consumer)
) WITHOUT ROWID;
CREATE TABLE msgflux_debounces (
    consumer INTEGER PRIMARY KEY,
    quiet    INTEGER NOT NULL, -- microseconds
    max_wait INTEGER NOT NULL
);
CREATE TABLE msgflux_broadcast_routes (
    type     TEXT    NOT NULL,
    consumer INTEGER NOT NULL,
    PRIMARY KEY (type, consumer)
) WITHOUT ROWID;
CREATE TABLE msgflux_broadcasts (
    seq          INTEGER PRIMARY KEY,
    stored_at    INTEGER NOT NULL,
    tenant       TEXT,
    due_at       INTEGER,
    ttl          INTEGER,
    id           TEXT    NOT NULL,
    type         TEXT    NOT NULL,
    key          TEXT,
    nonce        INTEGER NOT NULL,
    published_at INTEGER NOT NULL,
    encoding     INTEGER NOT NULL,
    headers      BLOB,
    payload      BLOB
);
CREATE INDEX msgflux_broadcasts_type ON msgflux_broadcasts (type);
CREATE INDEX msgflux_broadcasts_id ON msgflux_broadcasts (id);
CREATE INDEX msgflux_broadcasts_key ON msgflux_broadcasts (key) WHERE key IS NOT NULL;
CREATE TABLE msgflux_cancellations (
    consumer INTEGER NOT NULL,
    seq      INTEGER NOT NULL,
    erased   INTEGER NOT NULL, -- 1 if the message is gone
    PRIMARY KEY (consumer, seq)
) WITHOUT ROWID;
CREATE TABLE msgflux_watermarks (
    name  TEXT PRIMARY KEY,
    value INTEGER NOT NULL
) WITHOUT ROWID;
CREATE TABLE msgflux_causes (
    id     INTEGER PRIMARY KEY,
    route  INTEGER NOT NULL,
    cause  TEXT    NOT NULL,
    deaths INTEGER NOT NULL,
    UNIQUE (route, cause)
);
CREATE INDEX msgflux_causes_size ON msgflux_causes (route, deaths DESC, cause);
CREATE TABLE msgflux_deaths (
    route INTEGER NOT NULL,
    seq   INTEGER NOT NULL,
    cause INTEGER NOT NULL,
    at    INTEGER NOT NULL,
    error TEXT    NOT NULL,
    PRIMARY KEY (route, seq)
) WITHOUT ROWID;
CREATE INDEX msgflux_deaths_cause ON msgflux_deaths (cause, seq, at);
CREATE INDEX msgflux_deaths_time ON msgflux_deaths (cause, at);
CREATE TABLE msgflux_history (
    consumer   INTEGER NOT NULL,
    step       INTEGER NOT NULL, -- microseconds
    start      INTEGER NOT NULL,
    completed  INTEGER NOT NULL DEFAULT 0,
    failed     INTEGER NOT NULL DEFAULT 0,
    dead       INTEGER NOT NULL DEFAULT 0,
    expired    INTEGER NOT NULL DEFAULT 0,
    dispatches INTEGER NOT NULL DEFAULT 0,
    waited     REAL    NOT NULL DEFAULT 0, -- seconds
    ran        REAL    NOT NULL DEFAULT 0,
    backlog    INTEGER,
    counted_at INTEGER,
    PRIMARY KEY (consumer, step, start)
) WITHOUT ROWID;
CREATE TABLE msgflux_periodic_fires (
    name TEXT PRIMARY KEY,
    due  INTEGER NOT NULL
) WITHOUT ROWID;

INSERT INTO msgflux_attributes (seq, tenant, due_at, ttl) VALUES
  (-1590969600427411, NULL, 221845392000000000, NULL),
  (-1590969600426070, NULL, 1590973200423618, NULL),
  (-1590969600423684, NULL, 1590973200423618, NULL);

INSERT INTO msgflux_backfill (id, seq) VALUES
  (1, 0);

INSERT INTO msgflux_causes (id, route, cause, deaths) VALUES
  (1, 1, 'it''s « broken »', 1),
  (2, 3, 'holds its key', 1);

INSERT INTO msgflux_consumers (id, name, ordering, paused) VALUES
  (1, 'ordered', 1, 0),
  (2, 'latest', 3, 0),
  (3, 'plain', 0, 0),
  (4, 'paused', 0, 1),
  (5, 'second', 0, 0);

INSERT INTO msgflux_deaths (route, seq, cause, at, error) VALUES
  (1, 1590969600025214, 1, 1590969600031471, 'it''s « broken »'),
  (3, 1590969600310035, 2, 1590969600339965, 'holds its key');

INSERT INTO msgflux_declarations (process, consumer, ordering, retention, until) VALUES
  ('author', 1, 1, 0, 1590969659989770),
  ('author', 2, 3, 0, 1590969659989770),
  ('author', 3, 0, 7884000000000000, 1590969659989770);

INSERT INTO msgflux_deliveries (seq, consumer, route, state, due, token, attempts, failures, lapses, last_error, ordering, key) VALUES
  (1590969600007358, 3, 1, 3, 9682610114010032, 1, 0, 0, 0, NULL, 0, NULL),
  (1590969600018339, 3, 1, 3, 1590969660030472, 2, 0, 0, 0, NULL, 0, NULL),
  (1590969600021727, 3, 1, 2, 1590969660031471, NULL, 4, 1, 0, 1, 0, NULL),
  (1590969600023542, 3, 1, 2, 9682610114031471, NULL, 4, 1, 0, 2, 0, NULL),
  (1590969600025214, 3, 1, 5, NULL, NULL, 4, 1, 0, 3, 0, NULL),
  (1590969600310035, 1, 3, 4, NULL, NULL, 1, 1, 0, 5, 1, 'a'),
  (1590969600327451, 1, 3, 2, 1590969660339965, NULL, 1, 1, 0, 6, 1, 'b'),
  (1590969600329564, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'a'),
  (1590969600330506, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'b'),
  (1590969600333319, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'b'),
  (1590969600342732, 2, 4, 1, 1590969600342731, NULL, 0, 0, 0, NULL, 3, 'sku'),
  (1590969600366201, 3, 1, 1, 1590969600366200, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600369378, 3, 1, 1, 1590969600369377, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600376689, 3, 1, 1, 1590969600376688, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600378024, 3, 1, 1, 1590969600378023, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600383622, 3, 1, 1, 1590969600383621, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600383623, 3, 1, 1, 1590969600383621, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600383624, 3, 1, 1, 1590969600383621, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600400367, 3, 1, 1, 1590969600400366, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600431102, 4, 5, 1, 1590969600431101, NULL, 0, 0, 0, NULL, 0, NULL);

INSERT INTO msgflux_errors (id, seq, consumer, at, error) VALUES
  (1, 1590969600021727, 3, 1590969600031471, 'try again'),
  (2, 1590969600023542, 3, 1590969600031471, 'not for ages'),
  (3, 1590969600025214, 3, 1590969600031471, 'it''s « broken »'),
  (4, 1590969600026465, 3, 1590969600031471, 'hopeless'),
  (5, 1590969600310035, 1, 1590969600339965, 'holds its key'),
  (6, 1590969600327451, 1, 1590969600339965, 'try again');

INSERT INTO msgflux_finished (seq, consumer, state, attempts) VALUES
  (1590969600014025, 3, 'completed', 4),
  (1590969600026465, 3, 'discarded', 4),
  (1590969600340452, 2, 'superseded', 0);

INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, key, nonce, published_at, encoding, headers, payload) VALUES
  (-1590969600427411, 1590969600427410, '[]', 'scheduled-later', 'parcel', NULL, 6784308540054512982, 1590969600427341, 0, NULL, X'7B224C6162656C223A227363686564756C65642D6C61746572222C2246696C6C6572223A22227D'),
  (-1590969600426070, 1590969600426069, '[]', 'cancelled', 'parcel', NULL, 5030533931641333314, 1590969600426014, 0, NULL, X'7B224C6162656C223A2263616E63656C6C6564222C2246696C6C6572223A22227D'),
  (-1590969600423684, 1590969600423683, '[]', 'scheduled-due', 'parcel', NULL, 4459270245750489568, 1590969600423624, 0, NULL, X'7B224C6162656C223A227363686564756C65642D647565222C2246696C6C6572223A22227D'),
  (1590969600007358, 1590969600007357, '[3]', 'leased', 'parcel', NULL, 1784175649605306514, 1590969600007150, 0, NULL, X'7B224C6162656C223A226C6561736564222C2246696C6C6572223A22227D'),
  (1590969600012036, 1590969600012035, '[3]', 'completed', 'parcel', NULL, 4402527917175040840, 1590969600011921, 0, NULL, X'7B224C6162656C223A22636F6D706C65746564222C2246696C6C6572223A22227D'),
  (1590969600014025, 1590969600014024, '[3]', 'completed-late', 'parcel', NULL, 5059128437417486851, 1590969600013957, 0, NULL, X'7B224C6162656C223A22636F6D706C657465642D6C617465222C2246696C6C6572223A22227D'),
  (1590969600016288, 1590969600016287, '[3]', 'completed-in-tx', 'parcel', NULL, 8666476211490105296, 1590969600014815, 0, NULL, X'7B224C6162656C223A22636F6D706C657465642D696E2D7478222C2246696C6C6572223A22227D'),
  (1590969600018339, 1590969600018338, '[3]', 'lapsed', 'parcel', NULL, 4318833985297004731, 1590969600018308, 0, NULL, X'7B224C6162656C223A226C6170736564222C2246696C6C6572223A22227D'),
  (1590969600021727, 1590969600021726, '[3]', 'failed-due', 'parcel', NULL, 6438930021332966767, 1590969600021528, 0, NULL, X'7B224C6162656C223A226661696C65642D647565222C2246696C6C6572223A22227D'),
  (1590969600023542, 1590969600023541, '[3]', 'failed-later', 'parcel', NULL, 8107745212261413331, 1590969600023479, 0, NULL, X'7B224C6162656C223A226661696C65642D6C61746572222C2246696C6C6572223A22227D'),
  (1590969600025214, 1590969600025213, '[3]', 'dead', 'parcel', NULL, 4810718153086453846, 1590969600025079, 0, NULL, X'7B224C6162656C223A2264656164222C2246696C6C6572223A22227D'),
  (1590969600026465, 1590969600026464, '[3]', 'discarded', 'parcel', NULL, 560869740584738571, 1590969600026433, 0, NULL, X'7B224C6162656C223A22646973636172646564222C2246696C6C6572223A22227D'),
  (1590969600310035, 1590969600310034, '[1]', 'a1', 'step', 'a', 7344745750909484743, 1590969600309773, 0, NULL, X'7B224C6162656C223A226131222C2246696C6C6572223A22227D'),
  (1590969600327451, 1590969600327450, '[1]', 'b1', 'step', 'b', 3856155439772896906, 1590969600321724, 0, NULL, X'7B224C6162656C223A226231222C2246696C6C6572223A22227D'),
  (1590969600329564, 1590969600329563, '[1]', 'a2', 'step', 'a', 1977231527054961886, 1590969600329433, 0, NULL, X'7B224C6162656C223A226132222C2246696C6C6572223A22227D'),
  (1590969600330506, 1590969600330505, '[1]', 'b2', 'step', 'b', 4692383718715550254, 1590969600330442, 0, NULL, X'7B224C6162656C223A226232222C2246696C6C6572223A22227D'),
  (1590969600333319, 1590969600333318, '[1]', 'b3', 'step', 'b', 7917503462026168931, 1590969600333231, 0, NULL, X'7B224C6162656C223A226233222C2246696C6C6572223A22227D'),
  (1590969600340452, 1590969600340451, '[2]', 'superseded', 'level', 'sku', 3349948674572954690, 1590969600340299, 0, NULL, X'7B224C6162656C223A2273757065727365646564222C2246696C6C6572223A22227D'),
  (1590969600342732, 1590969600342731, '[2]', 'newest', 'level', 'sku', 7214970244420430417, 1590969600342702, 0, NULL, X'7B224C6162656C223A226E6577657374222C2246696C6C6572223A22227D'),
  (1590969600366201, 1590969600366200, '[3]', 'pending', 'parcel', NULL, 6358647198436794204, 1590969600360716, 0, NULL, X'7B224C6162656C223A2270656E64696E67222C2246696C6C6572223A22227D'),
  (1590969600369378, 1590969600369377, '[3]', 'compressed', 'parcel', NULL, 1377690844616286557, 1590969600369089, 1, NULL, X'00002B1ABEC954928B8C150080AAAAAAEAFF7455A0B31D4E0A773BE9E5620B1D0C4014CC4C05EC6206060770F12B4DA4B8C30E608D4FF9D196D5A0B29DFD1A66BA33311F110E2A793FFA5ABA252F150120FF'),
  (1590969600376689, 1590969600376688, '[3]', 'headers', 'parcel', 'clé', 6687599362001384448, 1590969600376593, 0, X'7B2274656E616E74223A22636166C3A9227D', X'7B224C6162656C223A2268656164657273222C2246696C6C6572223A22227D'),
  (1590969600378024, 1590969600378023, '[3]', 'published-in-tx', 'parcel', NULL, 2034088270902173, 1590969600378003, 0, NULL, X'7B224C6162656C223A227075626C69736865642D696E2D7478222C2246696C6C6572223A22227D'),
  (1590969600383622, 1590969600383621, '[3]', '01a2c584-574f-7882-977a-a3be961aaae4', 'parcel', NULL, 0, 1590969600383557, 0, NULL, X'7B224C6162656C223A2262617463682D31222C2246696C6C6572223A22227D'),
  (1590969600383623, 1590969600383621, '[3]', '01a2c584-574f-7883-b471-1933e5f5d876', 'parcel', NULL, 0, 1590969600383557, 0, NULL, X'7B224C6162656C223A2262617463682D32222C2246696C6C6572223A22227D'),
  (1590969600383624, 1590969600383621, '[3]', '01a2c584-574f-7884-83ad-2113efaf3a5c', 'parcel', NULL, 0, 1590969600383557, 0, NULL, X'7B224C6162656C223A2262617463682D33222C2246696C6C6572223A22227D'),
  (1590969600400367, 1590969600400366, '[3,5]', 'half-done', 'parcel', NULL, 428104949395399519, 1590969600400098, 0, NULL, X'7B224C6162656C223A2268616C662D646F6E65222C2246696C6C6572223A22227D'),
  (1590969600431102, 1590969600431101, '[4]', 'paused', 'note', NULL, 8209594910638094879, 1590969600430017, 0, NULL, X'7B224C6162656C223A22706175736564222C2246696C6C6572223A22227D');

INSERT INTO msgflux_migrations (version, oldest) VALUES
  (1, 1),
  (2, 1),
  (3, 1);

INSERT INTO msgflux_periodic (name, spec, mark) VALUES
  ('new-year', 'TZ=UTC @yearly', 1590969600006650),
  ('owned', 'never', 1590969599991575);

INSERT INTO msgflux_periodic_owners (name, type) VALUES
  ('new-year', 'tick'),
  ('owned', 'tick');

INSERT INTO msgflux_purgeable (consumers, stored_at, seq) VALUES
  ('[2]', 1590969600340451, 1590969600340452),
  ('[3]', 1590969600012035, 1590969600012036),
  ('[3]', 1590969600014024, 1590969600014025),
  ('[3]', 1590969600016287, 1590969600016288),
  ('[3]', 1590969600026464, 1590969600026465);

INSERT INTO msgflux_receipts (at, issuer, number) VALUES
  (1590969600378023, 6496839584262967372, 1);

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
  ('cancelled', 'parcel', 1590969600426070, NULL, 1590969600428164),
  ('scheduled-due', 'parcel', 1590969600423684, 1590973200423618, NULL),
  ('scheduled-later', 'parcel', 1590969600427411, 221845392000000000, NULL);

INSERT INTO msgflux_sequence (id, last) VALUES
  (1, 1590969600431102);

INSERT INTO msgflux_wakeups (consumer, tick) VALUES
  ('latest', 13),
  ('ordered', 11),
  ('paused', 19),
  ('plain', 18),
  ('second', 18);

INSERT INTO msgflux_watermarks (name, value) VALUES
  ('errors', 6);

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
CREATE TRIGGER msgflux_exemptions_remove AFTER DELETE ON msgflux_attributes
WHEN old.ttl IS NOT NULL
BEGIN
    DELETE FROM msgflux_exemptions WHERE seq = old.seq;
END;
CREATE TRIGGER msgflux_watermarks_lower AFTER INSERT ON msgflux_errors
BEGIN
    UPDATE msgflux_watermarks SET value = new.id - 1 WHERE name = 'errors' AND value >= new.id;
END;
CREATE TRIGGER msgflux_causes_remove AFTER DELETE ON msgflux_deaths
BEGIN
    DELETE FROM msgflux_causes WHERE id = old.cause AND deaths = 1;
    UPDATE msgflux_causes SET deaths = deaths - 1 WHERE id = old.cause;
END;
CREATE TRIGGER msgflux_deaths_replay AFTER UPDATE OF failures ON msgflux_deliveries
WHEN old.state IN (4, 5)
BEGIN
    DELETE FROM msgflux_deaths WHERE route = old.route AND seq = old.seq;
    INSERT INTO msgflux_exemptions (seq, consumer)
    SELECT seq, old.consumer FROM msgflux_attributes WHERE seq = old.seq AND ttl IS NOT NULL
    ON CONFLICT DO NOTHING;
END;
CREATE TRIGGER msgflux_deaths_end AFTER INSERT ON msgflux_finished
WHEN new.state <> 'completed' AND new.state <> 'expired'
    AND EXISTS (SELECT 1 FROM msgflux_errors INDEXED BY msgflux_errors_delivery WHERE seq = new.seq AND consumer = new.consumer)
BEGIN
    DELETE FROM msgflux_deaths WHERE (route, seq) = (
        SELECT r.id, new.seq FROM msgflux_routes r
        WHERE r.consumer = new.consumer AND EXISTS (SELECT 1 FROM msgflux_deaths WHERE route = r.id AND seq = new.seq));
END;

COMMIT;
