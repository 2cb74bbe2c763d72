"""Tags, versions, and what a keeper does with a request that it does not understand."""

import json
import socket

import pytest
from enforced_site import ANN, PYTHON

from gpurun.client import agent_socket
from gpurun.model.request import Request
from gpurun.protocol import messages, root_calls, wire
from gpurun.protocol.channel import Channel

RELEASED_TAGS = (
    "Ask Release Queued Granted Refused Ending Exited Command Reply Read Reading Count Counted Find Found Inspect "
    "Inspected Cancel Extend Reserve Reserved Unreserve SetDrained Drained Join StepOut"
)


def test_every_released_tag_still_names_one_message():
    tags = list(wire.TAGS.values())
    assert set(RELEASED_TAGS.split()) <= set(tags) and len(set(tags)) == len(tags)


def test_a_message_carries_its_tag_and_the_version_and_no_default():
    assert json.loads(wire.encode(root_calls.Leave(7))) == {"type": "StepOut", "version": 7, "pid": 7}
    sent = json.loads(wire.encode(messages.LeaseRequest(Request(gpus=2), 1, 2, 3.0)))
    assert sent == {"type": "Ask", "version": 7, "request": {"gpus": 2}, "pid": 1, "mark": 2, "arrived": 3.0}


def test_an_answer_may_have_fields_from_a_later_version():
    answer = {"type": "Reply", "version": 9, "text": "done", "colour": "green"}
    assert wire.decode(answer, [messages.Reply]) == messages.Reply("done")


def command(box, job, **fields):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(box.ledger / f"{job.id}.sock"))
        connection.sendall(json.dumps({"type": "Command"} | fields).encode() + b"\n")
        return json.loads(connection.recv(1 << 16))


def test_a_keeper_refuses_a_command_that_it_does_not_know(one):
    running, waiting = one.hold("-t", "1h"), one.queue()
    for job in (running, waiting):
        for fields, named in (
            ({"verb": "freeze", "seconds": 60}, "the verb freeze"),
            ({"verb": "cancel", "signal": 10}, "the field signal"),
            ({"type": "Hold\x1b"}, "the type Hold\\x1b"),
        ):
            answer = command(one, job, **fields)
            assert (answer["type"], named in answer["message"]) == ("Refused", True)
    assert [(job["state"], job["time_limit"]) for job in one.jobs().values()] == [("running", 3600), ("waiting", None)]
    one.run("gpuctl", "cancel", waiting.id)
    assert command(one, running, verb="extend", seconds=60)["type"] == "Reply"


ASK = {"type": "Ask", "version": 9, "request": {}, "mark": 1, "arrived": 0}
UNKNOWN = [
    ({"request": {"hold": True}}, "the field hold"),
    ({"request": {"allocation": {"system": "Slurm", "gpus": ["0"], "node": 2}}}, "the field node"),
    ({"retries": 2}, "the field retries"),
    ({"type": "Promote"}, "the type Promote"),
]


def test_a_keeper_refuses_a_request_that_depends_on_what_it_does_not_know(one, monkeypatch):
    for name, value in one.options()["env"].items():
        monkeypatch.setenv(name, value)
    pid = one.spawn("cat").pid

    def answer(changes):
        keeper = Channel(agent_socket.connect(may_fork=False).socket.detach())
        with socket.fromfd(keeper.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as raw:
            raw.sendall(json.dumps(ASK | {"pid": pid} | changes).encode() + b"\n")
        try:
            return keeper.receive(messages.Granted, messages.Refused, timeout=60)
        finally:
            keeper.close()

    for changes, named in UNKNOWN:
        assert named in answer(changes).message
    assert answer({}).id == 1  # A later version alone is no reason to refuse.


@pytest.mark.root
def test_roots_keeper_does_the_same_for_leases_and_for_calls(site):
    job = site.hold(uid=ANN)
    requests = [(ASK | {"pid": job.pid} | changes, named) for changes, named in UNKNOWN]
    for request, named in [*requests, ({"type": "Cancel", "id": job.id, "signal": 10}, "the field signal")]:
        client = site.spawn(PYTHON, "raw_client.py", uid=ANN, bufsize=0)
        client.stdin.write(json.dumps(request).encode() + b"\n")
        assert named in json.loads(client.line())["message"]
    assert list(site.jobs()) == [job.id] and job.poll() is None
