-- A dump of a store that format 1 wrote. Every later version must open it.
PRAGMA application_id = 1397771351;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE audit (
        seq INTEGER PRIMARY KEY, at REAL NOT NULL, actor TEXT, event TEXT NOT NULL,
        client TEXT, id TEXT, detail TEXT NOT NULL
    );
INSERT INTO "audit" VALUES(1,1000.002,'zeek','installed','zeek','a','bypass');
CREATE TABLE shunts (
        client TEXT NOT NULL, id TEXT NOT NULL,
        request TEXT, domain TEXT, sensor_group TEXT,
        requested_at REAL, installed_at REAL, lifetime REAL, idle_timeout REAL,
        bytes_out INTEGER NOT NULL, bytes_in INTEGER NOT NULL,
        bytes_complete INTEGER NOT NULL, readings TEXT NOT NULL,
        ended_at REAL, end_reason TEXT,
        PRIMARY KEY (client, id)
    );
INSERT INTO "shunts" VALUES('zeek','a','{"action":"bypass","match":{"proto":"tcp","orig_h":"192.0.2.10","resp_h":"198.51.100.20","resp_p":50000},"watched":true,"path":"/data/''; DROP TABLE shunts; --\u001b"}','campus','a',1000.0,1000.002,60.0,30.0,7,1099511627776,0,'{"5350ffffffffffff": 9}',NULL,'');
INSERT INTO "shunts" VALUES('zeek','b','{"action":"bypass","match":{"proto":"tcp","orig_h":"192.0.2.10","resp_h":"198.51.100.20","resp_p":50000},"watched":true,"path":"/data/''; DROP TABLE shunts; --\u001b"}','campus','a',1000.0,1000.002,60.0,30.0,7,1099511627776,0,'{"5350ffffffffffff": 9}',1010.0,'idle');
CREATE INDEX shunts_by_end ON shunts (client, ended_at);
COMMIT;
