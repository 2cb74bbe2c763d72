"""The record of what `gpuctl install` has done.

Keepers take the fence's settings from here, because editing config.toml does not change a fence that is attached."""

from typing import NamedTuple

from gpurun import codec, paths
from gpurun.errors import ConfigError
from gpurun.model.settings import Enforce

VERSION = 1


class Manifest(NamedTuple):
    """The settings that enforced mode was installed with, and what the installation created."""

    release: str  # The folder with root's copy of gpurun.
    python: str
    fence: bool
    guard: bool
    enforce: Enforce
    first_user: int  # UID_MIN. Lower uids are the system's, and are not fenced.
    files: tuple[str, ...] = ()  # The installed files that are outside paths.HOME.
    folders: tuple[str, ...] = ()  # The folders that the installation had to create.


def load() -> Manifest | None:
    """The manifest, or None if nothing is installed."""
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
    """The manifest, which must exist."""
    manifest = load()
    if manifest is None:
        raise ConfigError(f"{paths.MANIFEST} is missing.\nAn administrator can put it back: sudo gpuctl install")
    return manifest
