"""User names and groups, also for uids that have no passwd entry."""

import grp
import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from gpurun.model.settings import User

_NO_GROUP = 65534


class Caller(NamedTuple):
    """The user for whom a process acts, with the groups that the kernel has for that user's process."""

    uid: int
    gids: tuple[int, ...]


def current() -> Caller:
    """The user of this process. Root's keeper acts for another, whom the setuid launcher names."""
    return Caller(os.geteuid(), (os.getegid(), *os.getgroups()))


@cache
def name_of(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@cache
def describe(caller: Caller) -> User:
    return User(caller.uid, name_of(caller.uid), _group_names(caller.gids))


@cache
def lookup(uid: int) -> User:
    """A user, with the groups that the user database lists."""
    return User(uid, name_of(uid), _group_names(_listed_gids(uid)))


def with_all_groups(caller: Caller, uid: int) -> User:
    """A user with the groups that the user database lists and, if it is the caller, those of their process too.

    Limits go by these, so that a login that lacks a group does not escape that group's limits.
    """
    listed = lookup(uid)
    return listed._replace(groups=listed.groups | describe(caller).groups) if uid == caller.uid else listed


def groups_of(uid: int) -> dict[int, str]:
    """The names of the groups that the user database lists for a user, by gid."""
    return {gid: _group_name(gid) for gid in _listed_gids(uid)}


def _listed_gids(uid: int) -> list[int]:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return []
    return os.getgrouplist(entry.pw_name, entry.pw_gid)


def _group_names(gids: Iterable[int]) -> frozenset[str]:
    """Each group's number, and its name if it has one. The policy may use either."""
    return frozenset(name for gid in gids for name in (str(gid), _group_name(gid)))


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


@contextmanager
def rights_of(uid: int) -> Iterator[None]:
    """Make root act with this user's rights for a while. For any other user, this does nothing."""
    if os.geteuid() != 0 or uid == 0:
        yield
        return
    own_gid, own_groups = os.getegid(), os.getgroups()
    gids = _listed_gids(uid)
    try:
        os.setgroups(gids)
        os.setegid(gids[0] if gids else _NO_GROUP)
        os.seteuid(uid)
        yield
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        os.setgroups(own_groups)


def uid_of(name: str) -> int | None:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        return None


def exists(name: str) -> bool:
    """Whether a user name, uid or @group is known on this machine."""
    if not name.startswith("@"):
        return uid_of(name) is not None
    try:
        return name[1:].isdecimal() or bool(grp.getgrnam(name[1:]))
    except (KeyError, ValueError):
        return False


def others_can_change(path: str) -> bool:
    """Whether a user other than this one and root could write the file, or put another in its place."""
    for current in {os.path.abspath(path), os.path.realpath(path)}:
        while current != "/":
            status = os.lstat(current)
            is_protected = stat.S_ISLNK(status.st_mode) or (
                stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX
            )
            if status.st_uid not in (0, os.geteuid()) or (status.st_mode & 0o022 and not is_protected):
                return True
            current = os.path.dirname(current)
    return False
