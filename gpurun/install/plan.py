"""A list of changes to the machine, which is shown to the administrator before it is carried out."""

from collections.abc import Callable
from typing import NamedTuple

from gpurun import log
from gpurun.errors import GpurunError
from gpurun.install.transaction import Transaction, transaction


class Step(NamedTuple):
    """One change, and the line that describes it."""

    description: str
    apply: Callable[[Transaction], object]


class Plan(NamedTuple):
    """All that one install or uninstall will do."""

    steps: list[Step]
    warnings: list[str]
    subject: str  # What is installed or removed, such as "gpurun 0.2.0 in enforced mode, without the guard".
    clean_up: Callable[[], None]  # Deletes what is no longer needed. This cannot be undone, and may fail harmlessly.

    def carry_out(self, record: Callable[[], None]) -> None:
        """Apply all the steps, or none if one fails. Then call `record`, and clean up."""
        with transaction() as changes:
            for step in self.steps:
                step.apply(changes)
        with log.on_failure("cannot add to the audit trail", GpurunError):
            record()
        with log.on_failure("cannot delete files that are no longer needed", OSError, GpurunError):
            self.clean_up()
