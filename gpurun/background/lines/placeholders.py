"""The placeholders in a sweep's COMMAND: `{}`, `{1}` and `{NAME}`."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from gpurun.background.lines import grids
from gpurun.background.lines.records import Template
from gpurun.driver.variables import MASK
from gpurun.errors import UsageError
from gpurun.text import printable

WHOLE_LINE = "{}"
_COLUMN = r"[1-9][0-9]{0,5}"
# `${1}` and `${NAME}` belong to a shell.
_CANDIDATE = re.compile(rf"\{{\}}|(?<!\$)\{{(?:(?P<column>{_COLUMN})|(?P<name>{grids.NAME}))\}}")
_OF_OTHER_TOOLS = r"\{(?:[%#+]|-?[0-9]+|-?[0-9]*(?:\.|/|//|/\.)|=.*=)\}"  # Those of GNU parallel, and `{0}`.


def is_in(word: str, names: Collection[str], columns: bool) -> bool:
    """Whether `word` has a placeholder."""
    return any(
        match[0] == WHOLE_LINE or (columns and match["column"]) or match["name"] in names
        for match in _CANDIDATE.finditer(word)
    )


def _found(words: Sequence[str], kind: str) -> set[str]:
    """The columns or the names that stand between braces in `words`."""
    return {match[kind] for word in words for match in _CANDIDATE.finditer(word) if match[kind]}


def last_column(template: Template) -> int:
    """The highest column that COMMAND uses, or 0."""
    return max(map(int, _found(template.words, "column")), default=0) if template.columns else 0


def has_whole_line(template: Template) -> bool:
    return any(WHOLE_LINE in word for word in template.words)


def splits_lines(template: Template) -> bool:
    """Whether a line is split into words. Otherwise it is only part of a word, and its quotes are text."""
    return template.columns or WHOLE_LINE in template.words or not has_whole_line(template)


def split(text: str) -> list[str]:
    """The words of a line. Raises ValueError if it has an unbalanced quote, or ends in a backslash."""
    if "'" in text or '"' in text or "\\" in text:
        return shlex.split(text)
    return re.findall(r"[^ \t]+", text)  # This gives the same words as shlex, and is much quicker.


def check(template: Template, has_file: bool) -> None:
    """Raise UsageError if --grid or --columns would have no effect on COMMAND."""
    used = _found(template.words, "name")
    for name, values in template.grid:
        if len(values) == 1 and template.words and re.fullmatch(rf"{name}=[^{{}}]*", template.words[0]):
            raise UsageError(
                f"--grid {name} has one value, and {printable(template.words[0])} follows it.\n"
                f"Has your shell expanded braces? Write the values with only commas between them: --grid {name}=A,B,C"
            )
        if name not in used:
            raise UsageError(
                f"--grid {name} is not used, because the command has no {{{name}}}. After a $, it is left for a shell."
                f"\nFor example: gpurun --grid {name}=A,B python train.py --{name} {{{name}}}"
            )
    if template.columns and not has_file:
        raise UsageError("--columns is for the lines of a file. Add --each-line FILE, or leave it out.")
    if template.columns and not last_column(template):
        raise UsageError(
            "--columns is not used, because the command has no {1}, {2} or later column.\n"
            "For example: gpurun --columns --each-line runs.txt python train.py --lr {1} --seed {2}"
        )


def warnings(template: Template, has_file: bool) -> list[str]:
    """A warning for each word that looks like a placeholder, but stays as it is."""
    texts = []
    for word in dict.fromkeys(template.words):
        if advice := _advice(word, template, has_file):
            texts.append(f"warning: {printable(word)} is passed to the command as it is. {advice}")
    return texts


def _advice(word: str, template: Template, has_file: bool) -> str | None:
    if word == WHOLE_LINE:
        return None if has_file else "It stands for a line only with --each-line."
    if is_in(word, [parameter.name for parameter in template.grid], template.columns):
        return None
    if match := _CANDIDATE.fullmatch(word):
        if match["name"]:
            return f"To fill it in, add --grid {match['name']}=A,B,..."
        return "To make it a word of the line, add --columns."
    if word == "{%}":
        return f"It is GNU parallel's slot number, which a job does not need: gpurun sets {MASK}."
    if re.fullmatch(_OF_OTHER_TOOLS, word):
        return "gpurun fills in only {}, {NAME} with --grid, and {1}, {2}, ... with --columns."
    return None


def filled(template: Template, values: Mapping[str, str], text: str) -> tuple[str, ...]:
    """COMMAND with a grid's values and a line filled in. `text` is empty if the sweep has no file."""
    line_words = split(text) if splits_lines(template) else []

    def replacement(match: re.Match[str]) -> str:
        if match["name"]:
            return values.get(match["name"], match[0])
        if match["column"]:
            return line_words[int(match["column"]) - 1] if template.columns else match[0]
        return text or match[0]

    words: list[str] = []
    for word in template.words:
        if word == WHOLE_LINE and text:
            words += line_words
        else:
            words.append(_CANDIDATE.sub(replacement, word))  # It is one pass, so nothing is substituted twice.
    if not template.columns and not has_whole_line(template):  # As xargs does.
        words += line_words
    return tuple(words)
