"""Suspendable jobs for tests."""

import psutil
from enforced_site import PYTHON, Site
from harness import CUDA_JOB


def cuda_job(box):
    return (PYTHON, "cuda_job.py") if isinstance(box, Site) else CUDA_JOB


def suspendable(box, *flags, size=64, wrapper=(), **options):
    """A job that has data on its GPU. `gpu_pid` is the process that uses the GPU."""
    job = box.spawn("gpurun", "--suspendable", *flags, *wrapper, *cuda_job(box), size, "answer", **options)
    job.gpu_pid = int(job.line().split()[0])
    (job.id,) = [each["id"] for each in box.jobs().values() if each["pid"] == job.pid]
    return job


def ask(job):
    job.stdin.write(b"\n")
    job.stdin.flush()


def works(job):
    """This waits for as long as the job is suspended."""
    ask(job)
    return job.line() == "intact"


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def step(box, job):
    """The step of its suspension, or None. This runs no gpuctl, which would look after a job that has no keeper."""
    return box.ticket(job.id).get("suspension", {}).get("step")


def set_driver(box, **fields):
    vars(box.hardware).update(fields)
    box.hardware.save()
