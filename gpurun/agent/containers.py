"""Commands that hand their work to an engine or a server, where the mask alone does not reach."""

import os
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpurun.agent import wrappers
from gpurun.agent.environment import UNBUFFERED
from gpurun.driver.variables import MASK
from gpurun.host import daemon, processes
from gpurun.host.processes import ProcessHandle
from gpurun.host.system import ready
from gpurun.protocol.messages import Granted
from gpurun.text import printable, quoted

ENGINES = ("docker", "nvidia-docker", "podman", "podman-remote", "nerdctl")
# These start containers that get GPUs in ways of their own, and that do not inherit the mask.
_OTHER_FRONT_ENDS = (
    "docker-compose podman-compose podman-hpc ctr crictl kubectl lxc incus enroot udocker sarus distrobox toolbox "
    "devcontainer finch cog ramalama rocker"
)
_UNCONFINED_VERBS = "compose exec start restart create runlabel pod kube play service stack"
LABEL = "gpurun.lease"
# The options that take no value, from the engines' --help: all that is needed to tell where the image stands.
_SWITCHES = (
    "debug debug-full detach disable-content-trust env-host experimental help http-proxy init insecure-registry "
    "interactive no-healthcheck no-hostname no-hosts noout oom-kill-disable passwd privileged publish-all quiet "
    "read-only read-only-tmpfs remote replace rm rmi rootfs sig-proxy syslog tls tls-verify tlsverify transient-store "
    "tty unsetenv-all use-api-socket"
)
_SHORT_SWITCHES = "DdiPqrt"
_GPU_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


class _Option(NamedTuple):
    name: str
    value: str
    words: Sequence[str]


class Run(NamedTuple):
    """`docker --context x` + `run` + options + `image command`."""

    engine: Sequence[str]
    verb: Sequence[str]
    options: Sequence[_Option]
    rest: Sequence[str]


def _options(words: Sequence[str]) -> Iterator[_Option]:
    at = 0
    while at < len(words) and words[at].startswith("-") and words[at] not in ("-", "--"):
        word = words[at]
        if word.startswith("--"):
            name, glued, value = word.partition("=")
            complete = bool(glued) or name[2:] in _SWITCHES.split()
        else:
            tail = word[1:].lstrip(_SHORT_SWITCHES)
            name, value = (f"-{tail[0]}", tail[1:].removeprefix("=")) if tail and tail[0] != "=" else (word, "")
            complete = not tail or len(tail) > 1
        taken = words[at : at + (1 if complete else 2)]
        yield _Option(name, value if complete else "".join(taken[1:]), taken)
        at += len(taken)


def _split(words: Sequence[str]) -> Run | None:
    if not words or os.path.basename(words[0]) not in ENGINES:
        return None
    at = 1 + sum(len(option.words) for option in _options(words[1:]))
    verb = words[at : at + (2 if words[at : at + 1] == ("container",) else 1)]
    options = list(_options(words[at + len(verb) :]))
    return Run(words[:at], verb, options, words[at + len(verb) + sum(len(option.words) for option in options) :])


def container_run(words: Sequence[str]) -> Run | None:
    run = _split(tuple(words))
    return run if run and run.verb[-1:] == ("run",) else None


def confined(run: Run, granted: Granted, mark: int, environment: Mapping[str, str]) -> list[str]:
    """The same command with exactly the leased GPUs, by UUID, and a label to find the container by."""
    kept: list[str] = []
    for option in run.options:
        if not _names_gpus(option):
            kept += option.words
        elif not option.words[0].startswith(("--", "-e")):  # Such as `-ite NAME`: keep the switches.
            kept.append(option.words[0][: option.words[0].index("e")])
    # Where the user names a CDI device, that is what works on this machine.
    if any(_is_cdi_gpu(option) for option in run.options) or _is_podman(run.engine[0], environment):
        added = [f"--device=nvidia.com/gpu={uuid}" for uuid in granted.uuids]
    else:  # The value is CSV, so the inner quotes keep the list in one field.
        asked = (option.value for option in run.options if option.name == "--gpus")
        extras = [field for value in asked for field in re.findall(r'"capabilities=[^"]*"|capabilities=\w+', value)]
        added = ["--gpus=" + ",".join([f'"device={",".join(granted.uuids)}"', *extras[:1]])]
    if any(option.name == "--runtime" for option in run.options):
        added.append(f"--env=NVIDIA_VISIBLE_DEVICES={','.join(granted.uuids)}")
    if UNBUFFERED in environment:
        added.append(f"--env={UNBUFFERED}={environment[UNBUFFERED]}")
    return [*run.engine, *run.verb, *added, f"--label={LABEL}={mark}", *kept, *run.rest]


def _is_podman(program: str, environment: Mapping[str, str]) -> bool:
    """`docker` may be a link to Podman, or a script that runs it."""
    import shutil
    import subprocess

    path = shutil.which(program, path=environment.get("PATH")) or program
    if any(os.path.basename(name).startswith("podman") for name in (program, os.path.realpath(path))):
        return True
    try:
        asked = subprocess.run(
            [path, "--version"], env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return asked.stdout.startswith(b"podman")


def _is_cdi_gpu(option: _Option) -> bool:
    return option.name == "--device" and option.value.startswith("nvidia.com/gpu=")


def _names_gpus(option: _Option) -> bool:
    """A host's indices mean nothing inside, where the GPUs are renumbered from 0."""
    if option.name in ("-e", "--env"):
        return option.value.partition("=")[0] in _GPU_VARIABLES
    is_node = option.name == "--device" and re.match(r"/dev/nvidia[0-9]", option.value) is not None
    return option.name == "--gpus" or is_node or _is_cdi_gpu(option)


def stand_in_for(run: Run, environment: dict[str, str], mark: int, lock: int | None) -> None:
    """Leave a process in the job for as long as the container lives, which descends from the engine and not from us."""
    import subprocess

    client = ProcessHandle(os.getpid())

    def engine(*words: str) -> list[str] | None:
        done = subprocess.run([*run.engine, *words], env=environment, capture_output=True, text=True, check=False)
        return None if done.returncode else done.stdout.split()

    def containers() -> list[str] | None:
        return engine("ps", "--quiet", "--filter", f"label={LABEL}={mark}")

    def stop(*_: object) -> None:
        if running := containers():
            engine("stop", *running)

    def watch() -> None:
        os.setpgid(0, 0)  # Out of Ctrl-C's reach, but in the job's session, so that a time limit may signal it.
        daemon.close_all_except({fd for fd in (lock, client.fd) if fd is not None})
        daemon.default_signals()
        daemon.set_title("gpurun-watcher")
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, stop)
        os.chdir("/")
        while client.alive:
            ready([] if client.fd is None else [client.fd], 0.5 if client.fd is None else None)
        running = containers()
        while running:
            if not engine("wait", *running):
                ready([], 1)
            if (answer := containers()) is not None:  # An engine that is restarting may still have it.
                running = answer

    processes.set_mark(mark)
    daemon.fork_detached(watch, own_session=False)


def apptainer_settings(words: Sequence[str], environment: Mapping[str, str], granted: Granted) -> dict[str, str]:
    """What gets through --cleanenv and --contain."""
    name = os.path.basename(words[0])
    if name not in ("apptainer", "singularity"):
        return {}
    by_uuid = ",".join(granted.uuids)
    inside = by_uuid if "--nvccli" in words else environment[MASK]  # --nvccli renumbers the GPUs.
    prefixes = ("APPTAINERENV_",) if name == "apptainer" else ("APPTAINERENV_", "SINGULARITYENV_")
    passed = {"CUDA_VISIBLE_DEVICES": inside, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    if UNBUFFERED in environment:
        passed[UNBUFFERED] = environment[UNBUFFERED]
    return {prefix + key: value for prefix in prefixes for key, value in passed.items()} | {
        "NVIDIA_VISIBLE_DEVICES": by_uuid
    }


def warning(words: Sequence[str]) -> str | None:
    """For a command whose work would leave the lease."""
    name, run = os.path.basename(words[0]), _split(tuple(words))
    if name in ("tmux", "screen"):
        form = "tmux new 'gpurun -w COMMAND'" if name == "tmux" else "screen gpurun -w COMMAND"
        return f"{name} hands its work to a server outside this lease. Put gpurun inside it: {form}"
    at = wrappers.start_of_command(words)
    if at and os.path.basename(words[at]) in (*ENGINES, *_OTHER_FRONT_ENDS.split()):
        form = printable(quoted([*words[:at], "gpurun", *words[at:]]))
        return f"a container started through {name} is not confined to the lease. Try: {form}"
    if name in wrappers.SHELLS and re.search(rf"\b({'|'.join(ENGINES)}) (container )?(run|compose)\b", " ".join(words)):
        return f"a container started through {name} is not confined to the lease. Put gpurun just before the engine."
    if name in _OTHER_FRONT_ENDS.split() or (run and run.verb and run.verb[-1] in _UNCONFINED_VERBS.split()):
        what = " ".join((name, *(run.verb if run else ())))
        return (
            f"`{what}` cannot be confined to the lease, nor does the lease wait for its containers. "
            "Use `docker run` or `podman run`, or give it the GPUs in $GPURUN_UUIDS."
        )
    if run and any(option.name == "--privileged" and option.value != "false" for option in run.options):
        return "a --privileged container sees every GPU, so it cannot be confined to the lease."
    return None
