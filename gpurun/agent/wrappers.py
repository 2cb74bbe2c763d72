"""Finding the real command behind programs such as `env` and `nohup`, which only start another."""

import os
import re
from collections.abc import Sequence

SHELLS = ("sh", "bash", "zsh", "dash", "sg", "su")  # These take a whole command line as one word.
_WRAPPERS = "sudo doas env nohup nice ionice time timeout setsid stdbuf taskset numactl xargs"
_OPTIONS_WITH_A_NAME = ("-u", "-g", "-C", "-I", "--user", "--unset", "--signal")


def start_of_command(words: Sequence[str]) -> int:
    """The position of the first word that is no wrapper, no argument of one, and no VAR=value. 0 if there is none."""
    for at, word in enumerate(words):
        if os.path.basename(word) in _WRAPPERS.split() or re.match(r"\w+=", word):
            continue
        is_argument = at > 0 and (re.match(r"[-0-9]|(SIG)?[A-Z]+$", word) or words[at - 1] in _OPTIONS_WITH_A_NAME)
        if not is_argument:
            return at
    return 0


def plain_script(words: Sequence[str]) -> list[str] | None:
    """For `sh -c SCRIPT`, the script's words, if it is one command with nothing for the shell to expand."""
    is_shell = len(words) == 3 and os.path.basename(words[0]) in SHELLS and words[1] == "-c"
    return words[2].split() if is_shell and re.fullmatch(r" *[\w/.][\w@%+=:,./ -]*", words[2], re.ASCII) else None
