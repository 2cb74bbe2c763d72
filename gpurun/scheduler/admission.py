"""Which GPUs a request may have, and on what terms. One that can never be granted is refused here."""

from collections.abc import Sequence
from typing import NamedTuple

from gpurun.driver import devices, masks, models
from gpurun.errors import UsageError
from gpurun.model.gpu import Gpu
from gpurun.model.request import Request
from gpurun.model.settings import Policy, Pool, User
from gpurun.model.ticket import Reservation, Ticket
from gpurun.text import counted, did_you_mean, printable
from gpurun.units import format_duration, format_size


class Admission(NamedTuple):
    request: Request  # With "all" counted, and the pool's mode and time limit applied.
    gpus: list[Gpu]
    weight: float


def admit(
    request: Request,
    gpus: Sequence[Gpu],
    policy: Policy,
    user: User,
    parent: Ticket | None = None,
    reservations: Sequence[Reservation] = (),
) -> Admission:
    """`reservations` are those that the user can draw on now."""
    if request.priority > 0 and not parent and user.uid != 0 and not user.is_among(policy.high_priority):
        raise UsageError(
            "--priority high is only for those that the policy lists under high_priority.\n"
            "Leave it out, or give a --deadline."
        )
    if request.gpus == 0:
        return Admission(request, [], 0.0)
    wanted = _wanted(request, gpus, parent)
    # Inside a job or an allocation, a standing preference may name GPUs that cannot be seen from there.
    preferred = devices.named(request.prefer, gpus, strict=not (parent or request.allocation))
    request = request._replace(prefer=tuple(gpu.uuid for gpu in preferred))
    if parent:
        return _fit(request._replace(pool=None), wanted, f"job {parent.id}, which this runs inside,", parent)

    if request.allocation:  # The batch system has decided who may have what.
        return _fit(request._replace(pool=None), wanted, f"this {request.allocation.system} job", None)

    _fit(request, wanted, "this machine", None)  # If no pool could help, say that rather than one pool's rules.
    admission = _through_pools(request, wanted, gpus, policy, user, reservations)
    needed = admission.weight if admission.request.booked else admission.request.gpus or 0
    limit = policy.max_gpus_per_user
    if limit is not None and needed > max(limit, sum(len(held.gpus) for held in reservations)):
        raise UsageError(f"each user may hold {counted(limit, 'GPU')} here (max_gpus_per_user). Ask for -g {limit}.")
    return admission


def share_of(user: User, policy: Policy) -> float:
    """A user's own entry under `shares`, or else the largest among their groups', or else 1."""
    mine = [(not name.startswith("@"), share) for name, share in policy.shares if user.is_among((name,))]
    return max(mine)[1] if mine else 1.0


def _wanted(request: Request, gpus: Sequence[Gpu], parent: Ticket | None) -> list[Gpu]:
    """The devices that the caller's own choices leave."""
    left = [gpu for gpu in gpus if not gpu.partitioned]
    if not left:
        raise UsageError("every GPU here is in MIG mode and has no instance.\nAn administrator can make some.")

    exact = devices.named(request.devices, gpus)

    def narrow(allowed: Sequence[Gpu], problem: str) -> None:
        uuids = {gpu.uuid for gpu in allowed}
        outside = [gpu.label for gpu in exact if gpu.uuid not in uuids]
        kept = [gpu for gpu in left if gpu.uuid in uuids]
        if outside or not kept:
            raise UsageError((f"GPU {outside[0]} is ruled out: " if outside else "no GPU is left: ") + problem)
        left[:] = kept

    for gpu in exact:
        if gpu.partitioned:
            instances = devices.labels(other for other in left if other.index == gpu.index) or "none yet"
            raise UsageError(f"GPU {gpu.label} is in MIG mode, so it is not leased whole. Its instances: {instances}.")
    if exact:
        left[:] = [gpu for gpu in left if gpu in exact]
    if parent:
        held = [gpu for gpu in gpus if gpu.uuid in parent.gpus]
        narrow(held, f"this runs inside job {parent.id}, which has GPU {devices.labels(held) or 'none'}.")
    elif request.allocation:
        given = devices.allocated(request.allocation, gpus)
        narrow(given, f"{request.allocation.system} gave this job only GPU {devices.labels(given)}.")
    if request.mask is not None:
        shown = masks.masked(request.mask, gpus)
        effect = f"allows only GPU {devices.labels(shown)}" if shown else "hides every GPU"
        fix = "To choose among all: unset CUDA_VISIBLE_DEVICES"
        narrow(shown, f"your CUDA_VISIBLE_DEVICES={printable(request.mask)} {effect}.\n{fix}")
    if request.among:
        narrow(devices.named(request.among, gpus), f"--among allows only {printable(','.join(request.among))}.")
    if request.avoid:
        narrow([gpu for gpu in left if gpu.uuid not in request.avoid], "the sweep has dropped those that it could use.")
    if request.model is not None:
        names = ", ".join(sorted({gpu.name for gpu in left if gpu.name}))
        problem = f'no model name matches "{printable(request.model)}". There is: {names}.'
        narrow(models.of_model(request.model, gpus), problem)
    if request.min_memory is not None:
        large = [gpu for gpu in left if models.advertised_memory(gpu) >= request.min_memory]
        largest = format_size(max(gpu.capacity for gpu in left))
        narrow(large, f"--min-gpu-memory is {format_size(request.min_memory)}, and the largest has {largest}.")
    return left


def _through_pools(
    request: Request,
    wanted: list[Gpu],
    gpus: Sequence[Gpu],
    policy: Policy,
    user: User,
    reservations: Sequence[Reservation],
) -> Admission:
    """Admit to the first pool that can serve the request. GPUs in no pool go with any, unless a pool was named."""
    members = {pool: {gpu.uuid for gpu in devices.named(pool.gpus, gpus, strict=False)} for pool in policy.pools}
    reserved = {uuid for held in reservations for uuid in held.gpus}
    # What an administrator has reserved for somebody is open to them, whatever its pool.
    pooled = set().union(*members.values()).difference(*(held.gpus for held in reservations if held.holder))
    if request.pool is not None:
        pools = [pool for pool in policy.pools if pool.name == request.pool]
        if not pools:
            known = did_you_mean(request.pool, (pool.name for pool in policy.pools))
            raise UsageError(f"there is no pool {printable(request.pool)}. {known}")
    else:
        pools = sorted(policy.pools, key=lambda pool: (not _is_open(pool, user), not pool.default))
        pools.insert(sum(_is_open(pool, user) for pool in pools) if any(p.default for p in pools) else 0, Pool(""))
        pools.sort(key=lambda pool: not (members[pool] & pooled & reserved if pool.name else reserved - pooled))

    refusals = []
    for pool in pools:
        inside = [gpu for gpu in wanted if gpu.uuid in members.get(pool, ())]
        loose = [gpu for gpu in wanted if gpu.uuid not in pooled and request.pool is None]
        if not (inside if pool.name else loose):
            continue
        offered = [gpu for gpu in wanted if gpu in inside or gpu in loose]
        where = f"pool {pool.name}" if pool.name else "the part outside the pools" if pooled else "this machine"
        try:
            if request.devices and len(offered) < len(wanted):
                raise UsageError("--devices names GPUs of different pools, and a job stays within one.")
            return _fit(_on_terms_of(pool, request, user), offered, where, None)
        except UsageError as refusal:
            refusals.append(refusal)
    raise refusals[0] if refusals else UsageError(f"pool {request.pool} has none of the GPUs that this request allows.")


def _is_open(pool: Pool, user: User) -> bool:
    return pool.allow is None or user.is_among(pool.allow)


def _on_terms_of(pool: Pool, request: Request, user: User) -> Request:
    if not _is_open(pool, user):
        allowed = ", ".join(pool.allow or ()) or "nobody"
        raise UsageError(f"pool {pool.name} is open only to {allowed}.\nTo see the pools: gpuctl config")
    if pool.mode not in (None, request.mode):
        if request.mode_chosen:
            raise UsageError(
                f"pool {pool.name} takes only {pool.mode} jobs. Run with --{pool.mode}, or name another --pool."
            )
        request = request._replace(mode=pool.mode or request.mode, fraction=None, memory=None)
    if pool.max_time is not None:
        if request.time is not None and request.time > pool.max_time:
            longest = format_duration(pool.max_time)
            raise UsageError(f"pool {pool.name} allows at most {longest}. Use -t {longest}, or another --pool.")
        request = request._replace(time=request.time or pool.max_time)
    return request._replace(pool=pool.name or None)


def _fit(request: Request, offered: list[Gpu], where: str, parent: Ticket | None) -> Admission:
    def limit(gpu: Gpu) -> int:
        return (parent.request.booking(gpu.capacity) if parent else None) or gpu.capacity

    # An unreadable GPU has no known size, and may come back.
    large = [gpu for gpu in offered if not gpu.capacity or (request.booking(gpu.capacity) or 0) <= limit(gpu)]
    if not large or (request.devices and len(large) < len(offered)):
        most = format_size(max(limit(gpu) for gpu in offered if gpu not in large))
        raise UsageError(f"the booking is too large: {where} has at most {most} on a GPU. Book less.")
    whole = [gpu for gpu in large if gpu.instance is None]
    count = len(large) if request.devices else request.gpus
    if request.devices and request.gpus not in (None, count):
        raise UsageError(f"--devices names {counted(len(large), 'GPU')}. To have {request.gpus} of them, use --among.")
    if count is None:
        count = sum(gpu.fault is None for gpu in whole) or len(whole) or 1
    # Nobody who asks for "a GPU" expects a slice of one while there are whole ones.
    listed = request.among or request.mask is not None or request.pool or request.allocation
    choices = whole if count > 1 or (whole and not listed) else large
    if len(choices) < count:
        if len(large) >= count:
            raise UsageError("a job can have only one MIG instance, as a CUDA process uses only one. Ask for -g 1.")
        narrowed = request.among or request.model or request.min_memory or len(large) < len(offered)
        because = " within your CUDA_VISIBLE_DEVICES" if request.mask is not None else " that fit" if narrowed else ""
        raise UsageError(
            f"{count} GPUs can never be granted: {where} has {len(choices)}{because}.\n"
            f"Ask for -g {max(len(choices), 1)}, or -g all."
        )
    capacity = max(gpu.capacity for gpu in choices) or 1
    part = min((request.booking(capacity) or capacity) / capacity, 1.0)
    return Admission(request._replace(gpus=count), choices, count * part)
