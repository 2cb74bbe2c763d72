"""Starting this same copy of gpurun in a fresh Python, for callers that cannot fork."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec

NEEDED = ("gpurun", "click", "psutil", "pynvml", "rich", "tomli", "yaml")


def calling(module: str, function: str, python: str = "", folders: Sequence[str] = ()) -> list[str]:
    """The command line. Isolated, so that nothing in the caller's folder or environment stands in for a module."""
    return [python or sys.executable, "-I", "-S", "-c", code(module, function, folders or _our_folders())]


def code(module: str, function: str, folders: Sequence[str]) -> str:
    return f"import sys; sys.path += {list(folders)!a}; from {module} import {function}; {function}()"


def _our_folders() -> list[str]:
    folders: dict[str, None] = {}
    for name in NEEDED:
        if (spec := find_spec(name)) and spec.origin:
            folder = os.path.dirname(os.path.abspath(spec.origin))
            folders[os.path.dirname(folder) if spec.submodule_search_locations else folder] = None
    return list(folders)
