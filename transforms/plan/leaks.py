"""Collecting the warnings of a plan and of its last pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from recordmill.transforms.accounting.counts import Counts


@dataclass(frozen=True)
class PlanWarning:
    message: str


def warnings_that_hold(warnings: Iterable[PlanWarning], counts: Counts) -> list[str]:
    """Return the plan's warnings, and those that arose during the last pass."""
    tallied = {f"{before}{number:,}{after}" for (before, after), number in counts.tallies.items() if number}
    return [each.message for each in warnings] + sorted(counts.warnings | tallied) + list(_differing_types(counts))


def _differing_types(counts: Counts) -> Iterator[str]:
    for name, pairs in groupby(sorted(counts.own_types), key=lambda pair: pair[0]):
        first, *others = (kind for _, kind in pairs)
        if others:
            yield (
                f"{name} holds {first} in some of the input and {' or '.join(others)} elsewhere, and the steps see "
                "each as it is; the source's `types` can give a column one type"
            )
