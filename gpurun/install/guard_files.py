"""Building the guard for this user and this copy of gpurun."""

import hashlib
import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpurun.host import interpreter
from gpurun.native.compiler import SOURCES, build_libraries

LIBRARY = "libgpurun-guard.so"
SCRIPT = "ask"  # The library runs the file of this name in its own folder.


def script(python: str = "", folders: Sequence[str] = ()) -> str:
    """The shell script that starts the guard's helper process.

    The helper ignores Ctrl-C, because the guarded program decides what that means.
    """
    helper = shlex.join(interpreter.calling("gpurun.client.guard", "main", python, folders))
    return f"trap '' INT QUIT\nexec {helper} \"$@\"\n"


def build() -> Path:
    """Build the guard unless it is built already, and return the library's path.

    It is kept with the user's data and not in a cache, because shell profiles refer to it.
    """
    inputs = os.fsencode(script() + os.uname().machine) + (SOURCES / "guard.c").read_bytes()
    version = hashlib.sha256(inputs).hexdigest()[:12]
    data_home = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")).absolute()
    folder = data_home / "gpurun" / f"guard-{version}"
    if not (folder / LIBRARY).exists():
        _build_in(folder)
    return folder / LIBRARY


def _build_in(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        build_libraries({draft / LIBRARY: ["guard.c"]}, "the guard")
        (draft / SCRIPT).write_bytes(os.fsencode(script()))
        folder.mkdir(exist_ok=True)
        for name in (SCRIPT, LIBRARY):  # The library is moved last, because it shows that the folder is complete.
            (draft / name).replace(folder / name)
    finally:
        shutil.rmtree(draft)
