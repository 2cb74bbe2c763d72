"""Keeping containers within the lease. An engine starts them, so they do not inherit the job's mask."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpurun.agent import wrappers
from gpurun.agent.environment import UNBUFFERED
from gpurun.driver import container_gpus
from gpurun.driver.variables import MASK
from gpurun.protocol.messages import Granted
from gpurun.text import printable

LABEL = "gpurun.lease"  # The label of a job's containers. Its value is the job's mark.
APPTAINERS = ("apptainer", "singularity")
_ENGINES = ("docker", container_gpus.DOCKER_WRAPPER, "podman", "podman-remote", "nerdctl")
# These programs give GPUs to containers in ways of their own, which gpurun does not rewrite.
_OTHER_FRONT_ENDS = (
    "docker-compose", "podman-compose", "podman-hpc", "ctr", "crictl", "kubectl", "lxc", "incus", "enroot", "udocker",
    "sarus", "distrobox", "toolbox", "devcontainer", "finch", "cog", "ramalama", "rocker",
)  # fmt: skip
_UNCONFINED_SUBCOMMANDS = (
    "compose", "exec", "start", "restart", "create", "runlabel", "pod", "kube", "play", "service", "stack",
)  # fmt: skip
# The options that take no value, from the engines' --help. Knowing these is enough to find the image's position.
_LONG_SWITCHES = (
    "debug", "debug-full", "detach", "disable-content-trust", "env-host", "experimental", "help", "http-proxy", "init",
    "insecure-registry", "interactive", "no-healthcheck", "no-hostname", "no-hosts", "noout", "oom-kill-disable",
    "passwd", "privileged", "publish-all", "quiet", "read-only", "read-only-tmpfs", "remote", "replace", "rm", "rmi",
    "rootfs", "sig-proxy", "syslog", "tls", "tls-verify", "tlsverify", "transient-store", "tty", "unsetenv-all",
    "use-api-socket",
)  # fmt: skip
_SHORT_SWITCHES = "DdiPqrt"


class _Option(NamedTuple):
    """One option of an engine, with the one or two words that were typed for it."""

    name: str
    value: str
    words: Sequence[str]


class EngineCommand(NamedTuple):
    """An engine's command line, split into its parts."""

    engine: Sequence[str]  # The program and its own options, such as `docker --context x`.
    subcommand: Sequence[str]  # Such as `run` or `container run`.
    options: Sequence[_Option]
    rest: Sequence[str]  # For `run`, the image and the command.

    @property
    def action(self) -> str | None:
        """The subcommand's last word."""
        return self.subcommand[-1] if self.subcommand else None


def _parse_option(words: Sequence[str]) -> _Option:
    """The option at the start of `words`. A cluster such as `-ite` is named after its letter that takes a value."""
    word = words[0]
    if word.startswith("--"):
        name, equals, value = word.partition("=")
        takes_next_word = not equals and name[2:] not in _LONG_SWITCHES
    else:
        name, value = word, ""
        after_switches = word[1:].lstrip(_SHORT_SWITCHES)
        if after_switches and not after_switches.startswith("="):
            name, value = f"-{after_switches[0]}", after_switches[1:].removeprefix("=")
        takes_next_word = len(after_switches) == 1
    if takes_next_word and len(words) > 1:
        return _Option(name, words[1], words[:2])
    return _Option(name, value, words[:1])


def _parse_options(words: Sequence[str], start: int) -> tuple[list[_Option], int]:
    """The options that begin at position `start`, and the position of the first word after them."""
    options = []
    end = start
    while end < len(words) and words[end].startswith("-") and words[end] not in ("-", "--"):
        option = _parse_option(words[end : end + 2])
        options.append(option)
        end += len(option.words)
    return options, end


def _parse(words: Sequence[str]) -> EngineCommand | None:
    """The parts of the command, or None if its program is not a container engine."""
    if not words or os.path.basename(words[0]) not in _ENGINES:
        return None
    _, subcommand_start = _parse_options(words, 1)
    subcommand_end = subcommand_start + 1
    if subcommand_start < len(words) and words[subcommand_start] == "container":
        subcommand_end += 1
    options, options_end = _parse_options(words, subcommand_end)
    return EngineCommand(words[:subcommand_start], words[subcommand_start:subcommand_end], options, words[options_end:])


def container_run(words: Sequence[str]) -> EngineCommand | None:
    """The parts of the command, if it is `docker run` or another engine's equivalent."""
    command = _parse(words)
    return command if command and command.action == "run" else None


def confined(run: EngineCommand, granted: Granted, mark: int, environment: Mapping[str, str]) -> list[str]:
    """The same command with exactly the leased GPUs, by UUID, and a label to find the container by."""
    typed = [(option.name, option.value) for option in run.options]
    # If the user names a CDI device, then CDI is what works on this machine.
    names_cdi_device = any(container_gpus.is_cdi_option(name, value) for name, value in typed)
    use_cdi = names_cdi_device or _is_podman(run.engine[0], environment)
    added = container_gpus.engine_options(granted.uuids, typed, use_cdi)
    if UNBUFFERED in environment:
        added.append(f"--env={UNBUFFERED}={environment[UNBUFFERED]}")
    added.append(f"--label={LABEL}={mark}")
    return [*run.engine, *run.subcommand, *added, *_without_gpu_options(run.options), *run.rest]


def _without_gpu_options(options: Sequence[_Option]) -> list[str]:
    """The words of the options that do not choose GPUs."""
    kept: list[str] = []
    for option in options:
        if not container_gpus.selects_gpus(option.name, option.value):
            kept += option.words
        elif not option.words[0].startswith(("--", "-e")):  # Of a cluster such as `-ite NAME`, keep `-it`.
            kept.append(option.words[0].partition("e")[0])
    return kept


def _is_podman(program: str, environment: Mapping[str, str]) -> bool:
    """Whether the engine is Podman. A program named `docker` may be a link to Podman, or a script that runs it."""
    import shutil
    import subprocess

    path = shutil.which(program, path=environment.get("PATH")) or program
    if any(os.path.basename(name).startswith("podman") for name in (program, os.path.realpath(path))):
        return True
    try:
        version = subprocess.run(
            [path, "--version"], env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=False
        )
    except (OSError, subprocess.TimeoutExpired):  # The user will see the same failure when the job runs the engine.
        return False
    return version.stdout.startswith(b"podman")


def apptainer_variables(words: Sequence[str], environment: Mapping[str, str], granted: Granted) -> dict[str, str]:
    """Variables that carry the mask into an Apptainer container, even under --cleanenv and --contain."""
    program = os.path.basename(words[0])
    if program not in APPTAINERS:
        return {}
    inside, outside = container_gpus.apptainer_variables(words, environment[MASK], granted.uuids)
    if UNBUFFERED in environment:
        inside[UNBUFFERED] = environment[UNBUFFERED]
    prefixes = ("APPTAINERENV_",) if program == "apptainer" else ("APPTAINERENV_", "SINGULARITYENV_")
    return {prefix + name: value for prefix in prefixes for name, value in inside.items()} | outside


def warning(words: Sequence[str]) -> str | None:
    """A warning if the command's work would run outside the lease."""
    return _multiplexer_warning(words) or _wrapped_engine_warning(words) or _unconfined_warning(words)


def _multiplexer_warning(words: Sequence[str]) -> str | None:
    """A warning for tmux and screen, whose servers start commands much as an engine starts containers."""
    examples = {"tmux": "tmux new 'gpurun -w COMMAND'", "screen": "screen gpurun -w COMMAND"}
    program = os.path.basename(words[0])
    if program not in examples:
        return None
    return f"{program} runs commands in its own server, outside this lease. Put gpurun inside it: {examples[program]}"


def _wrapped_engine_warning(words: Sequence[str]) -> str | None:
    """A warning for an engine that is started by another program, such as `env` or `sh`."""
    program = os.path.basename(words[0])
    problem = f"a container started through {program} is not confined to the lease."
    start = wrappers.start_of_command(words)
    if start > 0 and os.path.basename(words[start]) in (*_ENGINES, *_OTHER_FRONT_ENDS):
        return f"{problem} Try: {printable(shlex.join([*words[:start], 'gpurun', *words[start:]]))}"
    starts_container = rf"\b({'|'.join(_ENGINES)}) (container )?(run|compose)\b"
    if program in wrappers.SHELLS and re.search(starts_container, " ".join(words)):
        return f"{problem} Put gpurun just before the docker or podman command."
    return None


def _unconfined_warning(words: Sequence[str]) -> str | None:
    """A warning for the front ends, subcommands and options that gpurun cannot confine."""
    program = os.path.basename(words[0])
    if program in _OTHER_FRONT_ENDS:
        return _cannot_confine(program)
    command = _parse(words)
    if command is None:
        return None
    if command.action in _UNCONFINED_SUBCOMMANDS:
        return _cannot_confine(" ".join((program, *command.subcommand)))
    if any(option.name == "--privileged" and option.value != "false" for option in command.options):
        return "a --privileged container sees every GPU, so it cannot be confined to the lease."
    return None


def _cannot_confine(command: str) -> str:
    return (
        f"`{command}` cannot be confined to the lease, nor does the lease wait for its containers. "
        "Use `docker run` or `podman run`, or give it the GPUs in $GPURUN_UUIDS."
    )
