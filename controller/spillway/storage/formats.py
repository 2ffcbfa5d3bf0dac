"""The steps that make each format of the store from the one before."""

# Step n takes a store from version n to n + 1. A released step is never edited.
MIGRATIONS = (
    """
    CREATE TABLE shunts (
        client TEXT NOT NULL, id TEXT NOT NULL,
        request TEXT, domain TEXT, sensor_group TEXT,
        requested_at REAL, installed_at REAL, lifetime REAL, idle_timeout REAL,
        bytes_out INTEGER NOT NULL, bytes_in INTEGER NOT NULL,
        bytes_complete INTEGER NOT NULL, readings TEXT NOT NULL,
        ended_at REAL, end_reason TEXT,
        PRIMARY KEY (client, id)
    );
    CREATE INDEX shunts_by_end ON shunts (client, ended_at);
    CREATE TABLE audit (
        seq INTEGER PRIMARY KEY, at REAL NOT NULL, actor TEXT, event TEXT NOT NULL,
        client TEXT, id TEXT, detail TEXT NOT NULL
    );
    """,
    """
    ALTER TABLE shunts ADD COLUMN downgraded INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE domains (
        name TEXT PRIMARY KEY, assignment TEXT NOT NULL, default_group TEXT NOT NULL,
        moved_at REAL NOT NULL, drained TEXT NOT NULL, reporting TEXT NOT NULL
    );
    """,
    "ALTER TABLE shunts ADD COLUMN warning TEXT NOT NULL DEFAULT '';",
    "CREATE TABLE clusters (domain TEXT PRIMARY KEY, state TEXT NOT NULL);",
    """
    ALTER TABLE shunts ADD COLUMN observed INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX shunts_by_start ON shunts (requested_at, client, id);
    CREATE TABLE holds (id TEXT PRIMARY KEY, state TEXT NOT NULL);
    """,
    "ALTER TABLE shunts ADD COLUMN boot TEXT; ALTER TABLE shunts ADD COLUMN uptime REAL;",
    """
    CREATE TABLE probe (count INTEGER NOT NULL);
    INSERT INTO probe VALUES (0);

    ALTER TABLE shunts ADD COLUMN kind TEXT NOT NULL DEFAULT 'installed';
    ALTER TABLE shunts ADD COLUMN ordinal INTEGER;
    UPDATE shunts SET kind = 'observed' WHERE observed;
    UPDATE shunts SET kind = 'unrequested' WHERE request IS NULL;
    CREATE TABLE ordinals (shunt INTEGER PRIMARY KEY, ordinal INTEGER);
    INSERT INTO ordinals
        SELECT rowid, row_number() OVER (PARTITION BY client, kind ORDER BY ended_at, rowid)
        FROM shunts WHERE ended_at IS NOT NULL;
    UPDATE shunts SET ordinal = (SELECT ordinal FROM ordinals WHERE shunt = shunts.rowid);
    DROP TABLE ordinals;
    DROP INDEX shunts_by_end;
    CREATE INDEX shunts_by_quota ON shunts (client, kind, ordinal) WHERE ordinal IS NOT NULL;

    ALTER TABLE audit RENAME TO old_audit;
    CREATE TABLE audit (
        seq INTEGER PRIMARY KEY, at REAL NOT NULL, actor TEXT, event TEXT NOT NULL,
        client TEXT, id TEXT, detail TEXT NOT NULL,
        domains TEXT, owner TEXT NOT NULL, ordinal INTEGER NOT NULL
    );
    INSERT INTO audit SELECT
        seq, at, actor, event, client, id, detail,
        CASE
            WHEN id IS NOT NULL THEN (
                SELECT domain FROM shunts
                WHERE shunts.client = old_audit.client AND shunts.id = old_audit.id
                AND shunts.requested_at <= old_audit.at
            )
            WHEN event IN ('drained', 'restored', 'resized')
                THEN substr(detail, instr(detail, ' of domain ') + 11)
            WHEN event = 'reloaded' THEN '*'
        END,
        coalesce(client, actor, ''),
        row_number() OVER (PARTITION BY coalesce(client, actor, ''), event ORDER BY seq)
        FROM old_audit ORDER BY seq;
    DROP TABLE old_audit;
    CREATE INDEX audit_by_quota ON audit (owner, event, ordinal);
    """,
)
