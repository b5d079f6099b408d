-- A new run can now be offered first to another worker than the one that creates it.
CREATE OR REPLACE FUNCTION create_run(me uuid, w jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    shares bigint := coalesce((w->>'forkSeq')::bigint, 0);
    source bigint;
BEGIN
    IF w->>'fork' IS NOT NULL THEN
        SELECT key INTO source FROM runs
        WHERE id = (w->>'fork')::uuid AND name IS NOT NULL AND last_seq >= shares FOR KEY SHARE;
        IF NOT FOUND THEN
            PERFORM refuse('missing');
        END IF;
        source := (holder_of(source, shares)).holder;
    END IF;
    INSERT INTO runs (
        id, atespace, kind, name, parent, family, fork_key, fork_seq, last_seq, epoch, need, wake_at, summary, prefers
    ) VALUES (
        (w->>'run')::uuid, w->>'atespace', w->>'kind', w->>'name', (w->>'parent')::uuid,
        coalesce(
            (SELECT family FROM runs WHERE id = (w->>'above')::uuid AND atespace = w->>'atespace'), (w->>'run')::uuid
        ),
        source, shares, shares, 1, (w->>'need')::smallint, (w->>'wakeAt')::bigint, w->>'summary',
        coalesce((w->>'prefers')::uuid, CASE WHEN (w->>'stays')::boolean THEN me END)
    ) ON CONFLICT (atespace, kind, name) DO NOTHING;
    IF NOT FOUND THEN
        PERFORM refuse('exists');
    END IF;
END $$;
