"""Choosing the pool for a request, and applying that pool's rules."""

import math
from collections.abc import Collection, Sequence

from gpurun.driver import devices
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.settings import Policy, Pool, User
from gpurun.model.ticket import Reservation, Ticket
from gpurun.scheduler.fit import Admission, fit
from gpurun.text import did_you_mean, printable
from gpurun.units import format_duration

_NO_POOL = Pool("")  # Stands for the GPUs that are in no pool, which have no rules.


class _Membership:
    """Which GPUs are in which pool, and which of them a user with these reservations may have."""

    def __init__(self, pools: Sequence[Pool], gpus: Sequence[Gpu], reservations: Sequence[Reservation]) -> None:
        self._members = {pool: {gpu.uuid for gpu in devices.named(pool.gpus, gpus, strict=False)} for pool in pools}
        self._pooled: set[str] = set().union(*self._members.values())
        self._members[_NO_POOL] = {gpu.uuid for gpu in gpus} - self._pooled
        self._reserved = {uuid for reservation in reservations for uuid in reservation.gpus}
        self._given = {uuid for reservation in reservations if reservation.holder for uuid in reservation.gpus}

    def includes(self, pool: Pool, gpu: Gpu) -> bool:
        return gpu.uuid in self._members[pool]

    def has_reserved_gpu(self, pool: Pool) -> bool:
        return bool(self._reserved & self._members[pool])

    def for_guest(self, pool: Pool, offered: Sequence[Gpu]) -> list[Gpu]:
        """What a user may have of a pool that is closed to them: the GPUs that an administrator has reserved for them.

        The GPUs in no pool are kept too, but only if there are any of the former.
        """
        kept = [gpu for gpu in offered if gpu.uuid in self._given or not self.includes(pool, gpu)]
        return kept if any(self.includes(pool, gpu) for gpu in kept) else []

    def describe(self, pool: Pool) -> str:
        """How a message refers to the GPUs of `pool`."""
        if pool is not _NO_POOL:
            return f"pool {pool.name}"
        return "the part of this machine outside the pools" if self._pooled else "this machine"


def admit_to_pool(
    request: Request,
    candidates: Sequence[Gpu],
    gpus: Sequence[Gpu],
    policy: Policy,
    user: User,
    reservations: Sequence[Reservation],
) -> Admission:
    """Admit `request` to the first pool that can serve it. If none can, raise the refusal of the first one tried."""
    membership = _Membership(policy.pools, gpus, reservations)
    if request.pool is None:
        pools = _in_order_of_preference(policy.pools, user, membership)
    else:
        pools = _pools_named(request.pool, policy.pools)

    refusals = []
    for pool in pools:
        offered = _offered_by(pool, request, candidates, membership)
        if not offered:
            continue
        try:
            if request.devices and len(offered) < len(candidates):
                raise UsageError("--devices names GPUs of different pools, and a job stays within one.")
            if _is_open(pool, user):
                return fit(_apply_rules(pool, request), offered, membership.describe(pool))
            return _admit_guest(pool, request, offered, membership)
        except UsageError as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    raise UsageError(f"pool {request.pool} has none of the GPUs that this request allows.")


def _admit_guest(pool: Pool, request: Request, offered: Sequence[Gpu], membership: _Membership) -> Admission:
    """Admit `request` to a pool that is closed to its user. A reservation waives that, but none of the other rules."""
    reserved = membership.for_guest(pool, offered)
    if not reserved or (request.devices and len(reserved) < len(offered)):
        allowed = ", ".join(pool.allow) if pool.allow else "nobody"
        raise UsageError(f"pool {pool.name} is open only to {allowed}.\nTo see the pools: gpuctl config")
    where = f"the part of pool {pool.name} that is reserved for you"
    return fit(_apply_rules(pool, request), reserved, where)._replace(guest=True)


def guest_until(gpus: Sequence[str], ticket: Ticket, reservations: Sequence[Reservation], now: float) -> float | None:
    """When the first of the reservations ends that give a guest these GPUs, or None if there are none."""
    current = (each for each in reservations if each.id in ticket.reservations and each.start <= now)
    return min((each.end for each in current if not set(each.gpus).isdisjoint(gpus)), default=None)


def pools_holding(uuids: Collection[str], gpus: Sequence[Gpu], policy: Policy) -> list[Pool]:
    """The pools that have any of the GPUs `uuids`. `gpus` are all of the machine's."""
    return [
        pool for pool in policy.pools if any(gpu.uuid in uuids for gpu in devices.named(pool.gpus, gpus, strict=False))
    ]


def longest_time(uuids: Collection[str], gpus: Sequence[Gpu], policy: Policy) -> float:
    """The longest that the machine and their pools let a job hold these GPUs. It is infinite if there is no limit."""
    limits = [policy.max_time, *(pool.max_time for pool in pools_holding(uuids, gpus, policy))]
    return min((limit for limit in limits if limit is not None), default=math.inf)


def _pools_named(name: str, pools: Sequence[Pool]) -> list[Pool]:
    matches = [pool for pool in pools if pool.name == name]
    if not matches:
        suggestion = did_you_mean(name, (pool.name for pool in pools))
        raise UsageError(f"there is no pool {printable(name)}. {suggestion}")
    return matches


def _in_order_of_preference(pools: Sequence[Pool], user: User, membership: _Membership) -> list[Pool]:
    """The order in which to try the pools for a request that names none.

    Pools in which the user has reserved GPUs go before all others. Pools that are closed to the user are included,
    so that a refusal can say why their GPUs cannot be had.
    """
    defaults_first = sorted(pools, key=lambda pool: not pool.default)
    open_pools = [pool for pool in defaults_first if _is_open(pool, user)]
    closed_pools = [pool for pool in defaults_first if not _is_open(pool, user)]
    if any(pool.default for pool in pools):
        ordered = [*open_pools, _NO_POOL, *closed_pools]
    else:
        ordered = [_NO_POOL, *open_pools, *closed_pools]
    return sorted(ordered, key=lambda pool: not membership.has_reserved_gpu(pool))


def _offered_by(pool: Pool, request: Request, candidates: Sequence[Gpu], membership: _Membership) -> list[Gpu]:
    """The candidates that a job in `pool` may use. These include the GPUs in no pool, unless --pool was given."""
    members = [gpu for gpu in candidates if membership.includes(pool, gpu)]
    if not members or request.pool is not None:
        return members
    return [gpu for gpu in candidates if gpu in members or membership.includes(_NO_POOL, gpu)]


def _is_open(pool: Pool, user: User) -> bool:
    return pool.allow is None or user.is_among(pool.allow)


def _apply_rules(pool: Pool, request: Request) -> Request:
    """`request` with the pool's name, mode and time limit. Raises UsageError if it breaks one of the pool's rules."""
    if pool.mode is not None and pool.mode != request.mode:
        if request.mode_chosen:
            raise UsageError(
                f"pool {pool.name} takes only {pool.mode} jobs. Run with --{pool.mode}, or name another --pool."
            )
        request = request._replace(mode=pool.mode, fraction=None, memory=None)
    if pool.max_time is not None:
        if request.time is not None and request.time > pool.max_time:
            max_time = format_duration(pool.max_time)
            raise UsageError(f"pool {pool.name} allows at most {max_time}. Use -t {max_time}, or another --pool.")
        request = request._replace(time=request.time or pool.max_time)
    return request._replace(pool=pool.name or None)
