"""What root checks before it acts on a request, which any program may have written."""

from gpurun import codec
from gpurun.errors import UsageError
from gpurun.host import processes, system
from gpurun.host.processes import ProcessHandle
from gpurun.host.users import Caller
from gpurun.model import signals
from gpurun.model import ticket as causes
from gpurun.model.listing import Listing, Outcome
from gpurun.model.request import EXCLUSIVE, PRIORITIES, SHARED, Request, ReservationOptions
from gpurun.protocol.messages import LeaseRequest

_MAX_WORDS = 256
_MAX_WORD_LENGTH = 256
_MAX_STORED_SIZE = 16 << 10
_MAX_TEXT_LENGTH = 1000
_MAX_TIME = 2**33
_CAUSES = ("", causes.EXITED, causes.LEFT, causes.WAIT_TIMEOUT, causes.DEPENDENCY, causes.CANCELLED, causes.LOST)
_MAX_DURATION = 100 * 365 * 86400.0


def own_process(caller: Caller, pid: int) -> ProcessHandle:
    """A handle of a process whose uids are all the caller's.

    The handle is opened first, so that the check cannot be about a later process with the same pid.
    """
    process = ProcessHandle(pid) if 0 < pid < 2**31 else None
    uids = processes.uids(pid) if process else ()
    exists = process is not None and process.fd is not None and process.alive
    if process and exists and set(uids) == {caller.uid}:
        return process
    if process:
        process.close()
    if not exists:
        raise UsageError(f"there is no process {pid}.")
    raise UsageError(f"process {pid} is not yours, so you cannot take a lease for it.")


def validated(asked: LeaseRequest, fenced: bool) -> LeaseRequest:
    """The request, with the present as its time of arrival, so that a client cannot claim an earlier place."""
    check_request(asked.request)
    _require(_are_words(asked.outer_uuids) and 0 <= asked.program < 2**31, "outer job")
    _require(0 <= asked.dispatcher < 2**31, "dispatcher")
    return asked._replace(arrived=system.now(), fenced=fenced)


def check_request(request: Request) -> None:
    """Raise UsageError for a value that is out of range. With gpurun's own options, only a very long list can be."""
    _check_resources(request)
    _require(len(codec.dumps(request)) <= _MAX_STORED_SIZE, "size")  # Every other keeper must read it.
    _check_timing(request)
    _require(request.ids in (None, "index", "uuid"), "form of mask")


def check_listing(listing: Listing) -> None:
    check_request(listing.request)
    _require(0 <= listing.id < 10**9 and _are_words((listing.spool, listing.held or "")), "id")
    _require(all(0 <= (time or 0) < _MAX_TIME for time in (listing.submitted, listing.begins, listing.started)), "time")
    _require(len(listing.reason) <= _MAX_TEXT_LENGTH, "reason")


def check_outcome(outcome: Outcome) -> None:
    _require(outcome.cause in _CAUSES and abs(outcome.status or 0) < 256, "outcome")
    _require(len(outcome.detail) <= _MAX_TEXT_LENGTH, "outcome")


def check_reason(reason: str) -> None:
    _require(len(reason) <= _MAX_WORD_LENGTH, "reason")


def check_reservation(request: Request, options: ReservationOptions) -> None:
    check_request(request)
    check_reason(options.reason)
    _require(request.time is not None and request.gpus != 0, "length or number of GPUs")
    _require(len(options.holder or "") <= _MAX_WORD_LENGTH, "holder")
    _require(all(0 <= (time or 0) < _MAX_TIME for time in (options.at, options.until)), "time")
    _require(options.every is None or is_period(options.every), "period")


def _check_resources(request: Request) -> None:
    fraction, allocation = request.fraction, request.allocation
    _require(request.gpus is None or 0 <= request.gpus < 10**6, "number of GPUs")
    _require(request.gpus == 0 or not request.no_gpu, "number of GPUs")
    _require(request.saved_memory is None, "memory")
    # An exclusive job with a booking would be charged for only a part of a GPU that it has alone.
    _require(request.mode == SHARED or (request.mode == EXCLUSIVE and not request.booked), "mode")
    _require(fraction is None or (0 < fraction[0] <= fraction[1] and request.memory is None), "fraction")
    _require((request.memory is None or request.memory > 0) and (request.min_memory or 0) >= 0, "memory")
    _require(all(map(_are_words, (request.devices, request.among, request.prefer, request.avoid))), "list of GPUs")
    _require(allocation is None or _are_words((allocation.system, *allocation.gpus)), "allocation")


def _check_timing(request: Request) -> None:
    _require(request.time is None or is_period(request.time), "time limit")
    _require(0 <= (request.wait_timeout or 0) <= _MAX_DURATION, "timeout")
    _require(request.deadline is None or (request.time is not None and abs(request.deadline) < 1e12), "deadline")
    _require(request.priority in PRIORITIES.values(), "priority")
    _require(request.signal in (None, *signals.NAMES) and 0 <= request.signal_lead <= _MAX_DURATION, "signal")
    _require(abs(request.begin or 0) < 1e12 and abs(request.submitted or 0) < 1e12, "time")
    for job_ids in (request.after, request.after_any):
        _require(len(job_ids) <= 1000 and all(0 <= job_id < 10**9 for job_id in job_ids), "list of jobs")


def is_period(seconds: float) -> bool:
    return 0 < seconds <= _MAX_DURATION


def _are_words(words: tuple[str, ...]) -> bool:
    return len(words) <= _MAX_WORDS and all(len(word) <= _MAX_WORD_LENGTH and word.isprintable() for word in words)


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise UsageError(f"the request's {what} is out of range.\nShorten it, or leave it out.")
