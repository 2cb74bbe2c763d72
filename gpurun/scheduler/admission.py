"""Admission: which GPUs a request may have, and on what terms. A request that can never be granted is refused here."""

from collections.abc import Sequence

from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.settings import Policy, User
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
) -> Admission:
    """The terms on which `request` joins the queue. Raises UsageError if it can never be granted.

    `parent` is the job that the request is nested in. `reservations` are those that the user can use now.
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

    # If the whole machine is too small, the refusal should say so, rather than cite the rules of one pool.
    fit(request, candidates, "this machine")
    _check_time(request, policy)
    admission = admit_to_pool(request, candidates, gpus, policy, user, reservations)
    _check_quota(admission, policy, reservations)
    request = admission.request
    if policy.max_time is not None:
        request = request._replace(time=min(request.time or policy.max_time, policy.max_time))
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


def _check_time(request: Request, policy: Policy) -> None:
    if policy.max_time is not None and request.time is not None and request.time > policy.max_time:
        longest = format_duration(policy.max_time)
        raise UsageError(f"a job may run for at most {longest} here (max_time). Use -t {longest}.")


def _check_quota(admission: Admission, policy: Policy, reservations: Sequence[Reservation]) -> None:
    """Refuse a request that exceeds the user's quota on its own, unless they have reserved enough GPUs for it."""
    limit = policy.max_gpus_per_user
    if limit is None:
        return
    count = admission.request.gpus or 0
    reserved = sum(len(reservation.gpus) for reservation in reservations if reservation.is_personal)
    allowed, booked = max(limit, reserved) + ROUNDING, admission.request.booked
    quota = f"each user may hold {counted(limit, 'GPU')} here (max_gpus_per_user)"
    each = admission.weight / count if booked else 1.0
    if count * each > allowed:
        raise UsageError(f"{quota}. Ask for -g {limit if each < charges.floor(policy) else int(allowed / each)}.")
    # A tiny booking must not be a way to keep more GPUs from exclusive jobs than the quota allows.
    if count > allowed and each + _BYTE_ROUNDING < charges.floor(policy):
        raise UsageError(f"{quota}, and a booking this small cannot be spread over more. Ask for -g {limit}.")
