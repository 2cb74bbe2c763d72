"""gpuctl doctor --log."""

import pytest
from enforced_site import ANN, BOB

from gpurun import log, paths


def write_log(box, text, uid=None):
    path = box.log_path(uid)
    path.parent.mkdir(parents=True)
    path.write_text(text)
    return path


def test_it_prints_the_log_oldest_first_and_without_control_characters(one):
    path = write_log(one, "new \x1b[2J\n")
    path.with_name("gpurun.log.1").write_text("old\n")
    done = one.run("gpuctl", "doctor", "--log")
    assert (done.stdout, done.stderr) == (f"==> {path} <==\nold\nnew \\x1b[2J\n", "")
    assert one.json("doctor", "--log") == {
        "version": 1,
        "logs": [{"path": str(path), "lines": ["old", "new \\x1b[2J"]}],
    }


def test_an_empty_log_says_where_it_would_be_and_how_to_get_more(one):
    done = one.run("gpuctl", "doctor", "--log")
    assert done.stdout == ""
    for text in ("the log is empty", f"{one.home()}/.local/state/gpurun/gpurun.log", "GPURUN_DEBUG=1"):
        assert text in done.stderr
    assert one.json("doctor", "--log")["logs"][0]["lines"] == []
    one.run("gpurun", "true", env={"GPURUN_DEBUG": "1"})
    assert "DEBUG" in one.run("gpuctl", "doctor", "--log").stdout


def test_it_needs_no_config_ledger_or_driver(one):
    write_log(one, "an entry\n")
    one.configure("not TOML")
    one.hardware.init_error = 18
    one.hardware.save()
    assert "an entry" in one.run("gpuctl", "doctor", "--log").stdout
    assert not one.ledger.exists()
    one.ledger.write_text("not a folder")
    assert "an entry" in one.run("gpuctl", "doctor", "--log").stdout


@pytest.mark.parametrize("flags", [["--self-test"], ["--report", "report.json"]])
def test_it_cannot_go_with_the_self_test(one, flags):
    assert "cannot go with" in one.run("gpuctl", "doctor", "--log", *flags, status=125).stderr
    assert not (one.work / "report.json").exists()


@pytest.mark.root
def test_an_unreadable_log_is_a_short_error(one):
    path = write_log(one, "an entry\n", uid=ANN)
    path.chmod(0o600)
    done = one.run("gpuctl", "doctor", "--log", uid=ANN, status=125)
    assert done.stderr == f"gpuctl: cannot read {path}: Permission denied.\n"


@pytest.mark.root
@pytest.mark.slow
def test_users_get_roots_log_about_them_and_root_gets_everyones(site):
    site.path(paths.ROOT_LOGS).mkdir(exist_ok=True)
    site.path(f"{paths.ROOT_LOGS}/notes.txt").write_text("not a log\n")
    for uid in (ANN, BOB):
        site.path(log.root_path(uid)).write_text(f"about {uid}\n")
    ann, bob = (f"==> {log.root_path(uid)} <==\nabout {uid}\n" for uid in (ANN, BOB))
    assert site.run("gpuctl", "doctor", "--log", uid=ANN).stdout == ann
    assert site.run("gpuctl", "doctor", "--log").stdout == ann + bob
    assert site.run("gpuctl", "sandbox", "--", "gpuctl", "doctor", "--log", uid=ANN).stdout == ""
