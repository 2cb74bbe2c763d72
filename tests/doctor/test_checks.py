"""The findings of gpuctl doctor."""

import os

import pytest

from gpurun.doctor import checks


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
    assert checks.kills_user_processes([str(tmp_path)])
    (tmp_path / "logind.conf.d").mkdir()
    (tmp_path / "logind.conf.d/keep.conf").write_text("[Login]\nKillUserProcesses=no\n")
    assert not checks.kills_user_processes([str(tmp_path)])
