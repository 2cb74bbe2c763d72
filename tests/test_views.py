"""status, top, history, report, metrics and doctor."""

import csv
import io
import os
import re
import time

import pytest
from harness import CUDA_JOB, HOLD, Terminal
from prometheus_client.parser import text_string_to_metric_families

from gpurun.admin import doctor
from gpurun.launch import redaction
from gpurun.ledger import history
from gpurun.ledger.folder import Folder
from gpurun.model.ticket import Record
from gpurun.units import GIB

NASTY = '=1+1 [red]x[/] :smile: \x1b[2J\n"\\ \u202e \udcff'
SPELLED = '=1+1 [red]x[/] :smile: \\x1b[2J\\n"\\ \\u202e \\xff'


@pytest.fixture
def busy(machine):
    box = machine(8)
    box.gpus[7].lost = True
    box.hardware.save()
    box.stranger = box.spawn(*CUDA_JOB, 5000, "busy")
    box.stranger.line()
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
        rf"unmanaged .*pid {busy.stranger.pid}",
        r"1-4 +running",
        "fallen off",
        "fewer than 4",
    ):
        assert re.search(pattern, table), table


def test_top_fits_80x24_follows_resizes_honours_no_color_and_quits_on_q(busy):
    for _ in range(9):
        busy.detach("true")
    terminal = Terminal(busy, "sh", "-c", "gpuctl top -i 0.2s; echo status $?; stty -a", env={"NO_COLOR": "1"})
    terminal.expect("▇▇▇")
    screen = terminal.expect(" more")
    assert [line[0] for line in screen.splitlines()[2:10]] == list("01234567")
    for text in ("q quits", f"pid {busy.stranger.pid}", "a-long-name", "fewer than 4 GPUs are free"):
        assert text in screen
    terminal.resize(120, 40)
    busy.until(lambda: terminal.text.count(" true ") == 9, "the whole queue to show")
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


def test_secrets_in_a_command_reach_the_job_but_not_the_ledger(one):
    secrets = ("--token", "s3cret", "--api-key=s3cret", "https://me:s3cret@example.org")
    job = one.spawn("gpurun", "API_KEY=s3cret", "sh", "-c", 'echo $API_KEY "$@"; exec cat', "-", *secrets)
    assert job.line().count("s3cret") == 4
    (one.work / "lines").write_text("true --password s3cret\n")
    number = one.detach("--each-line", "lines")
    for step in (job.finish, lambda: one.run("gpuctl", "wait", number), lambda: None):
        assert (
            "API_KEY=***" in one.shell("cat $GPURUN_STATE_DIR/*.json $GPURUN_STATE_DIR/history.*", status=None).stdout
        )
        one.shell("grep -rs s3cret $GPURUN_STATE_DIR | grep .", status=1)
        step()


@pytest.mark.parametrize(
    "words",
    [
        ["--hf_token", "-s3cret"],
        ["AWS_SECRET_ACCESS_KEY=s3cret x"],
        ["+wandb.apiKey=s3cret"],
        ["-c", "HF_TOKEN='a s3cret' python x.py --password \"b s3cret\""],
        ["-H", "Authorization: Bearer s3cret"],
        ['{"api_key": "s3cret"}'],
        ["https://example.org/?token=s3cret&page=2"],
        ["Authorization: Token s3cret"],
        ["login", "s3cret" * 6],
        ["-u", "me:s3cret"],
        ["WANDBKEY=s3cret", "TOKEN2=s3cret", "API_KEYS=s3cret", "postgres://me:s3cret/x@host"],
        ["""x --token -s3cret '--token' 's3cret' {\\"api_key\\": \\"s3cret\\"} --password "s3cret """],
        ["hf_s3cretabcdefghijklmnopqrstuv"],
    ],
)
def test_the_forms_that_secrets_take(words):
    assert "s3cret" not in redaction.shown(["prog", *words])


def test_what_only_looks_like_a_secret_is_kept():
    words = ["python", "train.py", "--tokenizer", "gpt2", "--max-tokens=5", "--keyframes", "3", "lr=0.1"]
    assert redaction.shown(words) == " ".join(words)


def test_history_tells_what_to_book_next_time(two):
    busy, idle = two.spawn("gpurun", *CUDA_JOB, 5000, "busy"), two.spawn("gpurun", *HOLD).started()
    busy.line()
    number = 3 - idle.id
    two.until(lambda: two.ticket(number).get("busy"), "a sample")
    two.until(lambda: "busy" in two.ticket(idle.id), "a sample")
    idle.finish()
    busy.finish()
    assert (two.record(number)["suggested_booking"], two.record(idle.id)["busy"]) == (6 * GIB, 0)
    assert "-m 6G" in two.run("gpuctl", "history").stdout


def test_the_report_sums_hours_waits_and_peaks_across_rotated_files(one, monkeypatch):
    folder, now = Folder(str(one.ledger), follow=True), time.time()
    monkeypatch.setattr(history, "ROTATE_AT", 1000)
    for number in range(1, 101):  # Back to back for 100 hours, each on half a GPU, having waited `number` seconds.
        end = now - (100 - number) * 3600
        record = Record(number, 0, "exited", end - 3600 - number, end, end - 3600, status=number % 10 // 9)
        history.append(folder, record._replace(gpus=("GPU-0",), weight=0.5, busy=0.2, peak_memory=number))
    history.append(folder, record._replace(id=101, gpus=("GPU-0",), weight=1, parent=100))
    assert len(list(one.ledger.glob("history*"))) > 10
    (row,) = one.json("report")["users"]
    expected = {"jobs": 100, "failed": 10, "gpu_hours": 50, "busy_hours": 10, "mean_wait": 50.5, "peak_memory": 100}
    assert {key: row[key] for key in expected} == pytest.approx(expected)
    assert one.json("report", "--since", "10h30m")["users"][0]["gpu_hours"] == pytest.approx(5.25, abs=0.02)
    assert next(csv.DictReader(io.StringIO(one.run("gpuctl", "report", "--csv").stdout)))["gpu_hours"] == "50.0"
    assert "█░" in one.run("gpuctl", "report").stdout
    assert [job["id"] for job in one.json("history", "-n", "30")["jobs"]] == list(range(72, 102))
    assert one.json("history", "--user", "61001")["jobs"] == []

    monkeypatch.setattr(history, "KEEP", 3)
    for _ in range(10):
        history.append(folder, record)
    assert len(list(one.ledger.glob("history*"))) == 4


def test_doctor_finds_faults_and_gives_each_a_cure(four):
    four.gpus[1].lost, four.gpus[2].compute_mode, four.hardware.init_delay_ms = True, 2, 1
    four.hardware.save()
    four.configure('[pools.a]\ngpus = [9]\nallow = ["@nonesuch"]')
    four.ledger.mkdir(0o755)
    done = four.run("gpuctl", "doctor", env={"CUDA_VISIBLE_DEVICES": "0"}, status=1)
    for text in ("fallen off", "-c DEFAULT", "-pm 1", "names GPU 9", "@nonesuch", "chmod 1777", "unset CUDA_VISIBLE"):
        assert text in done.stdout
    four.configure("[policy]\ngrace = 1")
    four.hardware.init_error = 18
    four.hardware.save()
    said = four.run("gpuctl", "doctor", status=1).stdout
    assert (said.count("has no unit"), "reboot" in said) == (1, True)


def test_doctor_passes_a_sound_machine(one):
    findings = one.json("doctor")["findings"]
    assert {"ledger", "driver", "config"} <= {each["check"] for each in findings if each["level"] == "ok"}


@pytest.mark.root
def test_doctor_sees_hidepid_a_container_and_logind(one):
    one.run("gpuctl")
    path = one.options(uid=61001)["env"]["PATH"]
    script = f"""
        mount -t proc -o hidepid=2 proc /proc; mount -t tmpfs -o mode=755 tmpfs /run; touch /run/.containerenv
        mkdir -p /run/systemd/logind.conf.d; printf '[Login]\\nKillUserProcesses=yes' >/run/systemd/logind.conf.d/z.conf
        PATH={path} setpriv --reuid=61001 --regid=61001 --clear-groups gpuctl doctor
    """
    said = one.run("unshare", "-m", "sh", "-c", script, env={"HOME": os.devnull}).stdout
    assert all(text in said for text in ("hidepid:", "container:", "enable-linger"))


def test_loginds_drop_ins_override_its_main_file(tmp_path):
    (tmp_path / "logind.conf").write_text("[Login]\nKillUserProcesses=yes\n")
    assert doctor.kills_user_processes([str(tmp_path)])
    (tmp_path / "logind.conf.d").mkdir()
    (tmp_path / "logind.conf.d/keep.conf").write_text("[Login]\nKillUserProcesses=no\n")
    assert not doctor.kills_user_processes([str(tmp_path)])
