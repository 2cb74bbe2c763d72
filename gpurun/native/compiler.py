"""Building the C sources in gpurun/native on demand, which keeps the wheel pure Python."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpurun.errors import GpurunError

SOURCES = Path(__file__).resolve().parent
_INSTALL = "Install one: sudo apt install gcc libc6-dev   (or: sudo dnf install gcc, or: conda install c-compiler)"


def find(purpose: str) -> list[str]:
    chosen = shlex.split(os.environ.get("CC", ""))
    compiler = chosen or [name for name in ("cc", "gcc", "clang") if shutil.which(name)][:1]
    if not compiler or not shutil.which(compiler[0]):
        missing = f"CC names {chosen[0]}, which was not found" if chosen else "there is none"
        raise GpurunError(f"{purpose} needs a C compiler, and {missing}.\n{_INSTALL}")
    return compiler


def build_libraries(libraries: Mapping[Path, Sequence[str]], purpose: str) -> None:
    flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-ldl", "-Wl,-z,nodelete"]
    build(libraries, lambda path: [*flags, f"-Wl,-soname,{path.name}"], purpose)


def build(targets: Mapping[Path, Sequence[str]], flags: Callable[[Path], Sequence[str]], purpose: str) -> None:
    """Compile each target from its sources, side by side. CC and CFLAGS are honoured."""
    compiler, extra = find(purpose), shlex.split(os.environ.get("CFLAGS", ""))
    builds = [
        subprocess.Popen(
            [*compiler, "-o", path, *(SOURCES / name for name in sources), *flags(path), *extra],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        for path, sources in targets.items()
    ]
    for each, complaint in [(each, each.communicate()[1]) for each in builds]:
        if each.returncode:
            raise GpurunError(f"{purpose} could not be compiled:\n{complaint.strip()[-2000:]}\n{_INSTALL}")
    for path in targets:
        path.chmod(0o755)
