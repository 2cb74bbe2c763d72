"""Starting a background job or a sweep from the full client."""

import base64
import os
import re
import shlex
import sys
import zlib
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import click

from gpurun import codec, paths
from gpurun.agent import display, environment, options, redaction, root_connection, submissions
from gpurun.background import job_logs, lines, submit
from gpurun.client import foreground
from gpurun.errors import UsageError
from gpurun.host import daemon, linux
from gpurun.protocol import wire
from gpurun.protocol.messages import LeaseRequest, Queued
from gpurun.protocol.submission import Submission
from gpurun.text import counted, printable

_ROOTS_GPURUN = "/usr/local/bin/gpurun"
_SINCE_THE_FIRST_RELEASE = (
    *("prefer", "no_port", "no_gpu", "after_any", "begin", "hold", "retries", "no_store"),
    *("grid", "columns", "max_failures", "on_end", "notify"),
)


def main(
    typed: Sequence[str], words: Sequence[str], asked: LeaseRequest, settings: options.Layer, retype: display.Retype
) -> int:
    """Submit, run or preview a job or a sweep. Returns the exit status."""
    setting = partial(options.value, settings)
    if paths.is_enforced() and root_connection.protocol_version() < wire.SPOOL_VERSION:
        _run_roots_copy(settings)
    new = submissions.submission(asked, settings, typed, words, environment.inherited(), "/proc/self/cwd")
    if options.is_sweep(settings):
        grid, source = setting("grid", ()), setting("each_line")
        all_lines = lines.read(source, words, grid=grid, columns=setting("columns", False))
        for notice in all_lines.notices:
            display.say(notice)
        for name in ("name", "output"):
            if re.search(r"\{\w*\}", setting(name, "")):
                display.say(f"warning: --{name} is for the whole sweep, so its placeholder is not filled in.")
        request = asked.request.requeued()
        answer = foreground.preview(asked._replace(request=request), retype)  # An impossible request makes no file.
        if setting("dry_run"):
            _show_commands(all_lines)
            if isinstance(answer, Queued) and not answer.evicts:
                click.echo(f"The first would wait, {display.queue_status(answer)}.")
            return 0
        new = _as_sweep(new, all_lines, source)
        del all_lines  # It may be large, and each line's supervisor is forked from this process.
        if not setting("detach"):
            from gpurun.background import foreground_sweep

            output_fd = job_logs.open_log(setting("output"), named=True) if setting("output") else 1
            return foreground_sweep.run(new._replace(hold=False), asked, output_fd, retype)
    fds = [os.open("/proc/self/cwd", linux.O_PATH)] if new.sends_directory else []
    if new.sends_output:
        fds.append(job_logs.open_log(setting("output"), named=True))
    status = submit.send(wire.encode(new._replace(announce=os.isatty(2))), fds)
    return _run_roots_copy(settings) if status is None else status


def _show_commands(all_lines: lines.Lines) -> None:
    template = all_lines.template
    for line in template.setup:
        click.echo(f"Line {line.number} would run before each later job: {printable(line.text)}")
    click.echo(f"Would run {counted(all_lines.count, 'job')}:")
    for line, _ in lines.each(all_lines.data):
        text = lines.label(line, template) if template.setup else shlex.join(lines.words(line, template))
        sys.stdout.write(f"  [{line.number}] {printable(text)}\n")


def _as_sweep(new: Submission, all_lines: lines.Lines, source: str | None) -> Submission:
    subject = new.request.command if new.words else redaction.redacted(os.path.basename(source or ""))
    handling = new.handling._replace(summary=f"sweep of {counted(all_lines.count, 'line')}: {subject}")
    packed = base64.b64encode(zlib.compress(all_lines.data, 1)).decode()
    template = codec.dumps(all_lines.template).decode()
    return new._replace(handling=handling, template=template, lines=packed, total=all_lines.count)


def _run_roots_copy(settings: options.Layer) -> NoReturn:
    """Root's keeper is too old to have a backlog. Its own client runs the job as that version did."""
    newer = [settings[name] for name in _SINCE_THE_FIRST_RELEASE if options.value(settings, name) not in (None, False)]
    if newer:
        raise UsageError(
            f"root's keeper runs an older gpurun, which does not know {', '.join(each.source for each in newer)}.\n"
            "Leave that out, also in your defaults. An administrator can upgrade root's copy with gpuctl install."
        )
    daemon.restore_hidden_signals()
    os.execve(_ROOTS_GPURUN, sys.argv, environment.inherited())
