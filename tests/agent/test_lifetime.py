"""When agents start and exit, and what they hold meanwhile."""

import signal
import time

import psutil
import pytest
from copies import Copy
from harness import BRIEF_AGENT, HOLD, OTHER_CONTEXT, delete_folder, is_alive, wait_until


def own_processes(box):
    return [
        each
        for title in ("agent", "reader", "keeper", "detached", "dispatch")
        for each in box.helpers(f"gpurun-{title}")
    ]


def test_fifty_first_launches_at_once_end_with_one_agent(machine):
    box = machine(8)
    jobs = [box.spawn("gpurun", "-s", *HOLD) for _ in range(50)]
    assert len({box.ticket(job.started().id)["keeper"] for job in jobs}) == 1
    assert len(box.helpers("gpurun-agent")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["one", pytest.param("site", marks=pytest.mark.root)])
def test_no_process_is_left_30_seconds_after_the_last_job(request, mode):
    box = request.getfixturevalue(mode)
    box.run("gpuctl", "wait", box.detach("true"))
    box.run("gpurun", "true")
    ended = time.monotonic()
    assert own_processes(box)
    wait_until(lambda: not own_processes(box), "gpurun's processes to exit")
    assert time.monotonic() - ended < 30


@pytest.mark.slow
def test_launches_that_race_the_agents_exit_succeed(two):
    env = two.patched(BRIEF_AGENT)
    loops = [two.spawn("sh", "-c", "for _ in 1 2 3 4 5 6; do gpurun true || exit; done", env=env) for _ in range(2)]
    assert [(loop.wait(120), loop.said) for loop in loops] == [(0, "")] * 2
    wait_until(lambda: not own_processes(two), "gpurun's processes to exit")
    assert {job["cause"] for job in two.history().values()} == {"exited"}


def test_a_client_that_connects_just_as_the_agent_exits_starts_another(one):
    gate = "import os, time\nrun = server.Loop.run_until\ndef late(*given):\n    run(*given)\n"
    gate += f"    open('{one.work}/exiting', 'w')\n    while not os.path.exists('{one.work}/go'): time.sleep(0.01)\n"
    env = one.patched(f"{BRIEF_AGENT}{gate}server.Loop.run_until = late\n")
    one.run("gpurun", "true", env=env)
    wait_until((one.work / "exiting").exists, "the agent to leave its loop")
    late = one.spawn("gpurun", *HOLD, env=env)
    wait_until(lambda: psutil.Process(late.pid).net_connections("unix"), "the client to connect")
    (one.work / "go").touch()
    assert late.started().id == 2


@pytest.mark.parametrize("mode", ["two", pytest.param("site", marks=pytest.mark.root)])
@pytest.mark.slow
def test_a_job_that_started_an_agent_can_end_and_frees_its_gpu(request, mode):
    box = request.getfixturevalue(mode)
    box.run("gpurun", "--kill-leftovers", "-g", "all", "JOB_ID=7", "gpurun", "true")
    assert box.record(1)["cause"] == "exited"
    agents = {agent.pid for agent in box.helpers("gpurun-agent")}
    box.hold("-g", "all", **OTHER_CONTEXT)
    assert len(agents) == 2 and {agent.pid for agent in box.helpers("gpurun-agent")} == agents


def test_help_creates_no_ledger(one):
    one.run("gpurun", "--help")
    assert not one.ledger.exists()


def holds_the_driver(box):
    """The stand-in keeps its description open for as long as the real driver keeps its device nodes."""
    machine = str(box.folder / "machine")
    return any(file.path == machine for process in own_processes(box) for file in process.open_files())


@pytest.mark.slow
def test_an_agent_that_is_idle_or_only_waits_does_not_hold_the_driver_open(one):
    holder = one.hold(
        env=one.patched("import gpurun.keeper.gpus as gpus; gpus._KEEP_OPEN = 600") | OTHER_CONTEXT["env"]
    )
    assert holds_the_driver(one)
    one.kill_keeper(holder.id)
    wait_until(lambda: not own_processes(one), "its reader to exit")
    waiter = one.queue()
    wait_until(lambda: not holds_the_driver(one), "the waiting agent to close the driver")
    holder.finish()
    waiter.started().finish()
    wait_until(lambda: not holds_the_driver(one), "the idle agent to close the driver")
    assert one.helpers("gpurun-reader")


@pytest.mark.slow
def test_a_reader_exits_if_shutting_nvml_down_leaves_a_device_open(one):
    env = one.patched("import gpurun.driver.nodes as nodes; nodes.has_any_open = lambda _: True")
    assert one.mask(env=env) == "0"
    wait_until(lambda: not one.helpers("gpurun-reader"), "the reader to exit")
    assert one.mask(env=env) == "0" and not one.log_path().exists()


@pytest.mark.slow
def test_the_agent_keeps_no_descriptor_of_a_job_that_has_ended(two):
    def after(launches):
        for _ in range(launches):
            two.shell("gpurun gpurun true; gpurun -g 3 true; gpurun nothing; gpuctl wait $(gpurun -d true)")
        two.until(lambda: not list(two.ledger.glob("[0-9]*")), "every ticket to go")
        (agent,) = two.helpers("gpurun-agent")
        return agent

    before = after(1).num_fds()
    agent = after(2)
    wait_until(lambda: agent.num_fds() <= before and agent.num_threads() == 1, "descriptors to be closed")


@pytest.mark.slow
def test_waiters_start_after_gpuruns_files_have_been_removed(one):
    copy = Copy(one.folder / "copy")
    holder, waiter = one.hold(env=copy.env), one.queue(env=copy.env)
    detached = one.detach("touch", "ran", env=copy.env)
    delete_folder(copy.site)
    one.policy(grace="1s")  # The first policy needs a parser.
    for reader in one.helpers("gpurun-reader"):
        one.signal(reader.pid, signal.SIGKILL)
        wait_until(lambda reader=reader: not is_alive(reader.pid), "the reader to die")
    holder.finish()
    assert waiter.started().finish() == 0
    one.run("gpuctl", "wait", detached)


@pytest.mark.slow
def test_a_waiter_whose_agent_dies_during_an_upgrade_keeps_its_place(one):
    copy = Copy(one.folder / "copy")
    holder, waiter = one.hold(), one.queue(env=copy.env)
    number = waiter.id
    delete_folder(copy.site / "gpurun")
    one.kill_keeper(number)
    one.until_said(waiter, "keeps its place")
    copy.install()
    holder.finish()
    assert waiter.started().id == number


def test_launches_under_a_broken_policy_cost_the_agent_no_descriptors(one):
    one.create_ledger()
    one.configure("[")
    one.refusal()
    (agent,) = one.helpers("gpurun-agent")
    before = agent.num_fds()
    for _ in range(4):
        one.refusal()
    wait_until(lambda: agent.num_fds() <= before, "descriptors to be closed")
