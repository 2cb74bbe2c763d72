"""Starting this same copy of gpurun in a fresh Python, for callers that cannot fork."""

import os
import sys
from importlib.util import find_spec

_NEEDED = ("gpurun", "click", "psutil", "pynvml", "rich", "tomli")


def calling(module: str, function: str) -> list[str]:
    """The command line. Isolated, so that nothing in the caller's folder or environment stands in for a module."""
    folders: dict[str, None] = {}
    for name in _NEEDED:
        if (spec := find_spec(name)) and spec.origin:
            folder = os.path.dirname(os.path.abspath(spec.origin))
            folders[os.path.dirname(folder) if spec.submodule_search_locations else folder] = None
    code = f"import sys; sys.path += {list(folders)!a}; from {module} import {function}; {function}()"
    return [sys.executable, "-I", "-S", "-c", code]
