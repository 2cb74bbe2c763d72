"""Set-up lines, such as `cd data` or `export A=1`, which only prepare the shell for the commands after them."""

import re
from collections.abc import Sequence

from gpurun.background.lines import rewriting, shell_text
from gpurun.background.lines.records import Line
from gpurun.background.lines.rewriting import Rewritten
from gpurun.background.lines.shell_text import Command, ShellText
from gpurun.background.lines.sweep_file import BadLine
from gpurun.driver.variables import MASK

_BEFORE_GPURUN = "Run it in your own shell before gpurun, because each job inherits your environment."
_MAX_LINES = 200
_MAX_LENGTH = 15_000  # With the longest command, the script is still within Linux's limit for an argument.
_OPTIONS = ("set", "shopt", "setopt")
_FOLDERS = ("cd", "pushd", "popd")
_SOURCING = (".", "source")
_CONDAS = ("conda", "mamba", "micromamba")
_SETTINGS = ("", *rewriting.DECLARATIONS, *_OPTIONS, *_FOLDERS, "unset", "umask", "ulimit", "let")
_NOT_REPEATABLE = ("alias", "trap", "read", "shift")
_HARMLESS = ("[", "[[", "test", "mkdir")  # These may come before a setting, as in `[ -f env ] && . ./env`.
FIRST_WORDS = frozenset((*_SETTINGS, *_SOURCING, *_CONDAS, *_NOT_REPEATABLE, "module", "ml", "spack", "eval", "mkdir"))
_FUNCTION = re.compile(r"(?:function +[\w.:-]+|[\w.:-]+ *\( *\)).*[})] *;?$")
_ON_FAILURE = re.compile(r"\|\| *(?:exit|true|:|echo|\{).*")
# What may have another value each time. The programs that are left out always give the same answer.
_VARYING = re.compile(
    r"(?:\$\((?!\()|`(?=\w))(?! *(?:pwd|dirname|basename|realpath|readlink|which|nproc|hostname|whoami|id)\b)"
    r"|\$\{?(?:RANDOM|SECONDS)\b|\$\$"
)


def _loads_environment(command: Command) -> bool:
    """Whether the command runs shell code that is not in the file, which may set any variable."""
    name, argument = command.name, "".join(command.words[command.program + 1 :][:1])
    if name in _CONDAS:
        return argument in ("activate", "deactivate")
    if name == "eval":
        return argument.lstrip('"').startswith(("$(", "`"))
    return name in (*_SOURCING, "module", "ml") or (name, argument) == ("spack", "load")


def is_setup(line: ShellText, commands: Sequence[Command]) -> bool:
    """Whether the line only prepares the shell. Raises BadLine if it does so in a way that each job cannot repeat."""
    if _FUNCTION.match(line.bare):
        return True
    if handler := _ON_FAILURE.search(line.bare):
        commands = [command for command in commands if command.spans[0][0] < handler.start()]
    if re.match(r"exec +[0-9&]?[<>]", line.bare) and len(commands) == 1:
        raise BadLine("redirects the later lines", "Remove it. Each job has a log, and -o FILE collects the output.")
    acting = [command for command in commands if command.name not in _HARMLESS]
    if not acting or acting[-1] is not commands[-1]:
        return False
    if not all(command.name in (*_SETTINGS, *_NOT_REPEATABLE) or _loads_environment(command) for command in acting):
        return False
    for command in acting:
        _refuse_unrepeatable(command)
    return True


def _refuse_unrepeatable(command: Command) -> None:
    if command.name in _NOT_REPEATABLE:
        raise BadLine(
            f"has `{command.name}`, which cannot apply to later lines, because each runs in a shell of its own",
            "Remove it, or move it to a script that the lines call.",
        )
    if not _loads_environment(command) and _VARYING.search(shell_text.expandable(" ".join(command.words))):
        raise BadLine(
            "computes a value that could differ from job to job",
            "Write the value itself, or export the variable in your own shell before gpurun.",
        )


def lasting_change(rewritten: Rewritten) -> str | None:
    """For a job such as `cd sub && work`, its first command, if in a script that would affect the later lines too."""
    line, commands, _ = rewritten
    if len(commands) < 2 or line.bare.startswith("(") or commands[-1].name in _FOLDERS:
        return None
    first = commands[0]
    if first.name in (*_FOLDERS, "export") or _loads_environment(first):
        return None if first.words[1:] == [rewriting.KEEP_MASK] else first.name
    return None


def only_makes_folders(commands: Sequence[Command]) -> bool:
    return bool(commands) and all(command.words[:2] == ["mkdir", "-p"] for command in commands)


def may_be_a_job(commands: Sequence[Command]) -> bool:
    """Whether a set-up line is worth running even if no command follows it."""
    return any(command.name in (*_SOURCING, "eval", "mkdir") for command in commands)


def only_sets_options(lines: Sequence[Line]) -> bool:
    """Whether the lines make no difference to a command that needs no shell."""
    return all(re.fullmatch(rf"(?:{'|'.join(_OPTIONS)})[\w +-]*", shell_text.scan(line.text).text) for line in lines)


def check(lines: Sequence[Line]) -> None:
    """Raise BadLine if the last of these set-up lines cannot be added to the others."""
    if len(lines) > _MAX_LINES or sum(len(line.text) for line in lines) > _MAX_LENGTH:
        raise BadLine(
            f"is past the limit of {_MAX_LINES} set-up lines, or {_MAX_LENGTH} characters in them",
            "Put each setting on the line that needs it: cd FOLDER && NAME=value COMMAND",
        )


def refuse_conda_without_hook(commands: Sequence[Command], earlier: Sequence[Line]) -> None:
    """`conda activate` is a shell function, which a new shell has only after it has loaded conda's code."""
    first = next(filter(_loads_environment, commands), None)
    if first is None or first.name not in _CONDAS:
        return
    if not any(_loads_environment(each) for line in earlier for each in shell_text.scan(line.text).commands()):
        raise BadLine(f"has `{first.name} {first.words[first.program + 1]}`, which a new shell lacks", _BEFORE_GPURUN)


def script(lines: Sequence[Line]) -> list[str]:
    """The lines of shell code that apply these set-up lines."""
    code = []
    may_change_mask = False
    for number, text in lines:
        line, commands, _ = rewriting.rewritten(shell_text.scan(text))
        may_change_mask = may_change_mask or any(map(_loads_environment, commands))
        if commands and "||" not in line.bare and (commands[0].name in _FOLDERS or _loads_environment(commands[0])):
            # Otherwise the job would go on in the wrong folder, or with the wrong Python.
            code.append(f"{line.text.rstrip('; ')} || {{ echo gpurun: line {number} failed. >&2; exit 1; }}")
        else:
            code.append(line.text)
    if may_change_mask:
        return [f"gpurun_mask=${MASK}", *code, f"export {MASK}=$gpurun_mask"]
    return code
