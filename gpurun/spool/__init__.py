"""The spool: the private SQLite file in which a user's background jobs and sweeps are stored."""
