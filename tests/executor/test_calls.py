"""What an executor's calls get, and what comes back from them."""

import json
import sys

import pytest
from api_programs import script, source
from enforced_site import ANN, PYTHON


def test_each_call_has_a_fresh_process_and_a_lease_and_every_gpu_is_used(two):
    code = """
        os.fork = None
        def train(number):
            mask = use_cuda()
            meet(2)
            return number, mask, os.getpid(), os.environ['GPURUN_JOB']
        with gpurun.Executor(gpus=1) as pool: results = list(pool.map(train, range(5)))
        print(json.dumps([results, gpurun.status()['jobs']]))
    """
    done = two.run(*script(code), env={"PATH": "/nowhere"})
    results, jobs_left = json.loads(done.stdout)
    numbers, masks, pids, jobs = zip(*results, strict=True)
    assert (numbers, set(masks), len(set(pids)), len(set(jobs))) == ((0, 1, 2, 3, 4), {"0", "1"}, 5, 5)
    assert (jobs_left, done.stderr) == ([], "")
    assert two.history()[int(jobs[4])]["name"] == "train [5]"


def test_bad_keywords_fail_at_construction(one):
    code = """
        for keywords in ({'gpu': 1}, {'gpu_memory': 10}, {'gpus': 2}, {'max_workers': 0}):
            try: gpurun.Executor(**keywords)
            except (gpurun.GpurunError, TypeError) as error: print(type(error).__name__)
    """
    assert one.run(*script(code)).stdout.split() == ["TypeError", "UsageError", "UsageError", "UsageError"]


def test_a_script_needs_no_main_guard_and_its_modules_are_imported_only_after_the_grant(two):
    two.hold()
    (two.work / "project").mkdir()
    (two.work / "project/model.py").write_text(
        "import os\nMASK = os.environ.get('CUDA_VISIBLE_DEVICES')\ndef mask_at_import(): return MASK\n"
    )
    code = """
        import dataclasses, inspect, pickle, model
        print('once')
        @dataclasses.dataclass
        class Settings: rate: float
        def train(settings):
            assert pickle.loads(pickle.dumps(settings)) == Settings(1)
            assert inspect.getsource(train).startswith('def train')
            return settings, model.mask_at_import(), sys.argv[1], os.environ['COLOUR'], os.path.basename(os.getcwd())
        with gpurun.Executor() as pool:
            settings, os.environ['COLOUR'] = Settings(1), 'red'
            future = pool.submit(train, settings)
            settings.rate, os.environ['COLOUR'] = 2, 'blue'
            os.chdir('/')
        print(future.result(), type(future.result()[0]) is Settings)
    """
    (two.work / "project/main.py").write_text(source(code))
    done = two.run(sys.executable, "project/main.py", "word")
    assert done.stdout == "once\n(Settings(rate=1), '1', 'word', 'red', 'work') True\n"


def test_every_failure_is_an_exception_of_that_call_alone(four):
    code = """
        class Mine(Exception): pass
        class Odd(Exception):
            def __init__(self, first, second): super().__init__(first + second)
        class Unreadable:
            def __reduce__(self): return int, ('x',)
        def fail(make): raise make()
        with gpurun.Executor() as pool:
            futures = [
                pool.submit(fail, lambda: Mine('mine')),
                pool.submit(fail, lambda: Odd('o', 'dd')),
                pool.submit(lambda: os.kill(os.getpid(), 9)),
                pool.submit(sys.exit, 3),
                pool.submit(lambda: threading.Lock()),
                pool.submit(Unreadable),
                pool.submit(print, threading.Lock()),
            ]
            errors = [future.exception() for future in futures]
            assert isinstance(errors[0], Mine) and pool.submit(bytes, 5 << 20).result() == bytes(5 << 20)
        print(json.dumps([[type(error).__name__, str(error), str(error.__cause__)] for error in errors]))
    """
    kinds, texts, causes = zip(*json.loads(four.run(*script(code)).stdout), strict=True)
    assert kinds == ("Mine", *["CallFailed"] * 5, "TypeError")
    expected = ("mine", "Odd: odd", "SIGKILL", "sys.exit(3)", "cannot be pickled", "cannot be unpickled", "pickle")
    assert [(part, text) for part, text in zip(expected, texts, strict=True) if part not in text] == []
    assert all("in fail\n" in cause for cause in causes[:2])
    outcomes = {job["name"]: job["outcome"] for job in four.history().values()}
    assert (outcomes["fail [1]"], outcomes["<lambda> [3]"]) == ("exit 1", "killed by SIGKILL")


@pytest.mark.slow
def test_waiting_calls_share_one_copy_of_their_function(one):
    one.hold()
    code = """
        import resource
        data = os.urandom(4 << 20)
        def train(number): return data[number]
        pool = gpurun.Executor(quiet=True)
        for number in range(200): pool.submit(train, number)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        pool.shutdown(cancel_futures=True)
    """
    assert int(one.run(*script(code)).stdout) < 300  # MiB. A copy for each call would take 800.


@pytest.mark.slow
def test_a_time_limit_ends_only_the_call_that_reaches_it(one):
    code = """
        with gpurun.Executor(time='3s') as pool: slow, quick = pool.submit(time.sleep, 600), pool.submit(abs, -1)
        print(type(slow.exception()).__name__, slow.exception().cause, quick.result(), slow.exception())
    """
    assert one.run(*script(code)).stdout.startswith("CallFailed time-limit 1 sleep [1] (job 1) was ended at its time")


@pytest.mark.slow
def test_max_workers_limits_the_calls_and_shared_calls_fill_a_gpu(two):
    code = """
        def count_jobs(_): return sum(job['state'] == 'running' for job in gpurun.status()['jobs'])
        with gpurun.Executor(max_workers=1) as pool: print(list(pool.map(count_jobs, range(3))))
        def share(_): meet(6); return use_cuda()
        with gpurun.Executor(fraction='1/3') as pool: print(*sorted(pool.map(share, range(6))))
    """
    assert two.run(*script(code)).stdout == "[1, 1, 1]\n0 0 0 1 1 1\n"


@pytest.mark.slow
def test_a_refusal_of_the_first_call_ends_all_but_later_calls_wait_for_each_other(one):
    holder = one.hold()
    code = """
        with gpurun.Executor(wait=False) as pool:
            futures = [pool.submit(abs, number) for number in range(5)]
            print({type(future.exception()).__name__ for future in futures}); input()
            print(list(pool.map(abs, range(5))))
    """
    program = one.spawn(*script(code))
    assert program.line() == "{'Unavailable'}"
    holder.finish()
    one.record(holder.id)
    program.stdin.write(b"\n")
    assert (program.finish(), program.line()) == (0, "[0, 1, 2, 3, 4]")


@pytest.mark.slow
def test_a_preempted_call_runs_again(one):
    code = """
        def train(): say('started'); until_file('go'); return 'done'
        with gpurun.Executor(preemptible=True) as pool: print(pool.submit(train).result())
    """
    program = one.spawn(*script(code))
    assert program.line() == "started"
    one.run("gpurun", "-w", "touch", "go")
    assert (program.line(), program.line(), program.finish()) == ("started", "done", 0)


@pytest.mark.slow
def test_calls_outlast_their_keeper_and_a_broken_policy(one):
    code = """
        def train(number): say(number); until_file('go'); return number
        with gpurun.Executor(max_workers=2) as pool: print(list(pool.map(train, range(3))))
    """
    program = one.spawn(*script(code))
    program.line()
    one.until_state(2, "waiting")
    keeper = one.ticket(1)["keeper"]
    one.kill_keeper(1)
    one.until(lambda: keeper not in (one.ticket(1)["keeper"], one.ticket(2)["keeper"]), "a new keeper")
    one.configure("[policy")
    (one.work / "go").touch()
    one.until_said(program, "will go on when this is fixed")
    one.configure("")
    assert [program.line() for _ in range(3)] == ["1", "2", "[0, 1, 2]"]


@pytest.mark.slow
def test_inside_a_job_the_calls_divide_its_gpus(four):
    code = """
        def train(_): meet(2); return use_cuda()
        with gpurun.Executor() as pool: print(*sorted(set(pool.map(train, range(4)))))
    """
    assert four.run("gpurun", "--devices", "1,3", *script(code)).stdout == "1 3\n"
    assert [four.record(job)["parent"] for job in (2, 3, 4, 5)] == [1] * 4


@pytest.mark.slow
@pytest.mark.root
def test_in_enforced_mode_each_call_can_open_only_its_own_gpu(site):
    code = """
        def look(_): meet(2); return subprocess.getoutput('openable')
        with gpurun.Executor(among='2,3') as pool: print(*sorted(set(pool.map(look, range(4)))))
        print([subprocess.getoutput('openable')], len(gpurun.status()['jobs']))
    """
    options = {"uid": ANN, "env": {"PYTHONPATH": site.manifest["release"]}}
    assert site.run(PYTHON, "-c", source(code), **options).stdout == "1 3\n[''] 0\n"
    for path in site.work.glob("met.*"):
        path.unlink()
    nested = site.run("gpurun", "--devices", "2,3", PYTHON, "-c", source(code), **options)
    assert nested.stdout.startswith("1 3\n")
