"""gpurun's options, and how the command line, the environment and [defaults] combine into one request."""

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpurun import units
from gpurun.config import files
from gpurun.config.files import Config
from gpurun.errors import BadValue, UsageError
from gpurun.host import system
from gpurun.model.request import EXCLUSIVE, PRIORITIES, SHARED, Request
from gpurun.text import printable

LONGEST_TEXT = 200


def count(text: str) -> int:
    if not (number := units.whole(text, 6)):
        raise BadValue("is not a number from 1 up", "2")
    return number


def gpu_count(text: str) -> int | None:
    if re.fullmatch(r"0|[0-9]+([,-] ?[0-9]+)+|[0-9]+,|(GPU|MIG)-\S+", text):
        named = text.replace(" ", "")
        if re.fullmatch(r"[0-9]{1,9}-[0-9]{1,9}", named):
            named = "-".join(sorted(named.split("-"), key=int))
        raise BadValue("is not a number of GPUs; to name GPUs, use --devices", f"--devices {named}")
    if re.fullmatch(r"0?\.[0-9]+|[0-9]+/[0-9]+|[0-9.]+%", text):
        raise BadValue("is not a whole number; to book part of a GPU, use -f", f"-f {text}")
    return None if text.lower() == "all" else count(text)


def gpu_list(text: str) -> tuple[str, ...]:
    words = tuple(text.replace(",", " ").split())
    if not words or len(text) > 50 * LONGEST_TEXT:
        raise BadValue("is not a list of GPUs", "0,2-3")
    return words


def job_ids(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not 0 < len(words) <= 1000 or None in map(units.whole, words):
        raise BadValue("is not a list of job ids", "41,42")
    return tuple(map(int, words))


def label(text: str) -> str:
    if len(text) > LONGEST_TEXT:
        raise BadValue(f"is longer than {LONGEST_TEXT} characters", "resnet")
    return text


def _booking(text: str) -> int:
    if (size := units.parse_size(text)) <= 0:
        raise BadValue("must be more than nothing", "10G")
    return size


def _deadline(text: str) -> float:
    when = units.parse_when(text, time.time())
    if when < time.time():
        raise BadValue("is in the past", "24h")
    return when - system.epoch()


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise BadValue(f"is not one of {', '.join(choices)}", choices[0])
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    if text.lower() not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise BadValue("is neither true nor false", "true")
    return text.lower() in ("1", "true", "yes", "on")


class Option(NamedTuple):
    """One of gpurun's options. Without a metavar, it is a switch."""

    flags: str
    metavar: str | None
    parse: Callable[[str], Any]
    help: str

    @property
    def name(self) -> str:
        return self.flags.split()[-1].split("/")[0].lstrip("-").replace("-", "_")

    @property
    def long_flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def spellings(self) -> list[str]:
        return self.flags.replace("/", " ").split()


SECTIONS = {
    "What": (
        Option("-g --gpus", "N|all", gpu_count, "How many GPUs, granted all at once. [default: 1]"),
        Option("-x --exclusive", None, _switch, "Alone on the GPU. [default]"),
        Option("-s --shared", None, _switch, "The least-loaded GPU, beside others if none is idle."),
        Option("-f --fraction", "F", units.parse_fraction, "Share, booking part of each GPU: 1/3, 0.25, 25%."),
        Option("-m --gpu-memory", "SIZE", _booking, "Share, booking this much of each GPU: 10G, 512M."),
        Option("--devices", "LIST", gpu_list, "Exactly these GPUs: 0,2-3 or UUIDs."),
        Option("--among", "LIST", gpu_list, "Choose only among these GPUs."),
        Option("--prefer", "LIST", gpu_list, "Choose these GPUs first, in this order."),
        Option("--pool", "NAME", label, "Choose only in this pool."),
        Option("--gpu-model", "TEXT", label, "Choose only GPUs with TEXT in their name: A100, 1g.10gb."),
        Option("--min-gpu-memory", "SIZE", units.parse_size, "Choose only GPUs with this much memory in all."),
    ),
    "When": (
        Option("-w --wait/--no-wait", None, _switch, "Queue until granted, or exit 75. [default: no-wait]"),
        Option("--wait-timeout", "DURATION", units.parse_duration, "Wait, but no longer than this."),
        Option("-t --time", "DURATION", units.parse_period, "Run limit: 90s, 1h30m, 2d. Short jobs start sooner."),
        Option("--deadline", "WHEN", _deadline, "Should finish by then: 24h, 18:00. Needs --time."),
        Option("--priority", "LEVEL", _one_of("low", "normal", "high"), "low, normal or, where allowed, high."),
        Option("--preemptible", None, _switch, "Use any gap, and give way to other jobs."),
        Option("--after", "ID,...", job_ids, "Start once these jobs have succeeded."),
    ),
    "How": (
        Option("-n --name", "TEXT", label, "A label for listings."),
        Option("-d --detach", None, _switch, "Queue in the background, and print the job's id."),
        Option("-o --output", "FILE", str, "Append a detached job's or a sweep's output to FILE."),
        Option("--each-line", "FILE|-", str, "One job per line. {} in COMMAND becomes the line."),
        Option("--max-parallel", "N", count, "Run at most N lines at once."),
        Option("--kill-leftovers", None, _switch, "End the job's other processes when COMMAND exits."),
        Option("--bind-cpus", None, _switch, "Pin to the GPUs' share of the cores near them."),
        Option("--slurm", None, _switch, "Run through Slurm's srun, or sbatch with -d."),
        Option("--nodes", "N", count, "With --slurm: run once on each of N nodes."),
        Option("--ids", "index|uuid", _one_of("uuid", "index"), "The mask's form. [default: indices where safe]"),
        Option("--no-port", None, _switch, "Give torchrun and other launchers no port of the job's own."),
        Option("--dry-run", None, _switch, "Say what would happen."),
        Option("-q --quiet", None, _switch, "Say only what went wrong."),
        Option("-v --verbose", None, _switch, "Say more."),
    ),
}
OPTIONS = {option.name: option for section in SECTIONS.values() for option in section}
# These would apply again to every gpurun that the job itself calls, and make no sense as a habit.
_COMMAND_LINE_ONLY = ("each_line",)
# Defaults that mean nothing to a process that takes a lease for itself.
_FOR_COMMANDS = ("detach", "output", "max_parallel", "kill_leftovers", "bind_cpus", "slurm", "nodes")
# Within a group, the first layer that sets anything hides the layers below it.
_GROUPS = (("exclusive", "shared", "fraction", "gpu_memory"), ("gpus", "devices"), ("quiet", "verbose"))
_IMPLY_WAIT = ("detach", "each_line", "after", "deadline", "wait_timeout")


class Setting(NamedTuple):
    value: Any
    text: str
    source: str  # How to name it in a message.
    rank: int  # 0 the command line, 1 the environment, 2 and 3 the files.


Layer = dict[str, Setting]


def from_command_line(given: Mapping[str, Any], retype: Callable[..., str]) -> Layer:
    """Parse the typed values. If any is bad, the error offers a command line with all of them corrected."""
    layer: Layer = {}
    bad_values: dict[str, BadValue] = {}
    for name, text in given.items():
        try:
            layer[name] = Setting(OPTIONS[name].parse(str(text)), str(text), OPTIONS[name].long_flag, 0)
        except BadValue as bad:
            bad_values[name] = bad
    if not bad_values:
        return layer
    lines, first, second = [], [], []
    for name, error in bad_values.items():
        lines.append(f"{OPTIONS[name].long_flag} {printable(given[name][:60]) or repr('')} {error.problem}.")
        first += _correction(OPTIONS[name], error.example)
        second += _correction(OPTIONS[name], error.other or error.example)
    lines.append(f"For example: {retype(*first, instead=bad_values)}")
    if second != first:
        lines.append(f"Or: {retype(*second, instead=bad_values)}")
    raise UsageError("\n".join(lines))


def _correction(option: Option, example: str) -> list[str]:
    """A flag and a value that it accepts. An example that starts with a flag belongs to that option."""
    if example.startswith("-"):
        flag, _, example = example.partition(" ")
        option = option_for(flag) or option
    try:
        option.parse(example)
    except BadValue as bad:  # `-t 0` lacks a unit, but `-t 0m` would be refused too.
        example = bad.example
    return [option.spellings[0], example]


def option_for(flag: str) -> Option | None:
    return next((option for option in OPTIONS.values() if flag in option.spellings), None)


def conflicting(name: str) -> tuple[str, ...]:
    """The options that set the same thing as this one, itself included."""
    return next((group for group in _GROUPS if name in group), (name,))


def from_environment() -> Layer:
    layer = {}
    for name, option in OPTIONS.items():
        variable = f"GPURUN_{name.upper()}"
        if (text := os.environ.get(variable, "").strip()) and name not in _COMMAND_LINE_ONLY:
            try:
                layer[name] = Setting(option.parse(text), text, variable, 1)
            except BadValue as bad:
                example = bad.example if bad.example[0] == "-" else f"{variable}={bad.example}"
                raise UsageError(f"{variable}={printable(text[:60])} {bad.problem}.\nFor example: {example}") from None
    return layer


def from_files(config: Config, rank: int) -> Layer:
    return merged([_from_file(path, defaults, rank) for path, defaults in reversed(list(config.defaults.items()))])


def _from_file(path: str, defaults: Mapping[str, Any], rank: int) -> Layer:
    from gpurun.config import schema

    layer = {}
    for key, value in defaults.items():
        name = key.replace("-", "_")
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
        if name == "no_wait" and isinstance(value, bool):
            name, text = "wait", str(not value)
        schema.check_key(path, "defaults", name, OPTIONS.keys() - _COMMAND_LINE_ONLY)
        try:
            layer[name] = Setting(
                OPTIONS[name].parse(text), text.lower() if isinstance(value, bool) else text, path, rank
            )
        except BadValue as bad:
            raise schema.wrong_value(path, "defaults", key, value, bad) from None
    return layer


def below_command_line() -> list[Layer]:
    return [from_environment(), from_files(files.personal(), 2), from_files(files.machine(), 3)]


def merged(layers: Sequence[Layer]) -> Layer:
    settings: Layer = {}
    for layer in layers:
        decided = {name for group in _GROUPS if _any_on(settings, group) for name in group}
        settings = {name: setting for name, setting in layer.items() if name not in decided} | settings
    return settings


def _any_on(settings: Layer, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in settings and settings[name].value is not False]


def value(settings: Layer, name: str, default: Any = None) -> Any:
    return settings[name].value if name in settings else default


def request_from(settings: Layer) -> Request:
    def refuse_together(one: str, others: Iterable[str]) -> None:
        if _any_on(settings, [one]) and (clash := _any_on(settings, others)):
            first, second = (_named(name, settings[name]) for name in (one, clash[0]))
            raise UsageError(f"{first} and {second} contradict each other. Leave one out.")

    refuse_together("exclusive", ("shared", "fraction", "gpu_memory"))
    refuse_together("fraction", ("gpu_memory",))
    refuse_together("quiet", ("verbose",))
    if "deadline" in settings and "time" not in settings:
        raise UsageError("--deadline needs --time, to know when the job must start.\nFor example: --deadline 24h -t 2h")
    if "max_parallel" in settings and settings["max_parallel"].rank == 0 and "each_line" not in settings:
        raise UsageError("--max-parallel is for sweeps. Add --each-line FILE, or leave it out.")
    if "output" in settings and settings["output"].rank == 0 and not _any_on(settings, ("detach", "each_line")):
        raise UsageError("--output is for detached jobs and sweeps. Add -d, or redirect the output with >.")
    if "nodes" in settings and settings["nodes"].rank == 0 and not value(settings, "slurm"):
        raise UsageError("--nodes is for Slurm, as gpurun itself shares one machine. Add --slurm.")

    modes = _any_on(settings, _GROUPS[0])
    wait = _waits(settings)
    return Request(
        gpus=value(settings, "gpus", None if "devices" in settings else 1),
        mode=SHARED if modes and modes != ["exclusive"] else EXCLUSIVE,
        mode_chosen=any(settings[name].rank < 2 for name in modes),
        fraction=value(settings, "fraction"),
        memory=value(settings, "gpu_memory"),
        devices=value(settings, "devices", ()),
        among=value(settings, "among", ()),
        prefer=value(settings, "prefer", ()),
        pool=value(settings, "pool"),
        model=value(settings, "gpu_model"),
        min_memory=value(settings, "min_gpu_memory"),
        wait=wait,
        wait_timeout=value(settings, "wait_timeout") if wait else None,
        time=value(settings, "time"),
        deadline=value(settings, "deadline"),
        priority=PRIORITIES[value(settings, "priority", "normal")],
        preemptible=value(settings, "preemptible", False),
        after=value(settings, "after", ()),
        name=value(settings, "name", ""),
        ids=value(settings, "ids"),
        no_port=value(settings, "no_port", False),
        bind_cpus=value(settings, "bind_cpus", False),
        kill_leftovers=value(settings, "kill_leftovers", False),
    )


def request_for_process(layers: Sequence[Layer]) -> tuple[Request, bool]:
    """For a process that takes a lease for itself: its request, and whether to be quiet."""
    settings = {name: setting for name, setting in merged(layers).items() if name not in _FOR_COMMANDS}
    return request_from(settings), bool(value(settings, "quiet"))


def _waits(settings: Layer) -> bool:
    implying = _any_on(settings, _IMPLY_WAIT)
    said = settings.get("wait")
    if said is None or said.value:
        return bool(said or implying)
    if any(settings[name].rank < said.rank for name in implying):
        return True
    for name in implying:
        if name in ("each_line", "after") or (name == "wait_timeout" and settings[name].rank == said.rank):
            raise UsageError(f"{_named(name, settings[name])} means waiting, so it cannot go with --no-wait.")
    return False


def _named(name: str, setting: Setting) -> str:
    return setting.source if setting.rank < 2 else f"{name} in {setting.source}"
