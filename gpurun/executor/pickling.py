"""What passes between an executor and a call's process: the call one way, and its outcome the other."""

import io
import marshal
import pickle
import traceback
from collections.abc import Callable
from types import CodeType
from typing import IO, Any, NamedTuple

import cloudpickle

from gpurun.executor.errors import CallFailed, RemoteTraceback


class PickledCall(NamedTuple):
    """A function and its arguments. They are separate so that many calls can share the bytes of one function."""

    function: bytes
    arguments: bytes  # This may refer to objects in `function`, so it can be loaded only after that.


class Outcome(NamedTuple):
    """How a call ended. It holds only text and bytes, so it can be read even if the value in it cannot."""

    value: bytes | None  # The pickled result or exception. None if there is only the `description`.
    raised: bool = False
    description: str = ""  # What went wrong, worded to follow the call's name.
    traceback: str = ""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, except that code keeps its file's name, which tracebacks and `inspect.getsource` need."""

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # Both processes run the same Python, so they agree on marshal's format.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def dump_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> PickledCall:
    """One pickler writes both parts, so that a function and its arguments still share their global variables."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(function)
    split = buffer.tell()
    pickler.dump((args, kwargs))
    data = buffer.getvalue()
    return PickledCall(data[:split], data[split:])


def load_call(file: IO[bytes]) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Read the two parts of a PickledCall. This imports the modules that they use."""
    unpickler = pickle.Unpickler(file)
    function = unpickler.load()
    args, kwargs = unpickler.load()
    return function, args, kwargs


def returned(result: object) -> Outcome:
    try:
        return Outcome(_dumps(result))
    except Exception as error:
        description = f"returned a value that cannot be pickled: {_summary(error)}.\nReturn plain data, or a file name."
        return Outcome(None, True, description, _traceback(error))


def raised(error: BaseException) -> Outcome:
    if isinstance(error, SystemExit):  # Raising it in the caller would end that program without a word.
        return Outcome(None, True, f"called sys.exit({error.code!r}).", _traceback(error))
    description = f"raised an exception that cannot be passed back: {_summary(error)}."
    try:
        value = _dumps(error)
    except Exception:
        value = None
    return Outcome(value, True, description, _traceback(error))


def result_of(outcome: Outcome, name: str) -> Any:
    """The value of an outcome that is not `raised`. Raises CallFailed if it cannot be unpickled."""
    assert outcome.value is not None
    try:
        return pickle.loads(outcome.value)
    except Exception as error:
        raise CallFailed(
            f"{name} returned a value that cannot be unpickled here: {_summary(error)}.\n"
            "Return plain data that is not on a GPU, or a file name."
        ) from error


def exception_of(outcome: Outcome, name: str) -> BaseException:
    """The exception of a `raised` outcome, with the traceback from the call's process as its cause."""
    error: BaseException
    try:
        error = pickle.loads(outcome.value or b"")
    except Exception:  # There is none, or its class cannot be made again from its `args`.
        error = CallFailed(f"{name} {outcome.description}")
    # A frozen dataclass refuses an ordinary assignment.
    object.__setattr__(error, "__cause__", RemoteTraceback(f"in {name}:\n{outcome.traceback}"))
    return error


def _dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip().rstrip(".")


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
