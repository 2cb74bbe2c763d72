"""Redraw docs/top.svg from a real `gpuctl top` on stand-in GPUs. Run it with: .venv/bin/python scripts/picture.py"""

import ctypes
import io
import shutil
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.text import Text

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests/support"))

from harness import CUDA_JOB, Box, Terminal  # noqa: E402

from gpurun.driver import standin  # noqa: E402

ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # A subreaper, so that the box can end all that it started.
folder = Path(tempfile.mkdtemp())
standin.build(folder)
box = Box(folder, standin.Hardware.create(folder, 8), folder, None)
try:
    box.policy(idle_warn="5s")
    terminal = Terminal(box, "gpuctl", "top", "-i", "1s", columns=92, rows=21)
    terminal.expect("q quits")
    for name, flags, work in (
        ("resnet50", ["-t", "8h"], [19000, "busy"]),
        ("llama-lora", ["-t", "2h"], [22000, "busy"]),
        ("notebook", [], [9000]),
        ("eval-a", ["-m", "8G"], [6000, "busy"]),
        ("eval-b", ["-m", "8G"], [7000, "busy"]),
    ):
        box.spawn("gpurun", "-n", name, *flags, *CUDA_JOB, *work).line()
        time.sleep(1.5)
    box.spawn(*CUDA_JOB, 14000, "busy", env={"CUDA_VISIBLE_DEVICES": "6"}).line()
    box.run("gpuctl", "drain", "7", "--reason", "ECC errors")
    box.queue("-g", "4", "-n", "pretrain")
    time.sleep(4)
    terminal.expect("pretrain")
    console = Console(record=True, width=92, file=io.StringIO())
    for row in range(len(terminal.text.splitlines())):
        line = Text()
        chars = (terminal.screen.buffer[row][column] for column in range(92))
        for (colour, bold), run in groupby(chars, lambda char: (char.fg.replace("brown", "yellow"), char.bold)):
            line.append("".join(char.data for char in run), f"{colour} bold" if bold else colour)
        console.print(line)
    svg = console.export_svg(title="gpuctl top")
    # Rich links a web font, which a README may not load.
    (ROOT / "docs/top.svg").write_text(
        svg[: svg.index("@font-face")] + svg[svg.index(".terminal-", svg.rindex("@font-face")) :]
    )
finally:
    box.close()
    shutil.rmtree(folder)
