"""Some misreadings show only in a whole file. Batches raise or clear doubts, and one that remains stops the build."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.batch import LINE_BITS


@dataclass(frozen=True)
class Doubt:
    """What one batch shows about a file."""

    file: int
    topic: str
    message: str | None = None
    """Why the file is refused, or None if the batch proves that it is read rightly."""
    needs_whole_file: bool = False
    """Whether the first rows alone are no reason to refuse."""


def weigh(
    topic: str,
    position: Indices,
    suspect: Mask,
    clearing: Mask,
    describe: Callable[[int], str],
    *,
    needs_whole_file: bool = False,
) -> list[Doubt]:
    """Return a doubt for each file that has a `suspect` row and no `clearing` one, and clear the files that have.

    `describe` gives the message for a row. Only the first and the last file can have rows in other batches, so only
    they are ever cleared.
    """
    if not len(position):
        return []
    first, last = int(position[0] >> LINE_BITS), int(position[-1] >> LINE_BITS)
    if clearing.all() or (first == last and clearing.any()):
        return [Doubt(first, topic), Doubt(last, topic)]
    files = position >> LINE_BITS
    cleared = np.unique(files[clearing])
    rows = np.flatnonzero(suspect & ~np.isin(files, cleared))
    rows = rows[np.diff(files[rows], prepend=-1) > 0]
    raised = [Doubt(int(files[row]), topic, describe(row), needs_whole_file) for row in rows.tolist()]
    return [*raised, *(Doubt(file, topic) for file in (first, last) if file in cleared)]
