"""An executor in a real Jupyter kernel."""

import pytest
from api_programs import source
from harness import PATIENCE
from jupyter_client import KernelManager


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_notebook_runs_the_functions_of_its_cells_and_an_interrupt_ends_the_calls(one):
    manager = KernelManager(transport="ipc", ip=str(one.work / "kernel"), connection_file=str(one.work / "kernel.json"))
    # ipykernel does not show the output of other processes if it finds this variable.
    manager.start_kernel(env=one.options(env={"PYTEST_CURRENT_TEST": None})["env"], cwd=one.work)
    client = manager.client()
    client.start_channels()

    def until(kind, text):
        while True:
            message = client.get_iopub_msg(timeout=PATIENCE)
            if message["msg_type"] == kind and text in str(message["content"]):
                return

    try:
        client.wait_for_ready(PATIENCE)
        client.execute(source("def train(seconds): print('training'); time.sleep(seconds); return use_cuda()"))
        client.execute("with gpurun.Executor() as pool: list(pool.map(train, [600] * 9))", stop_on_error=False)
        until("stream", "training")
        manager.interrupt_kernel()
        until("error", "KeyboardInterrupt")
        assert one.jobs() == {}
        client.execute("gpurun.Executor().submit(train, 0).result()")
        until("execute_result", "'0'")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
