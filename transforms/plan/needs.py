"""Which steps, and which columns of the sources, do some columns come from? That is worked out backwards here."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from recordmill.transforms.steps.base.step import Step


@dataclass(frozen=True)
class Needs:
    steps: frozenset[int]
    """The indices of the steps that write what is needed."""
    inputs: frozenset[str]
    """The columns that no step writes before they are read."""
    trimmed: tuple[Step, ...]
    """All the steps, without the optional columns that nothing needs."""


def needs_of(steps: Sequence[Step], columns: Iterable[str], known: Collection[str], run: Collection[int] = ()) -> Needs:
    """Return what `columns` need after the last step, and what the steps at the indices in `run` need besides.

    SQL's names are spelled as in `known` or as a step writes them. An opaque step counts only as far as it is in `run`.
    """
    names = {*known, *(name for step in steps for name in step.writes)}
    needed, live, trimmed = set(), set(columns), list(steps)
    last_function = max((index for index, step in enumerate(steps) if step.opaque), default=-1)
    for index, step in reversed(list(enumerate(steps))):
        if index > last_function:  # A function may read any column.
            step = trimmed[index] = step.writing(live)
        if index in run or not live.isdisjoint(step.writes):
            needed.add(index)
            live.difference_update(step.writes)
            live.update(name for use in step.reads for name in use.resolve(names))
    return Needs(frozenset(needed), frozenset(live), tuple(trimmed))
