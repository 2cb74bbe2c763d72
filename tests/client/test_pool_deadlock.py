"""`gpurun.lease` in the workers of a process pool, which keep their GPUs once they have used CUDA."""

import sys

import pytest
from api_programs import source

TASK = """
        import concurrent.futures, multiprocessing
        def task(workers, **keywords):
            meet(workers)
            with gpurun.lease(wait=True, **keywords): return use_cuda()
"""


def program(box, code):
    """`code` runs under a main guard, so that any start method works."""
    (box.work / "main.py").write_text(source(f"{TASK}        if __name__ == '__main__':{code}"))
    return sys.executable, "-u", "main.py"


def assert_explained(done):
    assert "would wait for ever" in done.stdout and "gpurun.Executor" in done.stdout
    assert done.stderr.count("cannot start while") == 1


def test_a_pool_with_more_workers_than_gpus_gets_an_error_instead_of_hanging(two):
    code = """
            with multiprocessing.get_context('fork').Pool(3) as pool:
                try: pool.map(task, [3] * 6, chunksize=1)
                except gpurun.UsageError as error: print(error)
    """
    assert_explained(two.run(*program(two, code)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "policy", "call"),
    [
        ("multiprocessing.get_context('spawn').Pool(3)", {}, "task, [3] * 3"),
        ("multiprocessing.Pool(3, maxtasksperchild=5)", {}, "task, [3] * 3"),
        ("concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context('forkserver'))", {}, "task, [3] * 3"),
        ("multiprocessing.Pool(2)", {"max_gpus_per_user": 1}, "task, [2] * 2"),
        ("multiprocessing.Pool(5)", {}, "functools.partial(task, fraction='1/2'), [5] * 5"),
    ],
    ids=["spawn", "several tasks per worker", "concurrent.futures", "quota", "shared"],
)
def test_other_pools_and_limits_get_the_error_too(two, pool, policy, call):
    two.policy(**policy)
    code = f"""
            import functools
            with {pool} as pool:
                try: list(pool.map({call}))
                except gpurun.UsageError as error: print(error)
    """
    assert_explained(two.run(*program(two, code)))


@pytest.mark.slow
def test_a_pool_that_replaces_its_workers_works(two):
    code = """
            with multiprocessing.Pool(3, maxtasksperchild=1) as pool: print(len(pool.map(task, [3] * 6, chunksize=1)))
    """
    done = two.run(*program(two, code))
    assert (done.stdout, "gpurun.Executor" in done.stderr) == ("6\n", False)


@pytest.mark.slow
def test_a_worker_that_waits_in_its_initializer_holds_up_nothing_and_gets_no_error(two):
    code = """
            import functools
            with multiprocessing.Pool(3, functools.partial(gpurun.acquire, wait=True)) as pool:
                print(pool.map(abs, range(3)))
                time.sleep(6)  # The others are idle for longer than a deadlock takes to be noticed.
    """
    done = two.run(*program(two, code))
    assert (done.stdout, "gpurun.Executor" in done.stderr) == ("[0, 1, 2]\n", False)


@pytest.mark.slow
def test_a_worker_goes_on_waiting_for_a_job_that_will_end(two):
    two.hold("-t", "8s")  # This is longer than a deadlock takes to be noticed.
    code = """
            with multiprocessing.Pool(2) as pool: print(*sorted(pool.map(task, [2, 2])))
    """
    done = two.run(*program(two, code))
    assert (done.stdout, "is waiting" in done.stderr, "gpurun.Executor" in done.stderr) == ("0 1\n", True, False)


@pytest.mark.slow
def test_a_wait_with_a_timeout_is_explained_and_ends_at_its_timeout(one):
    code = """
            with multiprocessing.Pool(2) as pool:
                results = [pool.apply_async(task, [2], {'wait_timeout': '8s'}) for _ in range(2)]
                try: [result.get() for result in results]
                except gpurun.Unavailable: print('timed out')
    """
    done = one.run(*program(one, code))
    assert (done.stdout, done.stderr.count("cannot start while")) == ("timed out\n", 1)
