"""Every parser of ours gives an answer or a GpurunError, and what it lets through breaks nothing behind it."""

import io
import json
import math
import os
import socket
from contextlib import suppress

import fuzzing
import pytest
from enforced_site import ANN, BOB, PYTHON
from fuzzing import spelled_out
from harness import ROOT
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from gpurun import codec
from gpurun.agent import containers, launchers, options, redaction
from gpurun.background import lines
from gpurun.batch import allocation
from gpurun.cli.commands.audit import audit_command
from gpurun.cli.views import details, history, status, sweeps
from gpurun.cli.views import usage as usage_view
from gpurun.client.mode import open_queue
from gpurun.config import files
from gpurun.driver import devices, masks, nodes
from gpurun.enforced import validation
from gpurun.enforced.confinement import CgroupConfinement
from gpurun.enforced.untrusted import UntrustedChannel
from gpurun.errors import GpurunError
from gpurun.hooks import messages
from gpurun.host import processes, system, users
from gpurun.keeper import transitions
from gpurun.ledger import audit, locks, readings, totals, unmanaged
from gpurun.ledger.accounts import Account
from gpurun.ledger.tickets import OwnTicket
from gpurun.model.failure import GPU_MEMORY, Failure
from gpurun.model.gpu import Gpu, GpuProcess, Reading
from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import SHARED, Allocation, Request
from gpurun.model.ticket import RUNNING, Claim, Job, Record, Reservation, Ticket
from gpurun.protocol import root_calls, wire
from gpurun.protocol.messages import Granted, LeaseRequest, Read
from gpurun.report import metrics, overview, records, usage, usage_keys
from gpurun.report.details import of_ended
from gpurun.report.observer import Observation
from gpurun.state.machine import Machine
from gpurun.units import GIB

GPUS = tuple(
    Gpu(at, f"GPU-{at}abc", "H100", capacity=80 * GIB, memory_total=80 * GIB, memory_used=0, minor=at)
    for at in range(3)
)
REQUESTS = (
    Request(wait=True, time=60.0, deadline=1e6, name="a", after=(1,)),
    Request(2, SHARED, fraction=(1, 3), among=("0-2",), preemptible=True, mask="0,1,2", bind_cpus=True),
    Request(None, SHARED, memory=GIB, devices=("1",), model="H", allocation=Allocation("Slurm", ("1",))),
)


def survivors(parse, inputs):
    """What was accepted. A fuzzer whose inputs all fail, or all pass, has tested little."""
    accepted, refused = [], 0
    for given in inputs:
        try:
            accepted.append(parse(given))
        except GpurunError as error:
            refused += 1
            assert all(line.isprintable() for line in str(error).split("\n")), given
        except Exception as error:
            raise AssertionError(ascii(given)[:3000]) from error
    assert len(accepted) > refused / 100
    return accepted


def as_file(text):
    return text.encode(errors="surrogateescape")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A ledger and a policy file for this very process."""
    monkeypatch.setenv("GPURUN_SANDBOX", str(tmp_path))
    monkeypatch.setenv("GPURUN_STATE_DIR", str(tmp_path / "ledger"))
    monkeypatch.setenv("GPURUN_CONFIG", str(tmp_path / "policy.toml"))
    (tmp_path / "policy.toml").write_text(f"[policy]\nmax_gpus_per_user = 2\noperators = [{os.geteuid()}]")
    return tmp_path


def reading():
    gpus = (GPUS[0]._replace(processes=(GpuProcess(os.getpid(), GIB, name="python"),)), *GPUS[1:])
    return Reading(nodes.view(), system.now(), system.now(), gpus, "580", "13.0", has_health=True)


def test_the_values_of_options():
    samples = ["1h30m", "1:30:00", "10.5GiB", "1/3", "25%", "18:00", "2090-01-31T18:00+01:00", "0,2-3", "41,42", "4"]
    valid = [*samples, "high", "uuid", "true", "start,end"] * 4 * fuzzing.ROUNDS
    for name in options.OPTIONS:
        with_option = lambda text, name=name: options.from_command_line({name: text}, lambda *_, **__: "")  # noqa: E731
        survivors(with_option, [*fuzzing.texts(samples, 300), *valid])


def test_lists_of_gpus_and_masks():
    samples = ["0,1", "2,0-1", "GPU-1a,GPU-0", "1:0", " 1gpu,2"]
    for found in survivors(lambda text: devices.named(text.split(","), GPUS), fuzzing.texts(samples, 2000)):
        assert len(set(found)) == len(found)
    for mask in fuzzing.texts(samples, 2000):
        assert len(set(found := masks.masked(mask, GPUS))) == len(found) <= len(masks.entries(mask))


def test_configuration_files(tmp_path):
    def load(text):
        (tmp_path / "config.toml").write_bytes(as_file(text))
        return options.from_files(files.load(str(tmp_path / "config.toml")), 3)

    samples = [
        '[policy]\ngrace = "30s"\nmax_shared = 8\nshares = { "@a" = 2 }\noperators = ["b", 7]\nidle_reclaim = "off"',
        '[pools.a]\ngpus = [0, "1-2"]\nmode = "shared"\ndefault = true\n[guard]\naction = "warn"',
        '[defaults]\nwait = true\ndevices = [0, 1]\ngpu-memory = "4G"\n[slurm]\nargs = ["-p"]',
        '[limits."@a"]\nmax_time = "4h"\ngpu_hours_per_week = 2.5\ngroup_max_gpus = 4\n[hooks]\njob_end = ["/a", "b"]',
        '[enforce]\nscope = "/a"\nexempt = ["b/*"]\nmax_requests = 9\n[batch]\ncpu_slots = true',
    ]
    survivors(load, fuzzing.texts(samples, 2000))


def test_the_lines_of_a_sweep(tmp_path):
    def read(text):
        (tmp_path / "lines").write_bytes(as_file(text))
        sweep = lines.read(str(tmp_path / "lines"), ["train", "{}"])
        return [lines.words(line, sweep.template) for line, _ in lines.each(sweep.data)]

    samples = ["--lr 0.1 # fast\n\n--name 'a b'\r\n", '\ufeff"x \\" y" z\n# none\n']
    for commands in survivors(read, fuzzing.texts(samples, 1500)):
        assert not any("\0" in word for command in commands for word in command)


def test_commands(tmp_path):
    samples = [
        "docker --context x run -ite A=1 --gpus all --rm image a",
        "podman container run --device=/dev/nvidia0 -- i",
    ]
    samples += ["curl -u me:pw --token abc https://a:b@c API_KEY=x"]
    for text in fuzzing.texts(samples, 2000):
        words = tuple(text.split(" "))
        assert len(redaction.shown(words)) <= redaction.MAX_LENGTH
        containers.warning(words)
        if run := containers.container_run(words):
            confined = containers.confined(run, Granted(1, ("GPU-1",)), 5, {"PATH": str(tmp_path)})
            assert tuple(confined[len(confined) - len(run.rest) :]) == tuple(run.rest)


def test_launchers(tmp_path):
    samples = [
        "torchrun --nnodes 1:2 --nproc-per-node=4 --rdzv_backend c10d --rdzv-endpoint localhost a.py -x",
        "uv run accelerate launch --config_file x --gpu_ids 0,1 --num_processes 2 -m a",
        "python -u -m deepspeed.launcher.runner --num_gpus 2 --include localhost:0,1 -e a:1 -H x a.py",
        "deepspeed --num_gpus=2 --include localhost:0,1@b:2 --master_port 5 a.py",
    ]
    for text in fuzzing.texts(samples, 2000):
        if launcher := launchers.find(text.split(" "), {"HOME": str(tmp_path)}):
            assert set(launcher.mask("2,3").split(",")) <= {"2", "3"}
            assert launcher.command("5")[0] == text.split(" ")[0]
            launcher.warning(2)


def test_batch_systems_variables(tmp_path):
    def find(text):
        (tmp_path / "gpus").write_bytes(as_file(f"{os.uname().nodename}-gpu{text}"))
        for system_, variable in (
            ("SLURM_JOB_ID", "SLURM_JOB_GPUS"),
            ("SGE_TASK_ID", "SGE_HGR_gpu"),
            ("", "_CONDOR_AssignedGPUs"),
        ):
            assert allocation.find({system_: "1", variable: text}).gpus
        return allocation.find({"PBS_GPUFILE": str(tmp_path / "gpus")})

    survivors(find, fuzzing.texts(["0", "1", "0,1", "gpu1 CUDA2", "GPU-1abc2"], 1500))


@pytest.mark.slow
def test_the_files_of_the_ledger(here, capsys):
    """Any user can write these, and all the others read them."""
    me, machine, now = processes.process(os.getpid()), open_queue().machine, system.now()
    job = Job(system.boot_id(), system.pid_namespace(), me.pid, me.start, members=((me.pid, me.start),))
    uuids = tuple(gpu.uuid for gpu in GPUS)
    waiting = [
        Ticket(5, 0, each._replace(gpus=2), now, job=job, eligible=uuids, claim=Claim(uuids[:2], now, now, now))
        for each in REQUESTS
    ]
    running = [
        each._replace(state=RUNNING, gpus=uuids[:1], labels=("0",), started=now, ends=now + 9, weight=1.0)
        for each in waiting
    ]
    formats = {
        "5.json": [*waiting, *running],
        "6.reservation": [Reservation(6, 0, uuids[1:], 1e9, 4e9, "@lab", "class", ("1", "2"))],
        "totals.0": [totals.Totals(9.0, 5.0, (("failed", 2),), (1,) * 11, 3.0, 1e9, 4e9, 9.0)],
        "audit.0": [audit.Entry(1e9, 0, "cancel", "job 4", "why", 7, 8, (4,), ("0",))],
        "unmanaged.0": [unmanaged.Span("boot 1 2", uuids[0], "0", 7, 1e9, 1e9 + 99)],
        "backlog-0.0": [
            Listing(7, 0, each, 1e9, "s", system.boot_id(), "owner", "why", 2e9, True, 1e9, job, "hold")
            for each in REQUESTS
        ],
        "account.0": [Account(4, 9.0, 1e9, system.boot_id(), ((uuids[0], now),), (3,))],
        "history.0": [
            Record(
                4,
                0,
                "exited",
                1e9,
                1e9 + 9,
                1e9 + 1,
                -9,
                gpus=uuids,
                labels=("0",),
                weight=1.0,
                busy=0.5,
                peak_memory=9,
                request=REQUESTS[0],
                failure=Failure(GPU_MEMORY, 9, 9, 99, 99, "job 3"),
            )
        ],
        "reading.0": [reading()],
    }
    samples = {name: [spelled_out(each) | {"version": 1} for each in values] for name, values in formats.items()}
    (repeating,) = (ROOT / "tests/compatibility/formats/1-administration").glob("*.reservation")
    samples["6.reservation"].append(json.loads(repeating.read_text()) | {"id": 6, "gpus": list(uuids[1:])})
    samples["drains.0"] = [
        json.loads((ROOT / "tests/compatibility/formats/1/drains.0").read_text()) | {"released": [[6, 2e9]]}
    ]
    # The fuzzer never writes an 8. If it put that id among this user's own list of the dead, the job would be skipped.
    with locks.mutex(machine.folder) as mutex:
        held = [OwnTicket(mutex, machine.folder, number) for number in (5, 8)]
    held[1].write(waiting[0]._replace(id=8))
    screen = Console(file=io.StringIO(), width=80)

    def look(name, document):
        if "backlog" in name and isinstance(document, dict):  # Such a line counts only with these fields first.
            document = {"version": 1, "id": 7} | document
        machine.folder.write(name, json.dumps(document, separators=(",", ":")).encode())
        newest = readings.newest(machine.folder, nodes.view(), system.now()) or reading()
        state = overview.overview(machine, Observation(newest, machine.snapshot(newest)))
        assert 8 in [each["id"] for each in state["jobs"]]
        counters = {str(uid): own for uid, own in totals.load(machine.folder, machine.folder.names()).items()}
        list(text_string_to_metric_families(metrics.exposition(state, {}, counters)))
        status.show(screen, state, state["jobs"], overview.LeftOut(), whole=True)
        brief, left_out = overview.brief(machine, Observation(newest, machine.snapshot(newest)), 24)
        status.show(screen, brief, sweeps.folded(brief["jobs"], keep_running=False), left_out, whole=False)
        for record in records.latest(machine, 9, 0, records.Filter()):
            history.history(screen, [records.row(record)], ())
            messages.ended(record, found := of_ended(machine, record))
            details.lines(found, 80)
        for by in usage_keys.KINDS if name.startswith(("history", "unmanaged", "6.")) else ("user",):
            usage_view.show(usage.report(machine, by, 0, math.inf), by, None, None)
        audit_command.main([], standalone_mode=False)
        with locks.mutex(machine.folder) as mutex:
            assert machine.accounts.next_id(mutex) > 0

    for name, good in samples.items():
        survivors(lambda document, name=name: look(name, document), fuzzing.documents(good, 25 * len(good)))
        machine.folder.write(name, json.dumps(good[0]).encode())
    assert "\x1b" not in screen.file.getvalue() + capsys.readouterr().out


def asks():
    good = [
        spelled_out(LeaseRequest(each, os.getpid(), 1, 0.0, 2, 3, ("GPU-1",))) | {"type": "Ask"} for each in REQUESTS
    ]
    return [*map(json.dumps, fuzzing.documents(good, 1500)), *fuzzing.texts(list(map(json.dumps, good)), 500)]


def test_requests_to_roots_keeper(here):
    """One that is believed becomes a ticket that every other keeper can read and plan on."""
    machine = Machine(files.ledger_path(), users.current(), CgroupConfinement())
    with locks.mutex(machine.folder) as mutex:
        own = OwnTicket(mutex, machine.folder, 5)

    def serve(line):
        ours, theirs = socket.socketpair()
        with ours:
            ours.sendall(as_file(line) + b"\n")
        channel = UntrustedChannel(theirs.detach())
        try:
            ask = channel.receive_request(LeaseRequest)
        except EOFError:
            raise GpurunError("dropped") from None
        finally:
            channel.close()
        ask, snapshot = validation.validated(ask, fenced=True)._replace(pid=os.getpid()), machine.snapshot(reading())
        draft = transitions.new_ticket(machine, ask)
        ticket = transitions.admitted(machine, draft._replace(id=5), ask, snapshot)
        assert ticket.request.allocation is None
        if grant := snapshot.plan(ticket).grants.get(5):
            ticket = transitions.granted(machine, ticket, grant, snapshot)
            codec.dumps(transitions.announcement(machine, ticket, ask, snapshot))
            assert not ticket.request.exclusive or ticket.weight == len(ticket.gpus)
        own.write(ticket)
        assert not machine.entry(5).ticket.opaque
        overview.overview(machine, Observation(reading(), machine.snapshot(reading())))
        machine.folder.remove("5.json")

    survivors(serve, asks())


@pytest.mark.root
@pytest.mark.slow
def test_calls_to_the_real_root_server(site):
    victim = site.hold("--devices", "0", "-t", "1h", uid=BOB)
    good = [
        root_calls.Scan(("GPU-1",)),
        root_calls.Find(1),
        root_calls.Inspect(victim.pid),
        root_calls.Cancel(1),
        root_calls.Extend(1, 5.0),
        root_calls.Reserve(Request(time=0.01, devices=("1",)), None, None),
        root_calls.Unreserve((1,)),
        root_calls.SetDrained(("0",), True, "why"),
        root_calls.Join(1, victim.pid),
        root_calls.Leave(victim.pid),
        root_calls.AddListing(Listing(0, 0, Request(name="a"))),
        root_calls.UpdateListings((Listing(1, BOB, held="owner"),), (Outcome(1, "exited", 0),)),
        root_calls.Order((1,), "cancel"),
        root_calls.RecordOwn((1,), "cancel"),
        Read("/etc", 0.0, 1.0, True),
    ]
    client = None
    for document in fuzzing.documents([spelled_out(each) | {"type": wire.TAGS[type(each)]} for each in good], 80):
        client = client or site.spawn(PYTHON, "raw_client.py", uid=ANN, bufsize=0)
        with suppress(BrokenPipeError):
            client.stdin.write(json.dumps(document).encode() + b"\n")
        answer = client.line()
        assert "This is a bug" not in answer, document
        if answer == "hung up":
            client.communicate()
            client = None
    assert (site.jobs()[1]["time_limit"], site.states()[0], victim.poll()) == (3600, "exclusive", None)
