import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
from copies import Copy
from enforced_site import Site, why_no_site
from harness import Box
from hypothesis import HealthCheck, settings
from inbox import Inbox

from gpurun.driver import standin

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_PR_SET_CHILD_SUBREAPER = 36


def pytest_runtest_setup(item):
    if item.get_closest_marker("root"):
        if os.geteuid() != 0:
            pytest.skip("needs root, to act as other users or to make namespaces")
        if not _can_unshare():
            pytest.skip("needs a root that may make namespaces")


@cache
def _can_unshare():
    return subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode == 0


def _public_folder():
    """pytest's own temporary folders are closed to other users."""
    folder = Path(tempfile.mkdtemp(prefix="gpurun-test-"))
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def shared_folder():
    assert ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # `scripts/test &` would pass on an ignored Ctrl-C.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup. Programs do not inherit a handler.
        signal.signal(signal.SIGHUP, lambda *_: None)
    folder = _public_folder()
    standin.build(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def public(shared_folder):
    """Returns the folder with the programs of a copy of gpurun that other users can run."""

    return cache(lambda: Copy(shared_folder / "public").bin)


@pytest.fixture
def machine(shared_folder, public):
    """`machine(n)` is a Box with n stand-in GPUs; `machine(None)` has the real driver, if there is one."""
    boxes = []

    def make(gpus):
        folder = _public_folder()
        hardware = None if gpus is None else standin.Hardware.create(folder, gpus)
        boxes.append(Box(folder, hardware, shared_folder, public))
        return boxes[-1]

    yield make
    for box in boxes:
        box.close()
        shutil.rmtree(box.folder)


@pytest.fixture
def bare_site(shared_folder):
    """A Site on which nothing has been installed yet."""
    if reason := why_no_site():
        pytest.skip(reason)
    found = Site(_public_folder(), shared_folder)
    yield found
    found.dismantle()
    shutil.rmtree(found.folder)


@pytest.fixture
def site(bare_site):
    bare_site.install_as_before()
    return bare_site


@pytest.fixture
def inbox():
    with closing(Inbox()) as server:
        yield server


@pytest.fixture
def one(machine):
    return machine(1)


@pytest.fixture
def two(machine):
    return machine(2)


@pytest.fixture
def four(machine):
    return machine(4)
