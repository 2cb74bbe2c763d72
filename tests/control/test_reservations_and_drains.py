"""Reservations and drains."""

import pytest

A, B, C = 61001, 61002, 61003
pytestmark = pytest.mark.root


@pytest.fixture
def box(two):
    two.create_ledger()
    return two


def reserve(box, *flags, **options):
    return int(box.run("gpuctl", "reserve", *flags, **options).stdout)


@pytest.mark.slow
def test_a_reservation_is_for_its_holder_alone_across_reboots_until_released(box):
    reservation_id = reserve(box, "-t", "1h", "--devices", "1", uid=A)
    box.power_cut()
    assert (box.states(), box.jobs()[reservation_id]["state"]) == (["idle", "reserved"], "reserved")
    assert box.mask(uid=A) == "1"
    box.hold(uid=B)
    assert f"reserved for {A}" in box.refusal("-t", "1m", uid=B, status=75)
    waiter = box.queue(uid=B)
    box.run("gpuctl", "release", reservation_id, uid=B, status=125)
    box.run("gpuctl", "release", uid=A)
    assert waiter.started().mask == "1"
    assert box.record(reservation_id)["cause"] == "released"
    assert {row["user"]: row["reserved_hours"] > 0 for row in box.json("report")["users"]} == {
        str(A): True,
        str(B): False,
    }


def test_a_reservation_expires_by_itself(box):
    reservation_id = reserve(box, "-g", "all", "-t", "2s", uid=A)
    box.mask("-w", uid=B)
    first, job = box.record(reservation_id), box.record(reservation_id + 1)
    assert (first["cause"], job["started"] >= first["ended"]) == ("expired", True)


def test_reserving_obeys_the_policy_and_the_queue(box):
    box.policy(max_reservation="2h", max_gpus_per_user=1)

    def refused(*flags, status=125, uid=A):
        return box.run("gpuctl", "reserve", *flags, uid=uid, status=status).stderr

    assert "at most 2h" in refused("-t", "3h")
    assert "max_gpus_per_user" in refused("-t", "1h", "-g", "2")
    assert "only an administrator" in refused("-t", "1h", "--at", "1h")
    assert "only an administrator" in refused("-t", "1h", "--for", B)
    reserve(box, "-t", "1h", uid=A)
    assert "may hold 1 GPU" in refused("-t", "1h", status=75)
    assert box.hold(uid=A).mask == "0"  # On the reservation, so it does not count twice.
    box.hold(uid=B)
    assert "no GPU is free" in refused("-t", "1h", uid=C, status=75)


def test_before_a_class_only_jobs_that_will_be_over_start(box):
    box.policy(operators=[str(C)])
    assert "no such group" in box.run("gpuctl", "reserve", "-t", "1h", "--for", "@nonesuch", status=125).stderr
    reservation_id = reserve(box, "-g", "2", "-t", "24h", "--at", "2h", "--for", "@7000", uid=C)
    assert "gpurun -t 1h5" in box.refusal(uid=B, status=75)
    assert box.mask("-t", "1h", uid=B) == "0"
    box.run("gpuctl", "reserve", "-t", "1h", "--at", "3h", status=75)
    box.run("gpuctl", "release", reservation_id)
    assert box.mask(uid=B) == "0"


def test_a_class_gets_its_gpus_whatever_their_pool_and_preemptible_jobs_give_way(box):
    box.configure('[pools.staff]\ngpus = [0, 1]\nallow = ["root"]')
    box.hold("--devices", "0")
    filler = box.hold("--preemptible")
    warned = box.run("gpuctl", "reserve", "-g", "2", "-t", "1h", "--for", "@7000").stderr
    assert ("GPU 0 may still be in use" in warned, "GPU 1 may" in warned) == (True, False)
    assert box.mask(uid=A, groups=[7000]) == "1"
    assert filler.wait(30) < 0
    box.refusal(uid=B)


def test_a_drained_gpu_finishes_its_job_and_takes_no_more_across_reboots(box):
    box.policy(operators=["61003"])
    job = box.hold(uid=A)
    assert "only an administrator" in box.run("gpuctl", "drain", "0", uid=A, status=125).stderr
    box.run("gpuctl", "drain", "0", "--reason", "ECC errors", uid=C)
    assert job.finish() == 0
    box.power_cut()
    box.gpus.reverse()  # Indices can change at a reboot.
    box.hardware.save()
    assert box.states() == ["idle", "drained"]
    box.hold(uid=A)
    assert "ECC errors" in box.refusal(uid=B, status=75)
    waiter = box.queue(uid=B)
    box.run("gpuctl", "resume", "all")  # Another administrator.
    assert waiter.started().mask == "1"


def test_a_drain_keeps_its_reason_until_another_is_given_or_the_gpu_is_resumed(box):
    def reasons_after(*words):
        box.run("gpuctl", *words)
        return [gpu["reason"] for gpu in box.json("status")["gpus"]]

    box.run("gpuctl", "drain", "0", "--reason", "fan")
    assert reasons_after("drain", "all") == ["is drained: fan", "is drained"]
    assert reasons_after("drain", "0", "--reason", "ECC") == ["is drained: ECC", "is drained"]
    box.run("gpuctl", "resume", "all")
    assert reasons_after("drain", "0") == ["is drained", None]


def test_a_card_that_has_just_been_lost_can_be_drained_by_index(box):
    assert box.states() == ["idle", "idle"]
    box.gpus[1].lost = True
    box.hardware.save()
    box.run("gpuctl", "drain", "1")
    box.gpus[1].lost = False
    box.hardware.save()
    assert box.states() == ["idle", "drained"]


def test_ones_own_reservation_is_used_first_and_keeps_its_pools_terms(box):
    box.configure('[pools.short]\ngpus = ["1-7"]\nmode = "exclusive"\nmax_time = "1h"')
    reserve(box, "-t", "1h", "--pool", "short", uid=A)
    job = box.hold(uid=A)
    assert (job.mask, box.jobs()[job.id]["time_limit"]) == ("1", 3600)
