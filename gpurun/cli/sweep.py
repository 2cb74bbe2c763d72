"""Starting a sweep, and showing its progress."""

import os
import shlex
import signal

import click

from gpurun.agent import options, redaction
from gpurun.background import job_logs, lines
from gpurun.background.detach import detach
from gpurun.background.lines import Line
from gpurun.background.sweep import Sweep
from gpurun.client import display, foreground
from gpurun.client.command import Command
from gpurun.host import system
from gpurun.model.request import Request
from gpurun.protocol.channel import Channel
from gpurun.protocol.messages import Granted, LeaseRequest
from gpurun.text import counted, printable, shorten
from gpurun.units import format_duration

_SHOWN = 10
_PLAIN_EVERY = 300.0


def main(job: Command, ask: LeaseRequest, keeper: Channel, settings: options.Layer, retype: display.Retype) -> int:
    source, output = options.value(settings, "each_line"), options.value(settings, "output")
    todo = lines.read(source, job.words)
    foreground.preview(ask, keeper, retype)  # Refuses what can never be granted, before anything is left behind.
    if options.value(settings, "dry_run"):
        click.echo(f"Would run {counted(len(todo), 'job')}:")
        for line in todo:
            click.echo(f"  [{line.number}] {printable(shlex.join(lines.words(line, job.words)))}")
        return 0

    folder = job_logs.new_name()
    job_logs.make_folder(os.path.dirname(folder))

    def run(each: LeaseRequest, out: int) -> int:
        job_logs.make_folder(folder)
        sweep = Sweep(todo, job, each, options.value(settings, "max_parallel"), folder)
        with _Audience(out, ask.quiet) as audience:
            sweep.run(audience)
        return _conclude(sweep, ask.quiet, retype)

    if not options.value(settings, "detach"):
        return run(ask, job_logs.open_log(output) if output else 1)

    def body(granted: Granted, *_: object) -> int:
        return run(ask._replace(request=ask.request.requeued()._replace(sweep=granted.id)), 1)

    request = ask.request
    summary = (
        f"sweep of {counted(len(todo), 'line')}: {request.command or redaction.redacted(os.path.basename(source))}"
    )
    whole = Request(gpus=0, wait=True, after=request.after, name=request.name, command=summary)
    return display.announce(ask, detach(ask._replace(request=whole), body, output, retype))


def _conclude(sweep: Sweep, quiet: bool, retype: display.Retype) -> int:
    if sweep.error:
        display.say(str(sweep.error))
    if not sweep.unfinished():
        if not quiet:
            display.say(f"{_tally(sweep)}. The logs are in {printable(sweep.folder)}")
        return 0
    report = [f"{_tally(sweep)}" + (f", {len(sweep.pending)} not run." if sweep.pending else ".")]
    for line, outcome in sorted(sweep.failed.items())[:_SHOWN]:
        report.append(f"  line {line.number} ({outcome}): {shorten(printable(line.text), 100)}")
    report += [f"  and {len(sweep.failed) - _SHOWN} more"] * (len(sweep.failed) > _SHOWN)
    report.append(f"Each line's log is in {printable(sweep.folder)}")
    report.append(f"To run what did not succeed: {retype('--each-line', sweep.save_unfinished())}")
    display.say("\n".join(report))
    if sweep.signal is not None:
        signal.signal(sweep.signal, signal.SIG_DFL)
        signal.raise_signal(sweep.signal)
    return sweep.error.status if sweep.error else 1


def _tally(sweep: Sweep) -> str:
    return f"{sweep.succeeded} of {counted(sweep.total, 'line')} done, {len(sweep.failed)} failed"


def _outlook(sweep: Sweep) -> str:
    left = sweep.time_left()
    if not sweep.running and (news := next((run.job.news for run in sweep.runs if run.job.news), None)):
        return f"waiting: {news.reason}"
    return f"{len(sweep.running)} running" + ("" if left is None else f", {format_duration(round(left))} left")


class _Audience:
    """Labelled output, under a progress bar on a terminal and with a plain line now and then elsewhere."""

    def __init__(self, out: int, quiet: bool) -> None:
        self._out = out
        self._quiet = quiet
        self._drawn = self._complained = False
        self._next = system.now() + 5

    def __enter__(self) -> "_Audience":
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def output(self, line: Line, text: bytes) -> None:
        self._clear()
        data = b"[%d] %s\n" % (line.number, text)
        try:
            while data:
                data = data[os.write(self._out, data) :]
        except OSError as error:
            if not self._complained:
                display.say(f"cannot write the sweep's output: {error.strerror}. Each line still has its own log.")
            self._complained = True

    def event(self, text: str) -> None:
        self._clear()
        display.say(text)

    def progress(self, sweep: Sweep) -> None:
        if self._quiet:
            return
        if display.is_watched():
            display.redraw(_bar(sweep))
            self._drawn = True
        elif system.now() >= self._next:
            self.event(f"{_tally(sweep)}, {_outlook(sweep)}.")
            self._next = system.now() + _PLAIN_EVERY

    def _clear(self) -> None:
        if self._drawn:
            display.redraw("")
            self._drawn = False


def _bar(sweep: Sweep, width: int = 20) -> str:
    done = width * sweep.succeeded // sweep.total
    failed = min(-(-width * len(sweep.failed) // sweep.total), width - done)
    bar = ("#" * done + "x" * failed).ljust(width, ".")
    return f"[{bar}] {sweep.succeeded}/{sweep.total} done, {len(sweep.failed)} failed, {_outlook(sweep)}"
