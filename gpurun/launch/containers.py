"""Commands that hand their work to an engine or a server, where the mask alone does not reach."""

import os
import re
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpurun.host import daemon, processes
from gpurun.host.processes import Pinned
from gpurun.keeper.protocol import Granted, ready
from gpurun.text import printable, quoted

ENGINES = ("docker", "podman")
LABEL = "gpurun.lease"
# The options that take no value, from the two engines' --help: all that is needed to tell where the image stands.
_SWITCHES = (
    "debug detach disable-content-trust env-host help http-proxy init interactive no-healthcheck no-hostname no-hosts "
    "noout oom-kill-disable passwd privileged publish-all quiet read-only read-only-tmpfs remote replace rm rmi rootfs "
    "sig-proxy syslog tls tls-verify tlsverify transient-store tty unsetenv-all use-api-socket"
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


def confined(run: Run, granted: Granted, mark: int) -> list[str]:
    """The same command with exactly the leased GPUs, by UUID, and a label to find the container by."""
    kept: list[str] = []
    for option in run.options:
        if not _names_gpus(option):
            kept += option.words
        elif not option.words[0].startswith(("--", "-e")):  # Such as `-ite NAME`: keep the switches.
            kept.append(option.words[0][: option.words[0].index("e")])
    if os.path.basename(run.engine[0]) == "podman":
        added = [f"--device=nvidia.com/gpu={uuid}" for uuid in granted.uuids]
    else:  # The value is CSV, so the inner quotes keep the list in one field.
        asked = (option.value for option in run.options if option.name == "--gpus")
        extras = [field for value in asked for field in re.findall(r'"capabilities=[^"]*"|capabilities=\w+', value)]
        added = ["--gpus=" + ",".join([f'"device={",".join(granted.uuids)}"', *extras[:1]])]
    added += [f"--env=NVIDIA_VISIBLE_DEVICES={','.join(granted.uuids)}"] * any(
        o.name == "--runtime" for o in run.options
    )
    return [*run.engine, *run.verb, *added, f"--label={LABEL}={mark}", *kept, *run.rest]


def _names_gpus(option: _Option) -> bool:
    """A host's indices mean nothing inside, where the GPUs are renumbered from 0."""
    if option.name in ("-e", "--env"):
        return option.value.partition("=")[0] in _GPU_VARIABLES
    is_gpu = re.match(r"nvidia\.com/gpu=|/dev/nvidia[0-9]", option.value)
    return option.name == "--gpus" or (option.name == "--device" and bool(is_gpu))


def stand_in_for(run: Run, environment: dict[str, str], mark: int, lock: int | None) -> None:
    """Leave a process in the job for as long as the container lives, which descends from the engine and not from us."""
    import subprocess

    client = Pinned(os.getpid())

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
        daemon.keep_only({fd for fd in (lock, client.fd) if fd is not None})
        daemon.default_signals()
        daemon.retitle("gpurun-watcher")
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
    daemon.fork_away(watch, own_session=False)


def apptainer_settings(words: Sequence[str], mask: str, granted: Granted) -> dict[str, str]:
    """What gets through --cleanenv and --contain."""
    name = os.path.basename(words[0])
    if name not in ("apptainer", "singularity"):
        return {}
    by_uuid = ",".join(granted.uuids)
    inside = by_uuid if "--nvccli" in words else mask  # --nvccli renumbers the GPUs.
    prefixes = ("APPTAINERENV_",) if name == "apptainer" else ("APPTAINERENV_", "SINGULARITYENV_")
    passed = {"CUDA_VISIBLE_DEVICES": inside, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return {prefix + key: value for prefix in prefixes for key, value in passed.items()} | {
        "NVIDIA_VISIBLE_DEVICES": by_uuid
    }


def warning(words: Sequence[str]) -> str | None:
    """For a command whose work would leave the lease."""
    name, run = os.path.basename(words[0]), _split(tuple(words))
    if name in ("tmux", "screen"):
        form = "tmux new 'gpurun -w COMMAND'" if name == "tmux" else "screen gpurun -w COMMAND"
        return f"{name} hands its work to a server outside this lease. Put gpurun inside it: {form}"
    if name in ("sudo", "env", "nohup", "nice", "time", "timeout"):
        at = next((at for at, word in enumerate(words) if os.path.basename(word) in ENGINES), None)
        if at is not None:
            form = printable(quoted([*words[:at], "gpurun", *words[at:]]))
            return f"a container started through {name} is not confined to the lease. Try: {form}"
    if name in ("docker-compose", "podman-compose") or (
        run and run.verb[-1:] in (("compose",), ("exec",), ("start",), ("restart",), ("create",))
    ):
        what = " ".join((name, *(run.verb if run else ())))
        return f"`{what}` cannot be confined to the lease, nor does the lease wait for its containers. Use `run`."
    if run and any(option.name == "--privileged" and option.value != "false" for option in run.options):
        return "a --privileged container sees every GPU, so it cannot be confined to the lease."
    return None
