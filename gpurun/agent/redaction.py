"""A command as other users may see it in listings and history: shortened, and without its secrets."""

import re
import shlex
from collections.abc import Sequence

from gpurun.model.request import Request
from gpurun.text import shorten

MAX_LENGTH = 400  # Characters of a command that are shown.
_HIDDEN = "***"
_MIN_TOKEN_LENGTH = 20
_SECRET_PARTS = {"auth", "authorization", "cookie", "credential", "credentials", "keys", "pass", "pat", "pw", "pwd"}
_SECRET_ENDINGS = ("key", "passphrase", "passwd", "password", "passwords", "secret", "secrets", "token")

# The patterns are not compiled here, because most launches need none of them.
_URL_CREDENTIALS = r"(?<=://)(?:[^/\s:]+:\S+|[^/\s]+)(?=@)"
_LOGIN_TOKEN = rf"(?<=\blogin )\w{{{_MIN_TOKEN_LENGTH},}}"
_USER_AND_PASSWORD = r"(?<=\s-u )\S+:\S+"
_AUTHORIZATION = r"(?i)(?<=\bbearer )\S+|(?<=\bbasic )[\w+/=]{12,}"
_KNOWN_TOKEN = r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}"
# What comes before a value: `--flag `, `NAME=` or `"name": `.
_NAME = r"""(?<![\w.-])(?:(?P<flag>-[\w.-]+)["']?\s+(?!--)|(?P<key>[\w.-]+)\\?["']?\s*[=:]\s*)"""
_VALUE = r"""(?:\\?"[^"]*"?|'[^']*'?|(?i:token |bearer |basic )?[^\s"'&;]+)"""


def for_listings(request: Request, words: Sequence[str]) -> Request:
    """The request with its command and its name as other users may see them."""
    return request._replace(command=shown(words), name=redacted(request.name) if request.name else "")


def shown(words: Sequence[str]) -> str:
    """The command as one line, with its secrets hidden."""
    safe_words = []
    previous = ""
    for word in words[: MAX_LENGTH // 2]:  # Each word takes at least two characters, so later ones would be cut off.
        name, equals, _ = word.partition("=")
        if _is_secret_argument(previous, word):
            safe_words.append(_HIDDEN)
        elif equals and _is_name(name) and _names_a_secret(name):
            safe_words.append(f"{name}={_HIDDEN}")
        else:
            safe_words.append(shlex.quote(redacted(word)))
        previous = word
    return shorten(" ".join(safe_words), MAX_LENGTH)


def redacted(text: str) -> str:
    """`text` with the secrets inside it hidden. It may be a shell command, JSON, a header or a URL."""
    text = text[: 4 * MAX_LENGTH]
    if text.replace(".", "").isalnum() and len(text) < _MIN_TOKEN_LENGTH:  # Most words need no pattern.
        return text
    for pattern in (f"{_URL_CREDENTIALS}|{_LOGIN_TOKEN}|{_USER_AND_PASSWORD}", _AUTHORIZATION, _KNOWN_TOKEN):
        text = re.sub(pattern, _HIDDEN, text)
    return _hide_named_values(text)


def _hide_named_values(text: str) -> str:
    """`text` without the values that follow a name such as `--token` or `API_KEY=`."""
    pieces = []
    copied_up_to = 0
    for name in re.finditer(_NAME, text):
        if name.start() < copied_up_to or not _names_a_secret(name["flag"] or name["key"]):
            continue
        if value := re.match(_VALUE, text[name.end() :]):
            pieces += [text[copied_up_to : name.end()], _HIDDEN]
            copied_up_to = name.end() + value.end()
    return "".join(pieces) + text[copied_up_to:]


def _is_secret_argument(previous: str, word: str) -> bool:
    """Whether the word before it shows that `word` is a secret, as in `--token X`, `login X` or `-u me:X`."""
    if previous == "login":
        return len(word) >= _MIN_TOKEN_LENGTH
    if previous in ("-u", "--user"):
        return ":" in word
    return previous.startswith("-") and _is_name(previous) and _names_a_secret(previous) and not word.startswith("--")


def _is_name(word: str) -> bool:
    """Whether `word` could be the name of a flag, a variable or a setting such as `+wandb.key`."""
    return word.isascii() and word.replace("-", "").replace("_", "").replace(".", "").lstrip("+").isalnum()


def _names_a_secret(name: str) -> bool:
    """Whether the value of `name` is a secret. True for `--hf-token` and `API_KEY`, false for `--max-tokens`."""
    parts = name.lower().replace("_", "-").replace(".", "-").split("-")
    parts = [part.rstrip("0123456789") for part in parts]
    if parts[-1] == "notify":  # The URL for a gpurun inside the command.
        return True
    return any(part in _SECRET_PARTS or part.endswith(_SECRET_ENDINGS) for part in parts)
