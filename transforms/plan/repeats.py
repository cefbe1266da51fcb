"""A fan-out repeats a row's notes for its children. The plan knows how far apart those repeats may end up."""

from collections.abc import Sequence
from enum import Enum, auto

from recordmill.transforms.rows.notes import SOURCE_ROWS
from recordmill.transforms.steps.base.step import RowEffect, Step


class Repeats(Enum):
    NEVER = auto()
    ADJACENT = auto()
    """The repeats are in neighbouring rows, which may lie in several batches."""
    SCATTERED = auto()
    """An exchange may have put them anywhere."""


def repeats_of_notes(steps: Sequence[Step]) -> dict[str, Repeats]:
    """Return how each note for the statistics is repeated among the records."""
    repeats = {SOURCE_ROWS: Repeats.NEVER}
    for step in steps:
        for note, before in repeats.items():
            if step.overlaps or (step.exchanges and before is Repeats.ADJACENT):
                repeats[note] = Repeats.SCATTERED
            elif step.effect is RowEffect.MORE and before is Repeats.NEVER:
                repeats[note] = Repeats.ADJACENT
        own = Repeats.ADJACENT if step.effect is RowEffect.MORE else Repeats.NEVER
        repeats.update(dict.fromkeys(step.statistics_notes, own))
    return repeats
