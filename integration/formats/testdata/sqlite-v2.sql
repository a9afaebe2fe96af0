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

INSERT INTO msgflux_backfill (id, seq) VALUES
  (1, 0);

INSERT INTO msgflux_consumers (id, name, ordering, paused) VALUES
  (1, 'ordered', 1, 0),
  (2, 'latest', 3, 0),
  (3, 'plain', 0, 0),
  (4, 'paused', 0, 1),
  (5, 'second', 0, 0);

INSERT INTO msgflux_declarations (process, consumer, ordering, retention, until) VALUES
  ('author', 1, 1, 0, 1590969660566899),
  ('author', 2, 3, 0, 1590969660566899),
  ('author', 3, 0, 7884000000000000, 1590969660566899);

INSERT INTO msgflux_deliveries (seq, consumer, route, state, due, token, attempts, failures, lapses, last_error, ordering, key) VALUES
  (1590969600570911, 3, 1, 3, 9682580358571707, 1, 0, 0, 0, NULL, 0, NULL),
  (1590969600573003, 3, 1, 3, 1590969660574388, 2, 0, 0, 0, NULL, 0, NULL),
  (1590969600573276, 3, 1, 2, 1590969660574678, NULL, 4, 1, 0, 1, 0, NULL),
  (1590969600573539, 3, 1, 2, 9682580358574678, NULL, 4, 1, 0, 2, 0, NULL),
  (1590969600573797, 3, 1, 5, NULL, NULL, 4, 1, 0, 3, 0, NULL),
  (1590969600577028, 1, 3, 4, NULL, NULL, 1, 1, 0, 5, 1, 'a'),
  (1590969600577896, 1, 3, 2, 1590969660580445, NULL, 1, 1, 0, 6, 1, 'b'),
  (1590969600578546, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'a'),
  (1590969600579050, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'b'),
  (1590969600579496, 1, 3, 6, NULL, NULL, 0, 0, 0, NULL, 1, 'b'),
  (1590969600581446, 2, 4, 1, 1590969600581445, NULL, 0, 0, 0, NULL, 3, 'sku'),
  (1590969600582538, 3, 1, 1, 1590969600582537, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600584011, 3, 1, 1, 1590969600584010, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600585223, 3, 1, 1, 1590969600585222, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600585679, 3, 1, 1, 1590969600585678, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600586479, 3, 1, 1, 1590969600586478, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600586480, 3, 1, 1, 1590969600586478, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600586481, 3, 1, 1, 1590969600586478, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600587293, 3, 1, 1, 1590969600587292, NULL, 0, 0, 0, NULL, 0, NULL),
  (1590969600590339, 4, 5, 1, 1590969600590338, NULL, 0, 0, 0, NULL, 0, NULL);

INSERT INTO msgflux_errors (id, seq, consumer, at, error) VALUES
  (1, 1590969600573276, 3, 1590969600574678, 'try again'),
  (2, 1590969600573539, 3, 1590969600574678, 'not for ages'),
  (3, 1590969600573797, 3, 1590969600574678, 'it''s « broken »'),
  (4, 1590969600574107, 3, 1590969600574678, 'hopeless'),
  (5, 1590969600577028, 1, 1590969600580445, 'holds its key'),
  (6, 1590969600577896, 1, 1590969600580445, 'try again');

INSERT INTO msgflux_finished (seq, consumer, state, attempts) VALUES
  (1590969600572426, 3, 'completed', 4),
  (1590969600574107, 3, 'discarded', 4),
  (1590969600580675, 2, 'superseded', 0);

INSERT INTO msgflux_messages (seq, stored_at, consumers, id, type, key, nonce, published_at, encoding, headers, payload) VALUES
  (-1590969600589238, 1590969600589237, '[]', 'scheduled-later', 'parcel', NULL, 6914415431138543847, 1590969600589223, 0, NULL, X'7B224C6162656C223A227363686564756C65642D6C61746572222C2246696C6C6572223A22227D'),
  (-1590969600588701, 1590969600588700, '[]', 'cancelled', 'parcel', NULL, 357307440487335758, 1590969600588681, 0, NULL, X'7B224C6162656C223A2263616E63656C6C6564222C2246696C6C6572223A22227D'),
  (-1590969600588212, 1590969600588211, '[]', 'scheduled-due', 'parcel', NULL, 1788504608128555619, 1590969600588184, 0, NULL, X'7B224C6162656C223A227363686564756C65642D647565222C2246696C6C6572223A22227D'),
  (1590969600570911, 1590969600570910, '[3]', 'leased', 'parcel', NULL, 1489362570102072694, 1590969600570778, 0, NULL, X'7B224C6162656C223A226C6561736564222C2246696C6C6572223A22227D'),
  (1590969600572124, 1590969600572123, '[3]', 'completed', 'parcel', NULL, 7434502003315747906, 1590969600572099, 0, NULL, X'7B224C6162656C223A22636F6D706C65746564222C2246696C6C6572223A22227D'),
  (1590969600572426, 1590969600572425, '[3]', 'completed-late', 'parcel', NULL, 123293803112198740, 1590969600572412, 0, NULL, X'7B224C6162656C223A22636F6D706C657465642D6C617465222C2246696C6C6572223A22227D'),
  (1590969600572741, 1590969600572740, '[3]', 'completed-in-tx', 'parcel', NULL, 5298949336387128830, 1590969600572728, 0, NULL, X'7B224C6162656C223A22636F6D706C657465642D696E2D7478222C2246696C6C6572223A22227D'),
  (1590969600573003, 1590969600573002, '[3]', 'lapsed', 'parcel', NULL, 8657599299196759014, 1590969600572990, 0, NULL, X'7B224C6162656C223A226C6170736564222C2246696C6C6572223A22227D'),
  (1590969600573276, 1590969600573275, '[3]', 'failed-due', 'parcel', NULL, 7276197792959515005, 1590969600573264, 0, NULL, X'7B224C6162656C223A226661696C65642D647565222C2246696C6C6572223A22227D'),
  (1590969600573539, 1590969600573538, '[3]', 'failed-later', 'parcel', NULL, 6265517450845288494, 1590969600573517, 0, NULL, X'7B224C6162656C223A226661696C65642D6C61746572222C2246696C6C6572223A22227D'),
  (1590969600573797, 1590969600573796, '[3]', 'dead', 'parcel', NULL, 4165419363288120063, 1590969600573784, 0, NULL, X'7B224C6162656C223A2264656164222C2246696C6C6572223A22227D'),
  (1590969600574107, 1590969600574106, '[3]', 'discarded', 'parcel', NULL, 1221888410210570442, 1590969600574094, 0, NULL, X'7B224C6162656C223A22646973636172646564222C2246696C6C6572223A22227D'),
  (1590969600577028, 1590969600577027, '[1]', 'a1', 'step', 'a', 5120673212971504021, 1590969600576874, 0, NULL, X'7B224C6162656C223A226131222C2246696C6C6572223A22227D'),
  (1590969600577896, 1590969600577895, '[1]', 'b1', 'step', 'b', 7854723182865549220, 1590969600577868, 0, NULL, X'7B224C6162656C223A226231222C2246696C6C6572223A22227D'),
  (1590969600578546, 1590969600578545, '[1]', 'a2', 'step', 'a', 3608967326565981113, 1590969600578529, 0, NULL, X'7B224C6162656C223A226132222C2246696C6C6572223A22227D'),
  (1590969600579050, 1590969600579049, '[1]', 'b2', 'step', 'b', 4802689918776057244, 1590969600579034, 0, NULL, X'7B224C6162656C223A226232222C2246696C6C6572223A22227D'),
  (1590969600579496, 1590969600579495, '[1]', 'b3', 'step', 'b', 1011639764560140814, 1590969600579481, 0, NULL, X'7B224C6162656C223A226233222C2246696C6C6572223A22227D'),
  (1590969600580675, 1590969600580674, '[2]', 'superseded', 'level', 'sku', 2921658069765004744, 1590969600580558, 0, NULL, X'7B224C6162656C223A2273757065727365646564222C2246696C6C6572223A22227D'),
  (1590969600581446, 1590969600581445, '[2]', 'newest', 'level', 'sku', 8120121289718990742, 1590969600581390, 0, NULL, X'7B224C6162656C223A226E6577657374222C2246696C6C6572223A22227D'),
  (1590969600582538, 1590969600582537, '[3]', 'pending', 'parcel', NULL, 5812823242768756190, 1590969600582490, 0, NULL, X'7B224C6162656C223A2270656E64696E67222C2246696C6C6572223A22227D'),
  (1590969600584011, 1590969600584010, '[3]', 'compressed', 'parcel', NULL, 2442390650771046910, 1590969600583022, 1, NULL, X'00002B1ABEC954928B8C150080AAAAAAEAFF7455A0B31D4E0A773BE9E5620B1D0C4014CC4C05EC6206060770F12B4DA4B8C30E608D4FF9D196D5A0B29DFD1A66BA33311F110E2A793FFA5ABA252F150120FF'),
  (1590969600585223, 1590969600585222, '[3]', 'headers', 'parcel', 'clé', 2018399325259010134, 1590969600585193, 0, X'7B2274656E616E74223A22636166C3A9227D', X'7B224C6162656C223A2268656164657273222C2246696C6C6572223A22227D'),
  (1590969600585679, 1590969600585678, '[3]', 'published-in-tx', 'parcel', NULL, 7404527853271423088, 1590969600585668, 0, NULL, X'7B224C6162656C223A227075626C69736865642D696E2D7478222C2246696C6C6572223A22227D'),
  (1590969600586479, 1590969600586478, '[3]', '01a2c3be-4dba-7695-9f97-d12005c3bb2f', 'parcel', NULL, 0, 1590969600586431, 0, NULL, X'7B224C6162656C223A2262617463682D31222C2246696C6C6572223A22227D'),
  (1590969600586480, 1590969600586478, '[3]', '01a2c3be-4dba-7696-a933-57cf48d7a5b5', 'parcel', NULL, 0, 1590969600586431, 0, NULL, X'7B224C6162656C223A2262617463682D32222C2246696C6C6572223A22227D'),
  (1590969600586481, 1590969600586478, '[3]', '01a2c3be-4dba-7697-a5fa-87acc037741e', 'parcel', NULL, 0, 1590969600586431, 0, NULL, X'7B224C6162656C223A2262617463682D33222C2246696C6C6572223A22227D'),
  (1590969600587293, 1590969600587292, '[3,5]', 'half-done', 'parcel', NULL, 8172073044787754914, 1590969600587275, 0, NULL, X'7B224C6162656C223A2268616C662D646F6E65222C2246696C6C6572223A22227D'),
  (1590969600590339, 1590969600590338, '[4]', 'paused', 'note', NULL, 3770938862662249355, 1590969600590273, 0, NULL, X'7B224C6162656C223A22706175736564222C2246696C6C6572223A22227D');

INSERT INTO msgflux_migrations (version, oldest) VALUES
  (1, 1),
  (2, 1);

INSERT INTO msgflux_periodic (name, spec, mark) VALUES
  ('new-year', 'TZ=UTC @yearly', 1590969600570480),
  ('owned', 'never', 1590969600567953);

INSERT INTO msgflux_periodic_owners (name, type) VALUES
  ('new-year', 'tick'),
  ('owned', 'tick');

INSERT INTO msgflux_purgeable (consumers, stored_at, seq) VALUES
  ('[2]', 1590969600580674, 1590969600580675),
  ('[3]', 1590969600572123, 1590969600572124),
  ('[3]', 1590969600572425, 1590969600572426),
  ('[3]', 1590969600572740, 1590969600572741),
  ('[3]', 1590969600574106, 1590969600574107);

INSERT INTO msgflux_receipts (at, issuer, number) VALUES
  (1590969600585678, 80473088646389977, 1);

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
  ('cancelled', 'parcel', 1590969600588701, NULL, 1590969600589609),
  ('scheduled-due', 'parcel', 1590969600588212, 1590973200588182, NULL),
  ('scheduled-later', 'parcel', 1590969600589238, 221845392000000000, NULL);

INSERT INTO msgflux_sequence (id, last) VALUES
  (1, 1590969600590339);

INSERT INTO msgflux_wakeups (consumer, tick) VALUES
  ('latest', 4),
  ('ordered', 3),
  ('paused', 7),
  ('plain', 7),
  ('second', 6);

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

COMMIT;
