"""Finding a job's processes by their marks."""

import os
import sys

import pytest
from harness import wait_until

from gpurun.host import processes
from gpurun.model.ticket import Job
from gpurun.state.mark_scan import MarkedMembers, ProcessTable

WITH_CHILD = ("sh", "-c", "sleep 600 & echo $!; wait")


def job_of(pid, **fields):
    """A job that is granted now, to a process that is already running."""
    process = processes.process(pid)
    mark = processes.new_mark()
    return Job(pid=pid, start=process.start, session=process.session, mark=mark, since=processes.ticks(), **fields)


def pids(members):
    return {member.process.pid for member in members.scan()}


def test_a_child_that_is_marked_after_a_scan_is_found_by_the_next(one):
    parent = one.spawn(*WITH_CHILD)
    child = int(parent.line())
    job = job_of(parent.pid)
    members = MarkedMembers(ProcessTable(), job, processes.owner(parent.pid))
    assert pids(members) == {parent.pid}
    processes.set_mark(job.mark, child)
    assert pids(members) == {parent.pid, child}


@pytest.mark.parametrize("scanned_before", [False, True])
def test_a_process_older_than_the_job_can_join_a_lease_of_the_guard(one, scanned_before):
    program = one.spawn("cat")
    wait_until(lambda: processes.ticks() > processes.process(program.pid).start, "the next clock tick")
    worker = one.spawn("cat")
    job = job_of(worker.pid, program=program.pid)
    members = MarkedMembers(ProcessTable(), job, processes.owner(worker.pid))
    if scanned_before:
        assert pids(members) == {worker.pid}
    processes.set_mark(job.mark, program.pid)
    assert pids(members) == {worker.pid, program.pid}


@pytest.mark.parametrize("other_forks", [0, 100], ids=["by their pids", "by a listing"])
def test_processes_started_since_the_grant_are_found_and_threads_are_not(one, other_forks):
    code = "import os, threading; input(); threading.Thread(target=input).start()\n"
    code += "print(os.spawnlp(os.P_NOWAIT, 'sleep', 'sleep', '600'))"
    parent = one.spawn(sys.executable, "-uc", code)
    job = job_of(parent.pid)
    members = MarkedMembers(ProcessTable(), job, processes.owner(parent.pid), since_grant=True)
    processes.set_mark(job.mark, parent.pid)
    os.write(parent.stdin.fileno(), b"\n")
    child = int(parent.line())
    one.shell(f"for _ in $(seq {other_forks}); do /bin/true; done")
    assert pids(members) == {parent.pid, child}
    parent.kill()
    parent.wait()
    assert pids(members) == {child}
