"""What keeps jobs within the memory that they have booked."""

from gpurun.model.gpu import Gpu
from gpurun.model.settings import END, HARD_LIMIT, WARN, Policy
from gpurun.model.ticket import Ticket
from gpurun.text import gpu_range

WORDS = {
    HARD_LIMIT: "are hard limits, which the driver enforces (experimental)",
    END: "are not hard limits, but a job that stays over its booking is ended",
    WARN: "are not hard limits, and a job that is over its booking is only warned",
}


def rule_on(gpu: Gpu, policy: Policy, *, enforced: bool) -> str:
    return HARD_LIMIT if enforced and gpu.can_limit else policy.over_booking


def rule_for(ticket: Ticket, policy: Policy) -> str | None:
    """None for a job that has booked nothing, or has yet to start."""
    if not ticket.request.booked or not ticket.labels:
        return None
    return HARD_LIMIT if ticket.memory_limits else policy.over_booking


def sentences(rules: dict[str, str]) -> list[str]:
    """What is in force, given the rule of each GPU by its label."""
    labels = {rule: [label for label in rules if rules[label] == rule] for rule in rules.values()}
    if len(labels) == 1:
        return [f"bookings {WORDS[rule]}" for rule in labels]
    return [f"bookings on GPU {gpu_range(labels[rule])} {WORDS[rule]}" for rule in labels]
