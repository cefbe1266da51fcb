"""Some steps are quicker side by side, as SQL steps that share a query are. Here they are moved together."""

from collections.abc import Sequence
from itertools import groupby

from recordmill.transforms.steps.base.step import RowEffect, Step

_WORTH_MOVING = 3
"""Steps keep their written order unless moving them saves this many queries."""


def with_like_steps_together(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Put the steps that work with their neighbours side by side, as far as the columns that they use allow."""
    if any(step.opaque for step in steps):
        return tuple(steps)
    rounds: list[int] = []
    written: dict[str, int] = {}
    read: dict[str, int] = {}
    for step in steps:
        reads = {name.casefold() for use in step.reads for name in use.names}
        writes = {name.casefold() for name in step.writes}
        earliest = max([written.get(name, 0) for name in reads | writes] + [read.get(name, 0) for name in writes] + [0])
        # Odd rounds are for those steps, and even ones for the others.
        rounds.append(earliest + (earliest % 2 != step.works_with_neighbours))
        written.update(dict.fromkeys(writes, rounds[-1]))
        read.update({name: max(read.get(name, 0), rounds[-1]) for name in reads})
    return tuple(step for _, step in sorted(zip(rounds, steps, strict=True), key=lambda pair: pair[0]))


def in_quick_order(steps: Sequence[Step]) -> list[Step]:
    """Move together the steps of a build that any reject fails, so that no published result can show their order.

    Only fitted steps and SQL steps move, and never past any other step or one that drops rows.
    """
    if any(step.opaque for step in steps):
        return list(steps)
    ordered: list[Step] = []
    for may_move, run in groupby(steps, _may_move):
        written = list(run)
        moved = with_like_steps_together(written) if may_move else written
        ordered += moved if _count_runs(moved) + _WORTH_MOVING <= _count_runs(written) else written
    return ordered


def _may_move(step: Step) -> bool:
    is_simple = step.fitted_column is not None or (step.works_with_neighbours and step.writes)
    return bool(is_simple) and step.effect is RowEffect.SAME


def _count_runs(steps: Sequence[Step]) -> int:
    return sum(together for together, _ in groupby(steps, lambda step: step.works_with_neighbours))
