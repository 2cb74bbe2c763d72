"""Which of the [limits] tables apply to a user."""

import math
from collections.abc import Sequence

from gpurun.model.settings import Limits, LimitsTable, Policy, User
from gpurun.model.ticket import Ticket


def of_user(user: User, policy: Policy) -> Limits | None:
    """The user's limits, or None if no table applies.

    Each key comes from the user's own table, or else from the most generous group that sets it, or else from [policy].
    """
    tables = [table for table in policy.limits if user.is_among((table.name,))]
    if not tables:
        return None
    deciding = {key: _deciding(key, tables) for table in tables for key in table.values}
    limits = _of_policy(policy)._replace(**{key: table.values[key] for key, table in deciding.items()})
    return limits if limits.group_max_gpus is None else limits._replace(group=deciding["group_max_gpus"].name)


def of_ticket(ticket: Ticket, policy: Policy) -> Limits:
    """The limits that its keeper has found for a job, or else those of every user."""
    return ticket.limits or _of_policy(policy)


def _of_policy(policy: Policy) -> Limits:
    return Limits(max_gpus=policy.max_gpus_per_user, max_jobs=policy.max_jobs_per_user)


def _deciding(key: str, tables: Sequence[LimitsTable]) -> LimitsTable:
    def rank(table: LimitsTable) -> tuple[bool, float]:
        value = table.values[key]
        return not table.name.startswith("@"), math.inf if value is None else value

    return max((table for table in tables if key in table.values), key=rank)
