-- What has yet to be posted to a webhook. Each row is written in one transaction with the event that it tells of.
CREATE TABLE notices (
    run uuid NOT NULL,
    seq bigint NOT NULL,
    -- Microseconds since 1970.
    due_at bigint NOT NULL,
    tries bigint NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (run, seq)
);
CREATE INDEX notices_by_time ON notices (due_at);

CREATE FUNCTION put_notice(w jsonb) RETURNS void LANGUAGE sql AS $$
    INSERT INTO notices
    VALUES ((w->>'run')::uuid, (w->>'seq')::bigint, (w->>'dueAt')::bigint, (w->>'tries')::bigint, w->>'body')
    ON CONFLICT (run, seq) DO UPDATE SET due_at = excluded.due_at, tries = excluded.tries
$$;

-- A group of writes can now have notices.
CREATE OR REPLACE FUNCTION commit_group(me uuid, this bigint, writes jsonb, news text[]) RETURNS receipts LANGUAGE plpgsql AS $$
DECLARE
    receipt receipts;
    w jsonb;
    done integer := 0;
BEGIN
    PERFORM check_member(me);
    SELECT * INTO STRICT receipt FROM receipts WHERE server = me FOR UPDATE;
    IF receipt.number >= this THEN
        RETURN receipt;
    END IF;
    receipt := (me, this, NULL, NULL);
    BEGIN
        FOR w IN SELECT jsonb_array_elements(writes) LOOP
            CASE w->>'do'
                WHEN 'append' THEN PERFORM append(w);
                WHEN 'create' THEN PERFORM create_run(me, w);
                WHEN 'release' THEN PERFORM release_run(w);
                WHEN 'delete' THEN PERFORM delete_run(w);
                WHEN 'put' THEN PERFORM put_resource(w);
                WHEN 'remove' THEN PERFORM remove_resource(w);
                WHEN 'notice' THEN PERFORM put_notice(w);
                WHEN 'noticed' THEN DELETE FROM notices WHERE run = (w->>'run')::uuid AND seq = (w->>'seq')::bigint;
            END CASE;
            done := done + 1;
        END LOOP;
        PERFORM pg_notify('ax', payload) FROM unnest(news) payload;
    EXCEPTION WHEN SQLSTATE 'AX001' THEN
        receipt := (me, this, done, SQLERRM);
    END;
    UPDATE receipts SET number = this, refused = receipt.refused, why = receipt.why WHERE server = me;
    RETURN receipt;
END $$;

-- How many runs there are in each phase and for each reason, so that metrics need not read the runs. A count is the sum
-- over all sessions. Each session changes only its own rows, so no server waits for another.
CREATE TABLE run_counts (
    session integer NOT NULL,
    kind text NOT NULL,
    phase text NOT NULL,
    reason text NOT NULL,
    runs bigint NOT NULL,
    PRIMARY KEY (session, kind, phase, reason)
) WITH (fillfactor = 20);

-- PostgreSQL reads no JSON that has a NUL. A deleted run has an empty summary, and so no status.
CREATE FUNCTION status_of(summary text) RETURNS json LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(nullif(summary, ''), E'\\u0000', E'\\u0001')::json->'status'
$$;

CREATE FUNCTION count_run() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    was json := status_of(OLD.summary);
    becomes json := status_of(NEW.summary);
BEGIN
    INSERT INTO run_counts
    SELECT pg_backend_pid(), NEW.kind, status->>'phase', status->>'reason', sum(change)
    FROM (VALUES (was, -1), (becomes, 1)) changes (status, change)
    WHERE status IS NOT NULL GROUP BY 3, 4 HAVING sum(change) <> 0
    ON CONFLICT (session, kind, phase, reason) DO UPDATE SET runs = run_counts.runs + excluded.runs;
    RETURN NULL;
END $$;
CREATE TRIGGER count_new_run AFTER INSERT ON runs FOR EACH ROW EXECUTE FUNCTION count_run();
CREATE TRIGGER count_changed_run AFTER UPDATE OF summary ON runs
FOR EACH ROW WHEN (OLD.summary <> NEW.summary) EXECUTE FUNCTION count_run();

INSERT INTO run_counts
SELECT 0, kind, status->>'phase', status->>'reason', count(*) FROM runs, status_of(summary) status
WHERE status IS NOT NULL GROUP BY 2, 3, 4;

-- A server that joins takes over the rows of sessions that have ended, so that the table stays small.
CREATE FUNCTION merge_counts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    WITH ended AS (
        DELETE FROM run_counts WHERE (session, kind, phase, reason) IN (
            SELECT session, kind, phase, reason FROM run_counts
            WHERE session NOT IN (SELECT pid FROM pg_stat_activity) FOR UPDATE SKIP LOCKED
        ) RETURNING *
    )
    INSERT INTO run_counts SELECT pg_backend_pid(), kind, phase, reason, sum(runs) FROM ended GROUP BY 2, 3, 4
    ON CONFLICT (session, kind, phase, reason) DO UPDATE SET runs = run_counts.runs + excluded.runs;
    RETURN NULL;
END $$;
CREATE TRIGGER merge_counts AFTER INSERT ON servers FOR EACH ROW EXECUTE FUNCTION merge_counts();

-- A Sandbox that waits for room, a resource or a key now has a timer for its time to live.
UPDATE runs SET wake_at = extract(epoch FROM (status_of(summary)->>'expiresAt')::timestamptz) * 1e6
WHERE need > 1 AND kind = 'sandbox';
