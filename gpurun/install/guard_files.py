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


def script(python: str = "", folders: Sequence[str] = ()) -> str:
    """What the library runs. The program decides what Ctrl-C means, so its helper ignores it."""
    helper = shlex.join(interpreter.calling("gpurun.client.guard", "main", python, folders))
    return f"trap '' INT QUIT\nexec {helper} \"$@\"\n"


def build() -> Path:
    """The library's path. It is built once, and kept among data rather than caches, since profiles name it."""
    version = hashlib.sha256(
        os.fsencode(script() + os.uname().machine) + (SOURCES / "guard.c").read_bytes()
    ).hexdigest()
    data = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")).absolute()
    folder = data / "gpurun" / f"guard-{version[:12]}"
    if not (folder / LIBRARY).exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            build_libraries({draft / LIBRARY: ["guard.c"]}, "the guard")
            (draft / "ask").write_bytes(os.fsencode(script()))
            folder.mkdir(exist_ok=True)
            for name in ("ask", LIBRARY):  # The library last, as it marks the folder complete.
                (draft / name).replace(folder / name)
        finally:
            shutil.rmtree(draft)
    return folder / LIBRARY
