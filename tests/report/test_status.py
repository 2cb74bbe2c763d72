"""gpuctl status, top and metrics."""

import csv
import io
import re

import pytest
from harness import CUDA_JOB, Terminal
from prometheus_client.parser import text_string_to_metric_families

from gpurun.units import GIB

NASTY = '=1+1 [red]x[/] :smile: \x1b[2J\n"\\ \u202e \udcff'
SPELLED = '=1+1 [red]x[/] :smile: \\x1b[2J\\n"\\ \\u202e \\xff'


@pytest.fixture
def busy(machine):
    box = machine(8)
    box.gpus[7].lost = True
    box.hardware.save()
    box.unmanaged_process = box.spawn(*CUDA_JOB, 5000, "busy")
    box.unmanaged_process.line()
    box.spawn("gpurun", "-g", "4", "-t", "8h", "-n", "a-long-name-" * 8, *CUDA_JOB, 20000, "busy").line()
    for _ in range(2):
        box.hold("-f", "1/3")
    box.queue("-g", "4")
    return box


def test_status_json_keeps_its_contract(busy):
    status = busy.json("status")
    assert status["version"] == 1
    assert [gpu["state"] for gpu in status["gpus"]] == [
        "unmanaged",
        *["exclusive"] * 4,
        "shared",
        "idle",
        "unavailable",
    ]
    gpu, job, waiter = status["gpus"][1], status["jobs"][0], status["jobs"][-1]
    assert {key: gpu[key] for key in ("index", "uuid", "name", "memory_total", "utilization")} == {
        "index": 1,
        "uuid": busy.gpus[1].uuid,
        "name": "Stand-in GPU",
        "memory_total": 24 * GIB,
        "utilization": 100,
    }
    assert (job["id"], job["state"], job["gpus"], job["reason"]) == (1, "running", [1, 2, 3, 4], None)
    assert (job["uuids"], type(job["pid"]), type(job["user"])) == ([each.uuid for each in busy.gpus[1:5]], int, str)
    assert (waiter["state"], waiter["gpus"], waiter["reason"]) == ("waiting", [], "fewer than 4 GPUs are free")

    table = busy.run("gpuctl", env={"COLUMNS": "80"}).stdout
    assert max(map(len, table.splitlines())) <= 80
    for pattern in (
        "CUDA 13.0",
        rf"unmanaged .*pid {busy.unmanaged_process.pid}",
        r"1-4 +running",
        "fallen off",
        "fewer than 4",
    ):
        assert re.search(pattern, table), table


@pytest.mark.slow
def test_top_fits_80x24_follows_resizes_honours_no_color_and_quits_on_q(busy):
    for _ in range(9):
        busy.detach("true")
    # pyte has no alternate screen, so without the newline the status could wrap at the end of one of top's lines.
    script = r"gpuctl top -i 0.2s; printf '\nstatus %s\n' $?; stty -a"
    terminal = Terminal(busy, "sh", "-c", script, env={"NO_COLOR": "1"})
    terminal.expect("▇▇▇")
    screen = terminal.expect(" more")
    assert [line[0] for line in screen.splitlines()[2:10]] == list("01234567")
    for text in ("q quits", f" {busy.unmanaged_process.pid} ", "a-long-name"):
        assert text in screen
    terminal.resize(120, 40)
    busy.until(lambda: terminal.text.count(" true ") == 9, "the whole queue to show")
    assert "fewer than 4 GPUs are free" in terminal.text
    assert len(terminal.text.splitlines()[0]) == 120
    assert not re.search(rb"\x1b\[[0-9;]*[39][0-8]m", terminal.raw)
    terminal.type("q")
    assert " icanon" in terminal.expect("icanon")
    assert "status 0" in terminal.text
    assert "needs a terminal" in busy.run("gpuctl", "top", status=125).stderr


def test_metrics_parse_and_match_the_status(busy):
    families = text_string_to_metric_families(busy.run("gpuctl", "metrics").stdout)
    samples = {(s.name, s.labels.get("gpu"), s.labels.get("state")): s.value for f in families for s in f.samples}
    assert samples["gpurun_jobs", None, "running"] == 3
    assert samples["gpurun_gpu_state", "5", "shared"] == samples["gpurun_gpu_utilization_ratio", "0", None] == 1
    assert samples["gpurun_gpu_memory_booked_bytes", "5", None] == 16 * GIB
    assert ("gpurun_gpu_memory_used_bytes", "7", None) not in samples


def test_users_text_stays_text_everywhere(one):
    job, waiter = one.hold("-n", NASTY), one.queue("-n", NASTY)
    one.run("gpuctl", "drain", "0", "--reason", NASTY)
    metrics = one.run("gpuctl", "metrics").stdout
    assert SPELLED in [
        s.labels.get("name") for family in text_string_to_metric_families(metrics) for s in family.samples
    ]
    assert one.jobs()[1]["name"] == NASTY
    assert "[red]x[/]" in Terminal(one, "gpuctl", "top").expect("Waits because")
    shown = [one.run("gpuctl").stdout, one.run("gpuctl", "why", 2).stdout, one.refusal(status=75)]
    job.finish()
    waiter.kill()
    one.record(1)
    shown.append(one.run("gpuctl", "history").stdout)
    for text in shown:
        assert SPELLED in text
        assert text.replace("\n", "").isprintable()
    assert next(csv.DictReader(io.StringIO(one.run("gpuctl", "history", "--csv").stdout)))["name"] == "'" + SPELLED
    one.run("gpuctl", "report", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
