-- Version 1 did not record that a case belongs to its batch, or a preparation stage to its Workspace. NULs are replaced
-- first, because JSON in PostgreSQL cannot hold one.
UPDATE runs SET parent = (
    SELECT coalesce(fields->'step'->>'workspace', fields->>'drawsOn')::uuid
    FROM CAST(replace(summary, '\u0000', '\u0020') AS json) fields
) WHERE name IS NOT NULL AND parent IS NULL AND (summary LIKE '%"drawsOn":%' OR summary LIKE '%"step":%');

-- Version 1 also did not protect from collection the snapshot that a folder and a run have in common after a pull.
INSERT INTO snapshots
SELECT run, decode(substring(body FROM '"base":"([0-9a-f]{64})"}$'), 'hex'), seq FROM events
WHERE body ~ '^\{("by":"([^"\\]|\\.)*",)?"type":"synced"' ORDER BY run, seq
ON CONFLICT (run, snapshot) DO NOTHING;

-- `append` can now also rename the run, and release the snapshots that hold its oldest output.
CREATE OR REPLACE FUNCTION append(w jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    own bigint;
BEGIN
    UPDATE runs
    SET last_seq = last_seq + jsonb_array_length(w->'events'),
        need = coalesce((w->>'need')::smallint, need),
        wake_at = CASE WHEN w ? 'summary' THEN (w->>'wakeAt')::bigint ELSE wake_at END,
        summary = coalesce(w->>'summary', summary)
    WHERE id = (w->>'run')::uuid AND name IS NOT NULL AND epoch = (w->>'epoch')::bigint
        AND last_seq + 1 = coalesce((w->'events'->0->>0)::bigint, last_seq + 1)
    RETURNING key INTO own;
    IF NOT FOUND THEN
        PERFORM refuse_writer((w->>'run')::uuid);
    END IF;
    INSERT INTO events SELECT own, (e->>0)::bigint, (e->>1)::bigint, e->>2 FROM jsonb_array_elements(w->'events') e;
    IF w->'snapshots' <> '[]' THEN
        INSERT INTO snapshots SELECT own, decode(s->>0, 'hex'), (s->>1)::bigint FROM jsonb_array_elements(w->'snapshots') s
        ON CONFLICT DO NOTHING;
    END IF;
    IF w->'released' <> '[]' THEN
        DELETE FROM snapshots
        WHERE run = own AND snapshot IN (SELECT decode(id, 'hex') FROM jsonb_array_elements_text(w->'released') id)
            AND seq > (SELECT coalesce(max(fork_seq), 0) FROM runs WHERE fork_key = own);
    END IF;
    IF w ? 'name' THEN
        BEGIN
            UPDATE runs SET name = w->>'name' WHERE key = own;
        EXCEPTION WHEN unique_violation THEN
            PERFORM refuse('exists');
        END;
    END IF;
END $$;
