"""What `gpuctl install` has done. Keepers take the fence's settings from here, as an edit alone moves no fence."""

from typing import NamedTuple

from gpurun import codec, paths
from gpurun.errors import ConfigError
from gpurun.model.settings import Enforce

VERSION = 1


class Manifest(NamedTuple):
    release: str  # The folder with root's copy of gpurun.
    python: str
    fence: bool
    guard: bool
    enforce: Enforce
    first_user: int  # UID_MIN. Lower uids are the system's, and are not fenced.
    files: tuple[str, ...] = ()  # Those outside paths.HOME.
    folders: tuple[str, ...] = ()  # Those that were not there before.


def load() -> Manifest | None:
    try:
        with open(paths.MANIFEST, "rb") as file:
            return codec.build(Manifest, codec.parse(file.read()))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot read {paths.MANIFEST}: {error}.\nRemove it, and install again: sudo gpuctl install"
        ) from None


def required() -> Manifest:
    if (found := load()) is None:
        raise ConfigError(f"{paths.MANIFEST} is missing.\nAn administrator can put it back: sudo gpuctl install")
    return found
