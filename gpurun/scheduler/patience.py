"""Whether a claim is worth the GPUs that it keeps idle.

Two limits apply. A claim for several GPUs is made only if the waiting that it is expected to cause is within its
*allowance*. Once made, it may keep a GPU idle only for its *patience*. Both grow, so a waiter cannot starve.
"""

import math

from gpurun.model.settings import Policy
from gpurun.model.ticket import Claim
from gpurun.scheduler.gpu_state import UNKNOWN, Occupant

_PATIENCE_GROWTH = 4.0  # After each rest, a claim may leave a GPU idle this many times longer.
_MAX_DOUBLING_PERIOD = 24 * 3600.0  # The allowance of a waiter that is passed over doubles at least this often.
_MAX_DOUBLINGS = 60


def patience(claim: Claim, policy: Policy) -> float:
    """How long `claim` may keep a whole GPU idle."""
    return policy.drain_patience * math.pow(_PATIENCE_GROWTH, claim.rests)


def rests_at(claim: Claim, policy: Policy) -> float:
    """When `claim` will have left a GPU idle for too long, and must rest."""
    return UNKNOWN if claim.idle_since is None else claim.idle_since + patience(claim, policy)


def allowance(claim: Claim, count: int, policy: Policy, now: float) -> float:
    """The seconds of waiting, summed over the jobs that it holds back, that a claim for `count` GPUs may cause."""
    period = min(_MAX_DOUBLING_PERIOD, 2 * policy.max_wait)
    passed_for = 0.0 if claim.passed_since is None else now - claim.passed_since
    doublings = min(passed_for / period, _MAX_DOUBLINGS) if period else _MAX_DOUBLINGS
    return count * patience(claim, policy) * math.pow(2, doublings)


def expected_remaining(occupant: Occupant, now: float) -> float:
    """How much longer a job will probably run: as long again as it has run so far, but not past its time limit.

    Run times differ by orders of magnitude and limits are mostly far too long, so age is the better guide.
    """
    return min(now - occupant.started, occupant.end - now)


def is_far(moment: float, policy: Policy, now: float) -> bool:
    """Whether `moment` is unknown, or too far off to be worth waiting for whatever that costs."""
    return moment > now + policy.drain_patience
