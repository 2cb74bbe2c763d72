"""The steps that write files outside gpurun's own folder, and that restore what was there before."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial

from gpurun import paths
from gpurun.install import system_files
from gpurun.install.plan import Step
from gpurun.install.system_files import File
from gpurun.install.transaction import Transaction

_REPLACED = f"{paths.HOME}/replaced"  # Holds the files that the install has replaced, each under its full path.


def write(new_files: Mapping[str, File], installed_paths: Collection[str]) -> Iterator[Step]:
    """The steps that write `new_files`. An existing file is saved first, unless an earlier install wrote it."""
    for path, file in new_files.items():
        if os.path.lexists(path) and path not in installed_paths:
            yield Step(f"replace {path} (uninstall will restore it)", partial(_replace, path, file))
        else:
            yield Step(f"write {path}", partial(_write, path, file))


def remove(installed_paths: Iterable[str]) -> Iterator[Step]:
    """The steps that remove installed files, or restore the files that they replaced."""
    for path in installed_paths:
        if os.path.lexists(_REPLACED + path):
            yield Step(f"restore the original {path}", partial(_restore, path))
        else:
            yield Step(f"remove {path}", partial(Transaction.remove, path=path))


def edit_environment(*, guard: bool) -> Iterator[Step]:
    """The step, if one is needed, that turns the guard on or off in /etc/environment."""
    content = system_files.edited_environment(guard)
    if content is None:
        return
    path = os.path.realpath(system_files.ENVIRONMENT)
    mode = os.stat(path).st_mode & 0o777
    description = f"turn the guard {'on' if guard else 'off'} in {system_files.ENVIRONMENT}"
    yield Step(description, partial(Transaction.write, path=path, data=content, mode=mode))


def _write(path: str, file: File, changes: Transaction) -> None:
    if file.link:
        changes.link(path, file.link)
    else:
        changes.write(path, file.data, file.mode)


def _replace(path: str, file: File, changes: Transaction) -> None:
    changes.copy(_REPLACED + path, source=path)
    _write(path, file, changes)


def _restore(path: str, changes: Transaction) -> None:
    changes.copy(path, source=_REPLACED + path)
    changes.remove(_REPLACED + path)
