"""Finding a job's processes by their marks."""

import pytest
from harness import wait_until

from gpurun.host import processes
from gpurun.model.ticket import Job
from gpurun.state.mark_scan import MarkedMembers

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
    members = MarkedMembers(job, processes.owner(parent.pid))
    assert pids(members) == {parent.pid}
    processes.set_mark(job.mark, child)
    assert pids(members) == {parent.pid, child}


@pytest.mark.parametrize("scanned_before", [False, True])
def test_a_process_older_than_the_job_can_join_a_lease_of_the_guard(one, scanned_before):
    program = one.spawn("cat")
    wait_until(lambda: processes.ticks() > processes.process(program.pid).start, "the next clock tick")
    worker = one.spawn("cat")
    job = job_of(worker.pid, program=program.pid)
    members = MarkedMembers(job, processes.owner(worker.pid))
    if scanned_before:
        assert pids(members) == {worker.pid}
    processes.set_mark(job.mark, program.pid)
    assert pids(members) == {worker.pid, program.pid}
