-- What has yet to be posted to a webhook. Each row is written in one transaction with the event that it tells of.
CREATE TABLE notices (
    run BLOB NOT NULL,
    seq INTEGER NOT NULL,
    -- Microseconds since 1970.
    due_at INTEGER NOT NULL,
    tries INTEGER NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (run, seq)
) STRICT;
CREATE INDEX notices_by_time ON notices (due_at);

-- How many runs there are in each phase and for each reason, so that metrics need not read the runs.
CREATE TABLE run_counts (
    kind TEXT NOT NULL,
    phase TEXT NOT NULL,
    reason TEXT NOT NULL,
    runs INTEGER NOT NULL,
    PRIMARY KEY (kind, phase, reason)
) STRICT, WITHOUT ROWID;
INSERT INTO run_counts
SELECT kind, summary ->> '$.status.phase', summary ->> '$.status.reason', count(*) FROM runs
WHERE summary <> '' GROUP BY 1, 2, 3;

CREATE TRIGGER count_new_run AFTER INSERT ON runs BEGIN
    INSERT INTO run_counts VALUES (new.kind, new.summary ->> '$.status.phase', new.summary ->> '$.status.reason', 1)
    ON CONFLICT DO UPDATE SET runs = runs + 1;
END;

-- A deleted run has an empty summary.
CREATE TRIGGER count_changed_run AFTER UPDATE OF summary ON runs BEGIN
    UPDATE run_counts SET runs = runs - 1
    WHERE kind = old.kind AND phase = old.summary ->> '$.status.phase' AND reason = old.summary ->> '$.status.reason';
    INSERT INTO run_counts SELECT new.kind, new.summary ->> '$.status.phase', new.summary ->> '$.status.reason', 1
    WHERE new.summary <> '' ON CONFLICT DO UPDATE SET runs = runs + 1;
END;

-- A Sandbox that waits for room, a resource or a key now has a timer for its time to live.
UPDATE runs SET wake_at = CAST(unixepoch(summary ->> '$.status.expiresAt', 'subsec') * 1e6 AS INTEGER)
WHERE need > 1 AND kind = 'sandbox';
