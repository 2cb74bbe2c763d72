"""Turning a request into an srun or sbatch command. Slurm's own commands take it from there."""

import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

from gpurun.errors import GpurunError, Unavailable, UsageError
from gpurun.host import daemon, system
from gpurun.model.request import Request
from gpurun.text import printable

# The options that Slurm can honour.
HONOURED = (
    *(
        "after",
        "deadline",
        "detach",
        "dry_run",
        "each_line",
        "exclusive",
        "gpu_model",
        "gpus",
    ),
    *(
        "max_parallel",
        "name",
        "nodes",
        "output",
        "priority",
        "quiet",
        "slurm",
        "time",
        "verbose",
        "wait",
        "wait_timeout",
    ),
)
_NOW = 3  # Seconds. Slurm may take a moment to find even an idle node.
_TASK = 'unset SLURM_EXIT_ERROR SLURM_EXIT_IMMEDIATE; exec env CUDA_DEVICE_ORDER=PCI_BUS_ID "$@"'
_NODE_TASK = (
    'first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1); '
    'address=$(scontrol -o show node "$first" | sed -n "s/.* NodeAddr=\\([^ ]*\\).*/\\1/p"); '
    f'export GPURUN_NODE_RANK="$SLURM_NODEID" GPURUN_FIRST_NODE="${{address:-$first}}"; {_TASK}'
)


class Job(NamedTuple):
    request: Request
    nodes: int | None
    site_arguments: Sequence[str]

    def srun(self, words: Sequence[str], quiet: bool) -> list[str]:
        request = self.request
        patience = None if request.wait else _NOW
        if request.wait_timeout is not None:
            patience = max(math.ceil(request.wait_timeout), _NOW)
        waiting = [] if patience is None else [f"--immediate={patience}"]
        # Without --disable-status, a first Ctrl-C only asks for the job's status.
        return ["srun", *self._allocation(), *waiting, *["--quiet"] * quiet, "--disable-status", *self._step(), *words]

    def sbatch(
        self, commands: Sequence[Sequence[str]], *, array: bool, most: int | None, log: str | None
    ) -> tuple[list[str], str]:
        """The command, and the script for its standard input."""
        request = self.request
        if not request.wait or request.wait_timeout is not None:
            raise UsageError("sbatch always waits, so --no-wait and --wait-timeout cannot go with --slurm -d.")
        words = ["sbatch", "--parsable", *self._allocation(), *["--kill-on-invalid-dep=yes"] * bool(request.after)]
        if log is not None:
            if "\\" in log:
                raise UsageError("Slurm drops the backslashes in a log's name. Choose another.")
            words += [f"--output={os.path.abspath(log).replace('%', '%%')}", "--open-mode=append"]
        if array:
            words.append(f"--array=0-{len(commands) - 1}" + (f"%{most}" if most else ""))
            cases = "".join(f"{at}) set -- {shlex.join(command)} ;;\n" for at, command in enumerate(commands))
            choose = f"case $SLURM_ARRAY_TASK_ID in\n{cases}esac"
        else:
            choose = f"set -- {shlex.join(commands[0])}"
        return words, f'#!/bin/sh\n{choose}\nexec srun {shlex.join(self._step())} "$@"\n'

    def _allocation(self) -> list[str]:
        request = self.request
        if request.gpus is None:
            raise UsageError("Slurm needs a number of GPUs for each node, so -g all cannot go with --slurm.")
        if request.priority > 0:
            raise UsageError("Slurm lets nobody raise their own priority, so --priority high cannot go with --slurm.")
        if request.model is not None and not re.fullmatch(r"[\w.+-]+", request.model):
            raise UsageError(
                f"with --slurm, --gpu-model is a GRES type, which {printable(request.model)} is not.\n"
                "To see them: sinfo -o %G"
            )
        kind = "" if request.model is None else f"{request.model.lower()}:"
        nodes = self.nodes or 1
        words = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", f"--gres=gpu:{kind}{request.gpus}"]
        words.append(f"--job-name={printable(request.name or request.command[:60] or 'gpurun')}")
        if request.time is not None:
            words.append(f"--time={math.ceil(request.time / 60)}")
        if request.deadline is not None:
            due = time.localtime(request.deadline + system.epoch())
            words.append(time.strftime("--deadline=%Y-%m-%dT%H:%M:%S", due))
        if request.after:
            words.append("--dependency=afterok:" + ":".join(map(str, request.after)))
        return [*self.site_arguments, *words, *["--nice=100"] * (request.priority < 0)]

    def _step(self) -> list[str]:
        return ["--export=ALL", "--kill-on-bad-exit=1", "/bin/sh", "-c", _NODE_TASK if self.nodes else _TASK, "gpurun"]


def _program(name: str) -> str:
    if (path := shutil.which(name)) is None:
        raise GpurunError(
            f"--slurm needs {name}, which was not found.\nRun this on a login node, or leave out --slurm."
        )
    return path


def exec_srun(words: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    statuses = {"SLURM_EXIT_IMMEDIATE": str(Unavailable.status), "SLURM_EXIT_ERROR": str(GpurunError.status)}
    path = _program(words[0])
    daemon.restore_hidden_signals()
    os.execve(path, list(words), {**environment, **statuses})


def submit(words: Sequence[str], script: str, environment: Mapping[str, str]) -> str:
    """Slurm's id for the job."""
    command = [_program(words[0]), *words[1:]]
    done = subprocess.run(command, input=os.fsencode(script), stdout=subprocess.PIPE, env=environment, check=False)
    if done.returncode:
        raise GpurunError("sbatch did not take the job.\nTo see what was asked of it, add --dry-run.")
    return done.stdout.decode().strip().partition(";")[0]
