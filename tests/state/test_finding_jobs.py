"""What commands say about a job whose ticket has a lock file, but no data that they can read."""

import pytest
from harness import HOLD

from gpurun.ledger import locks


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_job_whose_ticket_is_just_being_made_is_still_the_job_that_was_queued(one, is_locked):
    job_id = one.detach("--hold", "echo", "ran")
    path = one.ledger / f"{job_id}.lock"
    with path.open("w") as lock:  # A keeper creates this file, locks it, and only then writes the data.
        if is_locked:
            locks.take(lock.fileno(), locks.KEEPER)
        assert one.json("why", job_id)["state"] == "held"
        assert one.run("gpuctl", "logs", job_id).stdout == ""
        assert "Would wait" in one.run("gpurun", "--dry-run", "-w", "--after", job_id, "true").stdout
        path.unlink(missing_ok=True)
    follower = one.detach("--after", job_id, "true")
    one.run("gpuctl", "release", job_id)
    one.run("gpuctl", "wait", job_id, follower)


def test_a_running_job_that_has_lost_its_keeper_and_its_data_is_not_said_to_have_ended(one):
    job = one.spawn("gpurun", *HOLD).started()
    one.kill_keeper(job.id)
    (one.ledger / f"{job.id}.json").unlink()
    assert "has no keeper" in one.run("gpuctl", "cancel", job.id, status=125).stderr
    assert job.finish() == 0
