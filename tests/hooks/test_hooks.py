"""--on-end and --notify."""

import os
import signal
from pathlib import Path

import pytest
from enforced_site import ANN
from harness import UNTIL_GO, is_alive
from inbox import SECRET

from gpurun.hooks import messages
from gpurun.model.hooks import END, FAIL, IDLE, START, Hooks

NOTE = ("--on-end", 'echo "$GPURUN_JOB $GPURUN_END_CAUSE $GPURUN_EXIT_STATUS" >>ended')


def ended(box, count):
    """What the hooks have written, once there are so many lines and no hook is left to write another."""
    path = box.work / "ended"
    box.until(lambda: path.exists() and path.read_text().count("\n") >= count, f"{count} hooks")
    box.until(lambda: not box.helpers("gpurun-hooks"), "the hooks to end")
    return sorted(path.read_text().splitlines())


def logged(box, text):
    box.until(lambda: box.log_path().exists() and text in box.log_path().read_text(), f"{text!r} in the log")
    return box.log_path().read_text()


@pytest.mark.parametrize(
    ("notify_on", "expected"),
    [((END,), [False, True, True]), ((FAIL,), [False, False, True]), ((START,), [True, False, False])],
)
def test_notify_on_chooses_the_events_and_idle_warnings_are_always_sent(notify_on, expected):
    hooks = Hooks(urls=("json://x",), notify_on=notify_on)
    assert [hooks.notifies(START), hooks.notifies(END, succeeded=True), hooks.notifies(END)] == expected
    assert hooks.notifies(IDLE) and not Hooks("true").notifies(IDLE)


def test_a_name_cannot_mention_anyone_or_add_lines_to_a_message():
    message = messages.started("job 1", "@everyone <!channel> <@U1> x@here <http://a|b> <b>\nJob 1 failed", ["0"])
    assert message.body.replace("\u200b", "_") == (
        "Name: @_everyone <_!channel> <_@_U1> x@_here <_http://a|b> <b>\\nJob 1 failed\nJob 1 has started on GPU 0."
    )
    assert "everyone" not in message.title


def test_on_end_gets_the_jobs_facts_as_variables_and_runs_in_its_directory_and_environment(one):
    name = "a'; touch hacked; $(touch hacked)"
    job = one.detach("-n", name, "--on-end", "env -0 >env.tmp; mv env.tmp env", "false", env={"MINE": "kept"})
    one.until((one.work / "env").exists, "the hook")
    variables = dict(entry.partition("=")[::2] for entry in (one.work / "env").read_text().split("\0"))
    record = one.record(job)
    assert {key: variables[f"GPURUN_{key}"] for key in ("JOB", "JOB_NAME", "USER", "UUIDS", "LOG")} == {
        "JOB": str(job),
        "JOB_NAME": name,
        "USER": record["user"],
        "UUIDS": one.gpus[0].uuid,
        "LOG": record["log"],
    }
    assert (variables["GPURUN_END_CAUSE"], variables["GPURUN_EXIT_STATUS"], variables["MINE"]) == (
        "exited",
        "1",
        "kept",
    )
    assert not (one.work / "hacked").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stored", [(), ("--no-store",)])
def test_a_background_jobs_hook_runs_once_for_every_kind_of_end(one, stored):
    def detach(*words):
        return one.detach(*NOTE, *stored, *words)

    detach("true")
    detach("--retries", 1, "sh", "-c", "exit 3")
    detach("sh", "-c", "kill -SEGV $$")
    detach("-t", "1s", "sleep", 600)
    held = detach("--hold", "true")
    detach("--after", held, "true")
    one.run("gpuctl", "cancel", held)
    one.run("gpuctl", "wait", "--all", status=None)
    running = detach("sh", "-c", "touch started; exec sleep 600")
    one.until((one.work / "started").exists, "the job to start")
    one.run("gpuctl", "cancel", running)
    expected = ["1 exited 0", "2 exited 3", "3 exited 139", "4 time-limit 143", "5 cancelled 125", "6 dependency 125"]
    assert ended(one, 7) == [*expected, "7 cancelled 143"]


@pytest.mark.slow
def test_after_a_power_cut_the_next_command_runs_the_hooks_of_what_was_lost_or_is_cancelled(one):
    running = one.detach(*NOTE, "sleep", 600)
    one.until_state(running, "running")
    waiting = one.run("nice", "gpurun", "-d", *NOTE, "true").stdout.strip()  # It is cancelled with another niceness.
    one.power_cut()
    one.run("gpuctl")
    assert ended(one, 1) == ["1 lost 125"]
    one.kill_all()
    one.run("gpuctl", "cancel", waiting)  # No dispatcher is running.
    assert ended(one, 2) == ["1 lost 125", "2 cancelled 125"]


@pytest.mark.slow
def test_a_foreground_jobs_hook_runs_once_for_every_kind_of_end(one):
    for words in (["sh", "-c", "exit 3"], ["sh", "-c", "kill -SEGV $$"], ["-t", "1s", "sleep", 600]):
        job = one.spawn("gpurun", *NOTE, *words)
        one.until(lambda job=job: not is_alive(job.pid) and not one.jobs(), "its end")  # As a zombie, it has a status.
    holder = one.hold(*NOTE)
    one.refusal(*NOTE, status=75)
    one.run("gpuctl", "cancel", one.queue(*NOTE).id)
    one.signal(one.queue(*NOTE).pid, signal.SIGINT)
    one.record(6)
    one.kill_agents()
    holder.finish()
    expected = ["1 exited 3", "2 exited 139", "3 time-limit 143", "4 lost 125", "5 cancelled 125", "6 left 125"]
    assert ended(one, 6) == expected


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-d",), ("--grid", "n=1"), ("-d", "--grid", "n=1")])
def test_a_hook_waits_for_the_jobs_last_process(one, flags):
    hook = "ls go >ended 2>&1"
    one.run("gpurun", *flags, "--on-end", hook, "sh", "-c", f": {{n}}; ({UNTIL_GO}) >/dev/null 2>&1 &")
    one.until_state(2 if "--grid" in flags else 1, "lingering")
    if "--grid" in flags:
        one.record(1)
        one.until(lambda: one.helpers("gpurun-hooks") or (one.work / "ended").exists(), "the hook's process")
        one.run("gpuctl")  # A hook that does not wait has run by the end of this.
    (one.work / "go").touch()
    assert ended(one, 1) == ["go"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-d",)])
def test_hooks_that_hang_or_fail_delay_nothing_hold_no_gpu_and_are_logged(one, inbox, flags):
    env = one.patched("import gpurun.hooks.runner as runner; runner.SLOW, runner.TIMEOUT = 0.1, 8")
    inbox.may_answer.clear()
    inbox.status = 500
    hooks = ("--on-end", "echo $$ >pid; echo so far; exec sleep 600", "--notify", f"{inbox.url}?rto=600")
    one.run("gpurun", *flags, *hooks, "true", env=env)  # This also shows that no hook keeps the job's output open.
    logged(one, "is still running")
    one.until(lambda: inbox.messages, "the message")
    assert one.mask() == "0"
    one.run("gpurun", *flags, "--on-end", "echo broken >&2; exit 7", "true", env=env)
    assert "broken" in logged(one, "has failed: exit 7")
    inbox.may_answer.set()
    logged(one, "cannot send the message about job 1")
    text = logged(one, "was killed after 8s")
    assert "so far" in text and "500" in text and SECRET not in text
    one.until(lambda: not is_alive(int((one.work / "pid").read_text())), "the hook to be killed")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-d",)])
def test_messages_tell_of_the_start_of_idle_gpus_and_of_the_end(one, inbox, flags):
    one.policy(idle_warn="1s")
    name = "<b>*x*</b> :smile: \\n"
    one.spawn("gpurun", *flags, "-n", name, "--notify", inbox.url, "--notify-on", "start,end", "sh", "-c", UNTIL_GO)
    one.until(lambda: inbox.messages, "the start")
    waiter = one.queue()
    one.until(lambda: len(inbox.messages) == 2, "the warning")
    (one.work / "go").touch()
    waiter.started().finish()
    one.until(lambda: len(inbox.messages) > 2 and not one.helpers("gpurun-hooks"), "the end")
    assert inbox.titles == ["job 1 has started", "job 1 leaves GPUs idle", "job 1 has succeeded"]
    assert [each["type"] for each in inbox.messages] == ["info", "warning", "success"]
    assert all(each["message"].startswith(f"Name: {name}\n") for each in inbox.messages)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-d",)])
def test_a_sweep_has_its_hooks_run_once_and_says_when_it_is_held(two, inbox, flags):
    words = (*NOTE, "--notify", inbox.url, "--notify-on", "start,fail", "--max-failures", 1, "--max-parallel", 1)
    two.run("gpurun", *flags, *words, "--grid", "n=1,2,3,4", "sh", "-c", "[ {n} != 2 ]", status=None)
    two.until(lambda: len(inbox.messages) == 2, "two messages")
    assert not (two.work / "ended").exists()
    two.run("gpuctl", "release", 1)
    assert ended(two, 1) == ["1 exited 1"]
    assert inbox.titles == ["sweep 1 has started", "sweep 1 is held", "sweep 1 has failed"]


@pytest.mark.slow
def test_a_foreground_sweep_that_is_not_stored_ends_at_max_failures(one):
    words = ("--no-store", "--max-failures", 1, "--grid", "n=1,2,3,4", "sh", "-c", "[ {n} != 2 ]")
    said = one.run("gpurun", *NOTE, *words, status=1).stderr
    assert "(--max-failures)" in said and "1 of 4 lines done, 1 failed, 2 not run" in said and "held" not in said
    assert (ended(one, 1), one.record(1)["cause"]) == (["1 exited 1"], "exited")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("-d",)])
def test_a_message_about_the_start_that_hangs_does_not_delay_on_end(one, inbox, flags):
    inbox.may_answer.clear()
    env = one.patched("import gpurun.hooks.sending as sending; sending.TIMEOUT = 600")
    one.spawn("gpurun", *flags, *NOTE, "--notify", f"{inbox.url}?rto=600", "--notify-on", "start,end", "true", env=env)
    one.until(lambda: inbox.messages and (one.work / "ended").exists(), "the first message and the command")
    assert inbox.titles == ["job 1 has started"]
    inbox.may_answer.set()
    one.until(lambda: len(inbox.messages) == 2, "the second message")


def test_on_end_runs_in_an_empty_directory_if_the_jobs_is_gone(one):
    (one.work / "gone").mkdir()
    one.detach("--on-end", f"echo files: $(ls -A) >{one.work}/ended", "rmdir", "../gone", cwd=one.work / "gone")
    assert ended(one, 1) == ["files:"]
    logged(one, "is gone")


def test_a_job_that_a_hook_starts_keeps_to_the_users_mask(two):
    hook = "gpurun -w printenv CUDA_VISIBLE_DEVICES >ended"
    two.run("gpurun", "--on-end", hook, "true", env={"CUDA_VISIBLE_DEVICES": "1"})
    assert ended(two, 1) == ["1"]


@pytest.mark.slow
def test_a_url_is_in_no_suggested_command_line_and_in_no_log(one, inbox):
    inbox.status = 500
    one.run("gpurun", "--notify", f"{inbox.url.replace('json:', 'ntfy:')}?mode=private", "true")
    assert "topic '***'" in logged(one, "cannot send the message about job 1")
    (one.work / "lines").write_text("a\n")
    said = [one.run("gpurun", "--notify", inbox.url, "--each-line", "lines", "false", status=1).stderr]
    said += [one.refusal(f"--notify={inbox.url}", "-t", 5), one.refusal("--notify", inbox.url, "-t", 2, "hours")]
    one.hold()
    said.append(one.refusal("--notify", inbox.url, status=75))
    assert all("gpurun --notify URL " in text for text in said)
    assert SECRET not in "".join(said) + one.log_path().read_text()


@pytest.mark.parametrize("line", ["on-end = false", "notify = false", "on-end = ['a', 'b']"])
def test_a_default_hook_must_be_text(one, line):
    one.configure(f"[defaults]\n{line}")
    assert f"{one.policy_file}: [defaults]" in one.refusal()


@pytest.mark.slow
def test_a_url_reaches_neither_the_ledger_nor_ps_and_leaves_the_spool_with_the_environment(one, inbox):
    holder = one.hold("--notify", inbox.url)
    waiter = one.queue(f"--notify={inbox.url}")
    stored = one.detach("--notify", inbox.url, "true")
    one.detach("--hold", "gpurun", "--notify", "json://other", "true")
    assert SECRET not in Path(f"/proc/{waiter.pid}/cmdline").read_text()
    shown = (
        one.run("gpuctl", "show", stored).stdout + one.run("gpuctl", "config", env={"GPURUN_NOTIFY": inbox.url}).stdout
    )
    assert "--notify '***'" in shown and SECRET not in shown
    assert one.ledger_files_with(SECRET) == one.ledger_files_with("json://other") == []
    assert SECRET.encode() in one.spool().read_bytes()
    holder.finish()
    waiter.started().finish()
    one.until(lambda: len(inbox.messages) == 3, "the messages")
    assert one.ledger_files_with(SECRET) == [] and SECRET.encode() not in one.spool().read_bytes()
    one.detach("--no-store", "--hold", "--notify", inbox.url, "true")
    assert SECRET.encode() not in one.spool().read_bytes()


@pytest.mark.slow
def test_edit_and_retry_change_hooks(one, inbox):
    job = one.detach("--hold", "false")
    assert "sends none" in one.run("gpuctl", "edit", job, "--notify-on", "fail", status=125).stderr
    one.run("gpuctl", "edit", job, *NOTE, "--notify", inbox.url)
    one.run("gpuctl", "release", job)
    assert ended(one, 1) == ["1 exited 1"]
    one.run("gpuctl", "retry", job, "--notify", "")
    assert (ended(one, 2), inbox.titles) == (["1 exited 1", "2 exited 1"], ["job 1 has failed"])


@pytest.mark.slow
def test_default_hooks_do_not_apply_inside_a_job_or_a_hook(one):
    one.configure(f"[defaults]\non-end = '{NOTE[1]}; gpurun -w true'")
    one.run("gpurun", "gpurun", "true")
    one.record(3)
    assert [line[:8] for line in ended(one, 1)] == ["1 exited"]


@pytest.mark.slow
def test_a_wrong_url_or_a_missing_apprise_is_refused_before_anything_is_queued(one):
    said = one.refusal("-d", "--notify", "json://127.0.0.1:9", "--notify", f"nonsense://{SECRET}")
    assert "URL number 2" in said and SECRET not in said
    assert "Add --notify" in one.refusal("--notify-on", "fail")
    assert "start, end and fail" in one.refusal("--notify", "json://127.0.0.1:9", "--notify-on", "finish")
    env = one.patched("import sys; sys.modules['apprise'] = None")
    assert "'.[notify]'" in one.refusal("--notify", "json://127.0.0.1:9", env=env)
    assert one.history() == {}


@pytest.mark.root
def test_another_users_policy_file_cannot_give_everyone_a_hook(one):
    one.configure("[defaults]\non-end = 'touch owned'")
    os.chown(one.policy_file, 61001, 61001)
    assert "another user can change this file" in one.refusal()


@pytest.mark.slow
@pytest.mark.root
@pytest.mark.parametrize("flags", [(), ("-d",)])
def test_in_enforced_mode_hooks_run_as_the_user_outside_the_job(site, inbox, flags):
    hook = "(id -u; cat /proc/self/cgroup) >tmp; mv tmp ended"
    site.run("gpurun", *flags, "--on-end", hook, "--notify", inbox.url, "false", uid=ANN, status=None)
    site.until(lambda: inbox.messages and (site.work / "ended").exists(), "the hooks")
    uid, *cgroups = (site.work / "ended").read_text().splitlines()
    assert (int(uid), "gpurun-job" in "".join(cgroups)) == (ANN, False)
    assert site.ledger_files_with(SECRET) == []
