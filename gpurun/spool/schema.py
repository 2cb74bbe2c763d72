"""The spool's tables. This is a stored format: any change needs a new VERSION, a migration and a fixture.

Times are in seconds since the epoch. Columns of JSON hold named tuples, as `gpurun.codec` writes them.
The `application_id` is random, and tells a copy of a spool from another spool.
"""

VERSION = 2

_FIRST_VERSION = (
    # A row is a job, a sweep, or a line of a sweep. See `rows.Row` for the columns.
    """CREATE TABLE jobs (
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
    )""",
    "CREATE INDEX by_id ON jobs (id, state, kind)",
    "CREATE INDEX by_sweep ON jobs (sweep, state, line) WHERE sweep IS NOT NULL",
    "CREATE INDEX live ON jobs (owner, kind, held) WHERE state != 'ended' AND kind != 'line'",
    """CREATE INDEX ready ON jobs (owner, shape, promoted DESC, id)
        WHERE kind = 'job' AND state = 'waiting' AND held IS NULL AND blockers = 0 AND begins IS NULL""",
    "CREATE INDEX running ON jobs (run) WHERE run IS NOT NULL",
    "CREATE INDEX by_begin ON jobs (begins) WHERE begins IS NOT NULL",
    "CREATE INDEX by_expiry ON jobs (expires) WHERE expires IS NOT NULL",
    "CREATE INDEX by_end ON jobs (ended) WHERE ended IS NOT NULL",
    # What a job or a sweep runs. `lines` is compressed with zlib.
    """CREATE TABLE payloads (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        environment TEXT NOT NULL,
        program_json TEXT NOT NULL,
        lines BLOB NOT NULL
    )""",
    "CREATE INDEX by_environment ON payloads (environment)",
    "CREATE TABLE environments (digest TEXT PRIMARY KEY, json TEXT NOT NULL)",
    """CREATE TRIGGER erase_environment AFTER DELETE ON payloads
        WHEN NOT EXISTS (SELECT 1 FROM payloads WHERE environment = old.environment)
        BEGIN DELETE FROM environments WHERE digest = old.environment; END""",
    # The jobs that `job` still waits for. `due` is false while `on_id` is a live row here, and so need not be polled.
    """CREATE TABLE dependencies (
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        on_id INTEGER NOT NULL,
        must_succeed INTEGER NOT NULL,
        due INTEGER NOT NULL,
        PRIMARY KEY (job, on_id)
    )""",
    "CREATE INDEX by_target ON dependencies (on_id)",
    "CREATE INDEX due ON dependencies (on_id) WHERE due",
    # The ids that a row had before it was retried.
    "CREATE TABLE former_ids (id INTEGER PRIMARY KEY, job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE)",
    "CREATE INDEX by_job ON former_ids (job)",
    # The locks of the processes whose changes may not be in the ledger yet.
    "CREATE TABLE writers (lock INTEGER PRIMARY KEY)",
)
# A dispatcher of version 1 that still runs may write its own version number back, so these can be repeated.
_SECOND_VERSION = (
    # What has happened to rows that have hooks, until a dispatcher has taken it. `id` is the row's at that time.
    """CREATE TABLE IF NOT EXISTS events (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        job INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
        id INTEGER NOT NULL,
        kind TEXT NOT NULL
    )""",
    "CREATE INDEX IF NOT EXISTS events_by_job ON events (job)",
)
# The statements at position N bring a spool from version N to the next.
MIGRATIONS = (_FIRST_VERSION, _SECOND_VERSION)
