"""Turning a sweep's file and its grid into commands."""

import itertools
import resource
import shutil
import subprocess
import sys

import pytest
from harness import clean_environment

from gpurun import codec
from gpurun.background import lines
from gpurun.errors import UsageError

MASK = "CUDA_VISIBLE_DEVICES"
CLEAN = 'a 1\n"b c" é\n'
# It reports its arguments, its GPU, $DATA and its folder. If its first argument is `bad`, it fails.
WORK = f'#!/bin/sh\necho "$* on ${MASK}${{DATA:+ with $DATA}} in ${{PWD##*/}}"\n[ "$1" != bad ] || exit 3\n'
needs_dash = pytest.mark.skipif(shutil.which("dash") is None, reason="needs dash")


def install_work(folder):
    (folder / "sub").mkdir()
    (folder / "work").write_text(WORK)
    (folder / "work").chmod(0o755)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    top = tmp_path / "top"
    top.mkdir()
    install_work(top)
    monkeypatch.chdir(top)
    monkeypatch.setenv("HF_HOME", str(top))
    return top


def read(text, *words, **options):
    with open("lines", "wb") as file:
        file.write(text if isinstance(text, bytes) else text.replace("MASK", MASK).encode())
    return lines.read("lines", words, **options)


def jobs(sweep):
    return [line for line, _ in lines.each(sweep.data)]


def commands(sweep):
    return [lines.words(line, sweep.template) for line in jobs(sweep)]


def run(sweep, folder):
    """Run the jobs as if each had GPU 7. Returns their output by line number, with the status of any that fails."""
    environment = clean_environment() | {MASK: "7"}
    environment["PATH"] += f":{folder}"
    results = {}
    for line in jobs(sweep):
        done = subprocess.run(lines.words(line, sweep.template), env=environment, capture_output=True, text=True)
        results[line.number] = done.stdout.strip() + (f" [{done.returncode}]" if done.returncode else "")
    return results


def refusal(text, *words, **options):
    with pytest.raises(UsageError) as error:
        read(text, *words, **options)
    return str(error.value)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "  # don't\n").encode(),
        ("\n  # it's a comment\n\t\n" + CLEAN.replace("\n", "  \n\n")).rstrip().encode(),
    ],
)
def test_files_as_people_save_them_give_the_clean_files_jobs(data):
    assert commands(read(data, "x")) == [("x", "a", "1"), ("x", "b c", "é")]


@pytest.mark.parametrize("words", [["x"], []])
@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"# none\n", "no lines"),
        (b"a\nbbbbb\0", "line 2 is not text"),
        (b"a" * 100_001, "limit"),
        (b"a\n\nit's\nit's\n", "lines, line 3 has an unbalanced quote"),
    ],
    ids=range(4),
)
def test_files_that_are_no_sweep_are_refused(data, says, words):
    assert says in refusal(data, *words)


def test_reading_can_go_on_from_any_line_and_the_template_can_be_stored():
    sweep = read(b"#!/bin/bash\ncd sub\n\nwork \xff\n" + b"# skipped\n" * 20_000 + b"work b\nwork c")
    found = list(lines.each(sweep.data))
    assert [tuple(line) for line, _ in found] == [(4, "work \udcff"), (20_005, "work b"), (20_006, "work c")]
    for position, (line, offset) in enumerate(found):
        assert list(lines.each(sweep.data, offset, line.number)) == found[position + 1 :]
    assert sweep.count == 3
    for template in (sweep.template, read("a", "{1}{n}", grid=["n=1,2"], columns=True).template):
        assert codec.build(lines.Template, codec.parse(codec.dumps(template))) == template


def test_a_grid_has_every_combination_and_leaves_a_shells_variables():
    sweep = lines.read(None, ["x", "--lr={lr}", "{seed}", "${seed}"], grid=["lr=0.1,a b", "seed=1, 2"])
    assert commands(sweep) == [
        ("x", f"--lr={lr}", seed, "${seed}") for lr, seed in itertools.product(("0.1", "a b"), "12")
    ]
    assert [lines.label(line, sweep.template) for line in jobs(sweep)[1:3]] == ["lr=0.1 seed=2", "lr='a b' seed=1"]
    assert (sweep.count, sweep.notices, lines.as_file(jobs(sweep), sweep.template)) == (4, (), None)


def test_a_grid_with_a_file_runs_every_line_with_every_combination():
    sweep = read("a\n\nb 'c d'\n", "x", "{n}", grid=["n=1,2"])
    assert commands(sweep) == [("x", "1", "a"), ("x", "2", "a"), ("x", "1", "b", "c d"), ("x", "2", "b", "c d")]
    assert lines.label(jobs(sweep)[3], sweep.template) == "n=2 b 'c d'"


def test_columns_are_the_lines_words_and_nothing_is_substituted_twice():
    sweep = read("'{2} {n}'\t{} $(x)\n", "x", "{1}", "-{2}{n}", "${1}", "{3}", grid=["n={1}"], columns=True)
    assert commands(sweep) == [("x", "{2} {n}", "-{}{1}", "${1}", "$(x)")]
    assert "line 2 has 3 words" in read("a b\na b c\n", "x", "{2}", columns=True).notices[0]


@pytest.mark.parametrize(
    ("words", "options", "says"),
    [
        (["x", "${n}"], {"grid": ["n=1"]}, "--grid n is not used"),
        ([], {"grid": ["n=1"]}, "--grid n is not used"),
        (["{n}"], {"grid": ["n=1", "n=2"]}, "given twice"),
        (["{n}"], {"grid": ["n=1,2,1"]}, "the value 1 twice"),
        (["{n}"], {"grid": ["n=1,"]}, "empty value"),
        (["{n}"], {"grid": ["n"]}, "is not NAME=A,B"),
        (["{1}"], {"grid": ["1=a"]}, "is not NAME=A,B"),
        (["x"], {"grid": [f"n{name}=0,1" for name in range(5000)]}, "the limit is 1,000,000"),
        (["{a}{b}{c}{d}{e}{f}"], {"grid": [f"{name}=0,1,2,3,4,5,6,7,8,9" for name in "abcdef"]}, "2,000,000 jobs"),
        (["x", "{}"], {"columns": True}, "--columns is not used"),
        (["x", "{2}"], {"columns": True}, "line 2 has 1 word, but the command uses {2}"),
    ],
)
def test_a_grid_or_columns_that_do_not_fit_are_refused(words, options, says):
    assert says in refusal("a b\nc\n", *words, **options)


def test_a_grid_may_not_repeat_a_file_beyond_the_size_limit():
    assert "64 MiB" in refusal("a" * 100_000, "x", "{n}", grid=["n=" + ",".join(map(str, range(1000)))])


@pytest.mark.parametrize(
    ("word", "says"),
    [("{1}", "--columns"), ("{%}", "slot"), ("{#}", "only {}"), ("{/.}", "only {}"), ("{n}", "--grid")],
)
def test_a_word_that_only_looks_like_a_placeholder_stays_and_gets_a_warning(word, says):
    sweep = read("a\n", "x", word, "{print $1}", "a{1}", '{"a":1}')
    assert commands(sweep) == [("x", word, "{print $1}", "a{1}", '{"a":1}', "a")]
    assert [notice.startswith(f"warning: {word} ") and says in notice for notice in sweep.notices] == [True]


def test_a_program_varies_only_if_its_placeholder_is_filled_in():
    assert all(lines.program_varies([word, "x"], ["n=1"], True) for word in ("./{}", "{1}", "run-{n}"))
    assert not any(lines.program_varies([word, "{}"], ["n=1"], False) for word in ("x", "{1}", "{m}", "${n}"))


def test_other_users_see_no_secrets():
    for sweep in (read("work --token s3cret &\n"), read("--token s3cret\n", "work")):
        assert lines.shown(jobs(sweep)[0], sweep.template).startswith("work --token ***")


def test_every_way_to_set_the_mask_leaves_the_job_on_its_own_gpu_with_one_notice(folder):
    sweep = read(
        "MASK=0 work\nenv MASK=1 work\nexport MASK=0; work\ncd . && MASK='0,1' work\n(MASK=$GPU work)\n"
        'export MASK=2\nwork\nenv -i "MASK=0" ./work\nnohup env A=1 MASK=0 work &\n'
    )
    assert run(sweep, folder) == dict.fromkeys((1, 2, 3, 4, 5, 7, 8, 9), "on 7 in top")
    assert [notice.startswith(f"lines, line 1 sets {MASK}.") for notice in sweep.notices] == [True]


def test_a_line_in_the_background_lasts_until_its_work_ends_and_has_its_status(folder):
    text = "#!/bin/bash\nnohup work bad &\nwork bad & disown\nsetsid -f work bad & # note\nwork bad & wait\nwait\n"
    assert run(read(text), folder) == dict.fromkeys((2, 3, 4, 5), "bad on 7 in top [3]")


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("work first \\\n  --lr 0.1 \\ \n  --b 'c'\nwork\n", {1: "first --lr 0.1 --b c on 7 in top", 4: "on 7 in top"}),
        ("true &&\n\n# note\nwork | # note\n  tr o O\n", {1: "On 7 in tOp"}),
        ("#!/bin/bash\nwork {1..2} &> a.log; cat a.log\n", {2: "1 2 on 7 in top"}),
        ("#!/usr/bin/env bash\n[[ -d sub ]] && work\n", {2: "on 7 in top"}),
        ("#!/bin/bash -e\nfalse; work\n", {2: " [1]"}),
        ("#!/bin/bash\nset -o pipefail\nwork bad | cat\n", {3: "bad on 7 in top [3]"}),
        ("export DATA=sets\ncd sub\nwork\ncd ..\nwork\n", {3: "on 7 with sets in sub", 5: "on 7 with sets in top"}),
        ('A="a b"\nrun() { MASK=0 work "$A" "$1"; }\nrun c\n', {3: "a b c on 7 in top"}),
        ("mkdir -p logs\nwork > logs/a && cat logs/a\n", {2: "on 7 in top"}),
        (". ./settings &\nwork\n", {1: "", 2: "on 7 in top"}),
        ("cd missing\nwork\n", {2: " [1]"}),
        (". ./settings\nwork\n", {2: "on 7 with sets in top"}),
    ],
)
def test_a_script_runs_as_its_author_meant(folder, text, results):
    (folder / "settings").write_text(f"export DATA=sets {MASK}=0\n")
    assert run(read(text), folder) == results


def test_lines_that_need_no_change_get_none():
    texts = [
        "work 'a &' \"b && c\" d\\& '{a,b}' ${A:-#} $((1 << 2)) 2>&1 | cat",
        "cd sub && work",
        "export A=1; echo $A",
        "for seed in 1 2; do work $seed; done",
        "work; echo $?",
        "watch & work; kill $!",
        "exit 3",
        f"{MASK}= work",
        f"{MASK}=${{{MASK}%%,*}} work",
        f'echo "{MASK}=0"',
        "torchrun train.py > log",
        "gpurun -g all deepspeed train.py > log",
        'docker run --gpus "device=$GPURUN_UUIDS" image',
        ". ./job.sh",
    ]
    sweep = read("\n".join(texts).encode())
    assert (commands(sweep), sweep.notices) == ([("/bin/sh", "-c", text) for text in texts], ())


def test_programs_that_gpurun_adapts_get_their_own_words():
    sweep = read(
        "#!/bin/bash\nset -e\nMASK=0 A=1 nohup docker run --gpus all image 'a b' &\n"
        "deepspeed --num_gpus 1 \\\n t.py '{\"a\": 1}'\nuv run accelerate launch t.py\napptainer exec -e --nv a.sif x\n"
    )
    assert commands(sweep) == [
        ("A=1", "docker", "run", "--gpus", "all", "image", "a b"),
        ("deepspeed", "--num_gpus", "1", "t.py", '{"a": 1}'),
        ("uv", "run", "accelerate", "launch", "t.py"),
        ("apptainer", "exec", "-e", "--nv", "a.sif", "x"),
    ]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("a & b & wait", "plain `wait`"),
        ("gpurun -w work", "calls gpurun"),
        ("docker compose up", "cannot be confined"),
        ("accelerate launch t.py > log", "gpurun -g all"),
        ("python -c \"os.environ['MASK'] = '0'\"", "in an argument"),
        ("cd sub\nwork", "set-up line"),
    ],
)
def test_a_line_that_may_surprise_gets_one_notice(text, says):
    notices = read(f"{text}\n{text.splitlines()[-1]}\n").notices
    assert [notice.startswith("lines, line 1 ") and says in notice for notice in notices] == [True]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("bash -c 'cd sub; MASK=0 work'", "inside quotes"),
        ("echo $(MASK=0 work)", "cannot undo"),
        ("SETTINGS='MASK=0 A=1'\nenv $SETTINGS work", "cannot undo"),
        ("unset MASK", "unsets"),
        ("env -u MASK work", "unsets"),
        ("MASK=0 a & MASK=1 b & wait", "divide GPUs"),
        ("a & b &", "does not wait"),
        ("(a &)", "does not wait"),
        ("a & sleep 5", "does not wait"),
        ("sh -c 'a &'", "background inside quotes"),
        ("tmux new -d work", "outside the job"),
        ("wait\nwork", "waits for the lines before it"),
        ("echo $! > pid", "earlier line"),
        ("if [ $? != 0 ]; then exit; fi", "earlier line"),
        ("for a in 1 2; do\nwork $a\ndone", "not a whole shell command"),
        ("if true\nthen work\nfi", "not a whole shell command"),
        ("run() {\nwork\n}", "not a whole shell command"),
        ("cat <<END\nEND", "here-document"),
        ("work &&", "past the end"),
        ("work \\", "past the end"),
        ("--lr 0.1", "starts with an option"),
        ("conda activate a\nwork", "before gpurun"),
        ("A=$(date)\nwork", "differ from job to job"),
        ('cd "$(dirname "$0")"', "own path"),
        ("exec > log", "redirects"),
        ("trap 'kill 0' EXIT", "`trap`"),
        ("gpurun -g 2 work", "gpurun -g 2 --each-line"),
        ("gpurun -d work", "gpurun -d --each-line"),
        ("docker run --gpus all -v $PWD:/work image", "gpurun -g all"),
        ("sudo docker run --gpus=all image", "gpurun -g all"),
        ("deepspeed t.py > log", "gpurun -g all"),
        ("cd sub && accelerate launch --gpu_ids 0 t.py", "gpurun -g all"),
    ],
)
def test_a_line_that_would_go_wrong_is_refused_with_its_number(text, says):
    message = refusal(f"work\n\n{text}\n")
    assert message.startswith("lines, line 3 ") and says in message and message.endswith("\nNo job was started.")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("#!/usr/bin/env python3\nprint(1)", "line 1 names a program that is not a shell"),
        ("#!/missing/bash\nwork", "line 1 names a program that is not on this machine"),
        ("#!/bin/bash other.sh\nwork", "line 1 gives the shell more than options"),
        ("#!/bin/bash\ncd sub && work\nwork", "line 2 starts with `cd`, which in a script would also affect line 3"),
        ("docker run --gpus 1 a\nexport A=1\ndocker run --gpus 1 a", "line 3 starts docker through a shell"),
        ("gpurun -g 1 work\ngpurun -g 2 work", "line 2 calls"),
        ("A=1\n" * 201 + "work", "line 201 is past the limit"),
    ],
    ids=range(7),
)
def test_a_file_is_refused_for_its_first_line_or_for_lines_that_do_not_go_together(text, says):
    assert says in refusal(text)


@needs_dash
@pytest.mark.parametrize(
    "text", ["a &> log", "a >& log", "a {1,2}", "[[ a ]]", "source a", "a <(b)", "a $RANDOM", "a $'\\t'", "[ a == b ]"]
)
def test_bash_syntax_is_refused_unless_the_file_names_bash(text):
    assert "first line: #!/bin/bash" in refusal(f"#!/usr/bin/env dash\n{text}\n")
    assert read(f"#!/bin/bash\n{text}\n").count == 1


def test_a_few_shells_check_thousands_of_lines_and_run_none(folder, monkeypatch):
    started = []
    real_run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *words, **options: started.append(1) or real_run(*words, **options))
    names = ("".join(letters) for letters in itertools.product("abcdefghijklm", repeat=3))
    text = "".join(f"work > {name}\n" for name in names)
    assert "line 2198 is not a whole shell command" in refusal(f"{text}work )\n{text}")
    assert (len(started) < 40, (folder / "aaa").exists()) == (True, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("#!/bin/bash -e\ncd sub\nwork a\nexport A=1\nwork \\\n b &\nwork c\nwork d\n", []),
        ("a\n\n'b c'\nd\ne\n", ["x"]),
    ],
)
def test_a_file_of_failed_lines_runs_them_in_the_same_way(text, words):
    sweep = read(text, *words)
    failed = jobs(sweep)[1::2]
    again = read(b"".join(lines.as_file(failed, sweep.template)), *words)
    assert (jobs(again), commands(again)) == (failed, commands(sweep)[1::2])


@pytest.mark.slow
@pytest.mark.parametrize("words", [["x"], []])
def test_the_largest_file_fits_in_two_gigabytes_of_address_space(folder, words):
    (folder / "lines").write_bytes(b"a\n" * (32 << 20))
    program = f"from gpurun.background import lines; print(lines.read('lines', {words}).count)"
    printed = subprocess.check_output(
        [sys.executable, "-c", program], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2_048_000_000,) * 2)
    )
    assert int(printed) == 32 << 20


def test_a_script_as_people_keep_them_runs_through_gpurun(two):
    install_work(two.work)
    (two.work / "lines").write_text(
        f"#!/bin/bash\nexport DATA=sets\ncd sub\n{MASK}=0 work a\nnohup work bad > bad.log 2>&1 &\n"
        "work first \\\n  --lr 0.1\nwork b &> b.log\n"
    )
    path = {"PATH": f"{two.env['PATH']}:{two.work}"}
    done = two.run("gpurun", "--among", "1", "--each-line", "lines", env=path, status=1)
    assert sorted(done.stdout.splitlines()) == [
        "[4] a on 1 with sets in sub",
        "[6] first --lr 0.1 on 1 with sets in sub",
    ]
    assert (two.work / "sub/b.log").read_text() == "b on 1 with sets in sub\n"
    assert "3 of 4 lines done, 1 failed" in done.stderr
    assert done.stderr.count(f"sets {MASK}") == 1


def test_a_grid_is_a_slurm_array_and_its_notices_are_shown(machine):
    box = machine(None)
    done = box.run(
        "gpurun", "--slurm", "-d", "--dry-run", "--grid", "a=1,2", "--grid", "b=x,y", "work", "{a}{b}", "{%}"
    )
    assert "--array=0-3" in done.stdout and "2) set -- work 2x '{%}' ;;" in done.stdout
    assert "warning: {%}" in done.stderr
    assert "Add -d" in box.run("gpurun", "--slurm", "--grid", "a=1", "work", "{a}", status=125).stderr


def test_a_line_that_only_deletes_files_is_refused():
    assert "line 2 only deletes files" in refusal("work a\nrm -rf res && mkdir res\nwork b\n")
    assert read("rm -f a.log; work a\n").count == 1


def test_a_pipe_into_tee_gets_a_notice_unless_its_failure_would_be_seen():
    assert "pipes into tee" in read("work a | tee a.log\n").notices[0]
    assert not any("tee" in notice for notice in read("#!/bin/bash\nset -o pipefail\nwork a | tee a.log\n").notices)


def test_a_grid_whose_braces_the_shell_has_expanded_is_refused():
    with pytest.raises(UsageError, match="expanded braces"):
        lines.read(None, ["lr=2", "work", "{lr}"], grid=["lr=1"])
