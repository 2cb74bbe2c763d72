"""Taking out of a line what the sweep does itself: choosing the GPUs, and running in the background."""

import re
from typing import NamedTuple

from gpurun.background.lines import shell_text
from gpurun.background.lines.shell_text import ASSIGNMENT, BACKGROUND, Command, ShellText
from gpurun.driver.variables import MASK

FROM_THE_LEASE = re.compile(rf"\$\{{?(?:{MASK}|GPURUN_UUIDS)\b")
KEEP_MASK = f"{MASK}=${MASK}"
DECLARATIONS = ("export", "declare", "typeset", "readonly", "local")
_FINAL_AMPERSAND = re.compile(rf"{BACKGROUND}[!|]?(?:[ \t]*(?:disown|wait)(?:[ \t]+(?:-[ah]|\$!|%1))*[ \t;]*)?$")
_DETACHING = ("nohup", "setsid")
_Edit = tuple[int, int, str]  # The start and the end of a part of the line, and the text that takes its place.


class Rewritten(NamedTuple):
    """A line as it is run."""

    line: ShellText
    commands: list[Command]
    masks: list[str]  # The values of the masks that were taken out.


def rewritten(line: ShellText) -> Rewritten:
    """The line in the foreground, and with the job's mask in place of its own."""
    ampersand = _FINAL_AMPERSAND.search(line.bare)
    if ampersand and ampersand.start() and not re.search(BACKGROUND, line.bare[: ampersand.start()]):
        end = len(line.bare[: ampersand.start()].rstrip(" \t"))
        line = ShellText(line.text[:end], line.bare[:end], line.unclosed)
    commands = line.commands()
    edits: list[_Edit] = []
    masks = []
    for command in commands:
        edits += _without_detaching(command)
        for position in _mask_positions(command):
            edits.append(_without_mask(command, position))
            masks.append(shell_text.unquoted(command.words[position]).partition("=")[2])
    if not edits:
        return Rewritten(line, commands, masks)
    text = line.text
    for start, end, replacement in sorted(edits, reverse=True):
        text = text[:start] + replacement + text[end:]
    line = shell_text.scan(text)
    return Rewritten(line, line.commands(), masks)


def chooses_gpus(value: str) -> bool:
    """Whether a mask with this value may name GPUs outside the lease. An empty one and -1 hide them all."""
    return value not in ("", "-1") and not FROM_THE_LEASE.search(value)


def _removal(command: Command, position: int) -> _Edit:
    return command.spans[position][0], command.spans[position + 1][0], ""


def _without_detaching(command: Command) -> list[_Edit]:
    """setsid may return before its command ends, and behind nohup a container is not confined."""
    edits = []
    is_detaching = False
    for position, word in enumerate(command.words[: command.program]):
        is_detaching = word.rpartition("/")[2] in _DETACHING or (is_detaching and word.startswith("-"))
        if is_detaching:
            edits.append(_removal(command, position))
    return edits


def _mask_positions(command: Command) -> list[int]:
    """The positions of the words that set the mask for the command, or for the rest of the line."""
    positions = []
    sets_variables = command.name in ("", *DECLARATIONS)
    after_env = False  # As in `conda run env NAME=value work`.
    for position, word in enumerate(command.words):
        if MASK in word and (sets_variables or after_env or position < command.program):
            name, equals, value = shell_text.unquoted(word).partition("=")
            if name == MASK and equals and chooses_gpus(value):
                positions.append(position)
        after_env = word == "env" or (after_env and ("=" in word or word.startswith("-")))
    return positions


def _without_mask(command: Command, position: int) -> _Edit:
    """Remove the word if the command inherits the mask anyway. After `export` or `sudo`, only its value changes."""
    if position < command.program and all(
        word in ("env", *_DETACHING) or ASSIGNMENT.match(word) for word in command.words[:position]
    ):
        return _removal(command, position)
    return *command.spans[position], KEEP_MASK
