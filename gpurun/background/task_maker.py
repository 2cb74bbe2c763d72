"""Turning a row into a supervisor's task, with what the spool has of it and what is only in memory."""

import os
import time
from typing import NamedTuple

from gpurun.background.tasks import Task
from gpurun.errors import UsageError
from gpurun.host import system
from gpurun.model.request import Request
from gpurun.protocol.messages import LeaseRequest
from gpurun.spool import payloads
from gpurun.spool.database import Spool
from gpurun.spool.rows import Payload, Row


class Unstored(NamedTuple):
    """What is lost of a row if its dispatcher dies."""

    payload: Payload | None = None  # With --no-store.
    directory_fd: int | None = None
    log_fd: int | None = None

    def close(self) -> None:
        for fd in (self.directory_fd, self.log_fd):
            if fd is not None:
                os.close(fd)


class TaskMaker:
    """Makes the tasks of one dispatcher."""

    def __init__(self, spool: Spool) -> None:
        self.unstored: dict[int, Unstored] = {}  # By the row's key.
        self._spool = spool

    def forget(self, key: int) -> None:
        self.unstored.pop(key, Unstored()).close()

    def payload_of(self, row: Row) -> Payload:
        payload = self.unstored.get(row.key, Unstored()).payload or payloads.load(self._spool, row.key)
        if payload is None:
            raise UsageError("its command is no longer in the spool.")
        return payload

    def for_job(self, row: Row, wait: bool) -> Task:
        request = row.request._replace(job_id=row.id, wait=wait, will_retry=row.failures < row.handling.retries)
        return self.task(row, row, request, self.payload_of(row))

    def task(self, row: Row, top: Row, request: Request, payload: Payload) -> Task:
        """The task for `row`. `top` is the row itself, or its sweep."""
        handling, unstored = top.handling, self.unstored.get(top.key, Unstored())
        timeout = None if top.expires is None else max(top.expires - time.time(), 0)
        request = request._replace(spooled=True, promoted=top.promoted, wait_timeout=timeout)
        asked = LeaseRequest(request, 0, 0, system.now(), outer_uuids=handling.outer_uuids, dispatcher=os.getpid())
        asked = asked._replace(quiet=handling.quiet, debug=handling.debug)
        program, is_top = payload.program, row.key == top.key
        return Task(
            row.key,
            top.id,
            top.revision,
            asked,
            program.words,
            program.directory,
            payload.environment,
            named_log=is_top and handling.named_log,
            has_hooks=handling.has_hooks,
            directory_fd=unstored.directory_fd,
            log_fd=unstored.log_fd if is_top else None,
        )
