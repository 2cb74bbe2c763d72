PRAGMA foreign_keys=OFF;
BEGIN TRANSACTION;
CREATE TABLE jobs (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,
        id INTEGER,
        state TEXT NOT NULL DEFAULT 'waiting',
        held TEXT,
        owner INTEGER,
        boot TEXT NOT NULL DEFAULT '',
        place TEXT NOT NULL DEFAULT '',
        terms TEXT NOT NULL DEFAULT '',
        stored INTEGER NOT NULL DEFAULT 1,
        foreground INTEGER NOT NULL DEFAULT 0,
        request_json TEXT NOT NULL DEFAULT '{}',
        handling_json TEXT NOT NULL DEFAULT '{}',
        shape TEXT NOT NULL DEFAULT '',
        revision INTEGER NOT NULL DEFAULT 0,
        promoted INTEGER NOT NULL DEFAULT 0,
        submitted REAL NOT NULL DEFAULT 0,
        begins REAL,
        expires REAL,
        blockers INTEGER NOT NULL DEFAULT 0,
        attempts INTEGER NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0,
        run INTEGER,
        started REAL,
        ended REAL,
        cause TEXT,
        status INTEGER,
        detail TEXT NOT NULL DEFAULT '',
        sweep INTEGER REFERENCES jobs ON DELETE CASCADE,
        line INTEGER NOT NULL DEFAULT 0,
        cursor_offset INTEGER NOT NULL DEFAULT 0,
        cursor_line INTEGER NOT NULL DEFAULT 0,
        total INTEGER NOT NULL DEFAULT 0,
        done INTEGER NOT NULL DEFAULT 0
    );
INSERT INTO jobs VALUES(1,'job',2,'ended',NULL,43324175932002,'an earlier boot','3af9ca2f92948fb2','7d72f1342410029f',1,0,'{"wait":true,"time":3600.0,"name":"failed","command":"sh -c ''echo \"$SECRET\" $GPURUN_ATTEMPT; test -e fixed''","log":"/home/ann/.local/state/gpurun/20261229-223149-78a377.log"}','{}','baea6d4e376e9b07',2,0,1798583509.7753210068,NULL,NULL,0,2,0,NULL,1798583509.8079183101,1798583509.8341815471,'exited',1,'',NULL,0,0,0,0,0);
INSERT INTO jobs VALUES(2,'sweep',3,'running','failures',43324175932002,'an earlier boot','3af9ca2f92948fb2','7d72f1342410029f',1,0,'{"wait":true,"name":"list","log":"/home/ann/.local/state/gpurun/20261229-223150-a03ebd.log"}','{"max_parallel":1,"max_failures":1,"folder":"/home/ann/.local/state/gpurun/20261229-223150-a03ebd","summary":"sweep of 3 lines: lines"}','8b2aedddb8c73b2b',0,0,1798583510.0543243885,NULL,NULL,0,1,1,NULL,1798583510.0840117931,NULL,NULL,NULL,'',NULL,0,56,6,3,1);
INSERT INTO jobs VALUES(4,'line',5,'ended',NULL,NULL,'','','',1,0,'{}','{}','',0,0,0.0,NULL,NULL,0,1,0,NULL,1798583510.1558134555,1798583510.1734938621,'exited',1,'',2,4,14,3,0,0);
INSERT INTO jobs VALUES(5,'line',NULL,'waiting',NULL,NULL,'','','',1,0,'{}','{}','',0,0,0.0,NULL,NULL,0,0,0,NULL,NULL,NULL,NULL,NULL,'',2,6,41,4,0,0);
INSERT INTO jobs VALUES(6,'job',6,'running',NULL,43324175932002,'an earlier boot','3af9ca2f92948fb2','7d72f1342410029f',1,0,'{"wait":true,"name":"running","command":"sleep 600","log":"/home/ann/.local/state/gpurun/20261229-223151-6fa239.log"}','{}','8b2aedddb8c73b2b',0,0,1798583511.2623398304,NULL,NULL,0,1,0,122531790071037,1798583511.3142747879,NULL,NULL,NULL,'',NULL,0,0,0,0,0);
INSERT INTO jobs VALUES(7,'job',7,'waiting',NULL,43324175932002,'an earlier boot','3af9ca2f92948fb2','7d72f1342410029f',1,0,'{"mode":"shared","mode_chosen":true,"memory":4294967296,"wait":true,"name":"waiting","command":"sh -c umask","log":"/home/ann/.local/state/gpurun/20261229-223151-662b02.log"}','{"retries":1}','1519a234a670377c',0,0,1798583511.3315713405,NULL,NULL,0,0,0,NULL,NULL,NULL,NULL,NULL,'',NULL,0,0,0,0,0);
INSERT INTO jobs VALUES(8,'job',8,'waiting',NULL,43324175932002,'an earlier boot','3af9ca2f92948fb2','7d72f1342410029f',1,0,'{"wait":true,"name":"dependent","command":"echo dependent","log":"/home/ann/.local/state/gpurun/20261229-223151-fb32b8.log"}','{}','8b2aedddb8c73b2b',0,0,1798583511.3768405914,NULL,NULL,2,0,0,NULL,NULL,NULL,NULL,NULL,'',NULL,0,0,0,0,0);
INSERT INTO jobs VALUES(9,'sweep',9,'waiting','owner',43324175932002,'an earlier boot','3af9ca2f92948fb2','7d72f1342410029f',1,0,'{"wait":true,"name":"grid","command":"echo ''{n}''","log":"/home/ann/.local/state/gpurun/20261229-223151-152365.log"}','{"folder":"/home/ann/.local/state/gpurun/20261229-223151-152365","summary":"sweep of 2 lines: echo ''{n}''"}','8b2aedddb8c73b2b',0,0,1798583511.49411273,NULL,NULL,0,0,0,NULL,NULL,NULL,NULL,NULL,'',NULL,0,0,0,2,0);
CREATE TABLE payloads (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        environment TEXT NOT NULL,
        program_json TEXT NOT NULL,
        lines BLOB NOT NULL
    );
INSERT INTO payloads VALUES(1,'f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"directory":"/home/ann","words":["sh","-c","echo \"$SECRET\" $GPURUN_ATTEMPT; test -e fixed"]}',X'');
INSERT INTO payloads VALUES(2,'f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"directory":"/home/ann","template":"{\"shell\":[\"/bin/bash\"],\"setup\":[{\"number\":2,\"text\":\"export A=b\"}]}\n"}',X'78016360484dcec857c8cf4b55507184b04bcaf3816c6b8592d4e21205dd5485b4cc8ad41406a85c46512a582500d24c107e');
INSERT INTO payloads VALUES(6,'f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"directory":"/home/ann","words":["sleep","600"]}',X'');
INSERT INTO payloads VALUES(7,'f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"directory":"/home/ann","words":["sh","-c","umask"]}',X'');
INSERT INTO payloads VALUES(8,'f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"directory":"/home/ann","words":["echo","dependent"]}',X'');
INSERT INTO payloads VALUES(9,'f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"directory":"/home/ann","words":["echo","{n}"],"template":"{\"words\":[\"echo\",\"{n}\"],\"grid\":[{\"name\":\"n\",\"values\":[\"1\",\"2\"]}]}\n"}',X'780133603064000001260062');
CREATE TABLE environments (digest TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO environments VALUES('f8fd9ca2d2151780e546941d0ad3e5a23f76f3bc22ab907a2260f2dea382ae2f','{"variables":["PYTHONUNBUFFERED=1","HOME=/home/ann","PATH=/usr/bin:/bin","SECRET=kept"],"limits":[[0,-1,-1],[1,-1,-1],[2,-1,-1],[3,8388608,-1],[4,0,-1],[5,-1,-1],[6,96345,96345],[7,20000,20000],[8,8388608,8388608],[9,-1,-1],[11,96345,96345],[12,819200,819200],[13,0,0],[14,0,0],[15,-1,-1]],"cpus":[0,1]}');
CREATE TABLE dependencies (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        on_id INTEGER NOT NULL,
        must_succeed INTEGER NOT NULL,
        due INTEGER NOT NULL,
        PRIMARY KEY (job, on_id)
    );
INSERT INTO dependencies VALUES(8,6,0,0);
INSERT INTO dependencies VALUES(8,7,1,0);
CREATE TABLE former_ids (id INTEGER PRIMARY KEY, job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE);
INSERT INTO former_ids VALUES(1,1);
CREATE TABLE writers (lock INTEGER PRIMARY KEY);
INSERT INTO writers VALUES(43324175932002);
DELETE FROM sqlite_sequence;
INSERT INTO sqlite_sequence VALUES('jobs',9);
CREATE INDEX by_id ON jobs (id, state, kind);
CREATE INDEX by_sweep ON jobs (sweep, state, line) WHERE sweep IS NOT NULL;
CREATE INDEX live ON jobs (owner, kind, held) WHERE state != 'ended' AND kind != 'line';
CREATE INDEX ready ON jobs (owner, shape, promoted DESC, id)
        WHERE kind = 'job' AND state = 'waiting' AND held IS NULL AND blockers = 0 AND begins IS NULL;
CREATE INDEX running ON jobs (run) WHERE run IS NOT NULL;
CREATE INDEX by_begin ON jobs (begins) WHERE begins IS NOT NULL;
CREATE INDEX by_expiry ON jobs (expires) WHERE expires IS NOT NULL;
CREATE INDEX by_end ON jobs (ended) WHERE ended IS NOT NULL;
CREATE INDEX by_environment ON payloads (environment);
CREATE TRIGGER erase_environment AFTER DELETE ON payloads
        WHEN NOT EXISTS (SELECT 1 FROM payloads WHERE environment = old.environment)
        BEGIN DELETE FROM environments WHERE digest = old.environment; END;
CREATE INDEX by_target ON dependencies (on_id);
CREATE INDEX due ON dependencies (on_id) WHERE due;
CREATE INDEX by_job ON former_ids (job);
COMMIT;
PRAGMA user_version = 1;
