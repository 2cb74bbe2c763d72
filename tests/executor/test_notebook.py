"""An executor in a real Jupyter kernel."""

import pytest
from api_programs import source
from notebooks import kernel


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_notebook_runs_the_functions_of_its_cells_and_an_interrupt_ends_the_calls(one):
    # ipykernel does not show the output of other processes if it finds this variable.
    with kernel(one, env={"PYTEST_CURRENT_TEST": None}) as (manager, client, until):
        client.execute(source("def train(seconds): print('training'); time.sleep(seconds); return use_cuda()"))
        client.execute("with gpurun.Executor() as pool: list(pool.map(train, [600] * 9))", stop_on_error=False)
        until("stream", "training")
        manager.interrupt_kernel()
        until("error", "KeyboardInterrupt")
        assert one.jobs() == {}
        client.execute("gpurun.Executor().submit(train, 0).result()")
        until("execute_result", "'0'")
