"""Finding the real command behind programs such as `env` and `nohup`, which only start another."""

import os
import re
from collections.abc import Sequence

SHELLS = ("sh", "bash", "zsh", "dash", "sg", "su")  # These take a whole command line as one word.
_WRAPPERS = (
    "sudo", "doas", "env", "nohup", "nice", "ionice", "time", "timeout", "setsid", "stdbuf", "taskset", "numactl",
    "xargs",
)  # fmt: skip
# The wrappers' options whose value could be mistaken for a program.
_OPTIONS_WITH_A_NAME = ("-u", "-g", "-C", "-I", "--user", "--unset", "--signal")
_OPTION_NUMBER_OR_SIGNAL = r"[-0-9]|(SIG)?[A-Z]+$"


def start_of_command(words: Sequence[str]) -> int:
    """The position of the first word that is not a wrapper, a wrapper's argument or VAR=value. 0 if there is none."""
    for position, word in enumerate(words):
        if os.path.basename(word) in _WRAPPERS or re.match(r"\w+=", word):
            continue
        if position == 0:
            return 0
        is_argument = re.match(_OPTION_NUMBER_OR_SIGNAL, word) or words[position - 1] in _OPTIONS_WITH_A_NAME
        if not is_argument:
            return position
    return 0


def plain_script(words: Sequence[str]) -> list[str] | None:
    """For `sh -c SCRIPT`, the script's words, if it is one command with nothing for the shell to expand."""
    if len(words) != 3:
        return None
    shell, flag, script = words
    if (
        os.path.basename(shell) in SHELLS
        and flag == "-c"
        and re.fullmatch(r" *[\w/.][\w@%+=:,./ -]*", script, re.ASCII)
    ):
        return script.split()
    return None
