"""Secrets in a command are kept out of the ledger."""

import os

import pytest

from gpurun.agent import redaction


def test_secrets_in_a_command_reach_the_job_but_not_the_ledger(one):
    secrets = ("--token", "s3cret", "--api-key=s3cret", "https://me:s3cret@example.org")
    job = one.spawn("gpurun", "API_KEY=s3cret", "sh", "-c", 'echo $API_KEY "$@"; exec cat', "-", *secrets)
    assert job.line().count("s3cret") == 4
    (one.work / "lines").write_text("true --password s3cret\n")
    job_id = one.detach("--each-line", "lines")
    one.until(lambda: one.ledger_files_with("--password ***"), "the sweep's line to be queued")
    assert "1.json" in one.ledger_files_with("API_KEY=***")
    assert one.ledger_files_with("s3cret") == []

    job.finish()
    one.run("gpuctl", "wait", job_id)
    one.until(lambda: len(one.history()) == 3, "the job, the sweep and its line to be recorded")
    for redacted in ("API_KEY=***", "--password ***"):
        assert f"history.{os.geteuid()}" in one.ledger_files_with(redacted)
    assert one.ledger_files_with("s3cret") == []


@pytest.mark.parametrize(
    "words",
    [
        ["--hf_token", "-s3cret"],
        ["AWS_SECRET_ACCESS_KEY=s3cret x"],
        ["+wandb.apiKey=s3cret"],
        ["-c", "HF_TOKEN='a s3cret' python x.py --password \"b s3cret\""],
        ["-H", "Authorization: Bearer s3cret"],
        ['{"api_key": "s3cret"}'],
        ["https://example.org/?token=s3cret&page=2"],
        ["Authorization: Token s3cret"],
        ["login", "s3cret" * 6],
        ["-u", "me:s3cret"],
        ["WANDBKEY=s3cret", "TOKEN2=s3cret", "API_KEYS=s3cret", "postgres://me:s3cret/x@host"],
        ["""x --token -s3cret '--token' 's3cret' {\\"api_key\\": \\"s3cret\\"} --password "s3cret """],
        ["hf_s3cretabcdefghijklmnopqrstuv"],
    ],
)
def test_the_forms_that_secrets_take(words):
    assert "s3cret" not in redaction.shown(["prog", *words])


def test_what_only_looks_like_a_secret_is_kept():
    words = ["python", "train.py", "--tokenizer", "gpt2", "--max-tokens=5", "--keyframes", "3", "lr=0.1"]
    assert redaction.shown(words) == " ".join(words)
