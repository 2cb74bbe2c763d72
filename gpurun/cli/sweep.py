"""Starting a sweep, and showing its progress."""

import math
import os
import shlex
import signal
from functools import partial

import click

from gpurun.agent import display, options, redaction
from gpurun.agent.command import Command
from gpurun.background import job_logs, lines
from gpurun.background.detach import detach
from gpurun.background.lines import Line
from gpurun.background.sweep import Sweep
from gpurun.client import foreground
from gpurun.host import system
from gpurun.model.request import Request
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.text import counted, printable, shorten
from gpurun.units import format_duration

_MAX_FAILURES_SHOWN = 10
_FIRST_REPORT_DELAY = 5.0  # These two are for the plain progress lines, where no bar can be drawn.
_REPORT_INTERVAL = 300.0
_BAR_WIDTH = 20


def main(job: Command, asked: LeaseRequest, settings: options.Layer, retype: display.Retype) -> int:
    """Run, detach or preview a sweep whose template is `job`. Returns the exit status."""
    setting = partial(options.value, settings)
    source, output = setting("each_line"), setting("output")
    all_lines = lines.read(source, job.words)
    foreground.preview(asked, retype)  # This refuses an impossible request before any file is made.
    if setting("dry_run"):
        _show_commands(all_lines, job)
        return 0

    folder = job_logs.new_name()
    job_logs.make_folder(os.path.dirname(folder))

    def run(for_each_line: LeaseRequest, output_fd: int) -> int:
        job_logs.make_folder(folder)
        sweep = Sweep(all_lines, job, for_each_line, setting("max_parallel"), folder)
        with _Display(output_fd, asked.quiet) as observer:
            sweep.run(observer)
        return _conclude(sweep, asked.quiet, retype)

    def run_detached(granted: Granted, *_: object) -> int:
        return run(asked._replace(request=asked.request.requeued()._replace(sweep=granted.id)), 1)

    if setting("detach"):
        request = _request_for_sweep(asked.request, len(all_lines), source)
        display.announce_detached(detach(asked._replace(request=request), run_detached, output, retype), asked.quiet)
        return 0
    return run(asked, job_logs.open_log(output) if output else 1)


def _show_commands(all_lines: list[Line], template: Command) -> None:
    click.echo(f"Would run {counted(len(all_lines), 'job')}:")
    for line in all_lines:
        click.echo(f"  [{line.number}] {printable(shlex.join(lines.words(line, template.words)))}")


def _request_for_sweep(for_each_line: Request, count: int, source: str) -> Request:
    """The request of a detached sweep itself. It takes no GPU, but gives the sweep an id to wait for or cancel."""
    subject = for_each_line.command or redaction.redacted(os.path.basename(source))
    summary = f"sweep of {counted(count, 'line')}: {subject}"
    return Request(gpus=0, wait=True, after=for_each_line.after, name=for_each_line.name, command=summary)


def _conclude(sweep: Sweep, quiet: bool, retype: display.Retype) -> int:
    """Report how the sweep ended, and return its exit status. If a signal stopped it, die of that signal."""
    if sweep.error:
        display.say(str(sweep.error))
    if not sweep.unfinished():
        if not quiet:
            display.say(f"{_totals(sweep)}. The logs are in {printable(sweep.folder)}")
        return 0
    display.say(_failure_report(sweep, retype("--each-line", sweep.save_unfinished())))
    if sweep.signal is not None:
        signal.signal(sweep.signal, signal.SIG_DFL)
        signal.raise_signal(sweep.signal)
    return sweep.error.status if sweep.error else 1


def _failure_report(sweep: Sweep, retry_command: str) -> str:
    not_run = f", {len(sweep.pending)} not run" if sweep.pending else ""
    report = [f"{_totals(sweep)}{not_run}."]
    for line, outcome in sorted(sweep.failed.items())[:_MAX_FAILURES_SHOWN]:
        report.append(f"  line {line.number} ({outcome}): {shorten(printable(line.text), 100)}")
    if len(sweep.failed) > _MAX_FAILURES_SHOWN:
        report.append(f"  and {len(sweep.failed) - _MAX_FAILURES_SHOWN} more")
    report.append(f"Each line's log is in {printable(sweep.folder)}")
    report.append(f"To run what did not succeed: {retry_command}")
    return "\n".join(report)


def _totals(sweep: Sweep) -> str:
    return f"{sweep.succeeded} of {counted(sweep.total, 'line')} done, {len(sweep.failed)} failed"


def _activity(sweep: Sweep) -> str:
    """What the sweep is doing now, such as `2 running, 5m left`, or why it waits."""
    if not sweep.running:
        for attempt in sweep.attempts:
            if attempt.job.queued:
                return f"waiting: {attempt.job.queued.reason}"
    text = f"{len(sweep.running)} running"
    time_left = sweep.time_left()
    if time_left is not None:
        text += f", {format_duration(round(time_left))} left"
    return text


class _Display:
    """Shows a sweep's labelled output, with a progress bar on a terminal and a plain line now and then elsewhere."""

    def __init__(self, output_fd: int, quiet: bool) -> None:
        self._output_fd = output_fd
        self._quiet = quiet
        self._screen = display.OwnStderr()
        self._drawn = False
        self._write_failed = False
        self._next_report = system.now() + _FIRST_REPORT_DELAY

    def __enter__(self) -> "_Display":
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def output(self, line: Line, text: bytes) -> None:
        self._clear()
        try:
            display.write_all(self._output_fd, b"[%d] %s\n" % (line.number, text))
        except OSError as error:
            if not self._write_failed:
                display.say(f"cannot write the sweep's output: {error.strerror}. Each line still has its own log.")
            self._write_failed = True

    def event(self, text: str) -> None:
        self._clear()
        display.say(text)

    def progress(self, sweep: Sweep) -> None:
        if self._quiet:
            return
        if self._screen.is_watched():
            display.redraw(self._screen, _bar(sweep))
            self._drawn = True
        elif system.now() >= self._next_report:
            self.event(f"{_totals(sweep)}, {_activity(sweep)}.")
            self._next_report = system.now() + _REPORT_INTERVAL

    def _clear(self) -> None:
        if self._drawn:
            display.redraw(self._screen, "")
            self._drawn = False


def _bar(sweep: Sweep) -> str:
    done = _BAR_WIDTH * sweep.succeeded // sweep.total
    failed = math.ceil(_BAR_WIDTH * len(sweep.failed) / sweep.total)  # Rounded up, so that even one failure shows.
    bar = ("#" * done + "x" * failed).ljust(_BAR_WIDTH, ".")[:_BAR_WIDTH]
    return f"[{bar}] {sweep.succeeded}/{sweep.total} done, {len(sweep.failed)} failed, {_activity(sweep)}"
