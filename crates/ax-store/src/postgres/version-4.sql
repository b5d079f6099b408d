-- Saved states: the fold of a run's log up to an event, so that loading the run starts there. They are only a cache.
CREATE TABLE states (
    -- The run that stores the event. Its forks use the state too.
    run bigint NOT NULL,
    seq bigint NOT NULL,
    -- Names the code that folded it.
    version text NOT NULL,
    state bytea NOT NULL,
    PRIMARY KEY (run, seq),
    FOREIGN KEY (run, seq) REFERENCES events ON DELETE CASCADE
);

-- Stores a state, and deletes the run's others but for the `kept` latest.
CREATE FUNCTION save_state(wanted uuid, at bigint, code text, bytes bytea, kept bigint) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    own bigint;
BEGIN
    SELECT found.holder INTO own FROM runs, holder_of(key, at) found WHERE id = wanted AND name IS NOT NULL;
    INSERT INTO states SELECT run, seq, code, bytes FROM events WHERE run = own AND seq = at FOR KEY SHARE
    ON CONFLICT (run, seq) DO UPDATE SET version = code, state = bytes;
    DELETE FROM states WHERE run = own AND (version <> code OR seq <> at
        AND seq NOT IN (SELECT seq FROM states WHERE run = own AND version = code ORDER BY seq DESC LIMIT kept));
END $$;

-- Finds the latest state up to the event `until`, among a run and the runs that it was forked from.
CREATE FUNCTION saved_state(wanted uuid, until bigint, code text) RETURNS SETOF states LANGUAGE plpgsql STABLE AS $$
DECLARE
    own bigint := (SELECT key FROM runs WHERE id = wanted AND name IS NOT NULL);
BEGIN
    WHILE own IS NOT NULL LOOP
        RETURN QUERY SELECT * FROM states WHERE run = own AND seq <= until AND version = code ORDER BY seq DESC LIMIT 1;
        EXIT WHEN FOUND;
        SELECT fork_key, least(fork_seq, until) INTO own, until FROM runs WHERE key = own;
    END LOOP;
END $$;
