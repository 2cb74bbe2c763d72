"""Root's own copy of gpurun, and the programs that start it."""

import os
import shutil
import subprocess
import time
from importlib.util import find_spec
from pathlib import Path

from gpurun import __version__, paths
from gpurun.config.manifest import Manifest
from gpurun.errors import GpurunError
from gpurun.host import interpreter
from gpurun.install import guard_files
from gpurun.install.transaction import Transaction
from gpurun.native import compiler

RELEASES = f"{paths.HOME}/releases"
GUARD = f"{paths.HOME}/guard/{guard_files.LIBRARY}"
_HARDENED = (
    "-O2 -Wall -Wextra -Wformat=2 -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong "
    "-fstack-clash-protection -fPIE -pie -Wl,-z,relro,-z,now,-z,noexecstack"
)
_USED = "gpurun.enforced.server, gpurun.cli.run, gpurun.cli.top, gpurun.driver.query, gpurun.config.files as f; f._parse('', b'')"


def new_folder() -> str:
    """An upgrade never touches the files of a copy that may be running."""
    return f"{RELEASES}/{__version__}-{time.strftime('%Y%m%d')}-{os.urandom(3).hex()}"


def script(installed: Manifest, module: str, function: str) -> bytes:
    return os.fsencode(f"#!{installed.python} -IS\n{interpreter.code(module, function, [installed.release])}\n")


def copy(changes: Transaction, installed: Manifest) -> None:
    release = Path(installed.release)
    changes.make_folder(RELEASES)
    changes.on_failure(lambda: shutil.rmtree(release))
    release.mkdir()
    for spec in filter(None, map(find_spec, interpreter.NEEDED)):
        origin = Path(spec.origin or "")
        if spec.submodule_search_locations:
            shutil.copytree(origin.parent, release / origin.parent.name, ignore=shutil.ignore_patterns("tests"))
        else:
            shutil.copy2(origin, release)
    (release / "keeper").write_bytes(script(installed, "gpurun.enforced.server", "main"))
    for path in release.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    for words in (
        ["-m", "compileall", "-q", release],
        ["-c", f"import sys; sys.path += [{str(release)!a}]; import {_USED}"],
    ):
        done = subprocess.run([installed.python, "-I", "-S", *words], capture_output=True, text=True, check=False)
        if done.returncode:
            why = (done.stderr or done.stdout).strip().rpartition("\n")[2]
            raise GpurunError(f"{installed.python} cannot run the copy: {why}.\nInstall gpurun with that Python first.")


def put_launcher(changes: Transaction, installed: Manifest) -> None:
    built = Path(installed.release, "launcher")
    macros = {"PYTHON": installed.python, "KEEPER": f"{installed.release}/keeper", "LAUNCHER": paths.LAUNCHER}
    flags = [*_HARDENED.split(), *(f"-D{name}={_c_string(path)}" for name, path in macros.items())]
    compiler.build({built: ["launcher.c"]}, lambda _: flags, "the launcher")
    changes.write(paths.LAUNCHER, built.read_bytes(), 0o4755)
    built.unlink()


def put_guard(changes: Transaction, installed: Manifest) -> None:
    """At a path that upgrades keep, since it is in the environment of everyone who is logged in."""
    built = Path(installed.release, guard_files.LIBRARY)
    compiler.build_libraries({built: ["guard.c"]}, "the guard")
    ask = guard_files.script(installed.python, [installed.release])
    changes.write(os.path.join(os.path.dirname(GUARD), "ask"), os.fsencode(ask))
    changes.write(GUARD, built.read_bytes(), 0o755)
    built.unlink()


def _c_string(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'
