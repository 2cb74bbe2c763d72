"""Deferring modules that our libraries import but do not use, so that a launch does not pay for them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def deferring(name: str, *functions: str) -> Iterator[None]:
    """Within the block, importing `name` gives a substitute that loads the real module when it is first used.

    `functions` can also be imported with `from name import ...`. They load the module when they are called.
    """

    def real(attribute: str) -> Any:
        if attribute.startswith("__"):  # The import system looks for these.
            raise AttributeError(attribute)
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]
        return getattr(__import__(name, fromlist=[attribute]), attribute)

    stand_in = ModuleType(name)
    vars(stand_in).update({each: lambda *given, each=each: real(each)(*given) for each in functions}, __getattr__=real)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]
