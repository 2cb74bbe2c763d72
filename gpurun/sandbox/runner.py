"""Running a command on stand-in GPUs, with a ledger of their own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpurun.client.mode import open_ledger
from gpurun.config import files
from gpurun.driver import replay, standin
from gpurun.errors import GpurunError, NotFound, NotRunnable
from gpurun.text import counted, printable

_OF_THE_REAL_MACHINE = ("CUDA_VISIBLE_DEVICES", "GPURUN_JOB", "GPURUN_UUIDS", "GPURUN_MEMORY_FRACTION")


def run(gpus: int, report: str | None, words: Sequence[str], say: Callable[[str], None]) -> int:
    """The command's exit status, or minus its signal. With no command, a shell.

    The GPUs are those of `report`, or else `gpus` ordinary ones.
    """
    folder = Path(tempfile.mkdtemp(prefix="gpurun-sandbox-"))
    busy = False
    try:
        hardware = standin.Hardware.create(folder, gpus if report is None else 0)
        if report is not None:
            replay.load(report, hardware)
            hardware.save()
        _prepare(folder, hardware)
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            raise GpurunError(
                f"libraries cannot be loaded from {folder.parent}.\nSet TMPDIR to a folder without noexec."
            )
        say(f"sandbox with {counted(len(hardware.gpus), 'stand-in GPU')}: not real, and computing nothing.")
        if not words:
            say("try gpurun and gpuctl in this shell, and leave it with exit.")
        status = _wait_for(words or [os.environ.get("SHELL") or "/bin/sh"])
        if busy := _has_jobs():
            say(f"jobs are still in the sandbox, so {folder} is left in place.")
        return status
    finally:
        if not busy:
            shutil.rmtree(folder, ignore_errors=True)


def _prepare(folder: Path, hardware: standin.Hardware) -> None:
    folder.chmod(0o755)
    standin.build(folder)
    os.environ.update(hardware.environment(folder))
    os.environ["GPURUN_STATE_DIR"] = str(folder / "ledger")
    if not os.environ.get("GPURUN_CONFIG"):  # The real machine's pools name other GPUs.
        (folder / "config.toml").touch()
        (folder / "config.toml").chmod(0o644)
        os.environ["GPURUN_CONFIG"] = str(folder / "config.toml")
    for name in _OF_THE_REAL_MACHINE:
        os.environ.pop(name, None)
    programs = os.path.dirname(os.path.abspath(sys.argv[0]))
    if shutil.which("gpurun") != os.path.join(programs, "gpurun"):
        os.environ["PATH"] = f"{programs}:{os.environ.get('PATH', os.defpath)}"


def _wait_for(words: Sequence[str]) -> int:
    try:
        child = subprocess.Popen(words, close_fds=False)
    except FileNotFoundError:
        raise NotFound(f"{printable(words[0])}: command not found.") from None
    except OSError as error:
        raise NotRunnable(f"cannot run {printable(words[0])}: {error.strerror}.") from None
    for number in (signal.SIGINT, signal.SIGQUIT):  # The terminal sends these to the command as well.
        signal.signal(number, signal.SIG_IGN)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: child.send_signal(received))
    return child.wait()


def _has_jobs() -> bool:
    """Keepers of jobs that have just ended get a moment to leave."""
    try:
        machine = open_ledger(files.ledger_path(), lenient=True)
    except GpurunError:
        return False
    deadline = time.monotonic() + 1
    while any(name.endswith(".lock") for name in machine.folder.names()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(machine.scan().live)
