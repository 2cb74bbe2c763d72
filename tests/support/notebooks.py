"""A real Jupyter kernel on the stand-in driver."""

from contextlib import contextmanager

from harness import PATIENCE
from jupyter_client import KernelManager


@contextmanager
def kernel(box, env=None):
    """Yields the kernel's manager and client, and a function that waits for a message of some kind and text."""
    manager = KernelManager(transport="ipc", ip=str(box.work / "kernel"), connection_file=str(box.work / "kernel.json"))
    manager.start_kernel(env=box.options(env=env)["env"], cwd=box.work)
    client = manager.client()
    client.start_channels()

    def until(kind, text):
        while True:
            message = client.get_iopub_msg(timeout=PATIENCE)
            if message["msg_type"] == kind and text in str(message["content"]):
                return

    try:
        client.wait_for_ready(PATIENCE)
        yield manager, client, until
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
