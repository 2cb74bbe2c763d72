"""Seeded mutation of good inputs. FUZZ_ROUNDS multiplies the number of tries, and FUZZ_SEED picks others."""

import copy
import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1))
_PIECES = [
    *"0123456789.,-:/=%\"'\\[]{}#@ \t\r\n\0eE+_",
    *("\ufeff", "\x1b[2J", "\udcff", "²", "٣", "é", "9" * 30, "9" * 5000, "1e999", "nan", "-1", "GPU-", "MIG-", "all"),
]
_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 7, 10**6, 2**31, 2**62, -(2**62), 2**64, 0.5, -0.5, 1e-300, 1e18, 1e300),
    *(
        float("nan"),
        float("inf"),
        "",
        "0",
        "shared",
        "exclusive",
        "running",
        "²",
        "\0",
        "\x1b[2J",
        "\ud800",
        "x" * 9000,
    ),
    *([], [0], [1, 0], [1, 3], [[]], [""], ["0"], ["0-999"], ["\0"], [[1, 2]], {}, {"x": 1}),
]


def dice():
    return random.Random(int(os.environ.get("FUZZ_SEED", 1)))


def texts(samples, count):
    roll = dice()
    for _ in range(count * ROUNDS):
        text = roll.choice(samples)
        for _ in range(roll.randint(1, 3)):
            start = roll.randint(0, len(text))
            end = min(start + roll.choice((0, 0, 1, 1, 3, 20)), len(text))
            other = roll.choice(samples)[roll.randint(0, 9) :][:12]
            text = text[:start] + roll.choice(("", text[start:end] * 2, other, *roll.sample(_PIECES, 3))) + text[end:]
        yield text


def documents(samples, count):
    """JSON objects with a few values replaced, mostly by ones of the same type, since those get furthest."""
    roll = dice()
    for _ in range(count * ROUNDS):
        document = copy.deepcopy(roll.choice(samples))
        for _ in range(roll.randint(1, 3)):
            holder, key = roll.choice(list(_places(document)))
            alike = [value for value in _VALUES if type(value) is type(holder[key])]
            holder[key] = copy.deepcopy(
                roll.choice(alike if holder[key] is not None and roll.random() < 0.8 else _VALUES)
            )
        yield document


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def spelled_out(value):
    """As JSON with every field, so that those at their defaults get mutated too."""
    if hasattr(value, "_asdict"):
        return {name: spelled_out(item) for name, item in value._asdict().items()}
    return [spelled_out(item) for item in value] if isinstance(value, tuple) else value
