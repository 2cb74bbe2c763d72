"""Finding the lines of a list of commands that would run outside their lease, or end before their work does.

Each check raises BadLine, or returns notices. A notice is the end of a sentence about the line.
"""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

from gpurun.agent import command_line, containers, launchers, wrappers
from gpurun.background.lines import rewriting, shell_text, shells
from gpurun.background.lines.rewriting import FROM_THE_LEASE, Rewritten
from gpurun.background.lines.shell_text import BACKGROUND, Command, ShellText
from gpurun.background.lines.sweep_file import BadLine
from gpurun.driver import container_gpus
from gpurun.driver.variables import MASK
from gpurun.text import printable

MASK_NOTICE = (
    f"sets {MASK}. That is ignored on every line, because each job runs on the GPUs that it is given. "
    "For more than one GPU, use -g."
)
TEE_NOTICE = (
    "pipes into tee, so it succeeds even if the command before that fails. "
    "Leave tee out, as each line has a log, or begin the file with #!/bin/bash and set -o pipefail."
)
_REMOVE_MASK = f"Remove that. gpurun sets {MASK} for each job."
_MASK_IN_TEXT = re.compile(rf"""(?<!\w){MASK}(?:\\?["']\] *= *|=)\\?["']?([^\s"'\\;&|]*)""")
_MASK_UNSET = re.compile(rf"(?:\bunset(?: +[\w-]+)*? +|\benv .*(?:-u *|--unset[= ])){MASK}\b")
_SETTING_VARIABLES = ("", *rewriting.DECLARATIONS, "make", *containers.APPTAINERS)
_MULTIPLEXERS = {"tmux": r" (?:new|new-session|new-window|neww|split-window|send|send-keys) ", "screen": r" -\w*[dX]"}
_GPUS_FROM_A_VARIABLE = r" (?:--gpu[_-]ids|--num_gpus|--num_nodes|--include|--exclude|-i|-e)[= ]\S*[$`]"
_APPTAINER_CLEAN_OPTIONS = ("--cleanenv", "--contain", "--containall", "--compat", "--nvccli", "-e", "-C")
# The options of gpurun that a line cannot have, because the sweep has already chosen the line's GPUs.
_SWEEP_OPTIONS = ("devices", "among", "pool", "gpu_model", "min_gpu_memory", "slurm", "after")
_MAX_DEPTH = 3  # Of scripts within scripts, as in `bash -c '...'`.


def check_form(line: ShellText) -> None:
    """Refuse a line that is a part of something longer, in a way that the shell's own check does not notice."""
    if re.search(r"(?<!<)<<(?!<)-? *[A-Za-z_]", line.bare):
        raise BadLine("starts a here-document", "Put its text in a file, and read that with: COMMAND < FILE")
    if line.bare.startswith("-"):
        raise BadLine(
            "starts with an option, and not with a program",
            "If it continues the line before it, end that line with a backslash, and put no comment between them. "
            "If the file holds arguments, name the program: gpurun --each-line FILE python train.py {}",
        )
    if "$" not in line.text:
        return
    text = shell_text.expandable(line.text)
    if ("$!" in text and not re.search(BACKGROUND, text)) or "$?" in re.split(r"[;|(]|&&", text)[0]:
        raise BadLine(
            "uses $! or $? from an earlier line, but each line runs in a shell of its own",
            "Remove it, or join the two lines with a semicolon. gpurun reports the lines that fail.",
        )
    if re.search(r"\$\{?BASH_SOURCE|\$\{0%|(?:dirname|realpath|readlink)[ \w\"-]*\$\{?0", text):
        raise BadLine("uses the file's own path, which its lines do not get", "Write the folder's name in its place.")


def refuse_lone_removal(commands: Sequence[Command]) -> None:
    """As a job, such a line would run beside the others, or in a retry after them, and delete their results."""
    names = {command.name for command in commands}
    if "rm" in names and names <= {"rm", "mkdir"}:
        raise BadLine(
            "only deletes files, and would do that while the other lines run",
            "Run it by itself, before or after the sweep.",
        )


def check(rewritten: Rewritten, depth: int = 0) -> list[str]:
    """Check a line that a shell runs."""
    line, commands, masks = rewritten
    notices = [MASK_NOTICE] if masks else []
    if "&" in line.bare:
        notices += _check_background(rewritten)
    if MASK in line.text and _MASK_UNSET.search(line.bare):
        raise BadLine(f"unsets {MASK}, so it could use any GPU", _REMOVE_MASK)
    if any(command.name == "tee" for command in commands[1:]) and "pipefail" not in line.text:
        notices.append(TEE_NOTICE)
    for command in commands:
        if command.name == "gpurun":
            notices += _check_nested_gpurun(command, is_alone=len(commands) == 1)
        elif script := _inner_script(command):
            notices += _check_inner_script(script, depth)
        else:
            notices += _check_program(command) + _check_mask_as_text(command)
    return notices


def check_direct(rewritten: Rewritten, words: Sequence[str]) -> list[str]:
    """Check a line that runs as `words`, without a shell."""
    notices = [MASK_NOTICE] if rewritten.masks else []
    if warning := containers.warning(words[rewritten.commands[0].program :]):
        notices.append(f"needs care: {warning}")
    return notices


def _check_background(rewritten: Rewritten) -> list[str]:
    line, commands, masks = rewritten
    starts = [match.start() for match in re.finditer(BACKGROUND, line.bare)]
    if not starts:
        return []
    later = [command for command in commands if command.spans[0][0] > starts[-1]]
    if not any(command.name in ("wait", "kill", "pkill") for command in later) and "trap " not in line.bare:
        raise BadLine(
            "starts a command with & and does not wait for it, so the job would end before its work does",
            "Put each command on a line of its own. To run them within one job, write: A & B; wait $!\n"
            "To end A as soon as B has ended, write: A & B; kill $!",
        )
    if len(set(masks)) > 1 or any("$" in mask for mask in masks):
        raise BadLine(
            f"uses {MASK} to divide GPUs among commands that run at the same time",
            "Put each command on a line of its own, and gpurun gives each a GPU.",
        )
    if any(command.words == ["wait"] for command in later):
        return ["has a plain `wait`, which succeeds even if a command failed. To see failures, give each its own line."]
    return []


def _inner_script(command: Command) -> str | None:
    """The script in `bash -c SCRIPT` or `eval SCRIPT`."""
    words = command.words
    if command.name == "eval":
        return " ".join(map(shell_text.unquoted, words[command.program + 1 :]))
    if len(words) < 3 or containers.container_run(words[command.program :]) or command.name == "ssh":
        return None
    after_shell = False
    for position, word in enumerate(words[:-1]):
        if after_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return shell_text.unquoted(words[position + 1])
        after_shell = after_shell or word.rpartition("/")[2] in (*shells.NAMES, *wrappers.SHELLS)
    return None


def _check_inner_script(script: str, depth: int) -> list[str]:
    """A script in quotes is not rewritten, so it is refused if it needs that."""
    if depth >= _MAX_DEPTH:
        return []
    scanned = shell_text.scan(script.strip())
    inner = rewriting.rewritten(scanned)
    if inner.masks:
        raise BadLine(f"sets {MASK} inside quotes, so it could use another job's GPU", _REMOVE_MASK)
    ends_early = re.search(rf"{BACKGROUND}(?!.*wait)|\bsetsid (?!-w|--wait)", scanned.bare)
    if ends_early and inner.line.text != scanned.text:
        raise BadLine(
            "starts a command in the background inside quotes, so the job would end before its work does",
            "Remove the & or the setsid. The sweep itself runs several lines at a time.",
        )
    return check(inner, depth + 1)


def _check_mask_as_text(command: Command) -> list[str]:
    """A mask that is not an assignment. Only the program knows what it means there."""
    for word in command.words:
        match = _MASK_IN_TEXT.search(word) if MASK in word else None
        if match is None or not rewriting.chooses_gpus(match[1]) or FROM_THE_LEASE.search(word):
            continue
        if "$(" in word or "`" in word or command.name in _SETTING_VARIABLES:
            raise BadLine(f"sets {MASK} in a way that gpurun cannot undo", _REMOVE_MASK)
        if command.name not in ("echo", "printf", "grep"):
            return [f"has {MASK} in an argument. If that chooses a GPU, it may be another job's, so remove it."]
    return []


def _check_program(command: Command) -> list[str]:
    """Check for the programs that gpurun adapts or warns of when they follow it on the command line."""
    name, words = command.name, command.words[command.program :]
    text = " ".join(words)
    if name in _MULTIPLEXERS and re.search(_MULTIPLEXERS[name], text):
        raise BadLine(
            f"hands its work to {name}, which runs it outside the job",
            "Write the command by itself. To run the whole sweep in the background, use -d.",
        )
    if name in _MULTIPLEXERS or name in wrappers.SHELLS or ("$" in text and FROM_THE_LEASE.search(text)):
        return []
    if launchers.name(words):
        own_words = takewhile(lambda word: not word.endswith(".py"), map(shell_text.unquoted, words))
        return _check_launcher(tuple(own_words))
    if run := containers.container_run(words):
        typed = [(option.name, shell_text.unquoted(option.value)) for option in run.options]
        asks_for_gpus = any(flag == "--runtime" or container_gpus.selects_gpus(flag, value) for flag, value in typed)
        return _not_adapted(name, is_certain=asks_for_gpus or name == container_gpus.DOCKER_WRAPPER)
    if name in containers.APPTAINERS and any(word in _APPTAINER_CLEAN_OPTIONS for word in words):
        return _not_adapted(name, is_certain="--nv" in text)
    warning = containers.warning(words)
    return [f"needs care: {warning}"] if warning else []


@lru_cache(maxsize=1024)  # For accelerate this reads a file.
def _check_launcher(words: tuple[str, ...]) -> list[str]:
    launcher = launchers.find(words, os.environ)
    if launcher is None:
        return []
    if launcher.gpus or (launcher.name != "torchrun" and re.search(_GPUS_FROM_A_VARIABLE, " ".join(words))):
        return _not_adapted(launcher.name, is_certain=True)
    if launcher.port_option is None or (launcher.name == "accelerate" and launcher.processes == 1):
        return []
    # accelerate needs a port only for several processes.
    return _not_adapted(launcher.name, is_certain=launcher.name != "accelerate" or launcher.processes is not None)


def _not_adapted(name: str, is_certain: bool) -> list[str]:
    """Refuse a program that would leave its lease or share a port, and warn of one that only might."""
    problem = f"starts {name} through a shell, where gpurun cannot keep it to the job's own GPUs and ports"
    fix = (
        f"Put `gpurun -g all` just before {name}. Or make the line one plain command, with no variables, "
        "redirections, set-up lines, or programs such as sudo in front of it."
    )
    if is_certain:
        raise BadLine(problem, fix)
    return [f"{problem}. {fix}"]


def _check_nested_gpurun(command: Command, is_alone: bool) -> list[str]:
    """gpurun inside a job can only divide that job's GPUs."""
    parsed = command_line.split([shell_text.unquoted(word) for word in command.words[command.program + 1 :]])
    if parsed is None:
        return []
    for typed in parsed.options:
        name, flag = typed.option.name, printable(" ".join(typed.words))
        asks_for_several = name == "gpus" and typed.value not in ("1", "all")
        if name == "detach" or (is_alone and (asks_for_several or name in _SWEEP_OPTIONS)):
            raise BadLine(
                f"calls `gpurun {flag}`, but a line of a sweep is a job already",
                f"Remove gpurun and its options from the lines, and write: gpurun {flag} --each-line FILE",
            )
    if parsed.values.get("gpus") == "all":
        return []
    return [
        "calls gpurun, which can only divide the GPUs that the sweep gives the line. Give its options to the sweep."
    ]
