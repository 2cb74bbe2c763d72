"""Running a command on stand-in GPUs, with a ledger of their own."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gpurun.client.mode import open_ledger
from gpurun.config import files
from gpurun.driver import replay, standin, variables
from gpurun.errors import GpurunError, LedgerError, NotFound, NotRunnable
from gpurun.ledger import locks
from gpurun.spool import location
from gpurun.state import listings
from gpurun.text import counted, printable

# These describe the real machine's GPUs, or a job on them.
_VARIABLES_TO_UNSET = (variables.MASK, "GPURUN_JOB", "GPURUN_UUIDS", "GPURUN_MEMORY_FRACTION")


def run(gpu_count: int, report: str | None, command: Sequence[str], say: Callable[[str], None]) -> int:
    """Run `command`, or a shell if it is empty, and return its exit status or minus the signal that killed it.

    The GPUs are those in the file `report`, or else `gpu_count` ordinary ones.
    """
    folder = Path(tempfile.mkdtemp(prefix="gpurun-sandbox-"))
    keep_folder = False
    try:
        hardware = _create_hardware(folder, gpu_count, report)
        _set_environment(folder, hardware)
        say(f"sandbox with {counted(len(hardware.gpus), 'stand-in GPU')}. Stand-ins are not real, and compute nothing.")
        if not command:
            say("try gpurun and gpuctl in this shell, and leave it with exit.")
            command = [os.environ.get("SHELL") or "/bin/sh"]
        status = _run_command(command)
        keep_folder = _has_jobs()
        if keep_folder:
            say(f"jobs are still in the sandbox, so {folder} is left in place.")
        return status
    finally:
        if not keep_folder:
            shutil.rmtree(folder, ignore_errors=True)
            _remove_spool(folder)


def _create_hardware(folder: Path, gpu_count: int, report: str | None) -> standin.Hardware:
    """Create the stand-in GPUs, and build their driver, in `folder`."""
    hardware = standin.Hardware.create(folder, gpu_count if report is None else 0)
    if report is not None:
        replay.load(report, hardware)
        hardware.save()
    folder.chmod(0o755)
    standin.build(folder)
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise GpurunError(f"libraries cannot be loaded from {folder.parent}.\nSet TMPDIR to a folder without noexec.")
    return hardware


def _set_environment(folder: Path, hardware: standin.Hardware) -> None:
    """Make this process and its children use the sandbox's driver, ledger and policy, and this copy of gpurun."""
    os.environ.update(hardware.environment(folder))
    os.environ["GPURUN_STATE_DIR"] = str(folder / "ledger")
    if not os.environ.get("GPURUN_CONFIG"):  # The real machine's policy does not fit, as its pools name other GPUs.
        empty_policy = folder / "config.toml"
        empty_policy.touch()
        empty_policy.chmod(0o644)
        os.environ["GPURUN_CONFIG"] = str(empty_policy)
    for name in _VARIABLES_TO_UNSET:
        os.environ.pop(name, None)
    bin_folder = os.path.dirname(os.path.abspath(sys.argv[0]))
    if shutil.which("gpurun") != os.path.join(bin_folder, "gpurun"):
        os.environ["PATH"] = f"{bin_folder}:{os.environ.get('PATH', os.defpath)}"


def _run_command(command: Sequence[str]) -> int:
    try:
        child = subprocess.Popen(command, close_fds=False)
    except FileNotFoundError:
        raise NotFound(f"{printable(command[0])}: command not found.") from None
    except OSError as error:
        raise NotRunnable(f"cannot run {printable(command[0])}: {error.strerror}.") from None
    for signum in (signal.SIGINT, signal.SIGQUIT):  # The terminal sends these to the command as well.
        signal.signal(signum, signal.SIG_IGN)
    for signum in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda received, _: child.send_signal(received))
    return child.wait()


def _has_jobs() -> bool:
    """Whether the sandbox still has jobs, after the keepers of those that just ended have had a moment to exit."""
    try:
        machine = open_ledger(files.ledger_path(), lenient=True)
    except GpurunError:  # No job can be using a ledger that cannot be opened.
        return False
    deadline = time.monotonic() + 1
    while any(name.endswith(".lock") for name in machine.folder.names()) and time.monotonic() < deadline:
        time.sleep(0.01)
    # A keeper removes a ticket and then writes its owner's usage, both under the mutex. This waits for that write.
    with suppress(LedgerError), locks.mutex(machine.folder):
        pass
    return bool(machine.scan().live) or any(not listings.hold_of(each) for each in machine.backlog.all())


def _remove_spool(folder: Path) -> None:
    """The sandbox's ledger has a spool of its own, among the user's real files."""
    if files.ledger_path() == str(folder / "ledger") and (spool := location.existing()):
        for suffix in ("", "-journal", ".lock"):
            Path(spool.path + suffix).unlink(missing_ok=True)
