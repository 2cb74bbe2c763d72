"""The findings of gpuctl doctor."""

import json
import os

import pytest

from gpurun.doctor import host_checks


def test_doctor_finds_faults_and_gives_each_a_fix(four):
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
    one.create_ledger()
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
    assert host_checks.kills_user_processes([str(tmp_path)])
    (tmp_path / "logind.conf.d").mkdir()
    (tmp_path / "logind.conf.d/keep.conf").write_text("[Login]\nKillUserProcesses=no\n")
    assert not host_checks.kills_user_processes([str(tmp_path)])


def rewrite_ticket(box, job_id, **fields):
    """Change a stored ticket. A field that is None is removed."""
    ticket = {name: value for name, value in (box.ticket(job_id) | fields).items() if value is not None}
    (box.ledger / f"{job_id}.json").write_text(json.dumps(ticket))


def test_doctor_points_to_the_log_if_an_orphans_keeper_had_failed(one):
    job = one.hold()
    one.kill_keeper(job.id)
    assert "--log" not in one.finding("jobs", "warning")["cure"]
    rewrite_ticket(one, job.id, keeper_failed=True)
    assert "gpuctl doctor --log" in one.finding("jobs", "warning")["cure"]


def test_doctor_names_the_jobs_that_the_first_release_started(two):
    old, new = two.hold(), two.hold()
    assert two.finding("upgrade", "warning") is None
    two.kill_keeper(old.id)  # A live keeper could write the ticket again.
    rewrite_ticket(two, old.id, protocol=None)
    assert two.finding("upgrade", "warning")["message"].startswith(f"job {old.id} was started by gpurun 0.1.0")
    two.kill_keeper(new.id)
    rewrite_ticket(two, new.id, protocol=None)
    assert two.finding("upgrade", "warning")["message"].startswith(f"jobs {old.id}, {new.id} were started")


@pytest.mark.root
def test_only_the_owner_and_root_are_warned_of_a_job_of_the_first_release(one):
    one.create_ledger()
    job = one.hold(uid=61001)
    one.kill_keeper(job.id)
    rewrite_ticket(one, job.id, protocol=None)
    assert one.finding("upgrade", "warning")
    assert one.finding("upgrade", "warning", uid=61001)
    assert one.finding("upgrade", "warning", uid=61002) is None
