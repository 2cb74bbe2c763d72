"""Which GPU a request gets."""

import os
from collections import Counter

import pytest
from harness import CUDA_JOB, HOLD

from gpurun.driver.standin import COMPUTE, GRAPHICS, Process
from gpurun.units import GIB, MIB


def test_sixteen_simultaneous_launches_never_overlap_and_use_all_four(four):
    # A kernel lock named after the GPU detects any overlap. No job ends until all four GPUs are in use.
    job = 'exec 9>"$GPURUN_UUIDS"; flock -n 9 || exit 99; '
    job += "until [ $(ls GPU-* | wc -l) = 4 ]; do sleep 0.05; done; sleep 0.1"
    gate, opener = os.pipe()
    jobs = [four.spawn("sh", "-c", 'read _; exec gpurun -w sh -c "$0"', job, stdin=gate) for _ in range(16)]
    os.close(opener)
    os.close(gate)
    assert [job.wait(120) for job in jobs] == [0] * 16


def test_simultaneous_launches_that_will_not_wait_get_one_gpu_each_or_75(four):
    jobs = [four.spawn("gpurun", *HOLD) for _ in range(10)]
    four.until(lambda: sum(job.poll() == 75 for job in jobs) == 6, "six refusals")
    assert sorted(job.started().mask for job in jobs if job.returncode is None) == ["0", "1", "2", "3"]


def test_eight_sharers_land_two_to_a_gpu_before_any_has_touched_it(four):
    jobs = [four.spawn("gpurun", "-s", *HOLD) for _ in range(8)]
    assert Counter(job.started().mask for job in jobs) == dict.fromkeys("0123", 2)
    assert four.states() == ["shared"] * 4


def test_a_sharer_takes_the_least_loaded_gpu_and_never_an_exclusive_one(machine):
    box = machine(3)
    box.hold("--devices", "0")
    box.spawn("gpurun", "-s", "--devices", "1", *CUDA_JOB, 12000, "busy").line()
    box.spawn("gpurun", "-s", "--devices", "2", *CUDA_JOB, 100).line()
    assert box.mask("-s") == "2"
    box.refusal("-x", status=75)


def test_a_sharer_needs_free_memory_and_a_place(one):
    one.policy(max_shared=2)
    big = one.spawn("gpurun", "-s", *CUDA_JOB, 23 * 1024 + 200)
    big.line()
    assert "has room" in one.refusal("-s", status=75)
    big.finish()
    one.hold("-s")
    one.hold("-s")
    one.refusal("-s", status=75)


def test_an_exclusive_job_takes_the_least_loaded_idle_gpu(two):
    two.gpus[0].used = 700 * MIB
    two.hardware.save()
    assert two.mask() == "1"


def test_several_gpus_come_all_at_once(four):
    holder = four.hold("--devices", "1")
    assert four.mask("-g", "3") == "0,2,3"
    waiter = four.queue("-g", "all")
    assert four.states() == ["idle", "exclusive", "idle", "idle"]
    holder.finish()
    assert waiter.started().mask == "0,1,2,3"


def test_choosing_by_list_model_and_size(four):
    four.gpus[2].name, four.gpus[3].memory = "NVIDIA A100-SXM4-40GB", 80 * GIB - 400 * MIB
    four.hardware.save()
    assert four.mask("--devices", "3,0-1") == "0,1,3"
    assert four.mask("--devices", four.gpus[2].uuid[:12]) == "2"
    assert four.mask("--among", "1,3") == "1"
    assert four.mask("--gpu-model", "a100") == "2"
    assert four.mask("--min-gpu-memory", "80G") == "3"
    assert four.mask("--ids", "uuid", "--devices", "1") == four.gpus[1].uuid


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["-g", "3"], "has 2"),
        (["--devices", "5"], "no GPU 5"),
        (["--devices", "GPU-"], "Give more of it"),
        (["--devices", "0,1", "-g", "1"], "--among"),
        (["--gpu-model", "H100"], "Stand-in GPU"),
        (["--min-gpu-memory", "25G"], "largest has 24G"),
        (["-m", "25G"], "at most 24G"),
        (["--pool", "x"], "no pool x"),
    ],
)
def test_what_can_never_be_granted_is_refused_at_once(two, flags, says):
    assert says in two.refusal("-w", *flags)


def test_the_callers_mask_narrows_the_choice_and_is_named_when_it_hurts(four):
    env = {"CUDA_VISIBLE_DEVICES": "2,3"}
    assert four.hold("-g", "2", env=env).mask == "2,3"
    assert "CUDA_VISIBLE_DEVICES=2,3" in four.refusal(env=env, status=75)
    assert "CUDA_VISIBLE_DEVICES=2,3" in four.refusal("--devices", "0", env=env)
    assert "unset CUDA_VISIBLE_DEVICES" in four.refusal(env={"CUDA_VISIBLE_DEVICES": ""})


def test_cuda_sees_just_the_leased_gpu(four):
    four.hold()
    job = four.spawn("gpurun", *CUDA_JOB, 1024)
    assert job.line().split()[1:] == [four.gpus[1].uuid.removeprefix("GPU-")]
    assert [gpu["memory_used"] > GIB for gpu in four.json("status")["gpus"]] == [False, True, False, False]


def test_work_started_without_gpurun_is_respected_until_it_ends(one):
    unmanaged = one.spawn(*CUDA_JOB, 100)
    unmanaged.line()
    said = one.refusal(status=75)
    assert f"pid {unmanaged.pid}" in said
    assert "started without gpurun" in said
    assert one.states() == ["unmanaged"]
    waiter = one.queue()
    unmanaged.finish()
    waiter.started()


def test_what_makes_a_gpu_busy_and_what_does_not(machine):
    box = machine(6)
    daemon = box.spawn("/usr/libexec/gnome-remote-desktop-daemon", executable="cat")
    box.gpus[0].utilization = 100
    box.gpus[1].processes = [
        Process(os.getpid(), 3 * GIB, GRAPHICS),
        Process(daemon.pid, 500 * MIB, COMPUTE | GRAPHICS),
    ]
    box.gpus[2].used = 900 * MIB
    box.gpus[3].processes = [Process(0, 2 * GIB)]
    box.gpus[4].processes = [Process(4_000_000, -1)]
    box.gpus[5].used = 2 * GIB
    box.hardware.save()
    assert box.states() == ["idle"] * 3 + ["unmanaged"] * 3
    assert box.mask("-g", "3") == "0,1,2"


@pytest.mark.parametrize(
    ("kinds", "size", "display", "state"),
    [
        (COMPUTE | GRAPHICS, 51 * MIB, False, "idle"),  # A terminal.
        (COMPUTE | GRAPHICS, 600 * MIB, True, "idle"),  # A browser.
        (COMPUTE | GRAPHICS, 600 * MIB, False, "unmanaged"),  # A simulation that renders, on a server.
        (COMPUTE | GRAPHICS, 3 * GIB, True, "unmanaged"),
        (COMPUTE | GRAPHICS, -1, True, "unmanaged"),
        (COMPUTE, 51 * MIB, True, "unmanaged"),
    ],
)
def test_a_desktop_program_is_known_by_its_kind_and_size(one, kinds, size, display, state):
    one.gpus[0].processes = [Process(one.spawn("any-name", executable="cat").pid, size, kinds)]
    one.gpus[0].display = display
    one.hardware.save()
    assert one.states() == [state]
    one.run("gpurun", "true", status=0 if state == "idle" else 75)


def test_a_process_that_blocks_a_gpu_is_named_with_the_way_to_ignore_it(one):
    one.gpus[0].processes = [Process(one.spawn("/opt/streamer", executable="cat").pid, 300 * MIB)]
    one.hardware.save()
    for said in (one.refusal(status=75), one.run("gpuctl", "doctor").stdout):
        assert ("streamer" in said, "ignore_processes" in said) == (True, True)
    assert "streamer" in one.run("gpuctl").stdout
    one.policy(ignore_processes=["streamer"])
    assert one.mask() == "0"


def test_a_job_that_renders_outside_its_lease_is_shown_there_and_keeps_others_off_if_it_is_large(two):
    job = two.hold("--devices", "1")
    two.gpus[0].processes = [Process(job.pid, 6 * MIB, GRAPHICS)]
    two.hardware.save()
    assert (two.jobs()[job.id]["strayed"], two.states()[0]) == ([0], "idle")
    two.until_said(job, "EGL and Vulkan ignore")
    two.gpus[0].processes[0].memory = 2 * GIB
    two.hardware.save()
    assert "outside its lease" in two.refusal(status=75)


def test_preferred_gpus_are_chosen_first_in_their_order_and_the_others_still_serve(four):
    assert four.mask("-g", "3", "--prefer", "3,1,2") == "1,2,3"
    assert four.mask("-g", "2", "gpurun", "--prefer", "3,1") == "1"
    four.until_removed(2)
    assert "no GPU 9" in four.refusal("--prefer", "9")
    assert [four.hold(env={"GPURUN_PREFER": "3,1"}).mask for _ in range(3)] == ["3", "1", "0"]


def test_compute_modes_are_respected(two):
    two.gpus[0].compute_mode, two.gpus[1].compute_mode = 2, 3
    two.hardware.save()
    assert two.hold("-s").mask == "1"
    assert "Prohibited" in two.refusal("-s", status=75)


def test_under_mps_the_mask_is_by_uuid(one):
    server = one.spawn("nvidia-cuda-mps-server", executable="cat")
    one.gpus[0].processes = [Process(server.pid, 30 * MIB)]
    one.hardware.save()
    assert one.mask() == one.gpus[0].uuid
    done = one.run("gpurun", "--ids", "index", "printenv", "CUDA_VISIBLE_DEVICES")
    assert (done.stdout, "MPS is running" in done.stderr) == ("0\n", True)


def test_close_gpus_go_together_and_single_jobs_keep_pairs_whole(machine):
    box = machine(6)
    for gpu, (nvlink, switch, numa) in zip(
        box.gpus, [(1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 0, 0), (0, 1, 0), (0, 0, 0)], strict=True
    ):
        gpu.nvlink, gpu.pcie_switch, gpu.numa = nvlink, switch, numa
    box.hardware.save()
    assert [box.hold(*flags).mask for flags in ([], [], ["-g2"], ["-g2"])] == ["2", "5", "0,3", "1,4"]


def test_mig_instances_are_leased_and_their_parent_never(two):
    two.gpus[0].partition({0: "1g.10gb", 2: "1g.10gb", 3: "3g.40gb"})
    two.hardware.save()
    small, other, large = (instance.uuid for instance in two.gpus[0].instances)
    assert two.mask() == two.mask("-g", "all") == two.gpus[1].uuid
    assert two.mask("--devices", "0:3") == large
    job = two.spawn("gpurun", "--gpu-model", "1g.10gb", *CUDA_JOB)
    assert job.line().split()[1:] == [small.removeprefix("MIG-")]
    assert two.hold("--gpu-model", "1g.10gb").mask == other
    two.refusal("--gpu-model", "1g.10gb", status=75)
    assert "0:0,0:2,0:3" in two.refusal("--devices", "0")
    assert "only one MIG instance" in two.refusal("-g", "2", "--gpu-model", "1g")
    assert two.states() == ["unavailable", "exclusive", "exclusive", "idle", "idle"]
