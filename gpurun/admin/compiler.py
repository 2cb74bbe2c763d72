"""Building the C sources in gpurun/native on demand, which keeps the wheel pure Python."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpurun.errors import GpurunError

SOURCES = Path(__file__).resolve().parent.parent / "native"
_INSTALL = "Install one: sudo apt install gcc libc6-dev   (or: sudo dnf install gcc, or: conda install c-compiler)"


def build_libraries(libraries: Mapping[Path, Sequence[str]], purpose: str) -> None:
    """Compile each shared library from its sources, side by side. CC and CFLAGS are honoured."""
    chosen = shlex.split(os.environ.get("CC", ""))
    compiler = chosen or [name for name in ("cc", "gcc", "clang") if shutil.which(name)][:1]
    if not compiler or not shutil.which(compiler[0]):
        missing = f"CC names {chosen[0]}, which was not found" if chosen else "there is none"
        raise GpurunError(f"{purpose} needs a C compiler, and {missing}.\n{_INSTALL}")
    flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", *shlex.split(os.environ.get("CFLAGS", ""))]
    builds = [
        subprocess.Popen(
            [*compiler, *flags, f"-Wl,-soname,{path.name}", "-o", path, *(SOURCES / name for name in sources), "-ldl"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        for path, sources in libraries.items()
    ]
    for build, complaint in [(build, build.communicate()[1]) for build in builds]:
        if build.returncode:
            raise GpurunError(f"{purpose} could not be compiled:\n{complaint.strip()[-2000:]}\n{_INSTALL}")
    for path in libraries:
        path.chmod(0o755)
