"""Making users' text safe to show, and small pieces of wording."""

from collections.abc import Iterable


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out, so it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if 0xDC80 <= ord(char) <= 0xDCFF:  # How Python carries a byte that is not UTF-8.
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def decoded(data: bytes, errors: str) -> str:
    """A text file as editors save it: UTF-8 or UTF-16, with or without a byte order mark, with any line ending."""
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = data.decode("utf-16")
    elif data[:64].count(0) > len(data[:64]) // 3:  # UTF-16 with no mark: ASCII has a zero in each pair of bytes.
        text = data.decode("utf-16-be" if data[0] == 0 else "utf-16-le")
    else:
        text = data.decode("utf-8-sig", errors)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: max(length - 3, 0)] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def ordinal(number: int) -> str:
    suffix = "th" if 10 <= number % 100 <= 20 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them."""
    import difflib

    choices = sorted(known)
    if near := difflib.get_close_matches(word, choices, n=1):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none."


def gpu_range(labels: list[str]) -> str:
    """`0-3` for a run of three or more."""
    if len(labels) > 2 and labels[0].isdecimal() and labels == [str(int(labels[0]) + at) for at in range(len(labels))]:
        return f"{labels[0]}-{labels[-1]}"
    return ",".join(labels) or "-"
