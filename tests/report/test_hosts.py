"""`gpuctl status --hosts`, through a real sshd on loopback. Each host is a key whose commands run in one setting."""

import json
import os
import shlex
import shutil
import socket

import pytest
from copies import FIRST_RELEASE, Copy

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")
RUN_IT = 'sh -c "$SSH_ORIGINAL_COMMAND"'
pytestmark = [pytest.mark.skipif(not SSHD or not shutil.which("ssh"), reason="needs OpenSSH"), pytest.mark.slow]


class Servers:
    def __init__(self, box):
        self.box, self.folder = box, box.folder / "ssh"
        self.folder.mkdir()
        self.keygen("host")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": self.folder / "host",
            "AuthorizedKeysFile": self.folder / "authorized",
            "PidFile": "none",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
        }
        (self.folder / "sshd").write_text("".join(f"{key} {value}\n" for key, value in settings.items()))
        words = [SSHD, "-D", "-e", "-f", self.folder / "sshd"]
        if os.geteuid() == 0:  # Root's sshd needs /run/sshd, so it gets a /run of its own.
            words = [
                "unshare",
                "-m",
                "sh",
                "-c",
                'mount -t tmpfs -o mode=755 run /run; mkdir /run/sshd; exec "$@"',
                "sh",
                *words,
            ]
        box.until_said(box.spawn(*words), "Server listening")
        (self.folder / "known").write_text(f"[127.0.0.1]:{self.port} {(self.folder / 'host.pub').read_text()}")
        # ssh finds its configuration by the user database, and not by HOME.
        (self.folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {self.folder}/config "$@"\n')
        (self.folder / "ssh").chmod(0o755)

    def keygen(self, name):
        self.box.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / name)

    def add(self, name, script, port=None):
        """A host that runs `script` in place of the command, or that has nothing listening on its `port`."""
        self.keygen(name)
        (self.folder / f"{name}.sh").write_text(script)
        with (self.folder / "authorized").open("a") as file:
            file.write(f'command="sh {self.folder}/{name}.sh" {(self.folder / f"{name}.pub").read_text()}')
        with (self.folder / "config").open("a") as file:
            file.write(
                f"Host {name}\nHostName 127.0.0.1\nPort {port or self.port}\n"
                f"IdentityFile {self.folder}/{name}\nIdentitiesOnly yes\nUserKnownHostsFile {self.folder}/known\n"
            )

    def add_box(self, name, box, before="", **changes):
        ours = ("GPURUN_", "LD_", "PATH", "HOME")
        variables = {key: value for key, value in (box.options()["env"] | changes).items() if key.startswith(ours)}
        self.add(
            name, f"{before}\nexec env {shlex.join(f'{key}={value}' for key, value in variables.items())} {RUN_IT}"
        )

    def status(self, *flags, **options):
        env = {"PATH": f"{self.folder}:{self.box.env['PATH']}"}
        return self.box.run("gpuctl", "status", *flags, env=env, **options)

    def survey(self, hosts, *flags, **options):
        return {
            host["host"]: host
            for host in json.loads(self.status("--hosts", hosts, "--json", *flags, **options).stdout)["hosts"]
        }


@pytest.fixture
def servers(machine):
    return Servers(machine(None))


def test_it_shows_which_server_has_a_free_gpu_and_which_is_older_or_down(servers, machine):
    busy, free, old = machine(1), machine(2), machine(1)
    busy.hold(), busy.queue(), free.hold("--devices", "0")
    (old.home() / ".local").mkdir(parents=True)
    (old.home() / ".local/bin").symlink_to(Copy(old.folder / "release", FIRST_RELEASE).bin)
    servers.add_box("busy", busy)
    servers.add_box("free", free, before="echo 'Welcome {to} free'")
    servers.add_box("old", old, PATH="/usr/bin:/bin")
    servers.add("bare", f"HOME=/nowhere PATH=/usr/bin:/bin {RUN_IT}")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        servers.add("off", "", port=closed.getsockname()[1])
        hosts = servers.survey("busy,free,old,bare,off", "--timeout", "2m")
        table = servers.status("--hosts", "free,old", "--hosts", "off", "--timeout", "2m").stdout
        assert "no server has given" in servers.status("--hosts", "off", status=125).stderr
    assert [(host["state"], host["free"], host["waiting"], host["older"]) for host in hosts.values()] == [
        ("up", 0, 1, False),
        ("up", 1, 0, False),
        ("up", 1, 0, True),
        ("error", None, None, None),
        ("down", None, None, None),
    ]
    assert "not installed" in hosts["bare"]["error"] and "refused" in hosts["off"]["error"]
    assert all(text in table for text in ("1 of 2", "1: free", "0: held by", "older gpurun, 0.1.0", "down: ssh:"))
    assert not servers.box.ledger.exists() and not old.log_path().exists()


def test_hosts_are_asked_at_once_and_one_that_hangs_has_a_deadline(servers):
    def meets(own, other):
        return f"cd {servers.folder}; touch {own}.here; until [ -e {other}.here ]; do sleep 0.05; done; echo '{empty}'"

    empty = json.dumps({"gpus": [], "jobs": []})
    servers.add("left", meets("left", "right"))
    servers.add("right", meets("right", "left"))
    servers.add("hung", "sleep 600")
    assert [host["state"] for host in servers.survey("left,right", "--timeout", "2m").values()] == ["up", "up"]
    assert servers.survey("hung", "--timeout", "1s", status=125)["hung"]["state"] == "timeout"


def test_what_a_host_answers_is_only_text(servers):
    evil = "\x1b]0;owned\x07[red]\n" + "x" * 10_000
    gpu = {"label": evil, "state": evil, "name": evil, "jobs": [1], "memory_total": 2**62}
    answers = {
        "sly": {"gpurun": f"0.0{evil}", "gpus": [gpu], "jobs": [{"id": 1, "user": evil, "state": evil}]},
        "typed": {"gpus": [{"label": 0, "state": []}], "jobs": 3},
        "crowded": {"gpus": [{"label": "0", "state": "idle"}] * 600, "jobs": []},
    }
    for name, answer in answers.items():
        (servers.folder / f"{name}.json").write_text(json.dumps(answer))
        servers.add(name, f"cat {servers.folder}/{name}.json")
    servers.add("deep", "yes [ | head -n 1000000")
    servers.add("endless", "exec yes")
    servers.add("rude", r"printf 'gpuctl: \033[2J\377\n' >&2; exit 125")
    names = "sly,typed,crowded,deep,endless,rude"
    hosts = servers.survey(names, "--timeout", "2m")
    assert [host["state"] for host in hosts.values()] == ["up"] + ["error"] * 5 and "32 MiB" in hosts["endless"][
        "error"
    ]
    table = servers.status("--hosts", names, "--timeout", "2m").stdout
    assert table.replace("\n", "").isprintable() and "[red]" in table and len(table) < 5000
    for name in ("-oProxyCommand=x", "a;b", "$(id)", ","):
        assert "--hosts" in servers.status(f"--hosts={name}", status=125).stderr
