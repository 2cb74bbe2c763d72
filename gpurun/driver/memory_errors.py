"""Recognising, in the end of a job's output, that it has run out of GPU memory."""

import re

from gpurun.model.failure import GPU_MEMORY, Failure

_MAX_LINES = 200  # A launcher's own report follows the traceback of the worker that failed.
_LAST_LINES = 10
_MAX_SIZE = 1 << 50
_MESSAGE = "|".join(
    (
        r"CUDA (?:error|failure)?:? ?out of memory",  # PyTorch, llama.cpp.
        r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED",
        r"cu(?:da)?Malloc\w* failed: out of memory",
        r"resource.exhausted: out of memory",  # JAX.
        r"OOM when allocating tensor|ResourceExhaustedError.{0,200}failed to allocate memory",  # TensorFlow.
        r"Out of memory allocating [0-9,]+ bytes",  # CuPy.
    )
)
_LAUNCHER_ERROR = r"ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError|exits with return code"
# Python writes one of these before the traceback of an error that may follow from the one before.
_RELATED_ERROR = (
    r"During handling of the above|The above exception was the direct cause|Exception (?:ignored|in thread)"
)
_SIZE = r"([0-9][0-9,]{0,24}(?:\.[0-9]{1,9})?) ?([KMGT]iB|bytes)"
_REQUESTED = rf"(?:to allocate|allocating) {_SIZE}"
# The first includes the CUDA context. The others are what a framework's allocator has.
_IN_USE = (
    rf"this process has {_SIZE}",
    rf"{_SIZE} (?:reserved in total|is allocated) by PyTorch",
    rf"allocated so far: {_SIZE}",
)


def find(output: str) -> Failure | None:
    """The failure that `output` ends with, if it is a lack of GPU memory.

    Programs also print such errors and go on, as when they search for a batch size. So the message counts only as an
    exception's own line or among the last lines, and only if no other error has followed it.
    """
    lines = output.rstrip().split("\n")[-_MAX_LINES:]
    for number, line in reversed(list(enumerate(lines))):
        if match := re.search(_MESSAGE, line, re.IGNORECASE):
            later = lines[number + 1 :]
            is_exception = re.search(r"[a-z](?:Error|Exception): ", line[: match.end()])
            if (is_exception or len(later) < _LAST_LINES) and not _has_other_error("\n".join(later)):
                in_use = next(filter(None, (_size(pattern, line) for pattern in _IN_USE)), None)
                return Failure(GPU_MEMORY, _size(_REQUESTED, line), in_use)
    return None


def _has_other_error(later_output: str) -> bool:
    if re.search(_LAUNCHER_ERROR, later_output):  # The other workers fail too, each with a traceback.
        return False
    return later_output.count("Traceback (most recent call last)") > len(re.findall(_RELATED_ERROR, later_output))


def _size(pattern: str, line: str) -> int | None:
    match = re.search(pattern, line)
    if match is None:
        return None
    size = int(float(match[1].replace(",", "")) * 1024 ** "bKMGT".index(match[2][0]))
    return min(size, _MAX_SIZE)
