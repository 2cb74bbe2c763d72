BEGIN TRANSACTION;
CREATE TABLE dependencies (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        on_id INTEGER NOT NULL,
        must_succeed INTEGER NOT NULL,
        due INTEGER NOT NULL,
        PRIMARY KEY (job, on_id)
    );
CREATE TABLE environments (digest TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "environments" VALUES('a53bfbf81ac91d8a64f99622b588042aa78cf1ed10e2f9197ea31fa64375edde','{"variables":["HOME=/home/ann","PATH=/usr/bin:/bin"],"limits":[[0,-1,-1],[1,-1,-1],[2,-1,-1],[3,8388608,-1],[4,0,-1],[5,-1,-1],[6,96345,96345],[7,20000,20000],[8,8388608,8388608],[9,-1,-1],[11,96345,96345],[12,819200,819200],[13,0,0],[14,0,0],[15,-1,-1]],"cpus":[0,1]}');
CREATE TABLE events (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        id INTEGER NOT NULL,
        kind TEXT NOT NULL
    );
INSERT INTO "events" VALUES(2,1,1,'end');
CREATE TABLE former_ids (id INTEGER PRIMARY KEY, job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE);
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
INSERT INTO "jobs" VALUES(1,'job',1,'ended',NULL,244013053262707,'an earlier boot','3359ac5e2fd0c52a','7d72f1342410029f',1,0,'{"wait":true,"name":"done","command":"sh -c ''until [ -e go ]; do sleep 0.05; done; exit 3''","log":"/home/ann/.local/state/gpurun/20270101-043104-7069eb.log"}','{"has_hooks":true,"directory":"/home/ann"}','db73278584b5fe5a',0,0,1.79877786468843579295e+09,NULL,NULL,0,1,0,NULL,1.79877786470753765106e+09,1.79877786554555869099e+09,'exited',3,'',NULL,0,0,0,0,0);
INSERT INTO "jobs" VALUES(2,'job',2,'waiting','owner',244013053262707,'an earlier boot','3359ac5e2fd0c52a','7d72f1342410029f',1,0,'{"wait":true,"name":"held","command":"true","log":"/home/ann/.local/state/gpurun/20270101-043105-89bc8a.log"}','{"has_hooks":true,"directory":"/home/ann"}','db73278584b5fe5a',0,0,1.79877786527858424181e+09,NULL,NULL,0,0,0,NULL,NULL,NULL,NULL,NULL,'',NULL,0,0,0,0,0);
CREATE TABLE payloads (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        environment TEXT NOT NULL,
        program_json TEXT NOT NULL,
        lines BLOB NOT NULL
    );
INSERT INTO "payloads" VALUES(1,'a53bfbf81ac91d8a64f99622b588042aa78cf1ed10e2f9197ea31fa64375edde','{"directory":"/home/ann","words":["sh","-c","until [ -e go ]; do sleep 0.05; done; exit 3"],"hooks":{"on_end":"echo \"$GPURUN_JOB_NAME $GPURUN_EXIT_STATUS\" >>ended"}}',X'');
INSERT INTO "payloads" VALUES(2,'a53bfbf81ac91d8a64f99622b588042aa78cf1ed10e2f9197ea31fa64375edde','{"directory":"/home/ann","words":["true"],"hooks":{"on_end":"echo \"$GPURUN_JOB_NAME $GPURUN_EXIT_STATUS\" >>ended","urls":["json://127.0.0.1:9/topic"],"notify_on":["fail"]}}',X'');
CREATE TABLE writers (lock INTEGER PRIMARY KEY);
INSERT INTO "writers" VALUES(244013053262707);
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
CREATE INDEX events_by_job ON events (job);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',2);
INSERT INTO "sqlite_sequence" VALUES('events',2);
COMMIT;
PRAGMA user_version = 2;
