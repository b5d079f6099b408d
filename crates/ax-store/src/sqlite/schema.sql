CREATE TABLE runs (
    key INTEGER PRIMARY KEY,
    id BLOB NOT NULL UNIQUE,
    atespace TEXT NOT NULL,
    kind TEXT NOT NULL,
    -- NULL once the run is deleted, for as long as a fork shares its events.
    name TEXT,
    parent BLOB,
    -- A fork reads its events up to fork_seq from the run with this key.
    fork_key INTEGER,
    fork_seq INTEGER NOT NULL,
    epoch INTEGER NOT NULL,
    need INTEGER NOT NULL,
    wake_at INTEGER,
    summary TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX runs_by_name ON runs (atespace, kind, name);
CREATE INDEX runs_in_order ON runs (kind, atespace, id);
CREATE INDEX runs_by_parent ON runs (parent, id) WHERE parent IS NOT NULL;
CREATE INDEX runs_by_fork ON runs (fork_key, fork_seq) WHERE fork_key IS NOT NULL;
CREATE INDEX runs_by_need ON runs (need, atespace, id) WHERE need > 0;
CREATE INDEX runs_by_time ON runs (wake_at) WHERE wake_at IS NOT NULL;

-- Rows are stored in the order of their writing, so a commit of many runs' events fills neighbouring pages.
CREATE TABLE events (
    run INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    -- Microseconds since 1970.
    time INTEGER NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (run, seq)
) STRICT;

-- The first event of each run to name each snapshot.
CREATE TABLE snapshots (
    run INTEGER NOT NULL,
    snapshot BLOB NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (run, snapshot)
) STRICT, WITHOUT ROWID;

-- Workspaces, Gateways, Models and Secrets.
CREATE TABLE resources (
    id BLOB NOT NULL UNIQUE,
    atespace TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    -- The concatenated ids of the snapshots that the resource names.
    snapshots BLOB NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (atespace, kind, name)
) STRICT;
CREATE INDEX resources_in_order ON resources (kind, atespace, id);
