"""Making the submission of a background job. The agent does that for a thin client, and a full client for itself."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from gpurun import log
from gpurun.agent import environment, options
from gpurun.model.handling import Handling
from gpurun.protocol.messages import LeaseRequest
from gpurun.protocol.submission import Submission

_DESCRIPTOR_NAMES = ("/dev/fd/", "/dev/stdin", "/dev/stdout", "/dev/stderr", "/proc/")


def submission(
    asked: LeaseRequest,
    settings: options.Layer,
    typed: Sequence[str],
    words: Sequence[str],
    caller: Mapping[str, str],
    directory: str,
) -> Submission:
    """`directory` leads to the caller's working directory through /proc."""
    setting = partial(options.value, settings)
    path, output, hooks = os.readlink(directory), setting("output"), options.hooks_from(settings)
    # In any other process, such a name would mean one of that process's own files.
    is_descriptor = bool(output) and os.path.abspath(os.path.join(path, output)).startswith(_DESCRIPTOR_NAMES)
    handling = Handling(
        retries=setting("retries", 0),
        max_parallel=setting("max_parallel"),
        max_failures=setting("max_failures"),
        quiet=asked.quiet,
        debug=log.is_debugging(),
        outer_uuids=asked.outer_uuids,
        named_log=bool(output) and not is_descriptor,
        has_hooks=hooks is not None,
    )
    sends_directory = not _leads_to(path, directory)
    return Submission(
        asked.request,
        handling,
        tuple(words),
        tuple(f"{name}={value}" for name, value in environment.for_background(caller).items()),
        path,
        output=os.path.abspath(os.path.join(path, output)) if handling.named_log else None,
        hold=setting("hold", False),
        store=not setting("no_store"),
        typed=tuple(typed),
        hooks=hooks,
        sends_directory=sends_directory,
        sends_output=bool(output) and (sends_directory or is_descriptor or _is_stream(os.path.join(path, output))),
    )


def _leads_to(path: str, directory: str) -> bool:
    """False for a directory that has been deleted, or is beneath one that this user may not enter."""
    try:
        return os.path.samefile(path, directory)
    except OSError:
        return False


def _is_stream(path: str) -> bool:
    """Whether opening it again later would give something else, as with a FIFO or a terminal."""
    return path != os.devnull and os.path.exists(path) and not os.path.isfile(path)
