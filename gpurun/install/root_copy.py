"""Root's own copy of gpurun, and the programs that start it."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from gpurun import __version__, codec, paths
from gpurun.config import manifest
from gpurun.config.manifest import Manifest
from gpurun.errors import GpurunError
from gpurun.host import interpreter
from gpurun.install import guard_files
from gpurun.install.transaction import Transaction
from gpurun.native import compiler

RELEASES = f"{paths.HOME}/releases"
GUARD = f"{paths.HOME}/guard/{guard_files.LIBRARY}"
GUARD_SCRIPT = f"{paths.HOME}/guard/{guard_files.SCRIPT}"
_HARDENING_FLAGS = (
    "-O2 -Wall -Wextra -Wformat=2 -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong "
    "-fstack-clash-protection -fPIE -pie -Wl,-z,relro,-z,now,-z,noexecstack"
)
_NOT_COPIED = {"tests"}
# A program that fails if the copy in the folder argv[1] lacks a package that gpurun needs.
_IMPORT_CHECK = """\
import sys
sys.path.append(sys.argv[1])
import gpurun.cli.run
import gpurun.cli.top.loop
import gpurun.config.files
import gpurun.driver.query
import gpurun.enforced.server
if sys.version_info < (3, 11):
    import tomli
"""


def new_folder() -> str:
    """The path for a new copy. Each has its own folder, so that an upgrade never changes code that is running."""
    return f"{RELEASES}/{__version__}-{time.strftime('%Y%m%d')}-{os.urandom(3).hex()}"


def script(installed: Manifest, module: str, function: str) -> bytes:
    """A Python script that calls a function of root's copy."""
    return os.fsencode(f"#!{installed.python} -IS\n{interpreter.code(module, function, [installed.release])}\n")


def write_manifest(changes: Transaction, installed: Manifest) -> None:
    changes.write(paths.MANIFEST, codec.stored(installed, manifest.VERSION))


def copy(changes: Transaction, installed: Manifest) -> None:
    """Copy the running gpurun and its dependencies, and check that root's Python can import them."""
    release = Path(installed.release)
    changes.make_folder(RELEASES)
    changes.on_failure(lambda: shutil.rmtree(release))
    release.mkdir()
    for source in _sources():
        if source.is_dir():
            shutil.copytree(source, release / source.name, ignore=shutil.ignore_patterns(*_NOT_COPIED))
        else:
            shutil.copy2(source, release)
    (release / "keeper").write_bytes(script(installed, "gpurun.enforced.server", "main"))
    for path in release.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    _run_python(installed.python, "-m", "compileall", "-q", installed.release)
    _run_python(installed.python, "-c", _IMPORT_CHECK, installed.release)


def is_current(installed: Manifest) -> bool:
    """Whether root's copy has the same files as a new one would. Raises OSError if one is missing."""
    release = Path(installed.release)
    if (release / "keeper").read_bytes() != script(installed, "gpurun.enforced.server", "main"):
        return False
    return all(_contents(source) == _contents(release / source.name) for source in _sources())


def _contents(top: Path) -> dict[Path, bytes]:
    """The data of a file, or of each file in a folder, by relative path."""
    if not top.is_dir():
        return {Path(): top.read_bytes()}
    names = (path.relative_to(top) for path in top.rglob("*") if path.is_file())
    return {name: (top / name).read_bytes() for name in names if {*_NOT_COPIED, "__pycache__"}.isdisjoint(name.parts)}


def _sources() -> Iterator[Path]:
    """The folders and files of the running gpurun and its dependencies."""
    for name in (*interpreter.NEEDED, *_optional_packages()):
        if spec := find_spec(name):  # Not every installation has them all. Only Python 3.10 needs tomli, for example.
            origin = Path(spec.origin or "")
            yield origin.parent if spec.submodule_search_locations else origin


def _optional_packages() -> tuple[str, ...]:
    """Apprise and what it imports, if this gpurun has it. Only users' own processes load them."""
    if find_spec("apprise") is None:
        return ()
    return (
        "apprise",
        "certifi",
        "charset_normalizer",
        "idna",
        "markdown",
        "oauthlib",
        "requests",
        "requests_oauthlib",
        "urllib3",
    )


def _run_python(python: str, *arguments: str) -> None:
    result = subprocess.run([python, "-I", "-S", *arguments], capture_output=True, text=True, check=False)
    if result.returncode:
        last_line = (result.stderr or result.stdout).strip().rpartition("\n")[2]
        raise GpurunError(f"{python} cannot run the copy: {last_line}.\nInstall gpurun with that Python first.")


def build_launcher(changes: Transaction, installed: Manifest) -> None:
    """Compile the setuid launcher with this copy's paths in it, and install it."""
    built = Path(installed.release, "launcher")
    macros = {"PYTHON": installed.python, "KEEPER": f"{installed.release}/keeper", "LAUNCHER": paths.LAUNCHER}
    flags = [*_HARDENING_FLAGS.split(), *(f"-D{name}={_c_string(path)}" for name, path in macros.items())]
    compiler.build({built: ["launcher.c"]}, lambda _: flags, "the launcher")
    changes.write(paths.LAUNCHER, built.read_bytes(), 0o4755)
    built.unlink()


def build_guard(changes: Transaction, installed: Manifest) -> None:
    """Compile and install the guard. Upgrades keep its path, which is in the environment of everyone logged in."""
    built = Path(installed.release, guard_files.LIBRARY)
    compiler.build_libraries({built: ["guard.c"]}, "the guard")
    helper_script = guard_files.script(installed.python, [installed.release])
    changes.write(GUARD_SCRIPT, os.fsencode(helper_script))
    changes.write(GUARD, built.read_bytes(), 0o755)
    built.unlink()


def _c_string(text: str) -> str:
    """`text` as a C string literal, with every byte escaped."""
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
