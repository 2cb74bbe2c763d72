"""The time to launch in enforced mode, as an ordinary user.

Run it as root with: .venv/bin/python benchmarks/enforced.py
It installs gpurun only inside a private mount namespace, with a cgroup of its own as the scope.
"""

import json
import os
import subprocess
from collections.abc import Sequence

import bench
import launch
from support import ANN, Site, why_no_site

from gpurun.driver import standin

GPURUN = "/usr/local/bin/gpurun"

# This runs inside the namespace as the user, so that neither entering it nor changing the uid is timed.
TIMER = """
import json, subprocess, sys, time
for line in sys.stdin:
    command = json.loads(line)
    began = time.perf_counter()
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    print(time.perf_counter() - began, flush=True)
"""


def obstacle() -> str | None:
    if os.geteuid():
        return "needs root"
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "needs a root that may make namespaces"
    return why_no_site()


def measure(site: Site) -> None:
    site.configure(launch.POLICY)
    site.install()
    site.home(ANN).mkdir()
    os.chown(site.home(ANN), ANN, ANN)
    python = site.path(GPURUN).read_text().removeprefix("#!").split()[0]
    timer = site.spawn(python, "-c", TIMER, uid=ANN)

    def timed(command: Sequence[str]) -> float:
        timer.stdin.write(f"{json.dumps(command)}\n".encode())
        timer.stdin.flush()
        return float(timer.line())

    commands = {"gpurun": [GPURUN, "true"], "python": [python, "-c", "pass"]}
    cases = {
        "warm (the agent is running)": bench.settle,
        "cold (no agent or keeper yet)": lambda: bench.end_gpurun(spare=timer.pid),
    }
    for case, before in cases.items():
        took = bench.medians(commands, launch.ROUNDS, before, timed)
        what = f"`gpurun true`, enforced mode, {len(site.gpus)} GPUs, {case}"
        launch.row(what, took["gpurun"], took["python"], f"`{python} -c pass`")


def main() -> None:
    print(launch.HEADING)
    if reason := obstacle():
        launch.skipped_row("`gpurun true`, enforced mode", reason)
        return
    with bench.public_folder() as folder:
        standin.build(folder)
        (folder / "site").mkdir()
        site = Site(folder / "site", folder)
        try:
            measure(site)
        finally:
            site.dismantle()


if __name__ == "__main__":
    main()
