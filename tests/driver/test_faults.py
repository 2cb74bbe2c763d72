"""Drivers and GPUs that misbehave."""

import ctypes
import json
import sys

import pytest
from harness import CUDA_JOB, HOLD

from gpurun.units import GIB, MIB


def _has_real_driver():
    try:
        return bool(ctypes.CDLL("libnvidia-ml.so.1"))
    except OSError:
        return False


@pytest.mark.skipif(_has_real_driver(), reason="needs a machine with no NVIDIA driver")
def test_no_driver_points_to_the_sandbox(machine):
    box = machine(None)
    assert "gpuctl sandbox" in box.refusal("-w")
    assert "no NVIDIA driver" in box.run("gpuctl", status=125).stderr


@pytest.mark.parametrize(
    ("fault", "value", "says"),
    [
        ("init_error", 18, "needs a reboot"),
        ("init_error", 9, "not loaded"),
        ("init_error", 999, "container"),
        ("hang", True, "has not answered for 6s"),
        ("crash", True, "crashed"),
        ("gpus", [], "reports no GPU"),
    ],
)
def test_each_driver_fault_has_its_own_message(one, fault, value, says):
    one.policy(driver_timeout="1s" if fault == "hang" else "20s")
    setattr(one.hardware, fault, value)
    one.hardware.save()
    assert says in one.refusal("-w")


@pytest.mark.parametrize("fault", ["lost", "hang"])
def test_one_unreadable_gpu_leaves_the_others_usable(two, fault):
    two.policy(driver_timeout="4s")
    setattr(two.gpus[0], fault, True)
    two.hardware.save()
    job = two.spawn("gpurun", *CUDA_JOB)
    assert job.line().split()[1:] == [two.gpus[1].uuid.removeprefix("GPU-")]  # An index would miss: CUDA renumbers.
    two.refusal("-s", status=75)
    gpu = two.json("status")["gpus"][0]
    assert (gpu["state"], gpu["memory_used"], gpu["utilization"]) == ("unavailable", None, None)


def test_a_waiter_gets_a_gpu_that_comes_back(one):
    one.gpus[0].lost = True
    one.hardware.save()
    waiter = one.queue()
    one.gpus[0].lost = False
    one.hardware.save()
    assert waiter.started().mask == "0"


@pytest.mark.slow
def test_a_driver_that_hangs_takes_neither_a_lease_nor_a_place_in_the_queue(one):
    one.policy(driver_timeout="2s")
    holder, waiter = one.hold(), one.queue()
    one.hardware.hang = True
    one.hardware.save()
    assert holder.finish() == 0
    one.record(holder.id)
    one.until(lambda: one.ticket(waiter.id).get("paused") == "trouble", "the waiter to meet the hang")
    assert not waiter.has_output
    one.hardware.hang = False
    one.hardware.save()
    number = waiter.id
    assert waiter.started().id == number


def test_unsupported_fields_do_not_make_a_gpu_unreadable(one):
    one.gpus[0].unsupported = "name memory utilization compute_mode temperature power topology"
    one.hardware.save()
    gpu = one.json("status")["gpus"][0]
    assert (gpu["state"], gpu["memory_total"], gpu["utilization"]) == ("idle", None, None)
    one.run("gpuctl", "status")
    assert [one.hold("-f", "1/2").mask for _ in range(2)] == ["0", "0"]
    one.refusal("-f", "1/2", status=75)


def test_the_drivers_own_reserve_is_not_work(one):
    one.gpus[0].reserved = 2 * GIB
    one.hardware.save()
    assert one.states() == ["idle"]


def test_a_driver_from_before_510_is_read_through_the_old_calls(two):
    two.hardware.old_driver = True
    two.hardware.save()
    two.spawn(*CUDA_JOB).line()
    assert two.mask() == "1"


def lacking(*versions):
    """The errors of a driver that has not got these versions of the process-list calls."""
    kinds = ("Compute", "Graphics", "MPSCompute")
    return {f"Get{kind}RunningProcesses{version}": 13 for kind in kinds for version in versions}


def test_a_driver_with_only_the_first_process_list_shows_who_uses_a_gpu(two):
    two.gpus[0].errors = lacking("_v3", "_v2")
    two.hardware.save()
    jobs = [two.spawn(*CUDA_JOB, size) for size in (16, 32)]
    assert all(job.line() for job in jobs)
    listed = {each["pid"]: each["memory"] >> 20 for each in two.json("status")["gpus"][0]["unmanaged"]}
    assert (listed, two.mask()) == ({jobs[0].pid: 80, jobs[1].pid: 96}, "1")


def test_with_no_process_list_memory_or_load_makes_a_gpu_busy_and_one_that_tells_nothing_is_not_granted(machine):
    box = machine(5)
    for gpu in box.gpus:
        gpu.errors = lacking("_v3", "_v2", "")
    box.gpus[0].used = 400 * MIB
    box.gpus[1].utilization = 90
    box.gpus[2].unsupported = "memory utilization"
    box.gpus[3].used, box.gpus[3].display = 400 * MIB, True
    box.hardware.save()
    assert box.states() == ["unmanaged", "unmanaged", "unavailable", "idle", "idle"]
    assert "90% in use" in box.refusal("--devices", "1", status=75)
    assert "lists none" in box.finding("processes", "warning")["message"]


def test_with_no_process_list_an_old_drivers_reserve_is_not_taken_for_work(two):
    for gpu in two.gpus:
        gpu.errors, gpu.reserved = lacking("_v3", "_v2", "") | {"GetMemoryInfo_v2": 13}, 870 * MIB
    two.gpus[0].used = 400 * MIB
    two.hardware.save()
    assert two.states() == ["unmanaged", "idle"]


def test_bindings_that_lack_the_newer_calls_still_work(one):
    lacked = ("nvmlDeviceGetNumaNodeId", "nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetGpuFabricInfo")
    code = f"import pynvml\nfor name in {lacked}: delattr(pynvml, name)\nfrom gpurun.cli.entry import gpuctl; gpuctl()"
    assert json.loads(one.run(sys.executable, "-c", code, "--json").stdout)["gpus"][0]["state"] == "idle"


def test_a_numa_node_that_has_cpus_does_not_switch_off_the_memory_check(one):
    one.gpus[0].used, one.gpus[0].numa_memory = 20 * GIB, 0
    one.hardware.save()
    assert one.states() == ["unmanaged"]


@pytest.mark.root
def test_memory_that_the_kernel_manages_as_a_numa_node_is_no_sign_of_work(four):
    nodes = four.work / "nodes"
    for node, (cpus, kibibytes) in enumerate([("0-71", 500_000_000), ("", 97_000_000), ("", 0)]):
        (nodes / f"node{node}").mkdir(parents=True)
        (nodes / f"node{node}/cpulist").write_text(f"{cpus}\n")
        (nodes / f"node{node}/meminfo").write_text(f"Node {node} MemTotal:  {kibibytes} kB\n")
    for node, gpu in enumerate(four.gpus):
        gpu.used, gpu.numa_memory = 20 * GIB, node
    four.hardware.save()
    script = f"mount -t tmpfs none /sys/devices/system; cp -r {nodes} /sys/devices/system/node; gpuctl status --json"
    gpus = json.loads(four.run("unshare", "-m", "sh", "-c", script).stdout)["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["unmanaged", "idle", "unmanaged", "unmanaged"]


@pytest.mark.slow
def test_a_driver_that_is_slower_to_start_than_the_timeout_is_waited_for_and_the_user_is_told_why(machine):
    box = machine(3)
    box.policy(driver_timeout="3s")
    box.hardware.init_delay_ms = 7000
    box.hardware.save()
    commands = [("gpurun", "-w", "true"), ("gpurun", "true"), ("gpurun", "-d", "true"), ("gpuctl", "status")]
    for process in [box.spawn(*words) for words in commands]:
        assert (process.wait(60), "nvidia-smi -pm 1" in process.said, "reboot" in process.said) == (0, True, False)


@pytest.mark.slow
def test_with_the_default_policy_a_driver_may_take_over_20_seconds_to_start(one):
    one.hardware.init_delay_ms = 22_000
    one.hardware.save()
    assert one.mask("-w") == "0"


@pytest.mark.slow
def test_a_burst_of_launches_shares_a_slow_start_of_nvml(machine):
    box = machine(12)
    box.hardware.init_delay_ms = 2000
    box.hardware.save()
    jobs = [box.spawn("gpurun", *HOLD) for _ in range(12)]
    assert len({job.started().mask for job in jobs}) == 12
    waiters = [box.spawn("gpurun", "-w", "--devices", "0", "true") for _ in range(4)]
    box.until(lambda: all("is waiting" in waiter.said for waiter in waiters), "a queue")
    for job in jobs:
        job.finish()
    assert [waiter.wait(60) for waiter in waiters] == [0] * 4
    assert (box.folder / "inits").stat().st_size < 4
    box.until(lambda: not box.helpers("gpurun-reader"), "the reader to leave")
