"""Starting this same copy of gpurun in a fresh Python, for callers that cannot fork."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec

NEEDED = ("gpurun", "click", "cloudpickle", "psutil", "pynvml", "rich", "tomli", "yaml")


def calling(module: str, function: str, python: str = "", folders: Sequence[str] = ()) -> list[str]:
    """The command line that calls `function` in a fresh Python.

    That Python is isolated, so that nothing in the caller's folder or environment can replace a module.
    """
    return [python or sys.executable, "-I", "-S", "-c", code(module, function, folders or our_folders())]


def code(module: str, function: str, folders: Sequence[str]) -> str:
    """The Python statements that import `function` from these folders and call it."""
    return f"import sys; sys.path += {list(folders)!a}; from {module} import {function}; {function}()"


def our_folders() -> list[str]:
    """The folders from which this process would import gpurun and its dependencies."""
    folders = []
    for name in NEEDED:
        spec = find_spec(name)
        if spec is None or not spec.origin:
            continue
        folder = os.path.dirname(os.path.abspath(spec.origin))
        if spec.submodule_search_locations:  # The origin of a package is its __init__.py, one level further down.
            folder = os.path.dirname(folder)
        if folder not in folders:
            folders.append(folder)
    return folders
