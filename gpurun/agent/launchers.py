"""torchrun, accelerate and deepspeed: keeping their ranks inside the lease, and off other jobs' ports."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpurun.agent import wrappers
from gpurun.text import counted
from gpurun.units import whole

Environment = Mapping[str, str]
_RUNNERS = ("uv", "poetry", "pixi", "pdm")  # As in `uv run torchrun ...`.
_PYTHON_SWITCHES = ("-u", "-O", "-B", "-I")
_MAX_CONFIG_SIZE = 1 << 20
_ACCELERATE_DEFAULT_PORT = "29500"


class Launcher(NamedTuple):
    """A launcher's command line, without the options that would replace the mask."""

    name: str
    program: Sequence[str]  # The words before its options.
    arguments: Sequence[str]
    processes: int | None = None  # How many it starts on this machine's GPUs, if that is known.
    gpus: Sequence[str] = ()  # The indices that the removed options chose.
    port_option: str | None = None  # With {} for the port. None if it has a port already, or needs none.
    has_hostfile: bool = False
    shell: Sequence[str] = ()  # The words `sh -c`, if the command line is their script.

    def command(self, port: str | None) -> list[str]:
        """The words to run, with this port if the launcher needs one."""
        added = [self.port_option.format(port)] if self.port_option and port else []
        words = [*self.program, *added, *self.arguments]
        return [*self.shell, shlex.join(words)] if self.shell else words

    def mask(self, job_mask: str) -> str:
        """A mask of the GPUs that the launcher named, if the job has them all, or else of as many of the job's."""
        if not self.gpus:
            return job_mask
        job_gpus = job_mask.split(",")
        if set(self.gpus) <= set(job_gpus):
            return ",".join(self.gpus)
        return ",".join(job_gpus[: len(self.gpus)])

    def warning(self, gpus: int) -> str | None:
        """A warning if the launcher would not stay within a job of so many GPUs."""
        if self.has_hostfile:
            return f"with a hostfile, {self.name} chooses GPUs by itself, so it cannot be confined to the lease."
        if self.processes is not None and self.processes > gpus:
            return (
                f"{self.name} asks for {self.processes} processes, but the job has {counted(gpus, 'GPU')}. "
                "Start fewer, or give the job more GPUs."
            )
        return None


class _Syntax(NamedTuple):
    """What gpurun knows of one launcher's options. Names have underscores, and no leading dashes."""

    switches: tuple[str, ...]  # The options that take no value.
    valued: tuple[str, ...] = ()  # The options with a value that must be recognized when abbreviated.
    short_names: Mapping[str, str] = {}
    allows_abbreviations: bool = True  # As argparse does by default.

    def split(self, word: str) -> tuple[str, str]:
        """The full name of the option in `word`, and the value that is attached to it, if any."""
        if not word.startswith("--"):
            letter = word[1:2]
            return self.short_names.get(letter, letter), word[2:].removeprefix("=")
        name, _, value = word[2:].partition("=")
        name = name.replace("-", "_")
        known_names = (*self.switches, *self.valued)
        if self.allows_abbreviations and name not in known_names:
            for known_name in known_names:
                if known_name.startswith(name):
                    return known_name, value
        return name, value


_TORCHRUN = _Syntax(
    switches=("m", "module", "standalone", "no_python", "run_path", "virtual_local_rank", "use_env"),
    valued=("nproc_per_node", "nnodes", "rdzv_backend", "rdzv_endpoint"),
)
_ACCELERATE = _Syntax(
    switches=(
        "m", "module", "q", "quiet", "cpu", "multi_gpu", "tpu", "enable_cpu_affinity", "dynamo_use_fullgraph",
        "dynamo_use_dynamic", "dynamo_use_regional_compilation", "use_deepspeed", "use_fsdp", "use_parallelism_config",
        "use_megatron_lm", "same_network", "no_python", "tpu_cluster", "no_tpu_cluster", "tpu_use_sudo",
        "downcast_bf16", "fp8_use_autocast_during_eval", "debug",
    ),
    allows_abbreviations=False,
)  # fmt: skip
_DEEPSPEED_GPU_OPTIONS = ("num_gpus", "num_accelerators", "num_nodes", "include", "exclude")
_DEEPSPEED = _Syntax(
    switches=(
        "q", "quiet", "module", "no_python", "no_local_rank", "no_ssh", "no_ssh_check", "force_multi", "save_pid",
        "bind_cores_to_rank",
    ),
    valued=(*_DEEPSPEED_GPU_OPTIONS, "hostfile", "master_port"),
    short_names={"H": "hostfile", "i": "include", "e": "exclude"},
)  # fmt: skip


class _Arguments:
    """A launcher's arguments: its own options, followed by the script and the script's arguments."""

    def __init__(self, words: Sequence[str], syntax: _Syntax) -> None:
        self.values: dict[str, str] = {}  # By the option's name. A switch has an empty value.
        self._options: list[tuple[str, Sequence[str]]] = []  # Each option's name, and the words typed for it.
        position = 0
        while position < len(words) and words[position].startswith("-") and words[position] != "--":
            word = words[position]
            name, value = syntax.split(word)
            end = position + 1
            lacks_value = not value and "=" not in word and name not in syntax.switches
            if lacks_value and end < len(words) and _may_be_value(words[end]):
                value = words[end]
                end += 1
            self.values[name] = value
            self._options.append((name, words[position:end]))
            position = end
        self._script = words[position:]

    def without(self, *names: str) -> list[str]:
        """All the words except those of the named options."""
        kept: list[str] = []
        for name, words in self._options:
            if name not in names:
                kept += words
        return [*kept, *self._script]


def _may_be_value(word: str) -> bool:
    """False for a script or an option, which must not be taken as the value of a switch that gpurun does not know."""
    return not word.endswith(".py") and not re.match(r"-[^0-9]", word)


def _parse_torchrun(program: Sequence[str], words: Sequence[str], environment: Environment) -> Launcher:
    """torchrun follows the mask. It takes its port from PET_MASTER_PORT, except for a c10d rendezvous."""
    settings = {name[4:].lower(): value for name, value in environment.items() if name.startswith("PET_")}
    settings |= _Arguments(words, _TORCHRUN).values
    port_option = None
    if settings.get("rdzv_backend") == "c10d" and "rdzv_endpoint" not in settings and "standalone" not in settings:
        port_option = "--rdzv_endpoint=localhost:{}"
    return Launcher("torchrun", program, words, whole(settings.get("nproc_per_node", "")), port_option=port_option)


def _parse_accelerate(program: Sequence[str], words: Sequence[str], environment: Environment) -> Launcher:
    """accelerate replaces the mask with `gpu_ids`. Any of its options may also come from its configuration file."""
    arguments = _Arguments(words, _ACCELERATE)
    configured = _read_accelerate_config(arguments.values, environment)
    if configured.get("main_process_port") == _ACCELERATE_DEFAULT_PORT:  # Copied files often just repeat the default.
        del configured["main_process_port"]
    settings = configured | arguments.values

    machines = whole(settings.get("num_machines", "1")) or 1
    all_processes = whole(settings.get("num_processes", ""))
    on_cpu = "cpu" in settings or settings.get("use_cpu") == "true" or settings.get("distributed_type") == "MULTI_CPU"
    processes = all_processes // machines if all_processes and not on_cpu else None

    gpu_ids = settings.get("gpu_ids", "all")
    gpus = [] if gpu_ids == "all" else re.findall(r"[\w-]+", gpu_ids)
    if gpus:
        words = ["--gpu_ids=all", *arguments.without("gpu_ids")]
    port_option = "--main_process_port={}" if machines == 1 and "main_process_port" not in settings else None
    return Launcher("accelerate", program, words, processes, gpus, port_option)


def _accelerate_config_path(options: Mapping[str, str], environment: Environment) -> str | None:
    if "config_file" in options:
        return options["config_file"]
    if "cpu" in options:  # With --cpu, accelerate ignores its default file.
        return None
    cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(environment.get("HF_HOME", f"{cache}/huggingface"))
    return f"{home}/accelerate/default_config.yaml"


def _read_accelerate_config(options: Mapping[str, str], environment: Environment) -> dict[str, str]:
    """The top-level values of accelerate's configuration file."""
    path = _accelerate_config_path(options, environment)
    if path is None or not os.path.isfile(path):
        return {}
    import yaml

    try:
        with open(path, "rb") as file:
            config = yaml.load(file.read(_MAX_CONFIG_SIZE), yaml.BaseLoader)  # This loader leaves every scalar as text.
    except (OSError, yaml.YAMLError):  # accelerate will report that itself.
        return {}
    if not isinstance(config, dict):
        return {}
    return {key: value for key, value in config.items() if isinstance(value, str) and value not in ("", "null", "~")}


def _parse_deepspeed(program: Sequence[str], words: Sequence[str], environment: Environment) -> Launcher:
    """deepspeed follows the mask only if no option chooses GPUs or nodes, and there is no hostfile."""
    arguments = _Arguments(words, _DEEPSPEED)
    options = arguments.values
    if os.path.isfile(options.get("hostfile", "/job/hostfile")):
        return Launcher("deepspeed", program, words, has_hostfile=True)
    nodes = whole(options.get("num_nodes", "")) or 1
    if nodes > 1:  # Without a hostfile, deepspeed refuses that itself.
        return Launcher("deepspeed", program, words)
    gpus = re.findall(r"[0-9]+", options.get("include", "").partition(":")[2])  # As in `--include localhost:0,1`.
    if not gpus:
        count = whole(options.get("num_gpus") or options.get("num_accelerators", ""), digits=4) or 0
        gpus = [str(index) for index in range(count)]
    processes = len(gpus) if gpus else None
    port_option = None if "master_port" in options else "--master_port={}"
    return Launcher("deepspeed", program, arguments.without(*_DEEPSPEED_GPU_OPTIONS), processes, gpus, port_option)


_Parser = Callable[[Sequence[str], Sequence[str], Environment], Launcher]
_NAMES: dict[_Parser, str] = {
    _parse_torchrun: "torchrun",
    _parse_accelerate: "accelerate",
    _parse_deepspeed: "deepspeed",
}
# Each launcher's parser, by the words that start the launcher. `python` stands for any Python interpreter.
_PARSERS: dict[tuple[str, ...], _Parser] = {
    ("torchrun",): _parse_torchrun,
    ("python", "-m", "torch.distributed.run"): _parse_torchrun,
    ("python", "-m", "torch.distributed.launch"): _parse_torchrun,
    ("accelerate", "launch"): _parse_accelerate,
    ("accelerate-launch",): _parse_accelerate,
    ("python", "-m", "accelerate.commands.launch"): _parse_accelerate,
    ("deepspeed",): _parse_deepspeed,
    ("python", "-m", "deepspeed.launcher.runner"): _parse_deepspeed,
}


def find(words: Sequence[str], environment: Environment) -> Launcher | None:
    """The launcher that this command runs, if it runs one."""
    if script := wrappers.plain_script(words):
        launcher = find(script, environment)
        return launcher._replace(shell=words[:2]) if launcher else None
    if found := _find_parser(words):
        parse, end = found
        return parse(words[:end], words[end:], environment)
    return None


def name(words: Sequence[str]) -> str | None:
    """The name of the launcher that these words start, if any. Unlike `find`, this reads no file."""
    found = _find_parser(words)
    return _NAMES[found[0]] if found else None


def _find_parser(words: Sequence[str]) -> tuple[_Parser, int] | None:
    """The parser of the launcher that these words start, and the position where its arguments start."""
    program, start = _real_program(words)
    for starting_words, parse in _PARSERS.items():
        end = start + len(starting_words) - 1
        if program == starting_words[0] and tuple(words[start:end]) == starting_words[1:]:
            return parse, end
    return None


def _real_program(words: Sequence[str]) -> tuple[str, int]:
    """The name of the program behind any wrappers and runners, and the position where its arguments start."""
    position = wrappers.start_of_command(words)
    if len(words) > position + 2 and os.path.basename(words[position]) in _RUNNERS and words[position + 1] == "run":
        position += 2
    name = os.path.basename(words[position])
    position += 1
    if not name.startswith("python"):
        return name, position
    while position < len(words) and words[position] in _PYTHON_SWITCHES:
        position += 1
    return "python", position


def warning(words: Sequence[str], environment: Environment, gpus: int) -> str | None:
    """A warning if a launcher in this command would not stay within a job of so many GPUs."""
    if launcher := find(words, environment):
        return launcher.warning(gpus)
    shell = os.path.basename(words[0])
    if shell not in wrappers.SHELLS:
        return None
    if match := re.search(r"(?<![\w-])(deepspeed|accelerate launch) ", " ".join(words)):
        name = match[1]
        return f"{name} started through {shell} may use another job's port or GPUs. Put gpurun just before {name}."
    return None
