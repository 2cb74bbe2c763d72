"""Installed copies of gpurun that any user can run: of the working tree, or of a release from git history."""

import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from harness import ROOT

FIRST_RELEASE = "df63da7"
_DEPENDENCIES = (
    "click",
    "cloudpickle",
    "pynvml",
    "psutil",
    "rich",
    "markdown_it",
    "mdurl",
    "pygments",
    "tomli",
    "yaml",
)


@cache
def public_python():
    """The checkout's own Python may be in a home folder that other users cannot enter."""
    if os.geteuid() != 0:
        return os.path.realpath(sys.executable)
    check = "import sys; sys.exit(sys.version_info < (3, 10))"
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        as_nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "env", python, "-c", check]
        if subprocess.run(as_nobody, capture_output=True, cwd="/").returncode == 0:
            return python
    return pytest.skip("needs a Python 3.10 or later that other users can run")


class Copy:
    """What an installer makes: the package and its dependencies in `site`, and the two programs in `bin`."""

    def __init__(self, folder, commit=None):
        self.site, self.bin = folder / "site", folder / "bin"
        self.site.mkdir(parents=True)
        self.bin.mkdir()
        for origin in (Path(spec.origin) for name in _DEPENDENCIES if (spec := importlib.util.find_spec(name))):
            if origin.name == "__init__.py":
                shutil.copytree(origin.parent, self.site / origin.parent.name)
            else:
                shutil.copy2(origin, self.site)
        self.install(commit)
        for name in ("gpurun", "gpuctl"):
            start = f"import sys; sys.path.insert(0, '{self.site}'); from gpurun.cli.entry import {name}; {name}()"
            (self.bin / name).write_text(f"#!{public_python()} -I\n{start}\n")
            (self.bin / name).chmod(0o755)

    def install(self, commit=None):
        """Replace the package in place, as an upgrade does. With no commit, install the working tree."""
        shutil.rmtree(self.site / "gpurun", ignore_errors=True)
        if commit is None:
            # A running agent of this copy may make a __pycache__ folder at any moment.
            shutil.copytree(ROOT / "gpurun", self.site / "gpurun", dirs_exist_ok=True)
        else:
            subprocess.run(["tar", "-x", "--no-same-permissions", "-C", self.site], input=_archive(commit), check=True)
        compiled = [self.site / name for name in ("gpurun", "click", "pynvml.py")]
        subprocess.run([public_python(), "-m", "compileall", "-q", *compiled], check=True)

    @property
    def env(self):
        """An environment in which `gpurun` and `gpuctl` are this copy's."""
        return {"PATH": f"{self.bin}:/usr/bin:/bin:/usr/sbin"}


@cache
def _archive(commit):
    done = subprocess.run(
        ["git", "-c", f"safe.directory={ROOT}", "archive", commit, "gpurun"], cwd=ROOT, capture_output=True
    )
    if done.returncode:
        pytest.skip(f"needs a git clone with the history back to {commit}")
    return done.stdout
