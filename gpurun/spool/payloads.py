"""Storing and erasing what jobs run. Environments hold secrets, so they are kept no longer than they are needed."""

import hashlib
import time

from gpurun import codec
from gpurun.spool.database import Spool
from gpurun.spool.rows import Environment, Payload, Program, as_json

KEPT_FOR = 7 * 86400.0  # After a job has ended without success.


def store(spool: Spool, key: int, payload: Payload) -> None:
    environment = as_json(payload.environment)
    digest = hashlib.sha256(environment.encode()).hexdigest()
    spool.execute("INSERT OR IGNORE INTO environments VALUES (?, ?)", digest, environment)
    spool.execute("INSERT INTO payloads VALUES (?, ?, ?, ?)", key, digest, as_json(payload.program), payload.lines)


def load(spool: Spool, key: int) -> Payload | None:
    query = "SELECT program_json, json, lines FROM payloads JOIN environments ON digest = environment WHERE job = ?"
    for program, environment, lines in spool.execute(query, key):
        return Payload(
            codec.build(Program, codec.parse(program.encode())),
            codec.build(Environment, codec.parse(environment.encode())),
            lines,
        )
    return None


def replace_program(spool: Spool, key: int, program: Program) -> None:
    spool.execute("UPDATE payloads SET program_json = ? WHERE job = ?", as_json(program), key)


def erase(spool: Spool, key: int) -> None:
    """The environment goes too, unless another job has it."""
    spool.execute("DELETE FROM payloads WHERE job = ?", key)


def forget_old_jobs(spool: Spool) -> None:
    """Delete the jobs and sweeps that ended long ago, with all that belongs to them."""
    old = "FROM jobs WHERE ended < ? AND kind != 'line'"
    if spool.value(f"SELECT 1 {old} LIMIT 1", before := time.time() - KEPT_FOR):
        with spool.transaction():
            spool.execute(f"DELETE {old}", before)
