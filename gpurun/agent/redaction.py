"""A command as other users may see it in listings and history: shortened, and without its secrets."""

import re
from collections.abc import Sequence

from gpurun.text import quoted, shorten

LONGEST = 400
_HIDDEN = "***"
_SECRET_PARTS = {"auth", "authorization", "cookie", "credential", "credentials", "keys", "pass", "pat", "pw", "pwd"}
_SECRET_ENDINGS = ("key", "passphrase", "passwd", "password", "passwords", "secret", "secrets", "token")
_VALUE = r"""(?:\\?"[^"]*"?|'[^']*'?|(?i:token |bearer |basic )?[^\s"'&;]+)"""


def shown(words: Sequence[str]) -> str:
    safe = []
    for before, word in zip(("", *words), words[: LONGEST // 2], strict=False):
        name, equals, _ = word.partition("=")
        flagged = _is_name(before) and before.startswith("-") and _is_secret(before) and not word.startswith("--")
        if flagged or (before == "login" and len(word) >= 20) or (before in ("-u", "--user") and ":" in word):
            safe.append(_HIDDEN)
        elif equals and _is_name(name) and _is_secret(name):
            safe.append(f"{name}={_HIDDEN}")
        else:
            safe.append(quoted([redacted(word)]))
    return shorten(" ".join(safe), LONGEST)


def redacted(text: str) -> str:
    """For secrets inside one word: a shell command, JSON, a header, a URL."""
    text = text[: 4 * LONGEST]
    if text.replace(".", "").isalnum() and len(text) < 20:
        return text
    text = re.sub(r"(?<=://)(?:[^/\s:]+:\S+|[^/\s]+)(?=@)|(?<=\blogin )\w{20,}|(?<=\s-u )\S+:\S+", _HIDDEN, text)
    text = re.sub(r"(?i)(?<=\bbearer )\S+|(?<=\bbasic )[\w+/=]{12,}", _HIDDEN, text)
    text = re.sub(r"\b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA)[\w-]{16,}", _HIDDEN, text)
    pieces, at = [], 0
    for match in re.finditer(r"""(?<![\w.-])(?:(-[\w.-]+)["']?\s+(?!--)|([\w.-]+)\\?["']?\s*[=:]\s*)""", text):
        value = re.match(_VALUE, text[match.end() :]) if _is_secret(match[1] or match[2]) else None
        if value and match.start() >= at:
            pieces += [text[at : match.end()], _HIDDEN]
            at = match.end() + value.end()
    return "".join(pieces) + text[at:]


def _is_name(word: str) -> bool:
    return word.isascii() and word.replace("-", "").replace("_", "").replace(".", "").lstrip("+").isalnum()


def _is_secret(name: str) -> bool:
    """`--hf-token` and `API_KEY` are; `--tokenizer` and `--max-tokens` are not."""
    parts = name.lower().replace("_", "-").replace(".", "-").split("-")
    parts = [part.rstrip("0123456789") for part in parts]
    return any(part in _SECRET_PARTS or part.endswith(_SECRET_ENDINGS) for part in parts)
