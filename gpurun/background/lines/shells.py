"""Choosing the shell for a list of commands, and asking it whether the lines are valid."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence

from gpurun.background.lines import shell_text
from gpurun.background.lines.records import Line, encoded
from gpurun.background.lines.shell_text import Command, ShellText
from gpurun.background.lines.sweep_file import BadLine
from gpurun.errors import UsageError
from gpurun.text import printable, shorten

DEFAULT = ("/bin/sh",)
NAMES = ("sh", "bash", "dash", "ash", "ksh", "mksh", "zsh")
_SHELL_OPTIONS = r"(?: --[a-z-]+| [-+][a-bd-np-zA-NP-Z]*(?:[oO] \w+)?)*"  # Such as `-euo pipefail`.
_USE_BASH = "If the file is for bash, make this its first line: #!/bin/bash"
# What bash has, and dash accepts but runs in another way or fails on later. `-n` finds the rest.
_BASH_OPERATOR = re.compile(r"&>|>& *[^ 0-9$_-]|\{[^ {}]*(?:,|\.\.)[^ {}]*\}|(?<![^ ;&|])(?:\(\(|\[\[(?= ))")
_BASH_EXPANSION = re.compile(r"\$\{?(?:RANDOM|SECONDS|PIPESTATUS|BASH\w*)\b|\$\{!|\$\{\w+(?:[/^,\[]|:[ 0-9])|\$\[")
_BASH_COMMANDS = ("source", "declare", "typeset", "let", "pushd", "popd", "shopt", "disown", "mapfile")
_BASH_ARGUMENTS = {"[": "==", "test": "==", "echo": "-e"}


def named_by(first_line: str) -> tuple[str, ...]:
    """The words that start the shell which a #! line names. There are none for any other line."""
    if not first_line.startswith("#!"):
        return ()
    words = tuple(word for word in first_line[2:].partition(" #")[0].split() if word not in ("-", "--"))
    program = _program(words)
    if os.path.basename(program) in ("", "gpurun"):  # The file may be one that starts its own sweep.
        return ()
    if os.path.basename(program) not in NAMES:
        raise BadLine(
            "names a program that is not a shell like sh, bash or zsh",
            "To run the file as one job, leave out --each-line. If it is a list of shell commands, remove this line.",
        )
    for needed in (words[0], program):
        if shutil.which(needed) is None:
            raise BadLine("names a program that is not on this machine", "Change it, for example to: #!/bin/bash")
    if not re.fullmatch(_SHELL_OPTIONS, "".join(f" {word}" for word in words[words.index(program) + 1 :])):
        raise BadLine("gives the shell more than options", "Change it, for example to: #!/bin/bash")
    return words


def _program(words: Sequence[str]) -> str:
    """The program of a #! line, which may come after `env` and its options."""
    return next((word for word in words if os.path.basename(word) != "env" and not re.match(r"-|\w+=", word)), "")


def is_minimal(shell: Sequence[str]) -> bool:
    """Whether the shell lacks bash's additions. /bin/sh is bash on some machines, and dash on others."""
    path = os.path.realpath(shutil.which(_program(shell)) or "")
    return os.path.basename(path) in ("sh", "dash", "ash", "busybox")


def refuse_bash_syntax(line: ShellText, commands: Sequence[Command]) -> None:
    """Raise BadLine if a minimal shell would run the line differently from bash."""
    found = [line.text[slice(*match.span())] for match in _BASH_OPERATOR.finditer(line.bare)]
    if "$" in line.text:
        found += _BASH_EXPANSION.findall(shell_text.expandable(line.text))
        found += ["$'" for match in re.finditer(r"\$'", line.text) if line.bare[match.start() - 1] != "_"]
    for command in commands:
        if command.name in _BASH_COMMANDS:
            found.append(command.name)
        elif command.name in _BASH_ARGUMENTS and _BASH_ARGUMENTS[command.name] in command.words[1:3]:
            found.append(" ".join((command.name, _BASH_ARGUMENTS[command.name])))
        elif command.name == "set" and "pipefail" in command.words:
            found.append("pipefail")
        elif not command.name and re.match(r"\w+\+=", command.words[0]):
            found.append("+=")
    if found:
        raise BadLine(f"has `{shorten(printable(found[0]), 30)}`, which bash understands but sh does not", _USE_BASH)


def first_invalid(shell: Sequence[str], lines: Sequence[Line]) -> tuple[Line, BadLine] | None:
    """The first line that is not a whole, valid command. If there is none, one process is enough to find that out."""
    if not lines or _accepts_each(shell, lines):
        return None
    if len(lines) > 1:
        middle = len(lines) // 2
        return first_invalid(shell, lines[:middle]) or first_invalid(shell, lines[middle:])
    complaint = _complaint(shell, lines[0].text)
    if is_minimal(shell) and shutil.which("bash") and _accepts_each(("bash",), lines):
        fix = _USE_BASH
    else:
        fix = "Each line runs by itself. Write a loop, an `if` or a function on one line, or move it to a script."
    return lines[0], BadLine(f"is not a whole shell command ({complaint or 'its end is missing'})", fix)


def _accepts_each(shell: Sequence[str], lines: Sequence[Line]) -> bool:
    """With braces around each line, a loop or an `if` that goes on in a later line is an error."""
    return _complaint(shell, "".join(f"{{ {line.text}\n}}\n" for line in lines)) is None


def refuse_unbalanced(shell: Sequence[str], line: ShellText) -> None:
    """Raise BadLine if the line leaves a quote open. Checked with other lines, a later one might close it."""
    if line.unclosed and _complaint(shell, line.text) is not None:
        raise BadLine(
            "has an unbalanced quote" if len(line.unclosed) == 1 else f"does not close its {line.unclosed}",
            "Each line runs by itself. Close it on the same line, or move the command to a script.",
        )


def _complaint(shell: Sequence[str], script: str) -> str | None:
    """What the shell finds wrong with the script's syntax, if anything. With -n, it runs none of it."""
    program = _program(shell)
    # A set-up line may turn on bash's extended patterns, but -n does not run that line.
    options = ["-O", "extglob", "-n"] if os.path.basename(program) == "bash" else ["-n"]
    try:
        done = subprocess.run([program, *options], input=encoded(script + "\n"), capture_output=True, check=False)
    except OSError as error:
        raise UsageError(f"cannot start {printable(program)} to check the commands: {error.strerror}.") from None
    if done.returncode == 0:
        return None
    said = os.fsdecode(done.stderr).partition("\n")[0]
    return shorten(printable(re.sub(r"^\S+: (line )?\d+: ", "", said)), 100)
