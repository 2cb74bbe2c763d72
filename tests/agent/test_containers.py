"""Commands that the mask alone does not reach: container engines and servers."""

import shlex

import pytest

from gpurun.agent import containers
from gpurun.protocol.messages import Granted

GRANTED = Granted(1, ("GPU-a", "GPU-b"))
DOCKER, LABEL = '--gpus="device=GPU-a,GPU-b"', "--label=gpurun.lease=7"
PODMAN = "--device=nvidia.com/gpu=GPU-a --device=nvidia.com/gpu=GPU-b"
NO_ENGINE = {"PATH": "/nonexistent"}
# As much of an engine as gpurun talks to. Its one container is a file.
ENGINE = """#!/bin/sh
[ -e "$WORK/down" ] && echo >>"$WORK/down" && exit 1
case $1 in
run) echo "$@" >container ;;
ps) grep -qs -- "--${4%%=*}=${4#*=}" "$WORK/container" && echo c1; exit 0 ;;
wait) touch "$WORK/awaited"
    while [ -e "$WORK/container" ]; do [ -e "$WORK/down" ] && exit 1; sleep 0.05; done; echo 0 ;;
stop) rm "$WORK/container" ;;
esac
"""


@pytest.mark.parametrize(
    ("typed", "becomes"),
    [
        ("docker run img", f"docker run {DOCKER} {LABEL} img"),
        ("docker run --rm --gpus all -it img x --gpus all", f"docker run {DOCKER} {LABEL} --rm -it img x --gpus all"),
        ("docker -H h container run --gpus=2 -v a:b img", f"docker -H h container run {DOCKER} {LABEL} -v a:b img"),
        (
            "docker run -e CUDA_VISIBLE_DEVICES -eA=1 -ite NVIDIA_VISIBLE_DEVICES=all img",
            f"docker run {DOCKER} {LABEL} -eA=1 -it img",
        ),
        ("docker run --gpus all,capabilities=utility img", f"docker run {DOCKER},capabilities=utility {LABEL} img"),
        (
            "docker run --runtime nvidia img",
            f"docker run {DOCKER} --env=NVIDIA_VISIBLE_DEVICES=GPU-a,GPU-b {LABEL} --runtime nvidia img",
        ),
        ("docker run --device nvidia.com/gpu=0 img", f"docker run {PODMAN} {LABEL} img"),
        ("nerdctl -n ci run --gpus all img", f"nerdctl -n ci run {DOCKER} {LABEL} img"),
        (
            "podman run --device nvidia.com/gpu=all --device /dev/fuse img",
            f"podman run {PODMAN} {LABEL} --device /dev/fuse img",
        ),
    ],
)
def test_a_container_gets_exactly_the_leased_gpus(typed, becomes):
    assert " ".join(containers.confined(containers.container_run(typed.split()), GRANTED, 7, NO_ENGINE)) == becomes


@pytest.fixture
def engine(one):
    for name in ("docker", "tmux", "enroot"):
        (one.work / name).write_text(ENGINE)
        (one.work / name).chmod(0o755)
    one.env |= {"PATH": f"{one.work}:{one.env['PATH']}", "WORK": str(one.work)}
    return one


@pytest.mark.slow
def test_the_lease_lasts_as_long_as_a_detached_container(engine):
    engine.configure('[policy]\nlinger = "0s"\n[defaults]\nkill-leftovers = true')
    engine.run("gpurun", "docker", "run", "-d", "img")
    assert engine.gpus[0].uuid in (engine.work / "container").read_text()
    engine.refusal("--wait-timeout", "2s", status=75)
    engine.until((engine.work / "awaited").exists, "the watcher to wait")
    (engine.work / "down").touch()
    engine.until(lambda: (engine.work / "down").stat().st_size > 1, "it to find the engine down twice")
    engine.refusal(status=75)
    (engine.work / "down").unlink()
    (engine.work / "container").unlink()
    assert engine.mask("-w") == "0"


@pytest.mark.parametrize("form", ["link", "script"])
def test_a_docker_that_is_really_podman_gets_podmans_options(engine, form):
    docker, podman = engine.work / "docker", engine.work / "podman"
    podman.write_text(ENGINE.replace("run)", '--version) echo "${0##*/} version 4.3.1" ;;\nrun)'))
    podman.chmod(0o755)
    if form == "link":
        docker.unlink()
        docker.symlink_to(podman)
    else:
        docker.write_text('#!/bin/sh\nexec podman "$@"\n')
    engine.run("gpurun", "docker", "run", "--gpus", "all", "img")
    ran = (engine.work / "container").read_text()
    assert (f"--device=nvidia.com/gpu={engine.gpus[0].uuid}" in ran, "--gpus" in ran) == (True, False)


def test_cancelling_the_job_stops_its_container(engine):
    engine.run("gpurun", "docker", "run", "-d", "img")
    engine.run("gpuctl", "cancel", 1)
    engine.record(1)
    assert not (engine.work / "container").exists()


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("docker compose up", "cannot be confined"),
        ("docker exec c x", "cannot be confined"),
        ("docker run --privileged img", "cannot be confined"),
        ("env A=1 docker run img", "env A=1 gpurun docker run img"),
        ("docker service create img", "cannot be confined"),
        ("enroot start img", "cannot be confined"),
        ("setsid enroot start img", "setsid gpurun enroot start img"),
        ("timeout -s KILL 1m env -u A docker run img", "env -u A gpurun docker run img"),
        ("sh -c 'cd . && docker run img'", "not confined"),
        ("tmux new", "tmux new 'gpurun -w COMMAND'"),
    ],
)
def test_forms_that_leave_the_lease_get_a_warning(engine, words, says):
    assert says in engine.run("gpurun", *shlex.split(words)).stderr


def test_a_front_ends_name_among_a_programs_arguments_gets_no_warning(one):
    assert one.run("gpurun", "env", "A=1", "echo", "--model", "toolbox").stderr == ""


def test_apptainer_gets_the_mask_under_cleanenv(two):
    (two.work / "apptainer").write_text("printenv APPTAINERENV_CUDA_VISIBLE_DEVICES")
    (two.work / "apptainer").chmod(0o755)
    assert two.run("gpurun", "--devices", "1", "./apptainer", "exec", "--nv", "--cleanenv").stdout == "1\n"
