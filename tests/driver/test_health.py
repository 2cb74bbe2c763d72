"""Cards that report a fault."""

import json

import pytest
from enforced_site import ANN
from prometheus_client.parser import text_string_to_metric_families

from gpurun.host import system
from gpurun.ledger import readings
from gpurun.ledger.folder import Folder

FATAL = [
    *({"recovery_action": action} for action in (1, 2, 4, 6, 7)),
    {"remap_failed": True},
    {"errors": {"GetTotalEccErrors": 16}},
]
HARMLESS = [
    *({"recovery_action": action} for action in (3, 5, 99)),
    {"remap_pending": True},
    {"ecc_errors": 2},
    {"retirement_pending": True},
    {"clock_events": 0x40},
    {"fabric_state": 1},
    {"fabric_state": 3, "fabric_status": 999},
]
HEALTHY = [
    {},
    {"recovery_action": -1},
    {"errors": {"GetFieldValues": 13, "GetRemappedRows": 3, "GetTotalEccErrors": 3, "GetGpuFabricInfo": 13}},
    {"rows_corrected": 2, "clock_events": 0x4, "fabric_state": 3},
]


def test_each_answer_is_a_fault_a_warning_or_nothing(machine):
    cases = FATAL + HARMLESS + HEALTHY
    box = machine(len(cases))
    for gpu, fields in zip(box.gpus, cases, strict=True):
        vars(gpu).update(fields)
    box.hardware.save()
    found = [(gpu["state"], len(gpu["health"])) for gpu in box.json("status")["gpus"]]
    assert found == [("unavailable", 1)] * len(FATAL) + [("idle", 1)] * len(HARMLESS) + [("idle", 0)] * len(HEALTHY)
    assert box.mask("-g", "all") == ",".join(map(str, range(len(FATAL), len(cases))))


def test_status_doctor_and_metrics_show_it(two):
    two.gpus[0].recovery_action, two.gpus[1].ecc_errors = 1, 3
    two.hardware.save()
    for said in (two.run("gpuctl").stdout, two.run("gpuctl", "doctor", status=1).stdout):
        assert ("needs a reset" in said, "GPU 1 has had 3 uncorrected ECC errors" in said) == (True, True)
    assert "ignore_health" in two.finding("health", "problem")["cure"]
    metrics = {each.name: each.samples for each in text_string_to_metric_families(two.run("gpuctl", "metrics").stdout)}
    assert [sample.value for sample in metrics["gpurun_gpu_health_problems"]] == [1, 1]
    assert metrics["gpurun_gpu_health_info"][0].labels["problem"] == "needs a reset"


@pytest.mark.parametrize("flags", [[], ["-s"], ["-f", "1/2"], ["--prefer", "0"]])
def test_a_card_with_uncorrected_errors_is_chosen_last(two, flags):
    two.gpus[0].ecc_errors = 1
    two.hardware.save()
    assert two.mask(*flags) == "1"
    assert [two.hold().mask, two.mask(*flags)] == ["1", "0"]


def test_a_fault_ends_no_job_and_ignore_health_lets_a_waiter_start(one):
    holder, waiter = one.hold(), one.queue()
    one.gpus[0].remap_failed = True
    one.hardware.save()
    assert (one.states(), one.jobs()[holder.id]["state"]) == (["unavailable"], "running")
    assert holder.finish() == 0
    assert one.record(holder.id)["cause"] == "exited"
    assert "failed to remap" in one.refusal(status=75)
    assert not waiter.has_output
    one.drop_in("health.toml", f'[policy]\nignore_health = ["{one.gpus[0].uuid}"]')
    waiter.started()
    assert (one.json("status")["gpus"][0]["health"] != [], one.finding("health", "problem")) == (True, None)


def test_a_drain_holds_on_a_faulty_card_even_under_ignore_health(one):
    one.gpus[0].recovery_action = 1
    one.hardware.save()
    assert "gpuctl doctor" in one.refusal(status=75)
    one.run("gpuctl", "drain", "0")
    assert one.states() == ["drained"]
    one.drop_in("health.toml", "[policy]\nignore_health = [0]")
    assert "is drained" in one.refusal(status=75)


def test_the_nested_calls_of_a_running_job_go_on_after_a_fault(one):
    job = one.spawn("gpurun", "sh", "-c", "echo; read go; gpurun echo nested")
    job.line()
    one.gpus[0].remap_failed = True
    one.hardware.save()
    assert (job.finish(), job.line()) == (0, "nested")


@pytest.mark.root
def test_doctor_says_when_roots_copy_is_too_old_to_read_health(site):
    assert not site.finding("install", "warning", uid=ANN)
    driver = site.path(f"{site.manifest['release']}/gpurun/driver/query.py")
    driver.write_text(driver.read_text().replace("has_health=True", "has_health=False"))
    site.until(lambda: site.finding("install", "warning", uid=ANN), "a reading by the old copy")


def test_mig_instances_share_their_cards_health(one):
    one.gpus[0].partition({0: "1g.10gb"})
    one.gpus[0].recovery_action = 4
    one.hardware.save()
    assert "needs a reset" in one.refusal(status=75)
    one.drop_in("health.toml", "[policy]\nignore_health = [0]")
    assert one.mask().startswith("MIG-")


def test_a_reading_of_the_first_release_is_not_used_because_it_has_no_health(one):
    one.create_ledger()
    one.json("status")
    path = one.until_reading()
    folder, reading = Folder(str(one.ledger), follow=True), json.loads(path.read_text())
    assert readings.newest(folder, reading["view"], system.now())
    del reading["has_health"]
    path.write_text(json.dumps(reading))
    assert readings.newest(folder, reading["view"], system.now()) is None
