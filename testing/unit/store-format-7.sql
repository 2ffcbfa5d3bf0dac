-- store-format-6.sql as the version with format 7 migrated it, dumped with sqlite3's iterdump.
PRAGMA application_id = 1397771351;
PRAGMA user_version = 7;
BEGIN TRANSACTION;
CREATE TABLE audit (
        seq INTEGER PRIMARY KEY, at REAL NOT NULL, actor TEXT, event TEXT NOT NULL,
        client TEXT, id TEXT, detail TEXT NOT NULL,
        domains TEXT, owner TEXT NOT NULL, ordinal INTEGER NOT NULL
    );
INSERT INTO "audit" VALUES(1,1.79858175705031061173e+09,'zeek','installed','zeek','renewed','bypass tcp 192.0.2.10:40000 198.51.100.20:50000','campus','zeek',1);
INSERT INTO "audit" VALUES(2,1.79858175706099915509e+09,'zeek','renewed','zeek','renewed','10m','campus','zeek',1);
INSERT INTO "audit" VALUES(3,1.79858175706422805783e+09,'zeek','ended','zeek','renewed','revoked by zeek: done','campus','zeek',1);
INSERT INTO "audit" VALUES(4,1.79858175707912039753e+09,'zeek','installed','zeek','annex','bypass tcp 203.0.113.7:40000 198.51.100.20:50000','annex','zeek',2);
INSERT INTO "audit" VALUES(5,1.79858175708375406264e+09,'admin','held',NULL,NULL,'zeek/annex: bypass tcp 203.0.113.7:40000 198.51.100.20:50000 (hold revoke-5f1fb5f336) for 1h: wrong directory',NULL,'admin',1);
INSERT INTO "audit" VALUES(6,1.79858175708434987064e+09,'admin','ended','zeek','annex','revoked by admin: wrong directory','annex','zeek',2);
INSERT INTO "audit" VALUES(7,1.79858175709561681748e+09,'admin','installed','admin','stop','block 198.51.100.66/32','campus','admin',1);
INSERT INTO "audit" VALUES(8,1.79858175710228157043e+09,'admin','installed','admin','wide','block 192.0.2.128/25','campus','admin',2);
INSERT INTO "audit" VALUES(9,1.79858175710523772242e+09,'admin','drained',NULL,NULL,'sensor group b of domain campus','campus','admin',1);
INSERT INTO "audit" VALUES(10,1.79858175711873221397e+09,'admin','held',NULL,NULL,'198.51.100.99/32 (hold h) for 1d: drill',NULL,'admin',2);
INSERT INTO "audit" VALUES(11,1.79858175715013766287e+09,NULL,'reloaded',NULL,NULL,'the config','*','',1);
INSERT INTO "audit" VALUES(12,1798581757.15448,'other','observed','other','observed','would install bypass tcp 203.0.113.8:1 198.51.100.1:50000','annex','other',1);
CREATE TABLE clusters (domain TEXT PRIMARY KEY, state TEXT NOT NULL);
CREATE TABLE domains (
        name TEXT PRIMARY KEY, assignment TEXT NOT NULL, default_group TEXT NOT NULL,
        moved_at REAL NOT NULL, drained TEXT NOT NULL, reporting TEXT NOT NULL
    );
INSERT INTO "domains" VALUES('campus','{"192.0.2.0/28": "a", "192.0.2.16/28": "a", "192.0.2.32/28": "a", "192.0.2.48/28": "a", "192.0.2.64/28": "a", "192.0.2.80/28": "a", "192.0.2.96/28": "a", "192.0.2.112/28": "a", "192.0.2.128/28": "a", "192.0.2.144/28": "a", "192.0.2.160/28": "a", "192.0.2.176/28": "a", "192.0.2.192/28": "a", "192.0.2.208/28": "a", "192.0.2.224/28": "a", "192.0.2.240/28": "a", "2001:db8:1::/53": "a", "2001:db8:1:800::/53": "a", "2001:db8:1:1000::/53": "a", "2001:db8:1:1800::/53": "a", "2001:db8:1:2000::/53": "a", "2001:db8:1:2800::/53": "a", "2001:db8:1:3000::/53": "a", "2001:db8:1:3800::/53": "a", "2001:db8:1:4000::/53": "a", "2001:db8:1:4800::/53": "a", "2001:db8:1:5000::/53": "a", "2001:db8:1:5800::/53": "a", "2001:db8:1:6000::/53": "a", "2001:db8:1:6800::/53": "a", "2001:db8:1:7000::/53": "a", "2001:db8:1:7800::/53": "a"}','a',1.7985817571101112366e+09,'["b"]','[]');
INSERT INTO "domains" VALUES('annex','{"203.0.113.0/24": "only"}','only',0.0,'[]','[]');
CREATE TABLE holds (id TEXT PRIMARY KEY, state TEXT NOT NULL);
INSERT INTO "holds" VALUES('revoke-5f1fb5f336','{"id":"revoke-5f1fb5f336","target":"zeek/annex: bypass tcp 203.0.113.7:40000 198.51.100.20:50000","reason":"wrong directory","actor":"admin","since":1798581757.0835953,"until":1798585357.0835953,"domains":["annex"],"revoked":[["zeek","annex"],{"action":"bypass","match":{"proto":"tcp","orig_h":"203.0.113.7","orig_p":40000,"resp_h":"198.51.100.20","resp_p":50000}}],"until_uptime":["94ec050b-adfb-4117-9b39-e750b4d9970a",4613.857907141207]}');
INSERT INTO "holds" VALUES('h','{"id":"h","target":"198.51.100.99/32","reason":"drill","actor":"admin","since":1798581757.1186306,"until":1798668157.1186306,"domains":null,"until_uptime":["94ec050b-adfb-4117-9b39-e750b4d9970a",87413.89294257041]}');
CREATE TABLE probe (count INTEGER NOT NULL);
INSERT INTO "probe" VALUES(0);
CREATE TABLE shunts (
        client TEXT NOT NULL, id TEXT NOT NULL,
        request TEXT, domain TEXT, sensor_group TEXT,
        requested_at REAL, installed_at REAL, lifetime REAL, idle_timeout REAL,
        bytes_out INTEGER NOT NULL, bytes_in INTEGER NOT NULL,
        bytes_complete INTEGER NOT NULL, readings TEXT NOT NULL,
        ended_at REAL, end_reason TEXT, downgraded INTEGER NOT NULL DEFAULT 0, warning TEXT NOT NULL DEFAULT '', observed INTEGER NOT NULL DEFAULT 0, boot TEXT, uptime REAL, kind TEXT NOT NULL DEFAULT 'installed', ordinal INTEGER,
        PRIMARY KEY (client, id)
    );
INSERT INTO "shunts" VALUES('zeek','renewed','{"action":"bypass","match":{"proto":"tcp","orig_h":"192.0.2.10","orig_p":40000,"resp_h":"198.51.100.20","resp_p":50000},"policy":"genomics","user":"alice","path":"/data/a"}','campus','a',1.79858175704535150525e+09,1.79858175705011940001e+09,600.013855058,300.0,0,0,0,'{"53506aef9352b789": 0, "5350bb6e1dd489c2": 0, "535019bea6d6695c": 0, "53508985137cdb8d": 0}',1.79858175706416916848e+09,'revoked by zeek: done',0,'',0,'94ec050b-adfb-4117-9b39-e750b4d9970a',1013.819911539,'installed',1);
INSERT INTO "shunts" VALUES('zeek','annex','{"action":"bypass","match":{"proto":"tcp","orig_h":"203.0.113.7","orig_p":40000,"resp_h":"198.51.100.20","resp_p":50000}}','annex','only',1.79858175707625079151e+09,1.79858175707895874976e+09,3600.0,300.0,0,0,0,'{"5350af1a7ea066de": 0, "5350a5e006fc475f": 0, "53504b5576ce2980": 0, "5350086111e162d9": 0}',1.79858175708429098124e+09,'revoked by admin: wrong directory',0,'',0,'94ec050b-adfb-4117-9b39-e750b4d9970a',1013.850572523,'installed',2);
INSERT INTO "shunts" VALUES('zeek','early',NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,0,1,'{}',1.79858175708984136583e+09,'revoked by zeek',0,'',0,NULL,NULL,'unrequested',1);
INSERT INTO "shunts" VALUES('other','observed','{"action":"bypass","match":{"proto":"tcp","orig_h":"203.0.113.8","orig_p":1,"resp_h":"198.51.100.1","resp_p":50000}}','annex','only',1.79858175715399265289e+09,NULL,3600.0,300.0,0,0,1,'{}',1.79858175715444469451e+09,'not installed, as domain annex is observe-only',0,'',1,'94ec050b-adfb-4117-9b39-e750b4d9970a',1013.928317651,'observed',1);
INSERT INTO "shunts" VALUES('admin','stop','{"action":"block","match":{"prefix":"198.51.100.66/32"},"domain":"campus","permanent":true}','campus',NULL,1.79858175709261322019e+09,1.79858175709548449511e+09,NULL,NULL,0,0,1,'{"53501c1d929622d0": 0, "53501c6f62ed5fdb": 0, "5350f01edf1c39f5": 0, "535074001ee2dc02": 0, "5350e8b5fb4b3b54": 0, "535008e4f725293b": 0}',NULL,'',0,'',0,'94ec050b-adfb-4117-9b39-e750b4d9970a',1013.866934808,'installed',NULL);
INSERT INTO "shunts" VALUES('admin','wide','{"action":"block","match":{"prefix":"192.0.2.128/25"},"permanent":true}','campus',NULL,1.79858175709944510464e+09,1.79858175710213708878e+09,NULL,NULL,0,0,1,'{"5350b468eaa7c837": 0, "5350c2e2daa7cd98": 0, "5350e91ec35c4ab5": 0, "5350fa84aa2a2e26": 0, "53507672a8fd6350": 0, "5350a596e8f02e00": 0}',NULL,'',0,'',0,'94ec050b-adfb-4117-9b39-e750b4d9970a',1013.873766838,'installed',NULL);
CREATE INDEX shunts_by_start ON shunts (requested_at, client, id);
CREATE INDEX shunts_by_quota ON shunts (client, kind, ordinal) WHERE ordinal IS NOT NULL;
CREATE INDEX audit_by_quota ON audit (owner, event, ordinal);
COMMIT;
