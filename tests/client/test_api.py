"""The Python API."""

import json
import os

import pytest
from api_programs import script
from notebooks import kernel


def test_a_lease_sets_the_mask_and_leaving_restores_everything_and_frees_the_gpu(four):
    four.hold()
    code = """
        import resource
        def state(): return dict(os.environ), resource.getrlimit(10), len(os.listdir('/proc/self/fd'))
        before = state()
        with gpurun.lease(gpus=2, wait=True, gpu_memory='10G') as lease:
            print(json.dumps([lease.indices, lease.uuids, os.environ['CUDA_VISIBLE_DEVICES'], states()]))
        assert state() == before
        assert states() == ['exclusive', 'idle', 'idle', 'idle']
    """
    done = four.run(*script(code), env={"CUDA_VISIBLE_DEVICES": "0,2,3"})
    uuids = [gpu.uuid for gpu in four.gpus[2:]]
    assert json.loads(done.stdout) == [[2, 3], uuids, "2,3", ["exclusive", "idle", "shared", "shared"]]


def test_failures_are_exceptions_of_its_own(one):
    one.hold()
    code = """
        for keywords in ({}, {'gpus': 2}, {'gpu_memory': 10}, {'wait_timeout': '0.1s'}, {'gpu': 1}):
            try: gpurun.acquire(quiet=True, **keywords)
            except (gpurun.GpurunError, TypeError) as error: print(type(error).__name__, str(error).split()[-1])
    """
    kinds, endings = zip(*map(str.split, one.run(*script(code)).stdout.splitlines()), strict=True)
    assert kinds == ("Unavailable", "UsageError", "UsageError", "Unavailable", "TypeError")
    assert (endings[0], endings[2]) == ("wait=True", "gpu_memory='10G'")
    assert list(one.jobs()) == [1]


def test_a_gpu_on_which_the_process_has_a_context_is_never_freed(two):
    code = """
        with gpurun.lease() as first: use_cuda()
        assert 'CUDA_VISIBLE_DEVICES' not in os.environ and states() == ['exclusive', 'idle']
        with gpurun.lease() as second: assert second == first and os.environ['CUDA_VISIBLE_DEVICES'] == '0'
        try: gpurun.acquire(gpus=2)
        except gpurun.UsageError: print('refused')
    """
    done = two.run(*script(code))
    assert (done.stdout, "until this process ends" in done.stderr) == ("refused\n", True)
    two.record(1)


def test_cuda_that_has_started_is_an_error_unless_it_has_just_the_gpus_asked_for(two):
    code = """
        use_cuda()
        try: print(gpurun.acquire(wait=True).indices)
        except gpurun.CudaInitialized as error: print(error)
    """
    assert "restart the kernel" in two.run(*script(code)).stdout
    assert two.run(*script(code), env={"CUDA_VISIBLE_DEVICES": "1"}).stdout == "[1]\n"
    other = script(code.replace("wait=True", "devices=0"))
    assert "restart the kernel" in two.run(*other, env={"CUDA_VISIBLE_DEVICES": "1"}).stdout
    assert (
        two.run(*script(code.replace("wait=True", "gpus=2")), env={"CUDA_VISIBLE_DEVICES": "1,0"}).stdout == "[1, 0]\n"
    )
    assert two.run("gpurun", "--devices", "1", *script(code)).stdout == "[1]\n"


def test_a_child_started_in_the_block_keeps_the_lease_and_its_parent_does_not(one):
    code = """
        with gpurun.lease(): child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)
        print(); input(); child.communicate(); input()
    """
    program = one.spawn(*script(code))
    program.line()
    one.refusal(status=75)
    os.write(program.stdin.fileno(), b"\n")
    one.record(1)
    assert program.poll() is None


def test_threads_share_one_lease_and_nothing_is_forked(two):
    code = """
        os.fork = None
        inside, ids = threading.Barrier(4), []
        def work():
            with gpurun.lease(wait=True) as lease: ids.append(lease.id); inside.wait()
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads: thread.start()
        for thread in threads: thread.join()
        print(ids, states())
    """
    done = two.run(*script(code))
    assert done.stdout == "[1, 1, 1, 1] ['idle', 'idle']\n"
    assert (done.stderr.count("all share job 1, on GPU 0"), "gpurun.Executor" in done.stderr) == (1, True)
    assert two.run(*script(code), env={"GPURUN_QUIET": "1"}).stderr == ""


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_in_a_jupyter_kernel_a_wait_is_shown_an_interrupt_leaves_the_queue_and_a_restart_releases(one):
    holder = one.hold()
    with kernel(one) as (manager, client, until):
        client.execute("import gpurun; gpurun.acquire(wait=True)", stop_on_error=False)
        until("stream", "job 2 is waiting")
        manager.interrupt_kernel()
        until("error", "KeyboardInterrupt")
        assert one.record(2)["cause"] == "left"
        holder.finish()
        client.execute("gpurun.acquire(wait=True).indices")
        until("execute_result", "[0]")
        one.refusal(status=75)
        manager.restart_kernel()
        one.record(3)
        assert one.mask() == "0"


def test_multiprocessing_neither_leaks_a_lease_nor_makes_the_next_wait_behind_it(one):
    code = """
        import multiprocessing
        with gpurun.lease():
            worker = multiprocessing.get_context('spawn').Process(target=print, args=['worked'])
            worker.start(); worker.join()
        print(states())
        with gpurun.lease(): pool = multiprocessing.get_context('fork').Pool(1)
        with gpurun.lease() as again: print(again.indices)
        pool.terminate()
    """
    done = one.run(*script(code))
    assert (done.stdout, "until the processes started in it" in done.stderr) == ("worked\n['idle']\n[0]\n", True)
