"""Keeping calls that may hang, such as writes to a home folder on NFS, out of an event loop."""

import threading
from collections.abc import Callable

_PATIENCE = 0.2
_MAX_THREADS_FOR_PATIENCE = 4


def start(function: Callable[[], object]) -> threading.Thread | None:
    """Call `function` in a thread, or in this one if a limit on processes or memory forbids another."""
    thread = threading.Thread(target=function, daemon=True)
    try:
        thread.start()
    except RuntimeError:
        function()
        return None
    return thread


def call_briefly(function: Callable[[], object]) -> None:
    """Call `function`, and leave it to finish by itself if it takes long. Once several hang, none is waited for."""
    thread = start(function)
    if thread and threading.active_count() <= _MAX_THREADS_FOR_PATIENCE:
        thread.join(_PATIENCE)
