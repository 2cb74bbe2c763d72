"""Commands that steer background jobs and sweeps."""

import os
from collections.abc import Sequence
from typing import Any

import click

from gpurun.agent import options
from gpurun.background import editing, steering, targets
from gpurun.background.editing import Editor
from gpurun.background.steering import Steering
from gpurun.cli import job_options
from gpurun.cli.commands import params
from gpurun.cli.commands import selection as select
from gpurun.cli.common import say
from gpurun.client import revival
from gpurun.client.mode import open_queue
from gpurun.control import reserving, suspending
from gpurun.control.queue import Queue
from gpurun.control.selecting import Selection
from gpurun.errors import UsageError
from gpurun.ledger import reservations
from gpurun.model import listing as holds
from gpurun.model.ticket import DEPENDENCY
from gpurun.spool import dependencies, queries
from gpurun.spool.rows import ENDED, SWEEP, Row
from gpurun.text import counted, job_list, printable, shorten

_HERE = click.option("--here", is_flag=True, help="Run jobs here that were queued in another container or allocation.")


def _job_options(command: click.Command) -> click.Command:
    """Add those of gpurun's options that can be changed. -n names the job, since --name selects jobs."""
    for name in editing.EDITABLE:
        option = options.OPTIONS[name]
        option = option._replace(help=option.help.partition(" [default")[0].replace("With -d, do", "Do"))
        command.params.append(job_options.parameter(option._replace(flags="-n --rename") if name == "name" else option))
    command.params.sort(key=lambda param: param.name in (*editing.EDITABLE, "rename"))
    return command


def _settings(values: dict[str, Any]) -> options.Layer:
    context = click.get_current_context()
    return job_options.typed(context, values, lambda *words, instead: " ".join(words), renamed={"rename": "name"})


def _without_ids(selection: Selection, job_ids: Sequence[int]) -> Selection:
    return selection._replace(ids=tuple(job_id for job_id in selection.ids if job_id not in job_ids))


def _report(
    selection: Selection, rows: Sequence[Row], done: Sequence[Row], what: str, others: Sequence[int] = ()
) -> None:
    """Say which rows the command has changed. It fails if a job that was named by its id had started."""
    if done or others:
        say(f"{job_list([*(row.id for row in done), *others])} {what}.")
    elif not selection.ids:
        say("no waiting job matches.")
    if started := {row.id for row in rows if row.id in selection.ids} - {row.id for row in done}:
        raise UsageError(
            f"{job_list(started)} had already started.\nFor a running job, see gpuctl cancel and gpuctl extend."
        )


@click.command(epilog=select.HELP)
@select.jobs()
@params.reason
def hold(selection: Selection, reason: str) -> None:
    """Keep waiting background jobs from starting.

    A sweep's running lines go on, and no more start. To undo it, use gpuctl release. Root, and in enforced mode
    operators, may hold other users' jobs, which only an administrator can then release.
    """
    queue = open_queue(lenient=True, create=False)
    own, others = steering.open_own(queue), targets.others_listings(queue.machine, selection)
    rows = targets.live_rows(own, queue.machine, _without_ids(selection, others), "hold")
    if others:
        queue.order(others, holds.HOLD, reason)
    held = own.hold(rows) if own else []
    if newly_held := [row.id for row in held if not row.held]:
        queue.record_own(newly_held, holds.HOLD, reason)
    running = {ticket.id for ticket in queue.machine.scan().holders}.intersection(others) if others else set()
    _report(selection, rows, held, "held", [job_id for job_id in others if job_id not in running])
    if running:
        say(f"{job_list(running)} had already started. A hold only keeps a running job from being started again.")
    if foreground := targets.foreground_waiters(queue.machine, selection):
        say(
            f"{job_list(foreground)} cannot be held, because only background jobs can. "
            f"To remove from the queue: gpuctl cancel {' '.join(map(str, foreground))}"
        )


@click.command(epilog=select.HELP)
@select.jobs(required=False)
@click.option("--rebooted", is_flag=True, help="Release only the jobs that a reboot has held.")
@_HERE
@params.reason
def release(selection: Selection, rebooted: bool, here: bool, reason: str) -> None:
    """Let held jobs start and suspended jobs resume, or end reservations.

    An id may be a reservation's. With no arguments, this ends all the reservations that you have made for yourself.
    """
    queue = open_queue(create=False)
    if rebooted and not selection.ids and not selection.searches:
        selection = selection._replace(everything=True)
    if not selection.ids and not selection.searches:
        reserved = [reservation.id for reservation in reserving.own_reservations(queue.machine)]
        if not reserved:
            raise UsageError(
                "you hold no reservation for yourself.\n"
                "For one that is for others, give its id. To release your held jobs: gpuctl release --all"
            )
    else:
        reserved = [job_id for job_id in selection.ids if queue.machine.folder.has(f"{job_id}.{reservations.SUFFIX}")]
        selection = _without_ids(selection, reserved)
        resumed = [] if rebooted else _release_suspended(queue, selection, reason)
        selection = _without_ids(selection, resumed)
        if selection.ids or selection.searches:
            released = _release_held(queue, selection, rebooted, here, reason)
            if released or not resumed:
                say(f"{job_list(released)} released." if released else "no held job matches.")
    if reserved:
        queue.release(reserved, reason)
        say(f"reservation {', '.join(map(str, reserved))} released.")


def _release_suspended(queue: Queue, selection: Selection, reason: str) -> list[int]:
    """Returns the ids of the selected jobs that are suspended. Of those that are not named, only the held ones."""
    revival.revive_keeper(queue.machine, queue.machine.scan())
    job_ids = []
    for ticket in suspending.suspended(queue.machine, selection):
        held_by = ticket.suspension.held_by if ticket.suspension else None
        if ticket.id in selection.ids or held_by is not None:
            say(f"job {ticket.id} {queue.set_suspended(ticket.id, False, reason)}.")
            job_ids.append(ticket.id)
    return job_ids


def _release_held(queue: Queue, selection: Selection, rebooted: bool, here: bool, reason: str) -> list[int]:
    own, others = steering.open_own(queue), targets.others_listings(queue.machine, selection)
    rows = targets.live_rows(own, queue.machine, _without_ids(selection, others), "release")
    rows = [row for row in rows if row.held and (row.held == holds.REBOOT or not rebooted)]
    ordered = [row.id for row in rows if row.held == holds.BY_OPERATOR and row.id in selection.ids]
    others = [job_id for job_id, listing in queue.machine.backlog.find_all(set(others)).items() if listing.order]
    if others or ordered:
        queue.order([*others, *ordered], None, reason)
    rows = [row for row in rows if row.held != holds.BY_OPERATOR]
    if own:
        rows = _runnable_here(own, selection, rows, here)
        if rows:
            queue.record_own([row.id for row in rows], None, reason)
        own.release(rows, here=here)
    return [*(row.id for row in rows), *others, *ordered]


def _runnable_here(own: Steering, selection: Selection, rows: Sequence[Row], here: bool) -> list[Row]:
    """The rows without those from another container or allocation. It is an error to have named one of those."""
    elsewhere = [row for row in rows if not here and own.is_elsewhere(row)]
    if any(row.id in selection.ids for row in elsewhere):
        raise UsageError(steering.elsewhere(elsewhere))
    if elsewhere:
        say(steering.elsewhere(elsewhere))
    return [row for row in rows if here or not own.is_elsewhere(row)]


@click.command(epilog=select.HELP)
@select.jobs(by_user=False)
def promote(selection: Selection) -> None:
    """Move waiting background jobs to the front of your own.

    They never pass another user's job.
    """
    queue = open_queue(lenient=True, create=False)
    own = steering.open_own(queue)
    rows = targets.live_rows(own, queue.machine, selection, "promote")
    waiting = [row for row in rows if editing.is_editable(row)]
    if own and waiting:
        own.promote(waiting)
    _report(selection, rows, waiting, "moved to the front of your jobs")


@_job_options
@click.command(epilog=select.HELP)
@select.jobs(by_user=False)
def edit(selection: Selection, **values: Any) -> None:
    """Change the options of waiting background jobs.

    They keep their place. An option replaces its old value, as --after does the old list. For a sweep, the change
    applies to the lines that have not started.
    """
    settings, queue = _settings(values), open_queue(create=False)
    if not settings:
        raise UsageError("there is no option to change.\nFor example: gpuctl edit 41 -t 8h")
    own = steering.open_own(queue)
    rows = targets.live_rows(own, queue.machine, selection, "edit")
    edited = Editor(own, settings, say).edit([row for row in rows if editing.is_editable(row)]) if own else []
    _report(selection, rows, edited, "changed")


@_job_options
@click.command(epilog=select.HELP)
@select.jobs(by_user=False)
@click.option(
    "--dependents/--no-dependents",
    default=None,
    help="Whether to bring back the jobs that were cancelled for depending on these. [default: ask]",
)
@click.option("--dry-run", is_flag=True, help="List the jobs that would be retried, and change nothing.")
@_HERE
def retry(selection: Selection, dependents: bool | None, dry_run: bool, here: bool, **values: Any) -> None:
    """Run background jobs again that did not succeed.

    Each runs in its own directory and environment, with its options and any that you add. The new ids are printed. Of a
    sweep, only the lines that failed or did not run are run.
    """
    settings, queue = _settings(values), open_queue(create=False)
    own = steering.open_own(queue)
    rows = targets.rows_to_retry(own, queue.machine, selection, say)
    if own and rows:
        editor = Editor(own, settings, say)
        rows = editor.without_failed_dependencies(_runnable_here(own, selection, rows, here), selection.ids)
        cancelled = _cancelled_dependents(own, editor, rows, here)
        if dry_run:
            for row in (*rows, *(cancelled if dependents else ())):
                click.echo(f"Would retry job {row.id}: {_title(row)}{_lines_to_retry(own, row)}")
        else:
            _retry(editor, rows, cancelled, dependents, here)
    if not rows and not selection.ids:
        say("no job that could be retried matches.")


def _cancelled_dependents(own: Steering, editor: Editor, rows: Sequence[Row], here: bool) -> list[Row]:
    """The other jobs that were cancelled for depending on these, and could run once these have succeeded."""
    found = dependencies.dependents(own.spool, rows, f"state = '{ENDED}' AND cause = '{DEPENDENCY}' AND stored")
    found = [row for row in found if here or not own.is_elsewhere(row)]
    keys = {row.key for row in rows}
    return [row for row in editor.without_failed_dependencies([*rows, *found], ()) if row.key not in keys]


def _retry(editor: Editor, rows: Sequence[Row], cancelled: Sequence[Row], dependents: bool | None, here: bool) -> None:
    others = job_list(row.id for row in cancelled)
    if cancelled and dependents is None and os.isatty(0) and os.isatty(2):
        dependents = _confirm(f"{others} had been cancelled for depending on that. Retry as well?")
    old_ids = {row.key: row.id for row in (*rows, *cancelled)}
    for row in editor.retry(rows, here=here, also=cancelled if dependents else ()):
        if os.isatty(2):
            what = "goes on" if row.id == old_ids[row.key] else f"runs again as job {row.id}"
            say(f"job {old_ids[row.key]} {what}: {_title(row)}")
        click.echo(row.id)
    if cancelled and dependents is None:
        say(f"{others} had been cancelled for depending on that. To retry as well: gpuctl retry {others.split()[1]}")


def _title(row: Row) -> str:
    return shorten(printable(row.request.name or row.shown_command), 100)


def _lines_to_retry(own: Steering, row: Row) -> str:
    if row.kind != SWEEP:
        return ""
    counts = queries.counts(own.spool, row.key)
    return f" ({counted(counts.failed + counts.left, 'line')} would run)"


def _confirm(question: str) -> bool:
    try:
        return click.confirm(f"gpuctl: {question}", default=True, err=True)
    except click.Abort:
        raise UsageError("no job was retried.") from None
