"""Checking the URLs of --notify, and sending a message to them."""

import hashlib
import json
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from gpurun import paths
from gpurun.errors import GpurunError, UsageError
from gpurun.hooks.messages import Message
from gpurun.host import daemon, interpreter
from gpurun.text import printable

TIMEOUT = 60.0
_MAX_REPORT_LENGTH = 1000


def require_valid(urls: Sequence[str]) -> None:
    """Raise UsageError if Apprise is missing, or does not accept a URL. Nothing is sent.

    The check takes most of a second, so a digest of the URLs that passed it last is kept.
    """
    if find_spec("apprise") is None:
        raise UsageError(
            "--notify needs Apprise, which is not installed with this gpurun.\n"
            "Install gpurun with its extra, from its folder: pipx install --force '.[notify]'"
        )
    path = Path(paths.state_folder(), "checked-urls")
    digest = hashlib.sha256(json.dumps(urls).encode()).hexdigest().encode()
    with suppress(OSError):
        if path.read_bytes() == digest:
            return
    if problem := _run_sender({"urls": urls}, os.environ):
        raise UsageError(
            f"--notify cannot be used: {printable(problem.splitlines()[-1])}.\n"
            "Write it as Apprise's manual does, for example: ntfys://ntfy.sh/TOPIC or mailto://USER:PASSWORD@HOST"
        )
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        path.write_bytes(digest)


def send(urls: Sequence[str], message: Message, environment: Mapping[str, str]) -> None:
    """Raise GpurunError unless every service has taken the message. `environment` may name a proxy."""
    if problem := _run_sender({"urls": urls, "message": message._asdict()}, environment):
        raise GpurunError(_without_secrets(problem, urls))


def _without_secrets(text: str, urls: Sequence[str]) -> str:
    """Apprise's reports quote parts of a URL, such as a topic, and people attach gpurun's log to bug reports."""
    parts = {part for url in urls for part in re.findall(r"[^\s/:@?&=#,]{4,}", f"{url} {unquote(url)}")}
    for part in sorted(parts - {url.partition(":")[0] for url in urls}, key=len, reverse=True):
        text = text.replace(part, "***")
    return text


def _run_sender(order: Mapping[str, object], environment: Mapping[str, str]) -> str:
    """Returns what went wrong, if anything."""
    folders = [*interpreter.our_folders(), *filter(os.path.isabs, sys.path)]
    command = interpreter.calling("gpurun.hooks.sender", "main", folders=folders)
    try:
        with daemon.hiding_sigchld():
            done = subprocess.run(
                command, input=json.dumps(order).encode(), env=environment, capture_output=True, timeout=TIMEOUT
            )
    except subprocess.TimeoutExpired:
        return f"there was no answer in {TIMEOUT:.0f} seconds"
    if done.returncode == 0:
        return ""
    return done.stderr.decode(errors="replace").strip()[-_MAX_REPORT_LENGTH:] or "Apprise has failed"
