"""Options, their environment forms, and the configuration files."""

import json
import os
import re
import textwrap

import pytest
from harness import ROOT

from gpurun.config import files


def test_the_command_line_beats_the_environment_which_beats_the_users_file_which_beats_the_machines(four):
    def count(*flags, **env):
        return len(four.mask(*flags, env=env).split(","))

    four.configure("[defaults]\ngpus = 4\nfraction = '1/4'")
    assert count() == 4
    (four.home() / ".config/gpurun").mkdir(parents=True)
    (four.home() / ".config/gpurun/config.toml").write_text("[defaults]\ngpus = 3")
    assert (count(), count(GPURUN_GPUS="2"), count("-g1", GPURUN_GPUS="2"), count("--devices", "0")) == (3, 2, 1, 1)
    four.hold("-x", "-g", "2")
    four.hold("-g", "2", env={"GPURUN_SHARED": "yes"})
    assert [(job["mode"], job["memory_booked"]) for job in four.jobs().values()] == [
        ("exclusive", None),
        ("shared", None),
    ]
    assert "GPURUN_WAIT=maybe" in four.refusal(env={"GPURUN_WAIT": "maybe"})
    four.refusal("--no-wait", env={"GPURUN_WAIT": "1", "GPURUN_WAIT_TIMEOUT": "1h"}, status=75)
    assert "gave up" in four.refusal(env={"GPURUN_WAIT_TIMEOUT": "0s"}, status=75)


def test_config_shows_each_value_and_its_source(one):
    one.configure('[policy]\ngrace = "5s"\n[pools.all]\ngpus = [0]\n[defaults]\nwait = true')
    settings = one.json("config", env={"GPURUN_TIME": "1h"})["settings"]
    shown = {key: (each["value"], each["source"]) for key, each in settings.items()}
    path = one.env["GPURUN_CONFIG"]
    assert shown["policy.grace"] == (5, path)
    assert shown["policy.linger"] == (600, "default")
    assert (shown["defaults.wait"], shown["defaults.time"]) == ((True, path), (3600, "GPURUN_TIME"))
    assert re.search(rf"pools.all.gpus +0 +{path}", one.run("gpuctl", "config").stdout)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('[policy]\ngrase = "5s"', "Did you mean grace?"),
        ("[polcy]", "Did you mean policy?"),
        ("[defaults]\nwiat = true", "Did you mean wait?"),
        ("[policy]\ngrace = 30", "[policy] grace = 30 has no unit"),
        ("[defaults]\ngpu-memory = 10", 'gpu-memory = "10G"'),
        ("[policy]\nmax_shared = true", "max_shared = 4"),
        ('[policy]\noperators = "@staff"', "list of names"),
        ("[policy]\nshares = { a = 0 }", "above 0"),
        ('grace = "5s"', "under the heading [policy]"),
        ("[policy]\ngrace = 30s", "line 2"),
        ("[pools.a]\nmode = 'shared'", "list of GPUs"),
        ("[pools]\ngpus = [0]", "must be a table"),
        (b"# caf\xe9", "UTF-8"),
        ("#" * (files.SIZE_LIMIT + 1), "limit of 256 KiB"),
    ],
    ids=range(14),
)
def test_a_wrong_file_is_named_with_its_key(one, text, says):
    one.configure(text)
    said = one.refusal()
    assert one.env["GPURUN_CONFIG"] in said
    assert says in said


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    text = '\n[policy]\n\ngrace = "5s"  # naïve\n'.ljust(files.SIZE_LIMIT // 2 - 10)
    (tmp_path / "c").write_bytes(text.replace("\n", newline).encode(encoding))
    assert files.load(str(tmp_path / "c")).policy.grace == 5


def test_the_default_ignored_processes_hold_with_or_without_a_file(tmp_path):
    (tmp_path / "c").write_text('[policy]\ngrace = "5s"')
    for config in (files.Config(), files.load(), files.load(str(tmp_path / "c"))):
        assert config.policy.ignore_processes == ("nvidia-cuda-mps-server", "gnome-remote-desktop-daemon")


def test_a_users_own_file_may_not_set_policy(one):
    (one.home() / ".config/gpurun").mkdir(parents=True)
    (one.home() / ".config/gpurun/config.toml").write_text("[policy]\nmax_shared = 99")
    assert "only [defaults]" in one.refusal()


def test_a_broken_policy_ends_no_job_and_an_edit_reaches_those_that_wait(two):
    two.policy(max_jobs_per_user=1)
    holder, first, second = two.hold(), two.queue(), two.queue()
    two.configure("[policy")
    two.refusal()
    holder.finish()
    first.started()
    assert not second.has_output  # The last good policy still holds.
    two.policy(max_jobs_per_user=2)
    second.started()
    two.configure("[policy")
    two.run("gpuctl", "cancel", second.id)
    assert first.finish() == 0


def test_drop_in_files_override_the_main_file_key_by_key_in_the_order_of_their_names(two):
    two.configure('[policy]\ngrace = "5s"\nlinger = "1m"\n[pools.a]\ngpus = [1]\n[defaults]\nfraction = "1/4"')
    last = two.drop_in("20.toml", '[policy]\ngrace = "7s"\n[defaults]\nexclusive = true')
    first = two.drop_in("10.toml", '[policy]\ngrace = "6s"\n[pools.a]\nmax_time = "1h"')
    for ignored in ("30.toml.bak", ".#30.toml"):
        two.drop_in(ignored, "[")
    shown = {key: (each["value"], each["source"]) for key, each in two.json("config")["settings"].items()}
    assert (shown["policy.grace"], shown["policy.linger"]) == ((7, str(last)), (60, str(two.policy_file)))
    assert (shown["pools.a.gpus"], shown["pools.a.max_time"]) == ((["1"], str(two.policy_file)), (3600, str(first)))
    assert ("defaults.exclusive" in shown, "defaults.fraction" in shown) == (True, False)
    two.drop_in("10.toml", "[policy]\ngrace = 6")
    assert f"{first}: [policy] grace" in two.refusal()


def test_a_user_can_have_drop_in_files_without_a_main_file(two):
    (two.home() / ".config/gpurun/config.d").mkdir(parents=True)
    (two.home() / ".config/gpurun/config.d/mine.toml").write_text("[defaults]\nprefer = [1]")
    assert two.mask() == "1"


def test_doctor_warns_of_a_key_in_the_main_file_that_would_stop_the_first_release(one):
    text = "[policy]\nignore_health = [0]\n[defaults]\nno-port = true"
    one.configure(text)
    assert "policy.ignore_health, defaults.no_port" in one.finding("config", "warning")["message"]
    one.configure("")
    one.drop_in("site.toml", text)
    assert one.finding("config", "warning") is None


@pytest.mark.root
def test_a_drop_in_folder_that_another_user_made_in_the_ledger_is_ignored(one):
    def grace(before=""):
        script = f"mount -t tmpfs tmpfs /etc; {before} gpuctl config --json"
        shown = json.loads(one.run("unshare", "-m", "sh", "-c", script, env={"GPURUN_CONFIG": None}).stdout)
        return shown["settings"]["policy.grace"]["value"]

    one.create_ledger()
    (one.ledger / "config.d").mkdir()
    (one.ledger / "config.d/a.toml").write_text('[policy]\ngrace = "5s"')
    assert grace() == 5
    assert grace("""mkdir -p /etc/gpurun/config.d; echo 'policy.grace = "7s"' >/etc/gpurun/config.d/a.toml;""") == 7
    os.chown(one.ledger / "config.d", 61001, 61001)
    assert grace() == 30
    assert "a.toml is ignored" in one.finding("config", "warning")["message"]


@pytest.mark.root
def test_the_policy_in_the_ledger_counts_if_its_owner_may_set_it_and_etc_has_none(one):
    def grace(before=""):
        script = f"mount -t tmpfs tmpfs /etc; {before} gpuctl config --json | grep -A1 policy.grace"
        return float(one.run("unshare", "-m", "sh", "-c", script, env={"GPURUN_CONFIG": None}).stdout.split()[-1][:-1])

    one.create_ledger()
    path = one.ledger / "config.toml"
    path.write_text('[policy]\ngrace = "5s"')
    os.chown(path, 61001, 61001)
    assert grace() == 30
    os.chown(one.ledger, 61001, 61001)
    assert grace() == 5
    assert grace("""mkdir /etc/gpurun; echo 'policy.grace = "7s"' >/etc/gpurun/config.toml;""") == 7


@pytest.mark.parametrize(
    "page", sorted(path.name for path in (ROOT / "docs").glob("*.md") if "```toml" in path.read_text())
)
def test_every_configuration_in_the_docs_loads(four, page):
    for text in re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        four.configure(textwrap.dedent(text))
        assert any(each["source"] == four.env["GPURUN_CONFIG"] for each in four.json("config")["settings"].values())
        assert "[hooks]" in text or four.mask()  # The programs of the example are not here.
