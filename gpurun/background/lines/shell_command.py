"""The words that run one line of a list of commands."""

import re
import shlex
from collections.abc import Sequence

from gpurun.agent import containers, launchers
from gpurun.background.lines import rewriting, setup_lines, shell_text, shells
from gpurun.background.lines.records import Line, Template
from gpurun.background.lines.rewriting import Rewritten
from gpurun.driver.variables import MASK


def words(line: Line, template: Template) -> tuple[str, ...]:
    setup = [earlier for earlier in template.setup if earlier.number < line.number]
    rewritten = rewriting.rewritten(shell_text.scan(line.text))
    if direct := without_shell(rewritten, setup):
        return direct
    script = "\n".join([*setup_lines.script(setup), rewritten.line.text])
    return (*(template.shell or shells.DEFAULT), "-c", script)


def without_shell(rewritten: Rewritten, setup: Sequence[Line]) -> tuple[str, ...]:
    """The line's own words, if gpurun adapts its program to the lease and the line needs no shell. Otherwise none."""
    line, commands, _ = rewritten
    if len(commands) != 1 or line.unclosed:
        return ()
    typed, _, program, name = commands[0]
    start = next((position for position, word in enumerate(typed) if not shell_text.ASSIGNMENT.match(word)), 0)
    if not (name in containers.APPTAINERS or containers.container_run(typed[start:]) or launchers.name(typed)):
        return ()
    # gpurun would replace a mask that hides all GPUs. `time` is a keyword, and may not exist as a program.
    if any(word.startswith(f"{MASK}=") or word == "time" for word in typed[:program]):
        return ()
    if re.search(r"[;&|<>()*?\[{~!]|\\$", line.bare) or re.search(r"[$`]", shell_text.expandable(line.text)):
        return ()
    if "$'" in line.text or not setup_lines.only_sets_options(setup):
        return ()
    try:
        return tuple(shlex.split(" ".join(typed)))
    except ValueError:  # shlex does not know all of a shell's quoting.
        return ()
