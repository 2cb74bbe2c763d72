"""Sweeps, which --each-line starts."""

import signal
from collections import Counter

import pytest
from harness import Terminal, is_alive

SHOW = ("sh", "-c", 'printf "<%s>" "$@"; echo', "-")
CLEAN = 'a 1\n"b c" é\n'


def sweep(box, text, *words, **options):
    (box.work / "lines").write_text(text)
    return box.run("gpurun", "--each-line", "lines", *words, **options)


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


@pytest.mark.slow
def test_a_lines_text_becomes_words_or_part_of_a_word_and_never_reaches_a_shell(two):
    text = """a 'b c' ""\n$(touch x) `touch x`; * ~ >x {}\n"""
    assert sorted(sweep(two, text, *SHOW, "{}", "n={}").stdout.splitlines()) == [
        """[1] <a><b c><><n=a 'b c' "">""",
        "[2] <$(touch><x)><`touch><x`;><*><~><>x><{}><n=$(touch x) `touch x`; * ~ >x {}>",
    ]
    assert not (two.work / "x").exists()
    assert sweep(two, "a b\n", *SHOW, "first").stdout == "[1] <first><a><b>\n"
    assert sweep(two, "a b\n", "SEED={}", "printenv", "SEED").stdout == "[1] a b\n"


def test_with_no_command_each_line_is_a_shell_command(one):
    done = one.run("gpurun", "--each-line", "-", input="echo $CUDA_VISIBLE_DEVICES | tr 0 x  # it's fine\n")
    assert done.stdout == "[1] x\n"


@pytest.mark.parametrize("words", [["touch", "{}"], []])
def test_an_unbalanced_quote_is_refused_with_its_line_before_any_job_starts(one, words):
    assert "lines, line 3 has an unbalanced quote" in sweep(one, "touch ran\n\nit's\n", *words, status=125).stderr
    assert not (one.work / "ran").exists()


def test_an_endless_or_missing_file_and_an_impossible_request_are_refused(one):
    assert "limit of 64 MiB" in one.refusal("--each-line", "/dev/zero")
    assert "No such file" in one.refusal("--each-line", "missing")
    assert "never be granted" in sweep(one, "a\n", "-g", "2", "-d", "echo", status=125).stderr
    assert sweep(one, "a\n", "--dry-run", "touch").stdout == "Would run 1 job:\n  [1] touch a\n"
    assert one.history() == {}


def test_output_is_labelled_in_whole_lines_and_kept_in_a_log_for_each(four):
    job = 'printf "$0"; sleep 0.3; printf "$0\\nbar 1%%\\rbar 100%%\\n"; printf "end$0" >&2'
    printed = sweep(four, numbers(4), "sh", "-c", job, "{}").stdout.splitlines()
    for n in range(1, 5):
        assert [line for line in printed if line.startswith(f"[{n}]")] == [
            f"[{n}] {n}{n}",
            f"[{n}] bar 100%",
            f"[{n}] end{n}",
        ]
    assert four.run("gpuctl", "logs", 2).stdout.startswith("11\n")


def test_failed_lines_can_be_fed_back(two):
    job = ("sh", "-c", '[ -e fixed ] || [ "$0" = ok ] || exit 3; echo "$0"')
    stderr = sweep(two, "ok\n'not ok'\nok\nbad\n", *job, status=1).stderr
    assert "2 of 4 lines done, 2 failed" in stderr
    (two.work / "fixed").touch()
    assert sorted(two.shell(stderr.splitlines()[-1].partition(": ")[2]).stdout.splitlines()) == [
        "[2] not ok",
        "[4] bad",
    ]


def test_max_parallel_limits_the_jobs_that_run_at_once(four):
    sweep(four, numbers(6), "--max-parallel", "1", "flock", "-n", "alone", "sh", "-c", "sleep 0.1", "{}")


@pytest.mark.slow
def test_a_gpu_on_which_jobs_fail_at_once_is_dropped_and_its_lines_run_elsewhere(machine):
    box = machine(3)
    job = '[ $CUDA_VISIBLE_DEVICES != 1 ] || exit 1; sleep 0.4; echo "$0"'
    done = sweep(box, numbers(20), "sh", "-c", job, "{}")
    assert sorted(int(line.split()[1]) for line in done.stdout.splitlines()) == list(range(1, 21))
    assert done.stderr.count("GPU 1 is dropped") == 1


def test_a_bad_card_is_found_even_if_it_is_the_only_one_that_has_been_tried(machine):
    box = machine(3)
    job = '[ $CUDA_VISIBLE_DEVICES = 2 ] && echo "$0"'
    done = sweep(box, numbers(9), "--max-parallel", "1", "sh", "-c", job, "{}")
    assert sorted(int(line.split()[1]) for line in done.stdout.splitlines()) == list(range(1, 10))


def test_bad_lines_cost_no_gpu_and_at_most_one_more_run_for_each_other_gpu(four):
    done = sweep(four, "echo; false\n" * 12 + "echo good\n", "--max-parallel", "1", status=1)
    # Later runs do not count: once the good line has worked on a GPU, a failed line may be tried there again.
    runs = done.stdout.splitlines().index("[13] good")
    assert (runs <= 12 + 3, "dropped" in done.stderr) == (True, False)
    assert "1 of 13 lines done, 12 failed" in done.stderr


@pytest.mark.slow
def test_a_sweep_outlasts_a_mistake_in_the_policy_file(one):
    (one.work / "lines").write_text(f"echo [ >{one.env['GPURUN_CONFIG']}\ntrue\n")
    running = one.spawn("gpurun", "--each-line", "lines", "--max-parallel", "1")
    one.until_said(running, "will go on when this is fixed")
    one.configure("")
    assert running.wait(60) == 0


@pytest.mark.slow
def test_a_long_sweep_keeps_few_requests_in_the_queue_and_one_cancel_ends_it(two):
    job_id = int(sweep(two, numbers(10_000), "-d", "sh", "-c", "exec sleep 600", "{}").stdout)

    def lines_by_state():
        return Counter(job["state"] for job in two.jobs().values() if job["sweep"] == job_id)

    two.until(lambda: lines_by_state() == {"running": 2, "waiting": 3}, "the sweep to fill its part of the queue")
    pids = [job["pid"] for job in two.jobs().values() if job["sweep"]]
    two.run("gpuctl", "cancel", job_id)
    assert "cancelled by" in two.run("gpuctl", "wait", job_id, status=128 + signal.SIGTERM).stderr
    two.until(lambda: not two.jobs(), "the queue to empty")
    assert not any(map(is_alive, pids))
    assert "9998 not run" in two.run("gpuctl", "logs", job_id).stdout


@pytest.mark.slow
def test_a_detached_sweep_ends_with_a_status_that_others_can_wait_on(two):
    job_id = int(sweep(two, numbers(3), "-d", "echo").stdout)
    two.run("gpurun", "--after", job_id, "true")
    assert "[3] 3" in two.run("gpuctl", "logs", job_id).stdout
    two.run("gpuctl", "wait", sweep(two, numbers(2), "-d", "false").stdout.strip(), status=1)


def test_on_a_terminal_there_is_a_progress_bar_and_ctrl_c_ends_the_jobs(two):
    # Lines that are queued together can start in any order. The first to run succeeds, and the second fails.
    (two.work / "lines").write_text("mkdir first && exit 0; mkdir second && exit 1; exec sleep 600\n" * 5)
    terminal = Terminal(two, "gpurun", "--each-line", "lines")
    assert " left" in terminal.expect("1/5 done, 1 failed, 2 running")
    pids = [job["pid"] for job in two.jobs().values()]
    terminal.type("\x03")
    assert terminal.process.wait(60) == -signal.SIGINT
    assert "1 not run" in terminal.text
    assert not any(map(is_alive, pids))


@pytest.mark.root
@pytest.mark.slow
def test_a_sweep_takes_turns_with_other_users(one):
    one.create_ledger()
    sweep(one, numbers(10_000), "-d", "sh", "-c", "sleep 0.2", "{}", uid=61001)
    one.until(one.history, "the sweep to get going")
    one.run("gpurun", "-w", "true", uid=61002)


def test_a_dry_run_of_retry_says_how_many_lines_would_run(two):
    sweep(two, numbers(5), "sh", "-c", "exit $(($0 > 2))", "{}", status=1)
    assert two.run("gpuctl", "retry", 1, "--dry-run").stdout.endswith(" (3 lines would run)\n")


def test_the_progress_bar_has_no_estimate_once_the_last_lines_take_longer_than_the_others_did(two):
    (two.work / "lines").write_text("true\nsleep 600\n")
    terminal = Terminal(two, "gpurun", "--each-line", "lines")
    two.until(lambda: terminal.text.endswith("1/2 done, 0 failed, 1 running"), "the bar to have no estimate")
