"""Names and groups, also for uids that have no passwd entry."""

import grp
import os
import pwd
from contextlib import suppress
from functools import cache

from gpurun.model.settings import User


@cache
def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@cache
def user(uid: int) -> User:
    """Groups go by name and by number. Our own are those that the kernel has for this process."""
    gids: list[int] = []
    if uid == os.geteuid():
        gids = [os.getegid(), *os.getgroups()]
    else:
        with suppress(KeyError):
            entry = pwd.getpwuid(uid)
            gids = os.getgrouplist(entry.pw_name, entry.pw_gid)
    groups = set(map(str, gids))
    for gid in gids:
        with suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return User(uid, name_of(uid), frozenset(groups))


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
