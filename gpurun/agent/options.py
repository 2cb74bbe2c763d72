"""gpurun's options, and how the command line, the environment and [defaults] combine into one request.

In order: the parsers of values, the table of options, the layers of settings, and building the request.
"""

import os
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gpurun import units
from gpurun.config import files
from gpurun.config.files import Config
from gpurun.driver.names import has_uuid_prefix
from gpurun.errors import BadValue, ConfigError, UsageError
from gpurun.host import system, users
from gpurun.model import signals
from gpurun.model.hooks import END, FAIL, START, Hooks
from gpurun.model.request import EXCLUSIVE, PRIORITIES, SHARED, Request
from gpurun.text import printable

# The parsers of values. Each takes the text as it was typed, and raises BadValue if it is wrong.

_MAX_LABEL_LENGTH = 200
_MAX_GPU_LIST_LENGTH = 10_000
_MAX_JOB_IDS = 1000
_MAX_HOOK_LENGTH = 10_000
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def count(text: str) -> int:
    """A whole number from 1 up."""
    number = units.whole(text, 6)
    if not number:
        raise BadValue("is not a number from 1 up", "2")
    return number


def gpu_count(text: str) -> int | None:
    """A number of GPUs, or None for `all`. A value that belongs to --devices or -f gets an error that says so."""
    if re.fullmatch(r"0|[0-9]+([,-] ?[0-9]+)+|[0-9]+,", text) or has_uuid_prefix(text):
        devices = text.replace(" ", "")
        if re.fullmatch(r"[0-9]{1,9}-[0-9]{1,9}", devices):
            devices = "-".join(sorted(devices.split("-"), key=int))
        raise BadValue("is not a number of GPUs; to name GPUs, use --devices", f"--devices {devices}")
    if re.fullmatch(r"0?\.[0-9]+|[0-9]+/[0-9]+|[0-9.]+%", text):
        raise BadValue("is not a whole number; to book part of a GPU, use -f", f"-f {text}")
    return None if text.lower() == "all" else count(text)


def gpu_list(text: str) -> tuple[str, ...]:
    """The entries of a list of GPUs. Whether those GPUs exist is checked later."""
    words = tuple(text.replace(",", " ").split())
    if not words or len(text) > _MAX_GPU_LIST_LENGTH:
        raise BadValue("is not a list of GPUs", "0,2-3")
    return words


def label(text: str) -> str:
    """Any text that is short enough for a listing."""
    if len(text) > _MAX_LABEL_LENGTH:
        raise BadValue(f"is longer than {_MAX_LABEL_LENGTH} characters", "resnet")
    return text


def _job_ids(text: str) -> tuple[int, ...]:
    words = text.replace(",", " ").split()
    if not 0 < len(words) <= _MAX_JOB_IDS or any(units.whole(word) is None for word in words):
        raise BadValue("is not a list of job ids", "41,42")
    return tuple(map(int, words))


def _positive_size(text: str) -> int:
    size = units.parse_size(text)
    if size <= 0:
        raise BadValue("must be more than zero", "10G")
    return size


def _deadline(text: str) -> float:
    """A moment in the future, on the boot clock."""
    when = units.parse_when(text, time.time())
    if when < time.time():
        raise BadValue("is in the past", "24h")
    return when - system.epoch()


def _moment(text: str) -> float:
    """A moment on the boot clock. One in the past is the same as now."""
    return units.parse_when(text, time.time()) - system.epoch()


def _signal(text: str) -> tuple[int, float]:
    """A signal's number, and how many seconds ahead it is wanted."""
    name, has_lead, lead = text.partition("@")
    number = signals.BY_NAME.get(name.upper().removeprefix("SIG"), units.whole(name))
    if number not in signals.NAMES:
        raise BadValue(f"is not SIG or SIG@DURATION, where SIG is one of {', '.join(signals.BY_NAME)}", "USR1@2m")
    try:
        return number, units.parse_duration(lead) if has_lead else 0.0
    except BadValue:
        example = f"{lead}s" if units.whole(lead, 5) else "2m"  # Slurm takes a bare number of seconds.
        raise BadValue("needs a duration with a unit after the @", f"{name}@{example}") from None


def count_from_zero(text: str) -> int:
    number = units.whole(text, 6)
    if number is None:
        raise BadValue("is not a number from 0 up", "2")
    return number


def _one_of(*choices: str) -> Callable[[str], str]:
    """A parser that accepts these words, in any case. Its error gives the first one as the example."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise BadValue(f"is not one of {', '.join(choices)}", choices[0])
        return text.lower()

    return parse


def _hook_text(text: str) -> str:
    if len(text) > _MAX_HOOK_LENGTH or "\0" in text:
        raise BadValue(f"has a NUL, or is longer than {_MAX_HOOK_LENGTH:,} characters", "./done.sh")
    return text


def _urls(text: str) -> tuple[str, ...]:
    """Apprise itself tells apart several URLs in one text, and checks them."""
    return (text,)


def _events(text: str) -> tuple[str, ...]:
    events = tuple(text.lower().replace(",", " ").split())
    if not events or not {*events} <= {START, END, FAIL}:
        raise BadValue("is not a list of start, end and fail", "start,end")
    return events


def _switch(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise BadValue("is neither true nor false", "true")
    return text.lower() in _TRUE


# The table of options.


class Option(NamedTuple):
    """One of gpurun's options. Without a metavar, it is a switch."""

    flags: str  # As click takes them, such as "-w --wait/--no-wait".
    metavar: str | None
    parse: Callable[[str], Any]
    help: str

    @property
    def name(self) -> str:
        """The key of its setting, such as `gpu_memory`."""
        long_flag = self.flags.split()[-1].partition("/")[0]
        return long_flag.lstrip("-").replace("-", "_")

    @property
    def long_flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def spellings(self) -> list[str]:
        """All its flags, with the short one first."""
        return self.flags.replace("/", " ").split()


SECTIONS = {
    "What": (
        Option("-g --gpus", "N|all", gpu_count, "Number of GPUs, all granted together. [default: 1]"),
        Option("-x --exclusive", None, _switch, "Let no other job use the same GPUs. [default]"),
        Option("-s --shared", None, _switch, "Use the least busy GPU, and let other jobs share it."),
        Option("-f --fraction", "F", units.parse_fraction, "Share GPUs, and book this part of each: 1/3, 25%."),
        Option("-m --gpu-memory", "SIZE", _positive_size, "Share GPUs, and book this much memory on each: 10G."),
        Option("--devices", "LIST", gpu_list, "Use exactly these GPUs: 0,2-3 or UUIDs."),
        Option("--among", "LIST", gpu_list, "Choose only among these GPUs."),
        Option("--prefer", "LIST", gpu_list, "Choose these GPUs first, in this order."),
        Option("--pool", "NAME", label, "Choose only among the GPUs of this pool."),
        Option("--gpu-model", "TEXT", label, "Choose only GPUs of this model: A100, 1g.10gb."),
        Option("--min-gpu-memory", "SIZE", units.parse_size, "Choose only GPUs with at least this total memory."),
        Option("--drained", None, _switch, "Test GPUs that are drained. For administrators only."),
        Option("--no-gpu", None, _switch, "Run a step that needs no GPU. It sees none."),
    ),
    "When": (
        Option("-w --wait/--no-wait", None, _switch, "Wait if no GPU is free. [default: exit 75 at once]"),
        Option("--wait-timeout", "DURATION", units.parse_duration, "Wait in the queue for at most this long."),
        Option(
            "-t --time",
            "DURATION",
            units.parse_period,
            "Stop the job after this long: 90s, 1h30m, 2d. A job with a short limit may start sooner.",
        ),
        Option("--deadline", "WHEN", _deadline, "Aim to finish by WHEN: 24h, 18:00. Needs --time."),
        Option(
            "--priority",
            "LEVEL",
            _one_of("low", "normal", "high"),
            "Priority in the queue: low, normal, or high if the administrator allows it.",
        ),
        Option("--preemptible", None, _switch, "Use idle GPUs, but be stopped when another job needs them."),
        Option("--after", "ID,...", _job_ids, "Start only after these jobs have succeeded."),
        Option("--after-any", "ID,...", _job_ids, "Start only after these jobs have ended, in any way."),
        Option("--begin", "WHEN", _moment, "Do not start before WHEN: 2h, 22:00."),
    ),
    "Giving a GPU back": (
        Option(
            "--signal",
            "SIG[@DURATION]",
            _signal,
            "Send SIG instead of TERM, this long before the time limit or an eviction: USR1@2m.",
        ),
        Option("--requeue", None, _switch, "With -d or a sweep, queue the job again when it reaches its time limit."),
        Option(
            "--suspendable",
            None,
            _switch,
            "Experimental: move the job to host memory while another needs its GPU, and resume it afterwards.",
        ),
    ),
    "In the background": (
        Option("-d --detach", None, _switch, "Queue the job in the background, and print its id."),
        Option("-o --output", "FILE", str, "With -d or a sweep, append the output to FILE."),
        Option("--hold", None, _switch, "With -d, do not start the job until gpuctl release."),
        Option("--retries", "N", count_from_zero, "Run a job or a line that fails again, up to N times."),
        Option("--no-store", None, _switch, "Keep the job and its environment in memory only."),
    ),
    "Sweeps": (
        Option("--each-line", "FILE|-", str, "Run one job for each line of FILE. The line replaces {} in COMMAND."),
        Option("--grid", "NAME=A,B", str, "Run one job for each value, in place of {NAME}. Repeat it to combine."),
        Option("--columns", None, _switch, "Replace {1}, {2}, ... in COMMAND with the words of the line."),
        Option("--max-parallel", "N", count, "Run at most N jobs of the sweep at once."),
        Option("--max-failures", "N", count, "Hold the rest of the sweep once N lines have failed."),
    ),
    "When it ends": (
        Option(
            "--on-end", "COMMAND", _hook_text, "Run this shell command when the job or sweep has ended, in any way."
        ),
        Option("--notify", "URL", _urls, "Send a message through Apprise, as to ntfys://ntfy.sh/TOPIC. Repeatable."),
        Option("--notify-on", "EVENT,...", _events, "When to send it: start, end, fail. [default: end]"),
    ),
    "How": (
        Option("-n --name", "TEXT", label, "Name the job in listings."),
        Option("--kill-leftovers", None, _switch, "When COMMAND exits, end any processes that it left."),
        Option("--bind-cpus", None, _switch, "Pin the job to its share of the CPU cores near its GPUs."),
        Option("--slurm", None, _switch, "Run through Slurm: srun, or sbatch if -d is given."),
        Option("--nodes", "N", count, "With --slurm, run COMMAND once on each of N nodes."),
        Option(
            "--ids",
            "index|uuid",
            _one_of("uuid", "index"),
            "Name the GPUs to CUDA by index or by UUID. [default: index, where that is safe]",
        ),
        Option("--no-port", None, _switch, "Do not choose a port for launchers such as torchrun."),
        Option("--dry-run", None, _switch, "Show what would happen, but run nothing."),
        Option("-q --quiet", None, _switch, "Print only errors and warnings."),
        Option("-v --verbose", None, _switch, "Print more about what gpurun does."),
    ),
}
OPTIONS = {option.name: option for section in SECTIONS.values() for option in section}
_BY_FLAG = {flag: option for option in OPTIONS.values() for flag in option.spellings}

# As a default, these would apply again to every gpurun that the job itself calls.
_COMMAND_LINE_ONLY = ("each_line", "grid", "columns")
HOOKS = ("on_end", "notify", "notify_on")
REPEATABLE = ("grid", "notify")  # The value of such an option is a tuple of texts.
# These mean nothing to a process that takes a lease for itself, through the Python API or the guard.
_FOR_COMMANDS_ONLY = ("detach", "output", "max_parallel", "kill_leftovers", "bind_cpus", "slurm", "nodes", "no_gpu")
_ALWAYS_WAIT = ("each_line", "grid", "after", "after_any", "begin")
_IMPLY_WAIT = ("detach", *_ALWAYS_WAIT, "deadline", "wait_timeout")
_SWEEPS = ("each_line", "grid")
# The option on the left needs one of those on the right. The text says what it is for, and what to do.
_NEEDS = {
    "max_parallel": (_SWEEPS, "sweeps. Add --each-line FILE, or leave it out"),
    "max_failures": (_SWEEPS, "sweeps. Add --each-line FILE, or leave it out"),
    "columns": (("each_line",), "the lines of a sweep. Add --each-line FILE, or leave it out"),
    "output": (("detach", *_SWEEPS), "detached jobs and sweeps. Add -d, or redirect the output with >"),
    "hold": (("detach",), "background jobs. Add -d"),
    "requeue": (("detach", *_SWEEPS), "background jobs and sweeps. Add -d"),
    "retries": (("detach", *_SWEEPS), "background jobs and sweeps. Add -d"),
    "notify_on": (("notify",), "messages. Add --notify URL, or leave it out"),
    "no_store": (("detach", *_SWEEPS), "background jobs and sweeps, as no other job is stored. Leave it out"),
}
_SHARING_MODES = ("shared", "fraction", "gpu_memory")
_MODES = ("exclusive", *_SHARING_MODES)
# The options of a group set the same thing. The first layer that sets one of them hides all of them in later layers.
_GROUPS = (_MODES, ("gpus", "devices", "no_gpu"), ("quiet", "verbose"))
# The option on the left cannot go with any of those on the right.
_CONTRADICTIONS = {
    "exclusive": _SHARING_MODES,
    "fraction": ("gpu_memory",),
    "quiet": ("verbose",),
    "no_gpu": ("gpus", "devices", "drained"),
}


def option_for(flag: str) -> Option | None:
    """The option that is spelled like this, if there is one."""
    return _BY_FLAG.get(flag)


def conflicting(name: str) -> tuple[str, ...]:
    """The options that set the same thing as this one, itself included."""
    for group in _GROUPS:
        if name in group:
            return group
    return (name,)


# The layers of settings.

# The ranks of the layers. A setting overrides those with a higher number.
COMMAND_LINE = 0
ENVIRONMENT = 1
PERSONAL_FILE = 2
MACHINE_FILE = 3


class Setting(NamedTuple):
    """The value of one option, and where it came from."""

    value: Any
    text: str  # The value as it was written.
    source: str  # A flag, a variable or a file's path, for messages.
    rank: int

    @property
    def is_explicit(self) -> bool:
        """Whether it comes from the command line or the environment, and is not a default from a file."""
        return self.rank <= ENVIRONMENT


Layer = dict[str, Setting]  # By the option's name.


def from_command_line(given: Mapping[str, Any], retype: Callable[..., str]) -> Layer:
    """Parse the typed values. If any is bad, the error offers a command line with all of them corrected."""
    layer: Layer = {}
    bad_values: dict[str, BadValue] = {}
    for name, text in given.items():
        option = OPTIONS[name]
        try:
            parsed = tuple(text) if name in REPEATABLE else option.parse(str(text))
            layer[name] = Setting(parsed, str(text), option.long_flag, COMMAND_LINE)
        except BadValue as error:
            bad_values[name] = error
    if bad_values:
        raise UsageError(_explain_bad_values(given, bad_values, retype))
    return layer


def _explain_bad_values(
    given: Mapping[str, Any], bad_values: Mapping[str, BadValue], retype: Callable[..., str]
) -> str:
    """A line for each bad value, then a corrected command line, and a second one if a value was ambiguous."""
    lines = []
    corrections: list[str] = []
    alternatives: list[str] = []
    for name, error in bad_values.items():
        option = OPTIONS[name]
        shown = printable(given[name][:60]) or "''"
        lines.append(f"{option.long_flag} {shown} {error.problem}.")
        corrections += _correction(option, error.example)
        alternatives += _correction(option, error.other or error.example)
    lines.append(f"For example: {retype(*corrections, instead=bad_values)}")
    if alternatives != corrections:
        lines.append(f"Or: {retype(*alternatives, instead=bad_values)}")
    return "\n".join(lines)


def _correction(option: Option, example: str) -> list[str]:
    """A flag and a value that it accepts. An example that starts with a flag is for the option with that flag."""
    if example.startswith("-"):
        flag, _, example = example.partition(" ")
        option = option_for(flag) or option
    try:
        option.parse(example)
    except BadValue as error:  # `-t 0` lacks a unit, but `-t 0m` would be refused too.
        example = error.example
    return [option.spellings[0], example]


def _from_environment(environment: Mapping[str, str]) -> Layer:
    """The settings in variables such as GPURUN_WAIT."""
    layer = {}
    for name, option in OPTIONS.items():
        variable = f"GPURUN_{name.upper()}"
        text = environment.get(variable, "").strip()
        if not text or name in _COMMAND_LINE_ONLY:
            continue
        try:
            layer[name] = Setting(option.parse(text), text, variable, ENVIRONMENT)
        except BadValue as error:
            example = error.example if error.example.startswith("-") else f"{variable}={error.example}"
            raise UsageError(f"{variable}={printable(text[:60])} {error.problem}.\nFor example: {example}") from None
    return layer


def from_files(config: Config, rank: int) -> Layer:
    """The [defaults] of a configuration's files, where a later file overrides an earlier one."""
    last_first = reversed(list(config.defaults.items()))
    return merged([_from_file(path, defaults, rank) for path, defaults in last_first])


def _from_file(path: str, defaults: Mapping[str, Any], rank: int) -> Layer:
    from gpurun.config import schema

    layer = {}
    for key, stored in defaults.items():
        name = key.replace("-", "_")
        text = ",".join(map(str, stored)) if isinstance(stored, list) else str(stored)
        if isinstance(stored, bool):
            if name == "no_wait":
                name, text = "wait", str(not stored)
            shown = text.lower()  # As TOML writes it.
        else:
            shown = text
        schema.check_key(path, "defaults", name, OPTIONS.keys() - _COMMAND_LINE_ONLY)
        if name in HOOKS and rank == MACHINE_FILE and users.others_can_change(path):
            raise ConfigError(  # That user could otherwise run commands as everyone else.
                f"{path}: [defaults] may not have {key}, because another user can change this file.\n"
                "Move it to your own file: ~/.config/gpurun/config.toml"
            )
        try:
            _require_text_for_hook(name, stored)
            layer[name] = Setting(OPTIONS[name].parse(text), shown, path, rank)
        except BadValue as error:
            raise schema.wrong_value(path, "defaults", key, stored, error) from None
    return layer


def _require_text_for_hook(name: str, stored: Any) -> None:
    """Otherwise `on-end = false` would run a command named False."""
    problem = 'is not text; "" turns it off'
    if name == "on_end" and not isinstance(stored, str):
        raise BadValue(problem, "./done.sh")
    if name == "notify" and not isinstance(stored, str | list):
        raise BadValue(problem, "ntfys://ntfy.sh/TOPIC")


def below_command_line(environment: Mapping[str, str] = os.environ, directory: str = "") -> list[Layer]:
    """The layers that the command line overrides, with the strongest first.

    Inside a job or a hook they have no hooks, or each step would send a message, and a hook could start itself again.
    """
    layers = [
        _from_environment(environment),
        from_files(files.personal(environment, directory), PERSONAL_FILE),
        from_files(files.machine(), MACHINE_FILE),
    ]
    left_out = HOOKS if environment.get("GPURUN_JOB") else ()
    return [{name: setting for name, setting in layer.items() if name not in left_out} for layer in layers]


def merged(layers: Sequence[Layer]) -> Layer:
    """The settings in force, where each layer overrides those after it."""
    settings: Layer = {}
    for layer in layers:
        hidden = {name for group in _GROUPS if _enabled(settings, group) for name in group}
        settings = {name: setting for name, setting in layer.items() if name not in hidden} | settings
    return settings


def _enabled(settings: Layer, names: Iterable[str]) -> list[str]:
    """Those of `names` that are set, except switches that are turned off."""
    return [name for name in names if name in settings and settings[name].value is not False]


def value(settings: Layer, name: str, default: Any = None) -> Any:
    """The option's value, or `default` if it is not set."""
    return settings[name].value if name in settings else default


# Building the request.


def request_from(settings: Layer) -> Request:
    """The request that these settings make. Raises UsageError if they do not go together."""
    _refuse_incomplete(settings)
    request = request_fields(settings)
    if request.time and request.signal_lead >= request.time and settings["signal"].rank <= settings["time"].rank:
        raise UsageError(
            f"{_origin(settings, 'signal')} would come before the job has started, with a time limit of "
            f"{units.format_duration(request.time)}.\nGive a shorter time after the @, or a longer -t."
        )
    return request._replace(requeue=request.requeue and bool(_enabled(settings, _NEEDS["requeue"][0])))


def is_sweep(settings: Layer) -> bool:
    return bool(_enabled(settings, _SWEEPS))


def request_fields(settings: Layer) -> Request:
    """The same, for settings that change a stored job, and so need not be complete."""
    _refuse_contradictions(settings)
    wait, no_gpu = _should_wait(settings), value(settings, "no_gpu", False)
    signal, signal_lead = value(settings, "signal", (None, 0.0))
    return Request(
        gpus=0 if no_gpu else value(settings, "gpus", None if "devices" in settings else 1),
        no_gpu=no_gpu,
        mode=SHARED if _enabled(settings, _SHARING_MODES) else EXCLUSIVE,
        mode_chosen=any(settings[name].is_explicit for name in _enabled(settings, _MODES)),
        fraction=value(settings, "fraction"),
        memory=value(settings, "gpu_memory"),
        devices=value(settings, "devices", ()),
        among=value(settings, "among", ()),
        prefer=value(settings, "prefer", ()),
        pool=value(settings, "pool"),
        model=value(settings, "gpu_model"),
        min_memory=value(settings, "min_gpu_memory"),
        drained=value(settings, "drained", False),
        wait=wait,
        wait_timeout=value(settings, "wait_timeout") if wait else None,
        time=value(settings, "time"),
        time_is_default="time" in settings and not settings["time"].is_explicit,
        deadline=value(settings, "deadline"),
        priority=PRIORITIES[value(settings, "priority", "normal")],
        preemptible=value(settings, "preemptible", False),
        signal=signal,
        signal_lead=signal_lead,
        requeue=value(settings, "requeue", False),
        suspendable=value(settings, "suspendable", False),
        after=value(settings, "after", ()),
        after_any=value(settings, "after_any", ()),
        begin=value(settings, "begin"),
        name=value(settings, "name", ""),
        ids=value(settings, "ids"),
        no_port=value(settings, "no_port", False),
        bind_cpus=value(settings, "bind_cpus", False),
        kill_leftovers=value(settings, "kill_leftovers", False),
    )


def hooks_from(settings: Layer, old: Hooks | None = None) -> Hooks | None:
    """The hooks that these settings make of the `old` ones, or None if there are none. An empty value turns one off."""
    old = old or Hooks()
    urls = tuple(url.strip() for url in value(settings, "notify", old.urls) if url.strip())
    hooks = Hooks(value(settings, "on_end", old.on_end), urls, value(settings, "notify_on", old.notify_on))
    return hooks if hooks.on_end or hooks.urls else None


def request_for_process(layers: Sequence[Layer]) -> tuple[Request, bool]:
    """The request of a process that takes a lease for itself, and whether it should be quiet."""
    settings = {name: setting for name, setting in merged(layers).items() if name not in _FOR_COMMANDS_ONLY}
    return request_from(settings), bool(value(settings, "quiet"))


def _refuse_contradictions(settings: Layer) -> None:
    for name in _enabled(settings, _CONTRADICTIONS):
        if others := _enabled(settings, _CONTRADICTIONS[name]):
            first, second = _origin(settings, name), _origin(settings, others[0])
            raise UsageError(f"{first} and {second} contradict each other. Leave one out.")


def _refuse_incomplete(settings: Layer) -> None:
    """Refuse an option that needs another one. Except for --deadline, a default that does not apply is ignored."""
    typed = {name for name, setting in settings.items() if setting.rank == COMMAND_LINE}
    if "deadline" in settings and "time" not in settings:
        raise UsageError("--deadline needs --time, to know when the job must start.\nFor example: --deadline 24h -t 2h")
    for name, (needed, advice) in _NEEDS.items():
        if name in typed and not _enabled(settings, needed):
            raise UsageError(f"{OPTIONS[name].long_flag} is for {advice}.")
    if "nodes" in typed and not value(settings, "slurm"):
        raise UsageError("--nodes needs Slurm, because gpurun itself manages only one machine. Add --slurm.")


def _should_wait(settings: Layer) -> bool:
    """Whether the request queues. An option that implies --wait overrides a --no-wait from a weaker layer."""
    implying = _enabled(settings, _IMPLY_WAIT)
    wait = settings.get("wait")
    if wait is None:
        return bool(implying)
    if wait.value or any(settings[name].rank < wait.rank for name in implying):
        return True
    for name in implying:
        if name in _ALWAYS_WAIT or (name == "wait_timeout" and settings[name].rank == wait.rank):
            raise UsageError(f"{_origin(settings, name)} means waiting, so it cannot go with --no-wait.")
    return False


def _origin(settings: Layer, name: str) -> str:
    """How a message refers to a setting: by its flag, by its variable, or by its key and file."""
    setting = settings[name]
    return setting.source if setting.is_explicit else f"{name} in {setting.source}"
