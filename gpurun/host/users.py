"""Names and groups, also for uids that have no passwd entry."""

import grp
import os
import pwd
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

from gpurun.model.settings import User

_NO_GROUP = 65534
_served: tuple[int, list[int]] | None = None


def serve(uid: int, gids: list[int]) -> None:
    """Make this process, which is root, act for another user from now on."""
    global _served
    _served = uid, gids


def is_serving() -> bool:
    return _served is not None


def caller() -> int:
    """The user for whom this process acts."""
    return _served[0] if _served else os.geteuid()


@cache
def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@cache
def user(uid: int) -> User:
    """Groups go by name and by number. The caller's are those that the kernel has for their process."""
    gids: list[int] = []
    if uid == caller():
        gids = _served[1] if _served else [os.getegid(), *os.getgroups()]
    else:
        with suppress(KeyError):
            entry = pwd.getpwuid(uid)
            gids = os.getgrouplist(entry.pw_name, entry.pw_gid)
    groups = set(map(str, gids))
    for gid in gids:
        with suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return User(uid, name_of(uid), frozenset(groups))


@contextmanager
def rights_of(uid: int) -> Iterator[None]:
    """Root has only this user's rights for a while. For anybody else, nothing changes."""
    if os.geteuid() != 0 or uid == 0:
        yield
        return
    gid, groups = os.getegid(), os.getgroups()
    theirs = [int(group) for group in user(uid).groups if group.isdecimal()]
    try:
        os.setgroups(theirs)
        os.setegid(theirs[0] if theirs else _NO_GROUP)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(gid)
        os.setgroups(groups)


def uid_of(name: str) -> int | None:
    with suppress(KeyError, ValueError):
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    return None


def exists(name: str) -> bool:
    """Whether a user name, uid or @group is known here."""
    if not name.startswith("@"):
        return uid_of(name) is not None
    with suppress(KeyError, ValueError):
        return name[1:].isdecimal() or bool(grp.getgrnam(name[1:]))
    return False
