"""`gpuctl config --check`, and the mistakes that it finds in [limits] and [hooks]."""

import json

import pytest

from gpurun.config import files
from gpurun.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\nmax_gpus = 1", "needs a user or a group"),
        ('[limits."@"]', "needs a user or a group"),
        ("[limits.@students]\nmax_gpus = 1", 'as in [limits."@students"]'),
        ("[limits.ann.lee]\nmax_gpus = 1", 'as in [limits."ann.lee"]'),
        ("[limits.students]\ngroup_max_gpus = 1", 'Write [limits."@students"]'),
        ("[limits.ann]\nmax_gpu = 1", "Did you mean max_gpus?"),
        ('[limits.ann]\ngpu_hours_per_week = "20h"', "gpu_hours_per_week = 20"),
        ("[limits.ann]\ngpu_hours_per_week = nan", "from 0 up"),
        ('[hooks]\njob_start = "/bin/true"', "is not a list of words"),
        ('[hooks]\njob_end = ["epilog"]', "whole path"),
        ('[hooks]\ntimeout = "0s"', "longer than 0"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ConfigError) as raised:
        files.load(str(tmp_path / "a.toml"))
    assert message in str(raised.value)


def test_check_reads_one_file_whatever_the_machines_own_are_like(one):
    def check(text, *flags, name="source", **options):
        (one.work / name).write_text(text)
        return one.run("gpuctl", "config", "--check", name, *flags, **options)

    one.configure("[")
    assert "is valid" in check('\ufeff[limits."@0"]\r\n\r\nmax_gpus = 1\r\n').stdout
    for text in ('[defaults]\ntime = "soon"', "[defaults]\nshared = true\nexclusive = true", "[policy]\ngrace = 3"):
        assert "/source" in check(text, status=125).stderr
    assert json.loads(check("[polcy]", "--json", status=125).stdout)["valid"] is False
    assert "is missing" in one.run("gpuctl", "config", "--check", "missing", status=125).stderr
    said = check('[limits.nobody-here]\n[hooks]\njob_end = ["/no/such"]', name="config.toml").stderr
    assert all(text in said for text in ("nobody-here", "/no/such is not a program", "[limits], [hooks]"))

    one.configure("[pools.debug]\ngpus = [0]")
    check('[pools.debug]\nmax_time = "1h"')
    assert "list of GPUs" in check('[pools.other]\nmax_time = "1h"', status=125).stderr
    assert not one.ledger.exists()


def test_config_lists_limits_and_hooks_from_several_files(one):
    one.configure('[limits."@a.b"]\nmax_gpus = 1\ngpu_hours_per_week = 2.5\n[hooks]\njob_end = ["/bin/echo", "a b"]')
    path = one.drop_in("more.toml", '[limits."@a.b"]\nmax_gpus = "off"')
    settings = one.json("config")["settings"]
    assert settings["limits.@a.b.max_gpus"] == {"value": None, "text": "off", "source": str(path)}
    assert (settings["limits.@a.b.gpu_hours_per_week"]["text"], settings["hooks.job_end"]["text"]) == (
        "2.5",
        "/bin/echo 'a b'",
    )
