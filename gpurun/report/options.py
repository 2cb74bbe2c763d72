"""A request as the options that would make it."""

import time
from collections.abc import Mapping

from gpurun.host import system
from gpurun.model import signals
from gpurun.model.handling import Handling
from gpurun.model.hooks import Hooks
from gpurun.model.request import PRIORITIES, Request
from gpurun.units import format_duration, format_size

PRIORITY_NAMES = {level: name for name, level in PRIORITIES.items()}


def of_request(request: Request) -> list[str]:
    """The options that differ from gpurun's own defaults."""
    count = "all" if request.gpus is None else request.gpus
    values = {
        "--no-gpu": request.no_gpu,
        "-g": None if request.devices or count == 1 else count,
        "--devices": ",".join(request.devices),
        "-s": not request.exclusive and not request.booked,
        "-f": "/".join(map(str, request.fraction or ())),
        "-m": format_size(request.memory) if request.memory else None,
        "--among": ",".join(request.among),
        "--prefer": ",".join(request.prefer),
        "--pool": request.pool,
        "--gpu-model": request.model,
        "--min-gpu-memory": format_size(request.min_memory) if request.min_memory else None,
        "--drained": request.drained,
        "-t": format_duration(request.time) if request.time else None,
        "--deadline": None if request.deadline is None else _date(request.deadline),
        "--priority": PRIORITY_NAMES.get(request.priority) if request.priority else None,
        "--preemptible": request.preemptible,
        "--signal": _signal(request),
        "--requeue": request.requeue,
        "--suspendable": request.suspendable,
        "--after": ",".join(map(str, request.after)),
        "--after-any": ",".join(map(str, request.after_any)),
        "--kill-leftovers": request.kill_leftovers,
        "--bind-cpus": request.bind_cpus,
        "--ids": request.ids,
        "--no-port": request.no_port,
    }
    return _words(values)


def of_handling(handling: Handling) -> list[str]:
    values = {
        "--retries": handling.retries,
        "--max-parallel": handling.max_parallel,
        "--max-failures": handling.max_failures,
    }
    return _words(values)


def of_hooks(hooks: Hooks) -> list[str]:
    """The URLs are secrets, and people paste this output into bug reports."""
    events = ",".join(hooks.notify_on) if hooks.notify_on != Hooks().notify_on else None
    return _words({"--on-end": hooks.on_end, "--notify": "***" if hooks.urls else None, "--notify-on": events})


def _words(values: Mapping[str, object]) -> list[str]:
    words = []
    for flag, value in values.items():
        if value is True:
            words.append(flag)
        elif value:
            words += [flag, str(value)]
    return words


def _signal(request: Request) -> str | None:
    name = signals.NAMES.get(request.signal or 0)
    return f"{name}@{format_duration(request.signal_lead)}" if name and request.signal_lead else name


def _date(boot_time: float) -> str | None:
    """Any user can write a ticket, so the time may be out of range."""
    try:
        return time.strftime("%Y-%m-%dT%H:%M", time.localtime(boot_time + system.epoch()))
    except (OverflowError, OSError, ValueError):
        return None
