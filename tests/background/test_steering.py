"""hold, release, promote, edit and retry, and the ways to select jobs."""

import sqlite3
from contextlib import closing

import pytest
from harness import OTHER_CONTEXT, UNTIL_GO, Terminal

NOTE = ("sh", "-c", 'echo "$0" >>order')
UNTIL_FIXED = ("sh", "-c", 'echo "$0 $GPURUN_ATTEMPT" >>order; [ -e fixed ]')
ANN, BOB = 61001, 61002


def order(box):
    return (box.work / "order").read_text().split("\n")[:-1]


def states(box, **options):
    return {job_id: job["state"] for job_id, job in box.jobs(**options).items()}


def queue_many(box, count, *flags):
    script = f"for n in $(seq {count}); do gpurun -d {' '.join(flags)} sh -c 'echo $0 >>order' $n; done"
    return list(map(int, box.shell(script).stdout.split()))


def test_a_long_queue_has_few_tickets_is_listed_in_full_and_runs_in_order(one):
    holder = one.hold()
    first = queue_many(one, 8)
    last = one.detach("-t", "1h", *NOTE, "other kind")
    assert [(job["id"], job["place"]) for job in one.json("status")["jobs"]][1:4] == [(2, 1), (3, 2), (4, 3)]
    assert states(one) == {1: "running"} | dict.fromkeys([*first, last], "waiting")
    assert sorted(int(path.stem) for path in one.ledger.glob("*.json")) == [1, 2, 3, 4, last]
    assert len(one.helpers("gpurun-detached")) == 2 * 4
    assert "its owner's earlier jobs go first" in one.run("gpuctl", "why", first[-1]).stdout
    holder.finish()
    one.run("gpuctl", "wait", "--all")
    assert [name for name in order(one) if name != "other kind"] == [*"12345678"] and len(order(one)) == 9


def test_a_small_job_passes_many_wide_ones(two):
    two.hold("-t", "1h")
    queue_many(two, 5, "-g 2")
    two.run("gpuctl", "wait", two.detach("-t", "1m", "true"))


def test_held_jobs_wait_until_they_are_released(one):
    holder = one.hold()
    first, second = queue_many(one, 2)
    third = one.detach("--hold", *NOTE, "3")
    one.run("gpuctl", "hold", first)
    holder.finish()
    one.run("gpuctl", "wait", second)
    assert states(one) == {first: "held", third: "held"}
    assert "you hold no reservation" in one.run("gpuctl", "release", status=125).stderr
    waiting = one.spawn("gpuctl", "wait", f"{first}-{third}")
    one.kill_all_but(waiting.pid)  # A held job needs no process.
    assert f"jobs {first},{third} released" in one.run("gpuctl", "release", "--all").stderr
    assert (waiting.wait(60), order(one)) == (0, ["2", "1", "3"])
    assert [job["outcome"] for job in one.json("history")["jobs"]] == ["exit 0"] * 4


def test_jobs_are_selected_by_ids_ranges_and_names(one):
    ids = [one.detach("--hold", "-n", name, "true") for name in ("lr-1", "lr-2", "eval", "x", "y", "z")]
    assert "jobs 1,2 cancelled" in one.run("gpuctl", "cancel", "--name", "lr-*").stderr
    assert "jobs 4,6 cancelled" in one.run("gpuctl", "cancel", "4,6-99").stderr
    assert list(one.jobs()) == [ids[2], ids[4]]
    one.run("gpuctl", "wait", "1-2", status=125)
    assert "no job matches" in one.run("gpuctl", "wait", "--name", "typo", status=125).stderr
    assert one.run("gpuctl", "why").stdout.startswith("Job 6 was cancelled by ")
    for words, says in ((["9-3"], "3-9"), ([], "--all"), (["99"], "no job 99"), (["1"], "already ended")):
        assert says in one.run("gpuctl", "hold", *words, status=125).stderr


def test_only_waiting_background_jobs_can_be_steered(two):
    running, foreground = two.detach("sh", "-c", UNTIL_GO), two.hold()
    for words in (["hold"], ["promote"], ["edit", "-t", "1h"]):
        assert "had already started" in two.run("gpuctl", *words, running, status=125).stderr
    assert "has not ended" in two.run("gpuctl", "retry", running, status=125).stderr
    assert "not a background job" in two.run("gpuctl", "hold", foreground.id, status=125).stderr


def test_a_promoted_job_goes_first_even_from_another_login(one):
    holder = one.hold()
    *_, last = queue_many(one, 5)
    other = one.detach(*NOTE, "other", **OTHER_CONTEXT)
    one.run("gpuctl", "promote", last)
    one.run("gpuctl", "promote", other)
    holder.finish()
    one.run("gpuctl", "wait", "--all")
    assert order(one) == ["other", *"51234"]


def test_an_edited_job_has_its_new_options_and_its_old_place(two):
    holder = two.hold("-g", "2")
    job_id = two.detach("sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES" >>order')
    later, arrived = two.queue("-g", "2"), two.ticket(job_id)["arrived"]
    assert "never be granted" in two.run("gpuctl", "edit", job_id, "-g", "3", status=125).stderr
    assert "neither could ever start" in two.run("gpuctl", "edit", job_id, "--after", job_id, status=125).stderr
    two.run("gpuctl", "edit", job_id, "-g", "2", "-t", "2h", "-n", "wide")
    job = two.jobs()[job_id]
    assert (job["gpu_count"], job["time_limit"], job["name"], job["place"]) == (2, 7200, "wide", 1)
    assert two.ticket(job_id)["arrived"] == arrived
    holder.finish()
    later.started()
    assert order(two) == ["0,1"]


def test_retry_works_from_anywhere_takes_new_options_and_offers_the_dependents(one):
    (one.work / "sub").mkdir()
    script = f'echo "$SECRET $PWD $GPURUN_MEMORY_FRACTION"; {UNTIL_GO}; [ -e fixed ]'
    first = one.detach("sh", "-c", script, env={"SECRET": "s"})
    second = one.detach("--after", first, *NOTE, "second")
    third = one.detach("--after", second, *NOTE, "third")
    (one.work / "go").touch()
    one.run("gpuctl", "wait", third, status=125)
    assert f"waits for job {first}" in one.run("gpuctl", "retry", second, status=125).stderr

    done = one.run("gpuctl", "retry", first, "-f", "1/2", cwd=one.work / "sub")
    assert f"gpuctl retry {second},{third}" in done.stderr
    one.run("gpuctl", "wait", done.stdout.strip(), status=1)
    assert one.run("gpuctl", "logs").stdout == f"s {one.work} 0.5\n"

    (one.work / "fixed").touch()
    terminal = Terminal(one, "gpuctl", "retry", first)  # The old id still finds it.
    terminal.expect("Retry as well?")
    terminal.type("y\n")
    terminal.expect(f"job {third} runs again as job 7")
    one.run("gpuctl", "wait", "5-7")
    assert order(one) == ["second", "third"]
    assert "retried as job 5" in one.run("gpuctl", "why", first).stdout
    assert "has succeeded" in one.run("gpuctl", "retry", first, status=125).stderr


def test_retry_all_leaves_out_what_was_cancelled_on_purpose(one):
    cancelled = one.detach("--hold", "true")
    one.detach("--after", cancelled, "true")
    one.run("gpuctl", "cancel", cancelled)
    one.run("gpuctl", "wait", one.detach("false"), status=1)
    assert one.run("gpuctl", "retry", "--all").stdout == "4\n"


@pytest.mark.slow
def test_retries_run_a_failed_job_again_under_its_id_and_its_dependents_wait(one):
    job_id = one.detach("--retries", "2", "sh", "-c", "echo $GPURUN_ATTEMPT; [ $GPURUN_ATTEMPT = 3 ]")
    one.run("gpuctl", "wait", one.detach("--after", job_id, "true"))
    assert one.run("gpuctl", "logs", job_id).stdout == "1\n2\n3\n"
    runs = [job for job in one.json("history")["jobs"] if job["id"] == job_id]
    assert [(job["exit_status"], job["requeued"]) for job in runs] == [(1, True), (1, True), (0, False)]
    assert runs[2]["started"] - runs[1]["ended"] > 3.9 and runs[1]["started"] - runs[0]["ended"] > 1.9
    one.run("gpuctl", "wait", one.detach("--retries", "1", "false"), status=1)


@pytest.mark.slow
def test_a_clock_that_is_set_back_does_not_prolong_the_pause_before_a_retry(one):
    env = one.patched("import gpurun.spool.transitions as transitions; transitions._FIRST_PAUSE = 500")
    paused, later = (one.detach("--retries", "1", "sh", "-c", "[ $GPURUN_ATTEMPT = 2 ]", env=env) for _ in range(2))
    one.until(lambda: sum("has failed" in (job["reason"] or "") for job in one.jobs().values()) == 2, "both to fail")
    one.run("gpuctl", "edit", later, "--begin", "2h")
    with closing(sqlite3.connect(one.spool())) as spool, spool:
        spool.execute("UPDATE jobs SET begins = begins + 3600")  # As if the clock had been an hour ahead.
    one.run("gpuctl", "wait", paused)
    assert "may not begin" in one.jobs()[later]["reason"]


def test_a_job_that_waits_for_its_retry_can_be_cancelled(one):
    job_id = one.detach("--retries", "9", "false")
    one.until(lambda: "has failed" in (one.jobs().get(job_id, {}).get("reason") or ""), "the first failure")
    one.run("gpuctl", "cancel", job_id)
    assert "cancelled" in one.run("gpuctl", "wait", job_id, status=None).stderr
    assert not one.jobs()


def test_a_running_sweep_can_be_held_edited_and_released(four):
    (four.work / "lines").write_text("1\n2\n3\n4\n5\n")
    script = f"echo $0 >>order; [ $0 = 1 ] || exec sleep 600; {UNTIL_GO}"
    job_id = four.detach("--each-line", "lines", "--max-parallel", "1", "sh", "-c", script)
    four.until_state(job_id + 1, "running")
    assert f"gpuctl hold {job_id}" in four.run("gpuctl", "hold", job_id + 1, status=125).stderr
    four.run("gpuctl", "hold", job_id)
    (four.work / "go").touch()
    four.until(lambda: "1 done" in four.jobs()[job_id]["reason"], "the first line to end")
    assert (states(four), order(four)) == ({job_id: "held"}, ["1"])
    four.run("gpuctl", "edit", job_id, "--max-parallel", "3", "-t", "1h")
    four.run("gpuctl", "release", job_id)
    four.until(lambda: len(order(four)) == 4, "three more lines")
    assert [job["time_limit"] for job in four.jobs().values() if job["sweep"]] == [3600] * 3


def test_a_sweep_is_held_at_max_failures_and_a_retry_runs_the_rest_under_their_numbers(one):
    job_id = one.detach("--grid", "n=a,b,c,d", "--max-parallel", "1", "--max-failures", "2", *UNTIL_FIXED, "{n}")
    assert "--max-failures" in one.run("gpuctl", "wait", job_id, status=125).stderr
    (one.work / "fixed").touch()
    assert one.run("gpuctl", "retry", job_id).stdout == f"{job_id}\n"
    one.run("gpuctl", "wait", job_id)
    assert order(one) == ["a 1", "b 1", "a 2", "b 2", "c 1", "d 1"]


def test_the_retry_of_a_foreground_sweep_runs_only_its_failed_lines(one):
    script = 'echo "$0"; echo "$0" >>order; [ "$0" = ok ] || [ -e fixed ]'
    done = one.run("gpurun", "--each-line", "-", "sh", "-c", script, input="ok\n\nbad\nok\n", status=1)
    assert "gpuctl retry 1" in done.stderr
    (one.work / "fixed").touch()
    new = one.run("gpuctl", "retry", 1).stdout.strip()
    one.run("gpuctl", "wait", new)
    assert one.run("gpuctl", "logs", new).stdout.startswith("[3] bad\ngpurun: 3 of 3 lines done")
    assert one.run("gpuctl", "retry", 1).stdout == ""
    assert order(one) == ["ok", "bad", "ok", "bad"]


@pytest.mark.root
@pytest.mark.parametrize("mode", ["one", "site"])
@pytest.mark.slow
def test_others_see_the_whole_queue_and_only_root_steers_it(request, mode):
    box, ann, bob = request.getfixturevalue(mode), {"uid": ANN}, {"uid": BOB}
    holder = box.hold("-g", "all")
    script = "for n in 1 2 3 4 5 6; do gpurun -d --devices 0 sh -c 'echo $0 >>order' $n --token hunter2; done"
    ids = list(map(int, box.shell(script, **ann).stdout.split()))
    after = box.detach("--after", ids[-1], "true", **bob)
    assert states(box, **bob) == {holder.id: "running"} | dict.fromkeys([*ids, after], "waiting")
    assert box.ledger_files_with("hunter2") == []
    for command in ("cancel", "hold", "retry", "promote"):
        assert "belongs to" in box.run("gpuctl", command, ids[4], status=125, **bob).stderr

    box.run("gpuctl", "cancel", ids[4])
    box.run("gpuctl", "hold", ids[0], ids[3])
    holder.finish()
    box.run("gpuctl", "wait", after, **bob)
    assert states(box, **bob) == {ids[0]: "held", ids[3]: "held"}
    assert "cancelled by root" in box.run("gpuctl", "wait", ids[4], status=125, **bob).stderr
    assert "administrator" in box.run("gpuctl", "release", ids[0], status=125, **ann).stderr
    box.run("gpuctl", "release", "-u", ANN)
    box.run("gpuctl", "wait", "--all", **ann)
    assert order(box) == [*"236", *"14"]
