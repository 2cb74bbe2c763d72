"""Admission: which GPUs a request may have, and on what terms. A request that can never be granted is refused here."""

from collections.abc import Iterator, Sequence

from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.settings import Limits, Policy, User
from gpurun.model.ticket import Reservation, Ticket
from gpurun.scheduler import charges
from gpurun.scheduler.filters import candidate_gpus
from gpurun.scheduler.fit import Admission, fit
from gpurun.scheduler.pools import admit_to_pool
from gpurun.scheduler.quotas import ROUNDING
from gpurun.text import counted
from gpurun.units import format_duration

_BYTE_ROUNDING = 1e-6  # A booking is rounded down to whole bytes, so 1/8 can weigh a little less than an eighth.


def admit(
    request: Request,
    gpus: Sequence[Gpu],
    policy: Policy,
    user: User,
    parent: Ticket | None = None,
    reservations: Sequence[Reservation] = (),
    limits: Limits | None = None,
) -> Admission:
    """The terms on which `request` joins the queue. Raises UsageError if it can never be granted.

    `parent` is the job that the request is nested in. `reservations` are those that the user can use now, and `limits`
    are the user's from the [limits] tables.
    """
    if not parent:
        _check_priority(request, policy, user)
    if request.gpus == 0:
        return Admission(request, [], 0.0)
    candidates = candidate_gpus(request, gpus, parent)
    # A default for --prefer may name GPUs that cannot be seen from inside a job or an allocation.
    preferred = devices.named(request.prefer, gpus, strict=not (parent or request.allocation))
    request = request._replace(prefer=tuple(gpu.uuid for gpu in preferred))
    if parent:
        return fit(request._replace(pool=None), candidates, f"job {parent.id}, which this runs inside,", parent)
    if request.allocation:  # The batch system has decided who may have what, so pools and quotas do not apply.
        return fit(request._replace(pool=None), candidates, f"this {request.allocation.system} job")
    if request.drained:
        return fit(request._replace(pool=None), candidates, "the drained part of this machine")

    # If the whole machine is too small, the refusal should say so, rather than cite the rules of one pool.
    fit(request, candidates, "this machine")
    longest = _longest_time(request, policy, limits)
    if request.time is not None and longest is not None:
        request = request._replace(time=min(request.time, longest))
    admission = admit_to_pool(request, candidates, gpus, policy, user, reservations)
    for limit, quota in _gpu_quotas(policy, limits):
        _check_quota(admission, policy, reservations, limit, quota)
    request = admission.request
    if longest is not None:
        request = request._replace(time=min(request.time or longest, longest))
    weight = max(admission.weight, (request.gpus or 0) * charges.floor(policy))
    return admission._replace(request=request, weight=weight)


def may_jump(user: User, policy: Policy) -> bool:
    """Whether this user's deadlines may reorder the queue."""
    return policy.deadlines is None or user.uid == 0 or user.is_among(policy.deadlines)


def share_of(user: User, policy: Policy) -> float:
    """The user's own entry under `shares`, or else the largest among their groups' entries, or else 1."""
    matching = [(name, share) for name, share in policy.shares if user.is_among((name,))]
    personal = [share for name, share in matching if not name.startswith("@")]
    if personal:
        return max(personal)
    return max((share for _, share in matching), default=1.0)


def _check_priority(request: Request, policy: Policy, user: User) -> None:
    if request.priority > 0 and user.uid != 0 and not user.is_among(policy.high_priority):
        fix = "Leave it out, or give a --deadline." if may_jump(user, policy) else "Leave it out."
        raise UsageError(f"--priority high is only for the users that the policy lists under high_priority.\n{fix}")


def max_time(policy: Policy, limits: Limits | None) -> tuple[float, str] | None:
    """The shorter of the machine's and the user's `max_time`, with a sentence that states it. None if both are off."""
    both = ((policy.max_time, "max_time"), ((limits or Limits()).max_time, "max_time under [limits]"))
    stated = [(time, f"a job may run for at most {format_duration(time)} here ({key})") for time, key in both if time]
    return min(stated, default=None)


def _longest_time(request: Request, policy: Policy, limits: Limits | None) -> float | None:
    """The longest time limit that the request may have. Raises UsageError if its own -t is longer."""
    found = max_time(policy, limits)
    if found is None:
        return None
    longest, rule = found
    if request.time is not None and request.time > longest and not request.time_is_default:
        raise UsageError(f"{rule}. Use -t {format_duration(longest)}.")
    return longest


def _gpu_quotas(policy: Policy, limits: Limits | None) -> Iterator[tuple[int, str]]:
    """Each limit on the user's GPUs, with a sentence that states it."""
    if limits is None:
        if limit := policy.max_gpus_per_user:
            yield limit, f"each user may hold {counted(limit, 'GPU')} here (max_gpus_per_user)"
        return
    if limit := limits.max_gpus:
        yield limit, f"you may hold {counted(limit, 'GPU')} here (max_gpus)"
    if limit := limits.group_max_gpus:
        yield limit, f"{limits.group} together may hold {counted(limit, 'GPU')} here (group_max_gpus)"


def _check_quota(
    admission: Admission, policy: Policy, reservations: Sequence[Reservation], limit: int, quota: str
) -> None:
    """Refuse a request that exceeds a quota on its own, unless its user has reserved enough GPUs for it."""
    count = admission.request.gpus or 0
    reserved = sum(len(reservation.gpus) for reservation in reservations if reservation.is_personal)
    allowed, booked = max(limit, reserved) + ROUNDING, admission.request.booked
    each = admission.weight / count if booked else 1.0
    if count * each > allowed:
        raise UsageError(f"{quota}. Ask for -g {limit if each < charges.floor(policy) else int(allowed / each)}.")
    # A tiny booking must not be a way to keep more GPUs from exclusive jobs than the quota allows.
    if count > allowed and each + _BYTE_ROUNDING < charges.floor(policy):
        raise UsageError(f"{quota}, and a booking this small cannot be spread over more. Ask for -g {limit}.")
