"""Collecting the warnings of a plan and of its last pass."""

from collections.abc import Iterable
from dataclasses import dataclass

from recordmill.transforms.accounting.counts import Counts


@dataclass(frozen=True)
class PlanWarning:
    message: str


def warnings_that_hold(warnings: Iterable[PlanWarning], counts: Counts) -> list[str]:
    """Return the plan's warnings, and those that arose during the last pass."""
    tallied = {f"{before}{number:,}{after}" for (before, after), number in counts.tallies.items() if number}
    return [each.message for each in warnings] + sorted(counts.warnings | tallied)
