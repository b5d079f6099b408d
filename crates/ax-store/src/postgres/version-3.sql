-- Servers no longer pause for a collection of snapshots. Each records what it uses meanwhile, and reports that.
DROP TABLE pauses;

-- Set once the collector has read the roots, and wants the records.
ALTER TABLE collection ADD is_sealing boolean NOT NULL DEFAULT false;

-- A row says that the server records what it uses.
CREATE TABLE barriers (
    collection uuid REFERENCES collection (id) ON DELETE CASCADE,
    server uuid,
    -- The concatenated ids of the objects that it has used. NULL until it has sealed its record.
    record bytea,
    PRIMARY KEY (collection, server)
);
