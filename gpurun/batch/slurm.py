"""Turning a request into an srun or sbatch command, and running that."""

import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from gpurun.driver.variables import INDEX_ORDER
from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import daemon, system
from gpurun.model import signals
from gpurun.model.request import Request
from gpurun.text import printable

# The options of gpurun that can go with --slurm.
HONOURED = (
    "after",
    "columns",
    "deadline",
    "detach",
    "dry_run",
    "each_line",
    "exclusive",
    "gpu_model",
    "gpus",
    "grid",
    "max_parallel",
    "name",
    "nodes",
    "output",
    "priority",
    "quiet",
    "requeue",
    "signal",
    "slurm",
    "time",
    "verbose",
    "wait",
    "wait_timeout",
)
_MIN_WAIT = 3  # Seconds. Slurm may take a moment to find even an idle node.
_MAX_SIGNAL_LEAD = 65535  # Seconds.

# The shell scripts that start the command on each node. The second one is for --nodes.
_TASK_VARIABLES = " ".join(f"{name}={value}" for name, value in INDEX_ORDER.items())
_TASK_SCRIPT = f'unset SLURM_EXIT_ERROR SLURM_EXIT_IMMEDIATE; exec env {_TASK_VARIABLES} "$@"'
_MULTI_NODE_TASK_SCRIPT = (
    'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1); '
    'address=$(scontrol -o show node "$first" | sed -n "s/.* NodeAddr=\\([^ ]*\\).*/\\1/p"); '
    f'export GPURUN_NODE_RANK="$SLURM_NODEID" GPURUN_FIRST_NODE="${{address:-$first}}"; {_TASK_SCRIPT}'
)


class Job(NamedTuple):
    """A request that is to run through Slurm."""

    request: Request
    nodes: int | None
    site_arguments: Sequence[str]  # From `args` under [slurm] in the configuration.

    def srun(self, words: Sequence[str], quiet: bool) -> list[str]:
        """The srun command that runs `words` in the foreground."""
        command = ["srun", *self._allocation_options()]
        if self.request.wait_timeout is not None:
            command.append(f"--immediate={max(math.ceil(self.request.wait_timeout), _MIN_WAIT)}")
        elif not self.request.wait:
            command.append(f"--immediate={_MIN_WAIT}")
        if quiet:
            command.append("--quiet")
        command.append("--disable-status")  # Without this, a first Ctrl-C only asks for the job's status.
        return [*command, *self._step_arguments(), *words]

    def sbatch(
        self, commands: Sequence[Sequence[str]], *, array: bool, max_parallel: int | None, log: str | None
    ) -> tuple[list[str], str]:
        """The sbatch command, and the script for its standard input. An array has one task for each command."""
        request = self.request
        if not request.wait or request.wait_timeout is not None:
            raise UsageError("sbatch always waits, so --no-wait and --wait-timeout cannot go with --slurm -d.")
        words = ["sbatch", "--parsable", *self._allocation_options()]
        if request.after:
            words.append("--kill-on-invalid-dep=yes")
        if log is not None:
            if "\\" in log:
                raise UsageError("Slurm cannot write to a file with a backslash in its name. Choose another --output.")
            words.append(f"--output={os.path.abspath(log).replace('%', '%%')}")
        if request.requeue:
            words.append("--requeue")
        if log is not None or request.requeue:
            words.append("--open-mode=append")
        if array:
            limit = f"%{max_parallel}" if max_parallel else ""
            words.append(f"--array=0-{len(commands) - 1}{limit}")
            cases = "".join(f"{task}) set -- {shlex.join(command)} ;;\n" for task, command in enumerate(commands))
            set_command = f"case $SLURM_ARRAY_TASK_ID in\n{cases}esac"
        else:
            set_command = f"set -- {shlex.join(commands[0])}"
        return words, f'#!/bin/sh\n{set_command}\nexec srun {shlex.join(self._step_arguments())} "$@"\n'

    def _allocation_options(self) -> list[str]:
        """The options that srun and sbatch have in common."""
        request = self.request
        _refuse_unsupported(request)
        gres = "gpu" if request.model is None else f"gpu:{request.model.lower()}"
        nodes = self.nodes or 1
        options = [
            *self.site_arguments,
            f"--nodes={nodes}",
            f"--ntasks={nodes}",
            "--ntasks-per-node=1",
            f"--gres={gres}:{request.gpus}",
            f"--job-name={printable(request.name or request.command[:60] or 'gpurun')}",
        ]
        if request.time is not None:
            options.append(f"--time={math.ceil(request.time / 60)}")
        if request.signal:
            options.append(f"--signal={signals.NAMES[request.signal]}@{math.ceil(request.signal_lead)}")
        if request.deadline is not None:
            deadline = time.localtime(request.deadline + system.epoch())
            options.append(time.strftime("--deadline=%Y-%m-%dT%H:%M:%S", deadline))
        if request.after:
            options.append("--dependency=afterok:" + ":".join(map(str, request.after)))
        if request.priority < 0:
            options.append("--nice=100")
        return options

    def _step_arguments(self) -> list[str]:
        """The last of srun's arguments, which the user's command follows."""
        script = _MULTI_NODE_TASK_SCRIPT if self.nodes else _TASK_SCRIPT
        return ["--export=ALL", "--kill-on-bad-exit=1", "/bin/sh", "-c", script, "gpurun"]


def _refuse_unsupported(request: Request) -> None:
    if request.gpus is None:
        raise UsageError("Slurm needs a number of GPUs for each node, so -g all cannot go with --slurm.")
    if request.priority > 0:
        raise UsageError("Slurm lets nobody raise their own priority, so --priority high cannot go with --slurm.")
    if request.signal_lead > _MAX_SIGNAL_LEAD:
        raise UsageError("Slurm sends a --signal at most 18 hours ahead. Give a shorter time after the @.")
    if request.model is not None and not re.fullmatch(r"[\w.+-]+", request.model):
        raise UsageError(
            f"with --slurm, --gpu-model must be one of Slurm's GRES types, and {printable(request.model)} is not one.\n"
            "To list them: sinfo -o %G"
        )


def _find_program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise GpurunError(
            f"--slurm needs {name}, which was not found.\nRun this on a login node, or leave out --slurm."
        )
    return path


def exec_srun(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with srun, and make it use gpurun's exit statuses for its own failures."""
    statuses = {"SLURM_EXIT_IMMEDIATE": str(Unavailable.status), "SLURM_EXIT_ERROR": str(GpurunError.status)}
    path = _find_program(words[0])
    daemon.restore_hidden_signals()
    os.execve(path, list(words), {**environment, **statuses})


def submit(words: Sequence[str], script: str, environment: Mapping[str, str]) -> str:
    """Run sbatch, and return Slurm's id for the job."""
    command = [_find_program(words[0]), *words[1:]]
    result = subprocess.run(command, input=os.fsencode(script), stdout=subprocess.PIPE, env=environment, check=False)
    if result.returncode:
        raise GpurunError("sbatch did not accept the job.\nTo see the sbatch command, add --dry-run.")
    return result.stdout.decode().strip().partition(";")[0]  # A cluster's name may follow the id.
