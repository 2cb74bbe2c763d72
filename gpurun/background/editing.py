"""Changing the options of stored jobs: `gpuctl edit`, and `gpuctl retry`, which also runs them again."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpurun.agent import options, redaction
from gpurun.background import conditions, intake, job_logs, publishing
from gpurun.background.steering import Steering
from gpurun.errors import UsageError
from gpurun.hooks import sending
from gpurun.model import listing as holds
from gpurun.model.handling import Handling
from gpurun.model.request import Request
from gpurun.model.ticket import DEPENDENCY
from gpurun.spool import dependencies, payloads, transitions
from gpurun.spool.rows import ENDED, JOB, RUNNING, SWEEP, WAITING, Program, Row

_RETRIES_AT_ONCE = 200
_TURN_FOR_OTHERS = 0.005  # A submission needs the same lock.
_MODE_FIELDS = ("mode", "mode_chosen", "fraction", "memory")
# The options that can be changed, each with the fields of the request that it sets.
_REQUEST_FIELDS = {
    **dict.fromkeys(("gpus", "devices", "no_gpu"), ("gpus", "devices", "no_gpu")),
    **dict.fromkeys(("exclusive", "shared", "fraction", "gpu_memory"), _MODE_FIELDS),
    "time": ("time", "time_is_default"),
    "gpu_model": ("model",),
    "min_gpu_memory": ("min_memory",),
    **{name: (name,) for name in ("among", "prefer", "pool", "wait_timeout", "deadline", "priority")},
    **{name: (name,) for name in ("preemptible", "after", "after_any", "begin", "name", "ids", "no_port")},
    **{name: (name,) for name in ("bind_cpus", "kill_leftovers", "requeue", "suspendable")},
    "signal": ("signal", "signal_lead"),
}
_HANDLING_FIELDS = ("retries", "max_parallel", "max_failures")
EDITABLE = (*_REQUEST_FIELDS, *_HANDLING_FIELDS, *options.HOOKS, "hold")


class Changed(NamedTuple):
    """A row's options after a change."""

    request: Request
    handling: Handling


class Editor:
    """Applies the options in `settings` to rows. Every row is checked before any is changed."""

    def __init__(self, steering: Steering, settings: options.Layer, say: Callable[[str], None]) -> None:
        self._steering = steering
        self._spool = steering.spool
        self._settings = settings
        self._say = say
        self._typed = options.request_fields(settings)
        self._admitted: set[str] = set()
        self._changes_hooks = bool(settings.keys() & options.HOOKS)
        if (hooks := options.hooks_from(settings)) and hooks.urls:
            sending.require_valid(hooks.urls)

    def edit(self, rows: Sequence[Row]) -> list[Row]:
        """Returns the rows that were changed. The others have started."""
        changes = {row.key: self._checked(row) for row in rows}
        with self._steering.changing():
            edited = [row for row in self._steering.current(rows) if is_editable(row)]
            for row in edited:
                self._store(row, changes[row.key])
        self._steering.apply(edited)
        return edited

    def retry(self, rows: Sequence[Row], *, here: bool, also: Sequence[Row] = ()) -> list[Row]:
        """Run these rows again, and the rows `also` with their options unchanged. Returns them with their new ids."""
        steering, spool = self._steering, self._spool
        changes = {row.key: self._checked(row) for row in rows}
        rows = sorted((*rows, *also), key=lambda row: row.key)
        publishing.publish(spool, steering.queue, [row.key for row in rows])  # The history gets them as they ended.
        steering.begin()
        for first in range(0, len(rows), _RETRIES_AT_ONCE):
            batch = rows[first : first + _RETRIES_AT_ONCE]
            with spool.publishing():
                new = {row.key: self._list_again(row, changes.get(row.key)) for row in batch if row.state == ENDED}
                with spool.transaction():
                    for row in steering.current(batch):
                        self._reopen(row, new.get(row.key), changes.get(row.key), here)
            time.sleep(_TURN_FOR_OTHERS if first + _RETRIES_AT_ONCE < len(rows) else 0)
        retried = steering.current(rows)
        steering.apply(retried)
        return retried

    def _list_again(self, row: Row, changed: Changed | None) -> tuple[int, Changed]:
        """The row's new id, and its options with a new log."""
        request, handling = changed or Changed(row.request, row.handling)
        if not handling.named_log or request.log is None:
            request, handling = request._replace(log=f"{job_logs.new_name()}.log"), handling._replace(named_log=False)
            job_logs.create(request.log or "")
        columns = transitions.option_columns(request, handling)
        waiting = row._replace(state=WAITING, started=None, foreground=False, promoted=0, **columns)
        return self._steering.queue.add_listing(publishing.listing_of(self._spool, waiting)), Changed(request, handling)

    def _reopen(self, row: Row, new: tuple[int, Changed] | None, changed: Changed | None, here: bool) -> None:
        spool = self._spool
        if new and row.state == ENDED:
            job_id, changed = new
            transitions.reopen(spool, row, job_id)
        elif row.kind != SWEEP or row.state == ENDED:  # Another command has changed it meanwhile.
            return
        elif row.held and row.held != holds.BY_OPERATOR:
            transitions.release(spool, row)
        if row.kind == SWEEP:
            transitions.reopen_lines(spool, row.key)
        if changed and (new or self._settings):
            self._store(spool.rows("key = ?", row.key)[0], changed)
        self._steering.take_here(spool.rows("key = ?", row.key)[0]._replace(state=row.state), here=here)

    def without_failed_dependencies(self, rows: Sequence[Row], named: Collection[int]) -> list[Row]:
        """The rows without those that would only be cancelled again. It is an error to have `named` one of those."""
        kept = {row.id: row for row in sorted(rows, key=lambda row: row.key)}
        count = None
        while count != len(kept):  # Nearly every job depends only on earlier ones, so one pass drops a whole chain.
            count = len(kept)
            for row in list(kept.values()):
                failed = self._failed_dependency(row, kept)
                if failed and row.id in named:
                    raise UsageError(
                        f"job {row.id} waits for job {failed}, which did not succeed.\n"
                        f"Retry both, or wait only for its end: gpuctl retry {row.id} --after-any {failed}"
                    )
                if failed:
                    del kept[row.id]
        return list(kept.values())

    def _failed_dependency(self, row: Row, retried: Collection[int]) -> int | None:
        if row.cause != DEPENDENCY or "after" in self._settings:
            return None
        for each in dependencies.of(self._spool, row.key):
            if each.must_succeed and each.on_id not in retried and each.on_id not in self._typed.after_any:
                with suppress(conditions.NoSuchJob):
                    result = conditions.result_of(self._spool, self._steering.queue.machine, each.on_id)
                    if result is None or result.succeeded:
                        continue
                return each.on_id
        return None

    def _checked(self, row: Row) -> Changed:
        settings, typed = self._settings, self._typed
        if row.kind == JOB and (names := settings.keys() & {"max_parallel", "max_failures"}):
            raise UsageError(f"{settings[min(names)].source} is for sweeps, and job {row.id} is not one.")
        fields = {field: getattr(typed, field) for name in settings for field in _REQUEST_FIELDS.get(name, ())}
        request = row.request._replace(**fields)
        request = request._replace(name=redaction.redacted(request.name))
        handling = row.handling._replace(
            **{name: settings[name].value for name in _HANDLING_FIELDS if name in settings}
        )
        if self._changes_hooks:
            handling = handling._replace(has_hooks=self._program_with_hooks(row).hooks is not None)
        if request.deadline is not None and request.time is None:
            raise UsageError(f"--deadline needs --time, and job {row.id} has no time limit. Add -t.")
        self._require_no_cycle(row, {*typed.after, *typed.after_any})
        conditions.require_possible(self._spool, self._steering.queue.machine, typed)
        shape = transitions.shape_of(request)
        if shape != row.shape and shape not in self._admitted and row.place == self._steering.context.place:
            intake.require_admissible(request, handling, self._say)
            self._admitted.add(shape)
        return Changed(request, handling)

    def _program_with_hooks(self, row: Row) -> Program:
        payload = payloads.load(self._spool, row.key)
        if payload is None:
            raise UsageError(f"job {row.id} is not stored, so its hooks cannot be changed.\nSubmit it again.")
        hooks = options.hooks_from(self._settings, payload.program.hooks)
        if "notify_on" in self._settings and not (hooks and hooks.urls):
            raise UsageError(f"--notify-on is for messages, and job {row.id} sends none. Add --notify URL.")
        return payload.program._replace(hooks=hooks)

    def _require_no_cycle(self, row: Row, job_ids: set[int]) -> None:
        if job_ids:
            waiting = {row.id, *(each.id for each in dependencies.dependents(self._spool, [row], "state != 'ended'"))}
            if cycle := job_ids & waiting:
                raise UsageError(f"job {row.id} cannot wait for job {min(cycle)}, as neither could ever start.")

    def _store(self, row: Row, changed: Changed) -> None:
        spool, settings, typed = self._spool, self._settings, self._typed
        spool.update(row.key, revision=row.revision + 1, **transitions.option_columns(*changed))
        if self._changes_hooks and (changed.handling.has_hooks or row.handling.has_hooks):
            payloads.replace_program(spool, row.key, self._program_with_hooks(row))
        if "begin" in settings:  # This also clears RETRY_PAUSE, since the new time is the user's.
            spool.update(row.key, begins=transitions.begin_column(typed), detail="")
        if "wait_timeout" in settings and row.state == WAITING:
            spool.update(row.key, expires=transitions.expiry_column(typed))
        if "after_any" in settings:
            dependencies.replace(spool, row.key, typed.after_any, must_succeed=False)
        if "after" in settings:
            dependencies.replace(spool, row.key, typed.after, must_succeed=True)
        if options.value(settings, "hold"):
            transitions.hold(spool, row.key, holds.BY_OWNER)


def is_editable(row: Row) -> bool:
    return row.state == WAITING or (row.state == RUNNING and row.kind == SWEEP)
