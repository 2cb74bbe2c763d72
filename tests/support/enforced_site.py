"""A machine to install on: a private mount namespace, nodes made by mknod, and a cgroup of its own as the scope."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from harness import ROOT, Box, wait_until

from gpurun import paths
from gpurun.driver import nodes, standin
from gpurun.enforced import fence
from gpurun.errors import GpurunError
from gpurun.host import cgroups
from gpurun.install import trust

ANN, BOB, OPERATOR = 7101, 7102, 7103
MINORS = (5, 0, 3, 1)  # By index.
PYTHON = "/usr/bin/python3"
GPUCTL = str(Path(sys.executable).with_name("gpuctl"))
_CLONE_NEWNS = 0x20000

# $1 is a folder for the upper layers, and $2 has the stand-in driver.
_FURNISH = r"""
set -eu
mount -t tmpfs -o mode=755 layers "$1"
for top in usr etc var; do
    mkdir "$1/$top" "$1/$top.work"
    mount -t overlay -o "lowerdir=/$top,upperdir=$1/$top,workdir=$1/$top.work" overlay "/$top"
done
mount -t tmpfs -o mode=1777 tmp /var/tmp
mount -t tmpfs -o mode=755 run /run
mkdir -p "$1/dev/pts" /etc/cron.d /etc/profile.d
cp -a /dev/null /dev/full /dev/zero /dev/urandom /dev/tty /dev/ptmx /dev/fd /dev/stdin /dev/stdout /dev/stderr "$1/dev"
mount --bind /dev/pts "$1/dev/pts"
mount --rbind "$1/dev" /dev
rm -rf /etc/gpurun /var/lib/gpurun /usr/local/lib/gpurun /usr/local/bin/gpurun /usr/local/bin/gpuctl /etc/ld.so.cache
mkdir /etc/gpurun
chown 0:0 /usr/local /usr/local/bin /usr/local/lib
chmod 755 /usr/local /usr/local/bin /usr/local/lib
for name in libnvidia-ml.so.1 libcuda.so.1; do
    rm -f /usr/lib/*/$name /usr/lib64/$name
    ln -s "$2/$name" /usr/lib/$name
done
echo ready
exec cat
"""


@cache
def why_no_site():
    try:
        if not os.access(cgroups.root(), os.W_OK):
            return "needs a cgroup v2 tree that can be written"
        fence.Fence.new().can_exempt()
    except (GpurunError, OSError) as error:
        return f"needs cgroup v2 and its device filter: {error}"
    flaw = trust.python_flaw(os.path.realpath(PYTHON))
    return flaw and f"needs a {PYTHON} that root can trust: {flaw}"


class Site(Box):
    """Its `gpus` are four, and `openable` in any command prints the minors that the kernel lets that command open."""

    def __init__(self, folder, libraries):
        hardware = standin.Hardware.create(folder, len(MINORS))
        hardware.nodes = True
        for gpu, minor in zip(hardware.gpus, MINORS, strict=True):
            gpu.minor = minor
        hardware.save()
        super().__init__(folder, hardware, libraries, None)
        self._libraries = libraries
        for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
            shutil.copy(libraries / name, folder)
        (folder / "layers").mkdir()
        words = ["unshare", "-m", "--propagation", "private", "sh", "-c", _FURNISH, "sh", folder / "layers", folder]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as builder:
            assert builder.stdout.readline() == b"ready\n"
            self._namespace = os.open(f"/proc/{builder.pid}/ns/mnt", os.O_RDONLY)
            self._root = os.open(f"/proc/{builder.pid}/root", os.O_RDONLY)
        self.scope = os.path.join(cgroups.of(os.getpid()), f"gpurun-test-{os.getpid()}")
        self.make_cgroups()
        self.ledger, self.policy_file = self.path(paths.ENFORCED_LEDGER), self.path("/etc/gpurun/config.toml")
        self.configure("")
        ours = ("GPURUN_", "LD_LIBRARY_PATH")
        self.env = {name: value for name, value in self.env.items() if not name.startswith(ours)}
        self.env["PATH"] = f"/usr/local/bin:/usr/bin:/bin:/usr/sbin:{self.work}"
        self.make_nodes()
        for name in ("openable", "cuda_job.py", "raw_client.py"):
            shutil.copy(ROOT / "tests/support/programs" / name, self.work)
            (self.work / name).chmod(0o755)

    def path(self, inside):
        return Path(f"/proc/self/fd/{self._root}{inside}")

    def cgroup(self, name):
        return Path(cgroups.folder(f"{self.scope}/{name}"))

    def make_cgroups(self):
        self.cgroup("login").mkdir(parents=True)

    def make_nodes(self):
        for name, minor in (*((minor, minor) for minor in MINORS), ("ctl", 255)):
            os.mknod(self.path(f"/dev/nvidia{name}"), 0o20666, os.makedev(nodes.MAJOR, minor))
            self.path(f"/dev/nvidia{name}").chmod(0o666)

    def configure(self, text, enforce=""):
        super().configure(f'{text}\n[enforce]\nscope = "{self.scope}"\n{enforce}')

    def options(self, uid=None, groups=(), env=None, cgroup="login", preexec_fn=None, cwd=None, **options):
        libc = ctypes.CDLL(None)

        def enter():
            (self.cgroup(cgroup) / "cgroup.procs").write_text("0")
            assert libc.setns(self._namespace, _CLONE_NEWNS) == 0
            os.chdir(cwd or self.work)
            if uid is not None:
                os.setgroups(groups)
                os.setgid(uid)
                os.setuid(uid)
            if preexec_fn:
                preexec_fn()

        found = super().options(env={"HOME": str(self.home(uid))} | (env or {}), **options)
        return found | {"preexec_fn": enter}

    def install(self, *flags, **options):
        return self.run(GPUCTL, "install", "--yes", *flags, **options)

    def install_as_before(self):
        """The first test really installs. Later ones get a copy of what that wrote, and start as after a boot."""
        archive = self._libraries / "installed.tar"
        if archive.exists():
            self.run("tar", "-xpf", archive, "-C", "/")
            self.run("gpuctl", "fence")
        else:
            self.install()
            self.run("tar", "-cf", archive, paths.HOME, *self.manifest["files"])

    @property
    def manifest(self):
        return json.loads(self.path(paths.MANIFEST).read_text())

    def openable(self, *prefix, **options):
        return sorted(map(int, self.run(*prefix, "openable", **options).stdout.split()))

    def shell_in_job(self, *flags, **options):
        """A job that runs each line that it is given."""
        return self._shell("gpurun", *flags, **options)

    def shell_outside(self, **options):
        return self._shell(**options)

    def _shell(self, *prefix, **options):
        shell = self.spawn(*prefix, "sh", **options)

        def ask(line):
            shell.stdin.write(f"{line}\n".encode())
            shell.stdin.flush()
            return shell.line()

        shell.ask = ask
        shell.id = int(ask("echo ${GPURUN_JOB:-0}"))
        return shell

    def power_cut(self):
        """The cgroups go too, and the fence with them."""
        super().power_cut()
        self._remove_cgroups()
        self.make_cgroups()

    def dismantle(self):
        self.close()
        self._remove_cgroups()
        os.close(self._root)
        os.close(self._namespace)

    def _remove_cgroups(self):
        wait_until(lambda: cgroups.remove(self.scope) or not self.cgroup("").exists(), "the cgroups to empty")
