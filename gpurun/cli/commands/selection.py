"""The arguments and options with which several of gpuctl's commands select jobs."""

import os
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from gpurun.cli.commands import params
from gpurun.cli.common import Parsed
from gpurun.control.selecting import Selection
from gpurun.errors import BadValue, UsageError
from gpurun.host import users
from gpurun.text import printable

HELP = "JOBS is ids and ranges, such as 41,43 50-59. A sweep's id means all its lines."


def _parse_jobs(text: str) -> list[int | range]:
    found: list[int | range] = []
    for word in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
        if match is None:
            raise BadValue("is not a job id or a range of them", "41", "50-59")
        if match[2] and int(match[2]) < int(match[1]):
            raise BadValue("is a range that ends before it begins", f"{match[2]}-{match[1]}")
        found.append(range(int(match[1]), int(match[2]) + 1) if match[2] else int(match[1]))
    return found


def jobs(*, required: bool = True, by_user: bool = True) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Give a command the parameter `selection`."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(command)
        def run(words: Sequence[list[int | range]], everything: bool, pattern: str | None, **others: Any) -> Any:
            user, parts = others.pop("user", None), [part for word in words for part in word]
            uid = os.geteuid() if user is None else users.uid_of(user)
            if uid is None:
                raise UsageError(f"there is no user {printable(user)}.")
            ids = tuple(part for part in parts if isinstance(part, int))
            ranges = tuple(part for part in parts if isinstance(part, range))
            if ids and (everything or pattern is not None):
                raise UsageError(
                    "give either job ids, or --all or --name, but not both.\n"
                    "Here --name selects jobs. To rename one, use: gpuctl edit ID -n NAME"
                )
            selection = Selection(uid, ids, ranges, everything or (user is not None and not parts), pattern)
            if required and not ids and not selection.searches:
                name = click.get_current_context().info_name
                raise UsageError(f"no job is named.\nFor example: gpuctl {name} 41,43 50-59, or: gpuctl {name} --all")
            return command(selection=selection, **others)

        if by_user:
            run = click.option("-u", "--user", metavar="USER", help="Select this user's jobs instead of yours.")(run)
        name_help = "Select your jobs whose name, or else command, matches this pattern: 'lr-*'."
        with_name = click.option("--name", "pattern", metavar="GLOB", type=params.TEXT, help=name_help)(run)
        with_all = click.option("--all", "everything", is_flag=True, help="Select all your jobs.")(with_name)
        return click.argument("words", metavar="[JOBS]...", type=Parsed("jobs", _parse_jobs), nargs=-1)(with_all)

    return decorate
