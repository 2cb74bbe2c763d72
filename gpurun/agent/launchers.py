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
_RUNNERS = ("uv", "poetry", "pixi", "pdm")  # `uv run torchrun ...`
_CONFIG_LIMIT = 1 << 20
_DEFAULT_PORT = "29500"


class Launcher(NamedTuple):
    """A launcher's command line, less the options that would replace the mask."""

    name: str
    program: Sequence[str]  # The words before its options.
    arguments: Sequence[str]
    processes: int | None = None  # How many it starts on this machine's GPUs, where it says.
    gpus: Sequence[str] = ()  # The indices that it would have used.
    port_option: str | None = None  # With {} for the port. None if it has one already, or needs none.
    has_hostfile: bool = False
    shell: Sequence[str] = ()  # `sh -c`, if the line is the script of that.

    def command(self, port: str | None) -> list[str]:
        added = [self.port_option.format(port)] if self.port_option and port else []
        words = [*self.program, *added, *self.arguments]
        return [*self.shell, shlex.join(words)] if self.shell else words

    def mask(self, leased: str) -> str:
        """The GPUs that it named, if the job has them. Otherwise as many of the job's."""
        entries = leased.split(",")
        if self.gpus and set(self.gpus) <= set(entries):
            return ",".join(self.gpus)
        return ",".join(entries[: len(self.gpus) or None])

    def warning(self, gpus: int) -> str | None:
        if self.has_hostfile:
            return f"with a hostfile, {self.name} ignores the mask, so it cannot be confined to the lease."
        if self.processes is not None and self.processes > gpus:
            return (
                f"{self.name} asks for {self.processes} processes, but the job has {counted(gpus, 'GPU')}. "
                "Start fewer, or give the job more GPUs."
            )
        return None


class _Arguments:
    """A launcher's own options, which end at the script. Names have underscores, and no leading dashes."""

    def __init__(self, words: Sequence[str], switches: str, valued: str = "", short: Mapping[str, str] = {}) -> None:
        """The long options among `switches` and `valued` may be abbreviated, as argparse allows."""
        self.values: dict[str, str] = {}
        self._options: list[tuple[str, Sequence[str]]] = []
        known = (*switches.split(), *valued.split()) if valued else ()
        at = 0
        while at < len(words) and words[at].startswith("-") and words[at] != "--":
            word, following = words[at], "".join(words[at + 1 : at + 2])
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
                name = name.replace("-", "_")
                if name not in known:
                    name = next((each for each in known if each.startswith(name)), name)
            else:
                name, value = short.get(word[1:2], word[1:2]), word[2:].removeprefix("=")
            # A switch that a later version adds must not swallow the next option, or the script.
            is_value = not following.endswith(".py") and not re.match(r"-[^0-9]", following)
            separate = not value and "=" not in word and name not in switches.split() and is_value
            self.values[name] = following if separate else value
            self._options.append((name, words[at : at + 1 + separate]))
            at += 1 + separate
        self._script = words[at:]

    def without(self, *names: str) -> list[str]:
        return [*(word for name, words in self._options if name not in names for word in words), *self._script]


def _torchrun(program: Sequence[str], words: Sequence[str], environment: Environment) -> Launcher:
    """It follows the mask, and takes PET_MASTER_PORT, except for a c10d rendezvous."""
    switches = "m module standalone no_python run_path virtual_local_rank use_env"
    given = {name[4:].lower(): value for name, value in environment.items() if name.startswith("PET_")}
    given |= _Arguments(words, switches, "nproc_per_node nnodes rdzv_backend rdzv_endpoint").values
    needs_endpoint = given.get("rdzv_backend") == "c10d" and not given.keys() & {"rdzv_endpoint", "standalone"}
    port_option = "--rdzv_endpoint=localhost:{}" if needs_endpoint else None
    return Launcher("torchrun", program, words, whole(given.get("nproc_per_node", "")), port_option=port_option)


def _accelerate(program: Sequence[str], words: Sequence[str], environment: Environment) -> Launcher:
    """`gpu_ids` replaces the mask. Any option may also come from its configuration file."""
    switches = (
        "m module q quiet cpu multi_gpu tpu enable_cpu_affinity dynamo_use_fullgraph dynamo_use_dynamic "
        "dynamo_use_regional_compilation use_deepspeed use_fsdp use_parallelism_config use_megatron_lm same_network "
        "no_python tpu_cluster no_tpu_cluster tpu_use_sudo downcast_bf16 fp8_use_autocast_during_eval debug"
    )
    arguments = _Arguments(words, switches)
    configured = _accelerate_config(arguments.values, environment)
    if configured.get("main_process_port") == _DEFAULT_PORT:  # Files that people copy often repeat the default.
        del configured["main_process_port"]
    given = configured | arguments.values
    machines = whole(given.get("num_machines", "1")) or 1
    processes = whole(given.get("num_processes", ""))
    on_cpu = "cpu" in given or given.get("use_cpu") == "true" or given.get("distributed_type") == "MULTI_CPU"
    gpus = re.findall(r"[\w-]+", given["gpu_ids"]) if given.get("gpu_ids", "all") != "all" else []
    return Launcher(
        "accelerate",
        program,
        ["--gpu_ids=all", *arguments.without("gpu_ids")] if gpus else words,
        processes // machines if processes and not on_cpu else None,
        gpus,
        "--main_process_port={}" if machines == 1 and "main_process_port" not in given else None,
    )


def _accelerate_config(given: Mapping[str, str], environment: Environment) -> dict[str, str]:
    """Its top-level values. A file that cannot be read is left for accelerate to complain about."""
    cache = environment.get("XDG_CACHE_HOME", "~/.cache")
    home = os.path.expanduser(environment.get("HF_HOME", f"{cache}/huggingface"))
    path = given.get("config_file", "" if "cpu" in given else f"{home}/accelerate/default_config.yaml")
    if not os.path.isfile(path):
        return {}
    import yaml

    try:
        with open(path, "rb") as file:
            found = yaml.load(file.read(_CONFIG_LIMIT), yaml.BaseLoader)  # It leaves every scalar as text.
    except (OSError, yaml.YAMLError):
        return {}
    items = found.items() if isinstance(found, dict) else ()
    return {key: value for key, value in items if isinstance(value, str) and value not in ("", "null", "~")}


def _deepspeed(program: Sequence[str], words: Sequence[str], environment: Environment) -> Launcher:
    """It follows the mask only if no option chooses GPUs or nodes, and there is no hostfile."""
    choices = ("num_gpus", "num_accelerators", "num_nodes", "include", "exclude")
    switches = "q quiet module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid bind_cores_to_rank"
    short = {"H": "hostfile", "i": "include", "e": "exclude"}
    arguments = _Arguments(words, switches, " ".join((*choices, "hostfile", "master_port")), short)
    given = arguments.values
    if os.path.isfile(given.get("hostfile", "/job/hostfile")):
        return Launcher("deepspeed", program, words, has_hostfile=True)
    if (whole(given.get("num_nodes", "")) or 1) > 1:  # Without a hostfile, deepspeed refuses that itself.
        return Launcher("deepspeed", program, words)
    count = whole(given.get("num_gpus") or given.get("num_accelerators", ""), digits=4) or 0
    gpus = re.findall(r"[0-9]+", given.get("include", "").partition(":")[2]) or [str(at) for at in range(count)]
    port_option = None if "master_port" in given else "--master_port={}"
    return Launcher("deepspeed", program, arguments.without(*choices), len(gpus) or None, gpus, port_option)


# By the words that start each one. `python` stands for any interpreter.
_LAUNCHERS: dict[tuple[str, ...], Callable[[Sequence[str], Sequence[str], Environment], Launcher]] = {
    ("torchrun",): _torchrun,
    ("python", "-m", "torch.distributed.run"): _torchrun,
    ("python", "-m", "torch.distributed.launch"): _torchrun,
    ("accelerate", "launch"): _accelerate,
    ("accelerate-launch",): _accelerate,
    ("python", "-m", "accelerate.commands.launch"): _accelerate,
    ("deepspeed",): _deepspeed,
    ("python", "-m", "deepspeed.launcher.runner"): _deepspeed,
}


def find(words: Sequence[str], environment: Environment) -> Launcher | None:
    """The launcher that this command runs, if it is one."""
    if script := wrappers.plain_script(words):  # A sweep runs its lines like this.
        found = find(script, environment)
        return found._replace(shell=words[:2]) if found else None
    first = wrappers.start_of_command(words)
    if len(words) > first + 2 and os.path.basename(words[first]) in _RUNNERS and words[first + 1] == "run":
        first += 2
    name, after = os.path.basename(words[first]), first + 1
    if name.startswith("python"):
        name = "python"
        while after < len(words) and words[after] in ("-u", "-O", "-B", "-I"):
            after += 1
    for (program, *subcommand), parse in _LAUNCHERS.items():
        end = after + len(subcommand)
        if name == program and list(words[after:end]) == subcommand:
            return parse(words[:end], words[end:], environment)
    return None


def warning(words: Sequence[str], environment: Environment, gpus: int) -> str | None:
    """What may go wrong with a launcher in this command, in a job of so many GPUs."""
    if launcher := find(words, environment):
        return launcher.warning(gpus)
    shell = os.path.basename(words[0])
    if shell in wrappers.SHELLS and (found := re.search(r"(?<![\w-])(deepspeed|accelerate launch) ", " ".join(words))):
        return f"{found[1]} started through {shell} may use another job's port or GPUs. Put gpurun just before it."
    return None
