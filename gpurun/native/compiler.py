"""Building the C sources in gpurun/native on demand, which keeps the wheel pure Python."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpurun.errors import GpurunError

SOURCES = Path(__file__).resolve().parent
_HOW_TO_INSTALL = "sudo apt install gcc libc6-dev   (or: sudo dnf install gcc, or: conda install c-compiler)"


def find(purpose: str) -> list[str]:
    """The command that runs the C compiler. `purpose` names what needs it, for the error message."""
    if from_variable := shlex.split(os.environ.get("CC", "")):
        if shutil.which(from_variable[0]):
            return from_variable
        problem = f"CC names {from_variable[0]}, which was not found"
    else:
        for name in ("cc", "gcc", "clang"):
            if shutil.which(name):
                return [name]
        problem = "there is none"
    raise GpurunError(f"{purpose} needs a C compiler, and {problem}.\nInstall one: {_HOW_TO_INSTALL}")


def build_libraries(libraries: Mapping[Path, Sequence[str]], purpose: str) -> None:
    """Compile each shared library from its sources."""
    flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-ldl", "-Wl,-z,nodelete"]
    build(libraries, lambda path: [*flags, f"-Wl,-soname,{path.name}"], purpose)


def build(targets: Mapping[Path, Sequence[str]], flags: Callable[[Path], Sequence[str]], purpose: str) -> None:
    """Compile each target from its sources, in parallel. CC and CFLAGS are honoured."""
    compiler = find(purpose)
    user_flags = shlex.split(os.environ.get("CFLAGS", ""))
    builds = [
        subprocess.Popen(
            [*compiler, "-o", path, *(SOURCES / name for name in sources), *flags(path), *user_flags],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        for path, sources in targets.items()
    ]
    messages = [process.communicate()[1] for process in builds]  # All must end before a failure is raised.
    for process, message in zip(builds, messages, strict=True):
        if process.returncode:
            raise GpurunError(
                f"{purpose} could not be compiled:\n{message.strip()[-2000:]}\n"
                f"If the compiler or its headers are incomplete, install them: {_HOW_TO_INSTALL}"
            )
    for path in targets:
        path.chmod(0o755)
