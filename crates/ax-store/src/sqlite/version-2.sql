-- Saved states: the fold of a run's log up to an event, so that loading the run starts there. They are only a cache.
CREATE TABLE states (
    -- The run that stores the event. Its forks use the state too.
    run INTEGER NOT NULL,
    seq INTEGER NOT NULL,
    -- Names the code that folded it.
    version TEXT NOT NULL,
    state BLOB NOT NULL,
    UNIQUE (run, seq)
) STRICT;
