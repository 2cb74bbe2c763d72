"""Shortening the names of jobs so that they can still be told apart."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

from rich.cells import cell_len

from gpurun.text import printable

_MARK = "…"
_MAX_LENGTH = 500  # Any user can write a ticket.
_PIECE = re.compile(r"[\W_]*(?:\d+(?:\.\d+)*|[^\W\d_]+)|[\W_]+")  # A word or a number, with what comes before it.
_Key = tuple[str, str]


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Each name, made safe to print, in at most `width` columns. What most of the names share is left out first."""
    return _shortened(frozenset(names), max(width, 2))


@lru_cache(maxsize=8)  # `gpuctl top` asks again at every update.
def _shortened(names: frozenset[str], width: int) -> dict[str, str]:
    keys = {name: _keys(printable(name)[:_MAX_LENGTH]) for name in names}
    counts = Counter(key for each in keys.values() for key in set(each))
    return {
        name: _fit([piece for _, piece in each], [counts[key] for key in each], width) for name, each in keys.items()
    }


def _keys(name: str) -> list[_Key]:
    """The pieces of a name. A number is paired with the piece before it, since that says what it is the value of."""
    pieces = _PIECE.findall(name)
    return [
        (before if piece[-1].isdigit() else "", piece) for before, piece in zip(["", *pieces], pieces, strict=False)
    ]


def _fit(pieces: list[str], counts: list[int], width: int) -> str:
    """Drop pieces until the rest fit. `counts` says how many names have each."""
    widths, kept = list(map(cell_len, pieces)), [True] * len(pieces)
    length = sum(widths)
    if length <= width:
        return "".join(pieces)
    for position in _least_telling_first(counts)[:-1]:
        gaps_beside = kept[max(position - 1, 0) : position + 2].count(False)
        kept[position] = False
        length += 1 - gaps_beside - widths[position]  # Each gap has one mark.
        if length <= width:
            break
    text = ""
    for position, piece in enumerate(pieces):
        if kept[position]:
            text += piece
        elif position == 0 or kept[position - 1]:
            text += _MARK
    return _without_middle(text, width)


def _least_telling_first(counts: list[int]) -> list[int]:
    """The positions of the commonest pieces first. Of those, the start and the words before a rarer piece go last."""
    order = []
    later: list[int] = []  # The positions of ever rarer pieces after the current one, with the nearest at the end.
    for position in reversed(range(len(counts))):
        while later and counts[later[-1]] >= counts[position]:
            later.pop()
        distance = min(position + 1, 2 * (later[-1] - position) - 1) if later else position + 1
        order.append((counts[position], distance, position))
        later.append(position)
    return [position for *_, position in sorted(order, reverse=True)]


def _without_middle(text: str, width: int) -> str:
    if cell_len(text) <= width:
        return text
    half = width // 2
    while half and cell_len(text[:half] + text[-half:]) >= width:
        half -= 1
    return text[:half] + _MARK + text[len(text) - half :]
